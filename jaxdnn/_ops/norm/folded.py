"""A 1x1 convolution and its batch norm, without the wide tensor between them.

For `x @ w`, the mean is `mean(x) @ w` and the variance is the diagonal of `w.T @ cov(x) @ w`. So
where x is the narrower, the statistics are known before the product runs, and the norm joins its
epilogue. Backward, the norm's sums follow from `x.T @ dz`, which the weight gradient needs anyway.

Two sums can cancel. The covariance is taken about a shift where a mean dwarfs the spread. And where
channels of x nearly cancel in `x @ w`, the variance loses less than the rounding of x already has.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.derivatives import Backward, differentiate_also
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.kernel import Kernel
from jaxdnn._core.site import Site
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import widen
from jaxdnn._ops.conv.products import OnTensorCores, Plain
from jaxdnn._ops.norm.definition import NormSpec, merge_moments, outline, plain_statistics

# Those whose slope a bit can hold, since the activation's input is never formed.
ACTIVATIONS = ("none", "relu", "clipped_relu")

_matmul = partial(jnp.matmul, precision="highest")


def _times(row: Array, matrix: Array) -> Array:
    """`row @ matrix`, in a form that XLA fuses into its neighbours."""
    return (row[:, None] * matrix).sum(0)


def _statistics(products: Plain, spec: NormSpec, a: Arrays) -> Arrays:
    """Those of `x @ w`, with x's mean as `centre`, and `cov(x) @ w` as `spread`."""
    w = widen(a.w)
    centre, covariance = products.moments(a.x)
    spread = _matmul(covariance, w)
    mean, var = _times(centre, w), jnp.maximum((w * spread).sum(0), 0)
    if spec.axis_name:
        mean, var = merge_moments(mean, var, partial(lax.pmean, axis_name=spec.axis_name))
    return Arrays(centre=centre, spread=spread, mean=mean, var=var)


def _forward(products: Plain, spec: NormSpec, a: Arrays, masked: bool) -> Mapping[str, Array]:
    stats = _statistics(products, spec, a)
    gain = lax.rsqrt(stats.var + spec.eps) * (1 if a.scale is None else a.scale)
    bias = (0 if a.bias is None else a.bias) - stats.mean * gain
    operands = Arrays(x=a.x, w=a.w.T, gain=gain, bias=bias, residual=a.residual)
    return stats | products.tall(operands, spec.activation, masked)


def _backward(products: Plain, spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    """The gradient of `x @ w` is `gain * dz - level - tilt * ((x - centre) @ w)`."""
    w, rows, scale = widen(a.w), products.count(a.x), 1 if a.scale is None else a.scale
    rstd = lax.rsqrt(a.var + spec.eps)
    gain = rstd * scale
    cross, dbias, dz = products.cross(a.x, a.dy, a.mask)
    cross -= a.centre[:, None] * dbias[None]
    # Only along a named axis can the mean differ from this array's own.
    drift = _times(a.centre, w) - a.mean if spec.axis_name else 0
    dscale = rstd * ((w * cross).sum(0) + drift * dbias)
    offset, slope = lax.pmean((scale * dbias / rows, scale * dscale / rows), spec.axis_name)
    tilt = rstd * rstd * slope
    average = gain * dbias / rows - rstd * offset - tilt * drift if spec.axis_name else 0 * dbias
    dw = gain[None] * cross + rows * (a.centre[:, None] * average[None] - tilt[None] * a.spread)

    # dx's terms partly cancel, so they are one product, and x's factor comes in two halves.
    of_dz = _rounded(w * gain[None], a.x.dtype)
    of_x = -_matmul(w * tilt[None], w.T)
    high = _rounded(of_x, a.x.dtype)
    low = _rounded(of_x - high, a.x.dtype)
    # It is centred with the factors as the product sees them, or their rounding would shift it.
    bias = _times(average, w.T) - _times(dbias / rows, of_dz.T) - _times(a.centre, (high + low).T)
    factors = jnp.concatenate([of_dz, high, low], 1).astype(a.x.dtype)
    dx = products.tall(Arrays(x=dz, extra=a.x, w=factors, bias=bias), Activation())["y"]
    return dict(dx=dx, dw=dw.astype(a.w.dtype), dscale=dscale, dbias=dbias, dresidual=dz)


def _rounded(values: Array, dtype: Any) -> Array:
    """XLA would drop a cast to `dtype` and back."""
    info = jnp.finfo(dtype)
    return values + lax.stop_gradient(lax.reduce_precision(values, info.nexp, info.nmant) - values)


def _on_tensor_cores(site: Site, a: Arrays) -> OnTensorCores:
    if a.x.dtype != jnp.bfloat16:
        raise Unsupported("it takes bfloat16")
    # A NaN reaches every row through the statistics anyway.
    return OnTensorCores(site, site.wants("dx") or site.wants("dresidual"), mixes_rows=True)


def _native(site: Site, spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    site.notes.append("the statistics follow from the narrow input's covariance")
    return _forward(_on_tensor_cores(site, a), spec, a, site.wants("mask"))


def _outline(spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    y = jnp.zeros_like(a.x, shape=(*a.x.shape[:-1], a.w.shape[1]))
    return {**outline(spec, Arrays(x=y)), "centre": widen(a.w[:, 0]), "spread": widen(a.w)}


def _saves(spec: NormSpec, operands: Any) -> str:
    return "x w scale? centre spread mean var" + " mask" * spec.masked


FOLDED = Kernel(
    "conv_batch_norm",
    lambda spec, a: _forward(Plain(), spec, a, spec.masked),
    {("cuda", "native"): _native},
    batched="x residual y mask",
    independent=False,
    sources=dict(mean="x w", var="x w"),
    outline=_outline,
)
Backward(
    FOLDED,
    lambda spec, a: _backward(Plain(), spec, Arrays(a | _statistics(Plain(), spec, a))),
    {("cuda", "native"): lambda site, spec, a: _backward(_on_tensor_cores(site, a), spec, a)},
    saves=_saves,
)
differentiate_also(
    FOLDED,
    "mean var",
    lambda spec, a: plain_statistics(spec, _matmul(widen(a.x), widen(a.w))),
    when=lambda spec: spec.tracked,
)
