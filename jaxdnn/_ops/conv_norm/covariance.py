"""A 1x1 convolution and its batch norm, without the wide tensor between them.

For `x @ w`, the mean is `mean(x) @ w` and the variance is the diagonal of `w.T @ cov(x) @ w`. So
where x is the narrower, the statistics are known before the product runs, and the norm joins its
epilogue. Backward, the norm's sums follow from `x.T @ dz`, which the weight gradient needs anyway.

Two sums can cancel. The covariance is taken about a shift where a mean dwarfs the spread. And where
channels of x nearly cancel in `x @ w`, the variance loses less than the rounding of x already has.
"""

import math
from collections.abc import Mapping
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.site import Site
from jaxdnn._fusion import adjoint
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.expression import Z, channel, substitute, tensor
from jaxdnn._ops.arguments import widen
from jaxdnn._ops.conv import im2col
from jaxdnn._ops.conv.candidates import gemm
from jaxdnn._ops.conv.definition import definition
from jaxdnn._ops.conv.spec import Problem
from jaxdnn._ops.conv_norm import products, small_gemm
from jaxdnn._ops.conv_norm.spec import ConvNormSpec
from jaxdnn._ops.norm.definition import merge_moments

# What its two dozen small kernels add to a training step, on an H100.
_OVERHEAD_MICROSECONDS = 85
_NORM_PASSES = 8  # Over the wide tensor, forward and backward.


def _times(row: Array, matrix: Array) -> Array:
    """`row @ matrix`, in a form that XLA fuses into its neighbours."""
    return (row[:, None] * matrix).sum(0)


def estimate(site: Site, spec: ConvNormSpec, types: Arrays) -> float:
    """For a whole training step, so that both passes come to the same choice."""
    conv, device = Problem.of("y", spec.conv.spec.bare, types), site.device
    narrow, wide = im2col.width(conv.spec), conv.spec.outputs

    def product(columns: int, terms: int) -> float:
        return gemm.microseconds(device, 2 * conv.positions * columns, 2 * conv.positions * terms)

    own = (
        _OVERHEAD_MICROSECONDS
        + product(narrow * (1 + spec.needs_im2col), narrow * narrow)  # The covariance.
        + product(narrow + wide, narrow * wide)  # y
        + product(narrow + 2 * wide, narrow * wide)  # x.T @ dz
        + product(2 * narrow + wide, narrow * (2 * narrow + wide))  # dx
        + product(narrow + wide, narrow * wide) * spec.repeats_product  # dz, which it then reads
    )
    # cuDNN too first makes a wider copy of a first layer's x.
    each_pass = max(conv.floor(device), device.copying(2 * conv.positions * (narrow + wide)))
    apart = 3 * each_pass + device.copying(_NORM_PASSES * conv.bytes_of("y"))
    if own >= apart:
        site.yield_to_next(f"a training step would take about {own:.0f} µs, against {apart:.0f}")
    return own


def _rows(site: Site, spec: ConvNormSpec, x: Array) -> Array:
    """XLA merges the two passes' calls of im2col."""
    return im2col.launch(site, spec.conv.spec, x) if spec.needs_im2col else x


def _normalised(
    site: Site, spec: ConvNormSpec, x: Array, a: Arrays, ending: Chain
) -> dict[str, Array]:
    """The product, the norm's affine map and then `ending`, in one kernel."""
    gain = lax.rsqrt(a.var + spec.norm.spec.eps) * (1 if a.scale is None else a.scale)
    operands = Arrays(a, gain=gain, bias=(0 if a.bias is None else a.bias) - a.mean * gain)
    epilogue = Chain.of(Z * channel("gain"), Z + channel("bias")) + ending
    return products.multiply(site, Arrays(source=x, w=spec.matrix(a.w).T), epilogue, operands)


def forward(site: Site, spec: ConvNormSpec, a: Arrays) -> Mapping[str, Array]:
    """It also returns x's mean as `centre`, and `cov(x) @ w` as `spread`."""
    site.notes.append("the statistics follow from the narrow input's covariance")
    norm, x, w = spec.norm.spec, _rows(site, spec, a.x), spec.matrix(a.w)
    centre, covariance = products.moments(site, x)
    spread = small_gemm.multiply(site, covariance, w, transposed=False)
    mean, var = _times(centre, widen(w)), jnp.maximum((widen(w) * spread).sum(0), 0)
    if spec.axis_name:
        mean, var = merge_moments(mean, var, partial(lax.pmean, axis_name=spec.axis_name))
    out = _normalised(
        site, spec, x, Arrays(a, mean=mean, var=var), norm.forward(site.wants("mask"))
    )
    if site.wants("z"):
        out["z"] = definition("y", spec.conv.spec.bare, a)["y"]
    return out | dict(centre=centre, spread=spread, mean=mean, var=var, shortcut=a.x)


def backward(site: Site, spec: ConvNormSpec, a: Arrays) -> Mapping[str, Array]:
    """The gradient of `x @ w` is `gain * dz - level - tilt * ((x - centre) @ w)`."""
    norm, x, w = spec.norm.spec, _rows(site, spec, a.x), widen(spec.matrix(a.w))
    rows, scale = math.prod(x.shape[:-1]) * site.shards.count, 1 if a.scale is None else a.scale
    rstd = lax.rsqrt(a.var + norm.eps)
    gain, prologue = rstd * scale, norm.backward(masked=True)
    if spec.repeats_product:
        of_dy = substitute(prologue.value, {Z: tensor("dy"), adjoint.INPUT: Z})
        a, prologue = Arrays(a, dy=_normalised(site, spec, x, a, Chain.of(of_dy))["y"]), Step()
    keeps_dz = any(map(site.wants, ["dx", *prologue.results]))
    cross, dbias, dz = products.cross(site, Arrays(a, x=x), prologue.only(()), keeps_dz)
    cross -= a.centre[:, None] * dbias[None]
    # Only along a named axis can the mean differ from this array's own.
    drift = _times(a.centre, w) - a.mean if spec.axis_name else 0
    dscale = rstd * ((w * cross).sum(0) + drift * dbias)
    offset, slope = lax.pmean((scale * dbias / rows, scale * dscale / rows), spec.axis_name)
    tilt = rstd * rstd * slope
    average = gain * dbias / rows - rstd * offset - tilt * drift if spec.axis_name else 0 * dbias
    dw = gain[None] * cross + rows * (a.centre[:, None] * average[None] - tilt[None] * a.spread)
    dw = dw[: a.w.size // a.w.shape[-1]].reshape(a.w.shape).astype(a.w.dtype)
    gradients = dict(dw=dw, dscale=dscale, dbias=dbias) | dict.fromkeys(prologue.results, dz)
    if not site.wants("dx"):
        return gradients

    # dx's terms partly cancel, so they are one product, and x's factor comes in two halves.
    of_dz = products.rounded(w * gain[None], x.dtype)
    of_x = small_gemm.multiply(site, -w * tilt[None], spec.matrix(a.w), transposed=True)
    high = products.rounded(of_x, x.dtype)
    low = products.rounded(of_x - high, x.dtype)
    # It is centred with the factors as the product sees them, or their rounding would shift it.
    bias = _times(average, w.T) - _times(dbias / rows, of_dz.T) - _times(a.centre, (high + low).T)
    factors = Arrays(source=dz, extra=x, w=jnp.concatenate([of_dz, high, low], 1).astype(x.dtype))
    adds_shortcut = a.dshortcut is not None and not spec.needs_im2col
    epilogue = Chain.of(Z + channel("bias"), *[Z + tensor("dshortcut")] * adds_shortcut)
    dx = products.multiply(site, factors, epilogue, Arrays(a, bias=bias))["y"]
    if spec.needs_im2col:
        dx = im2col.gradient(spec.conv.spec, dx)
        dx = dx if a.dshortcut is None else dx + a.dshortcut
    return gradients | dict(dx=dx)
