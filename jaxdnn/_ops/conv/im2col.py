"""im2col: each window of x as one row, which makes a convolution of few channels a 1x1 one."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._ops import window
from jaxdnn._ops.arguments import like, round_up, widen
from jaxdnn._ops.conv.spec import VECTOR, ConvSpec


def width(spec: ConvSpec) -> int:
    """Of a row: the taps of all channels, and zeros up to a whole vector."""
    taps = math.prod(spec.core_shape("w")[:-1])
    return round_up(taps, VECTOR)


def rows(spec: ConvSpec, x: Array) -> Array:
    """In plain JAX."""
    batch = [(0, 0, 0)] * (x.ndim - 1 - len(spec.axes))
    zero = jnp.zeros((), x.dtype)
    x = lax.pad(x, zero, [*batch, *((axis.low, axis.high, 0) for axis in spec.axes), (0, 0, 0)])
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
    return lax.pad(y, zero, [(0, 0, 0)] * (y.ndim - 1) + [(0, width(spec) - y.shape[-1], 0)])


def gradient(spec: ConvSpec, dy: Array) -> Array:
    origin = jnp.zeros_like(widen(dy), shape=spec.shape("x", dy.shape[: -1 - len(spec.axes)]))
    return jax.vjp(lambda x: rows(spec, x), origin)[1](widen(dy))[0].astype(dy.dtype)


def launch(site: Site, spec: ConvSpec, x: Array) -> Array:
    """cc/cuda/conv/im2col.cu, which takes 16-bit elements."""
    if x.size // len(x) >= 2**30:
        raise Unsupported("it takes images of fewer than 2**30 elements")
    axes = window.in_3d(spec.axes)
    y = like((len(x), *(axis.out for axis in axes), width(spec)), x.dtype)
    attributes: Any = window.attributes(axes) | dict(window=[axis.window for axis in axes])
    out = site.run("im2col", dict(x=window.as_5d(x)), dict(y=y), **attributes)
    return out["y"].reshape(y.shape[:1] + y.shape[1 - x.ndim :])
