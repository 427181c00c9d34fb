"""Each window of x as one row, which makes a convolution of few channels a 1x1 one."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.derivatives import multilinear
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.kernel import Kernel
from jaxdnn._core.site import Site
from jaxdnn._ops import window
from jaxdnn._ops.arguments import like, widen
from jaxdnn._ops.conv.products import VECTOR
from jaxdnn._ops.conv.spec import ConvSpec


def width(spec: ConvSpec) -> int:
    """Of a row: the taps of all channels, and zeros up to a whole vector."""
    taps = math.prod(spec.core_shape("w")[:-1])
    return taps + -taps % VECTOR


def _definition(spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    batch = [(0, 0, 0)] * (a.x.ndim - 1 - len(spec.axes))
    zero = jnp.zeros((), a.x.dtype)
    x = lax.pad(a.x, zero, [*batch, *((axis.low, axis.high, 0) for axis in spec.axes), (0, 0, 0)])
    along = (
        [
            slice(
                k * axis.dilation, k * axis.dilation + (axis.out - 1) * axis.stride + 1, axis.stride
            )
            for k in range(axis.window)
        ]
        for axis in spec.axes
    )
    y = jnp.concatenate([x[(..., *tap, slice(None))] for tap in itertools.product(*along)], -1)
    return dict(
        y=lax.pad(y, zero, [(0, 0, 0)] * (y.ndim - 1) + [(0, width(spec) - y.shape[-1], 0)])
    )


def _gradient_definition(spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    origin = jnp.zeros_like(widen(a.y), shape=spec.shape("x", a.y.shape[: -1 - len(spec.axes)]))
    pull_back = jax.vjp(lambda x: _definition(spec, Arrays(x=x))["y"], origin)[1]
    return dict(x=pull_back(widen(a.y))[0].astype(a.y.dtype))


def _native(site: Site, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    if a.x.dtype.itemsize != 2 or a.x[0].size >= 2**30:
        raise Unsupported("it takes images of fewer than 2**30 16-bit elements")
    axes = window.in_3d(spec.axes)
    y = like((len(a.x), *(axis.out for axis in axes), width(spec)), a.x.dtype)
    attributes: Any = window.attributes(axes) | dict(window=[axis.window for axis in axes])
    out = site.run("patches", dict(x=window.as_5d(a.x)), dict(y=y), **attributes)
    return dict(y=out["y"].reshape(y.shape[:1] + y.shape[1 - a.x.ndim :]))


PATCHES = Kernel("patches", _definition, {("cuda", "native"): _native}, batched="x y")
multilinear(y=PATCHES, x=Kernel("patches_grad", _gradient_definition, {}, batched="x y"))
