"""Where a ReLU passes its gradient: a byte for 16 bytes of an array, as in cc/common/norm.h."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def bits(dtype: Any) -> int:
    """In one byte."""
    return 16 // dtype.itemsize


def like(x: Array) -> Array:
    return jnp.zeros_like(x, jnp.uint8, (*x.shape[:-1], x.shape[-1] // bits(x.dtype)))


def pack(z: Array, dtype: Any) -> Array:
    """Marks the positive elements, for an array of `dtype`."""
    marks = (z > 0).reshape(*z.shape[:-1], z.shape[-1] // bits(dtype), bits(dtype))
    places = lax.broadcasted_iota(jnp.uint8, marks.shape, marks.ndim - 1)
    return (marks.astype(jnp.uint8) << places).sum(-1, jnp.uint8)


def unpack(mask: Array, x: Array) -> Array:
    places = lax.broadcasted_iota(jnp.uint8, (*mask.shape, bits(x.dtype)), mask.ndim)
    return (mask[..., None] >> places & 1).reshape(x.shape).astype(bool)
