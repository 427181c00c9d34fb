"""The linear map behind `avg_pool`, `adaptive_avg_pool` and `resize`: one sparse matrix along each
spatial axis. Its gradient is the same map with the matrices transposed, so that gathers too."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.derivatives import multilinear
from jaxdnn._core.kernel import Kernel
from jaxdnn._ops.arguments import Layout, widen
from jaxdnn._ops.pool.taps import AxisMap, Taps, taps

_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class ResampleSpec:
    maps: tuple[AxisMap, ...]


def _along(x: Array, axis: int, table: Taps) -> Array:
    (out, count), size = table.weights.shape, x.shape[axis]
    tiles = out * count == size and (table.starts == np.arange(out) * count).all()
    if tiles and (table.weights == table.weights[0, 0]).all():
        split = x.reshape(*x.shape[:axis], out, count, *x.shape[axis + 1 :])
        return split.sum(axis + 1) * float(table.weights[0, 0])

    def weighted(positions: np.ndarray, weights: np.ndarray) -> Array:
        values = jnp.take(x, positions.astype(np.int32), axis, mode="clip")
        column = weights.astype(x.dtype).reshape(weights.shape + (1,) * (x.ndim - axis - 1))
        factor = lax.broadcast_to_rank(column, values.ndim)
        # A weight of zero must not turn an infinite neighbour into NaN.
        return values * factor if weights.all() else jnp.where(factor != 0, values, 0) * factor

    if count > _MOST_UNROLLED_TAPS:
        return weighted(table.starts[:, None] + np.arange(count), table.weights).sum(axis + 1)
    terms = [weighted(table.starts + k, table.weights[:, k]) for k in range(count)]
    return sum(terms[1:], terms[0])


def _definition(result: str, spec: ResampleSpec, a: Arrays) -> Mapping[str, Array]:
    (source,) = a.values()
    value = widen(source)
    for axis, recipe in enumerate(spec.maps, source.ndim - 1 - len(spec.maps)):
        value = _along(value, axis, taps(recipe, result == "x"))
    return {result: value.astype(source.dtype)}


class Resampler:
    def __init__(self, name: str) -> None:
        kernels = {
            result: Kernel(name + suffix, partial(_definition, result), {}, batched="x y")
            for result, suffix in (("y", ""), ("x", "_grad"))
        }
        multilinear(**kernels)
        self._kernel = kernels["y"]

    def __call__(
        self, x: Array, order: Layout, maps: tuple[AxisMap, ...], implementation: str | None
    ) -> Array:
        spec = ResampleSpec(maps)
        out = self._kernel(spec, implementation, dict(x=x), batch_ndim=order.batch_ndim(x))
        return order.from_last(out.y)
