"""Tensors in FP8. Kernels get them as bytes, each with a scale by which to multiply it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

DTYPE = np.dtype(jnp.float8_e4m3fn)
LARGEST = 448.0
LEAST_BOUND = 1e-15  # The product of two scales must not underflow.


def to_bytes(values: Array) -> Array:
    """It saturates, where a cast would give NaN."""
    return lax.bitcast_convert_type(jnp.clip(values, -LARGEST, LARGEST).astype(DTYPE), jnp.uint8)


def from_bytes(data: Array) -> Array:
    return lax.bitcast_convert_type(data, DTYPE).astype(jnp.float32)


def scale_for(bounds: Array, axes: Sequence[int]) -> Array:
    """It keeps `axes`. The maximum comes last, so that XLA needs only one launch."""
    return (jnp.maximum(lax.stop_gradient(bounds), LEAST_BOUND) / LARGEST).max(axes, keepdims=True)


def quantised(array: Array, kept_axis: int | None = None) -> tuple[Array, Array]:
    """Its bytes, and a scale for all of it or along one axis. That has the array's rank."""
    values = array.astype(jnp.float32)
    axes = [axis for axis in range(-array.ndim, 0) if axis != kept_axis]
    scale = scale_for(jnp.where(jnp.isfinite(values), abs(values), 0), axes)
    return to_bytes(values * (1 / scale)), scale
