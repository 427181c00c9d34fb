"""Products of tall arrays of 16-bit floats, whose rows are all but their last axis.

`Plain` computes them in JAX, and `OnTensorCores` with cc/cuda/tall_product.cu and cross_product.cu.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.site import Site
from jaxdnn._ops import bit_mask
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import like, wide_type, widen

VECTOR = 8  # The kernels take rows of a multiple of this many elements.
_TILE = 128
_SAMPLED_ROWS = 256  # Enough to notice if one row in fifty is unlike the rest.


def _row_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(x.ndim - 1))


def _outer(v: Array) -> Array:
    return v[:, None] * v[None]


def _contract(a: Array, b: Array, axes: Any) -> Array:
    return lax.dot_general(a, b, (axes, ((), ())), "highest", wide_type(a.dtype))


def _shift(rows: Array) -> Array:
    """What to subtract before squaring: the mean where that dwarfs the spread, and otherwise 0.

    Nearly every element is then within a factor of two of it, so the subtraction is exact. Anywhere
    else it would round most elements the same way, and so bias the mean.
    """
    axes, wide = _row_axes(rows), lax.stop_gradient(widen(rows))
    mean = wide.mean(axes, keepdims=True)
    return jnp.where(abs(mean) > 8 * wide.std(axes, keepdims=True), mean, 0).astype(rows.dtype)


class Plain:
    def count(self, x: Array) -> Any:
        """Of the rows."""
        return math.prod(x.shape[:-1])

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean of the rows, and their covariance."""
        axes, shift = _row_axes(x), _shift(x)
        gaps = x - shift
        gap, gram = widen(gaps).mean(axes), _contract(gaps, gaps, (axes, axes))
        return widen(shift).ravel() + gap, gram / self.count(x) - _outer(gap)

    def cross(self, x: Array, dy: Array, mask: Array | None) -> tuple[Array, Array, Array]:
        """With dz what `mask` marks of dy: `x.T @ dz`, the sum of dz's rows, and dz."""
        axes, dz = _row_axes(x), dy if mask is None else jnp.where(bit_mask.unpack(mask, dy), dy, 0)
        return _contract(x, dz, (axes, axes)), widen(dz).sum(axes), dz

    def tall(self, a: Arrays, activation: Activation, masked: bool = False) -> dict[str, Array]:
        """`y = activation([x, extra, extra] @ w.T * gain + bias + residual)`, and its `mask`."""
        x = a.x if a.extra is None else jnp.concatenate([a.x, a.extra, a.extra], -1)
        z = _contract(x, a.w, ((x.ndim - 1,), (1,)))
        z = z if a.gain is None else z * lax.broadcast_to_rank(a.gain, z.ndim)
        z = z if a.bias is None else z + lax.broadcast_to_rank(a.bias, z.ndim)
        z = z if a.residual is None else z + widen(a.residual)
        results = dict(y=activation(z).astype(x.dtype))
        if masked:
            results["mask"] = bit_mask.pack(activation.backward(z, jnp.ones_like(z)), x.dtype)
        return results


def count_tiles(width: int, side: int) -> int:
    return -(-width // side)


@dataclass(frozen=True)
class OnTensorCores(Plain):
    """Sums run over all shards. Short rows go side by side, to fill the kernels' tiles."""

    site: Site
    keeps_dz: bool = True  # Without it, `cross` returns dy in place of dz.
    mixes_rows: bool = False  # Whether a NaN in one row of x may reach its neighbours in `tall`.

    def count(self, x: Array) -> int:
        return super().count(x) * self.site.shards.count

    def _cross(self, a: Arrays, shift: Array | None = None) -> tuple[Any, Any, Array]:
        z, rows = a.x if a.dy is None else a.dy, math.prod(a.x.shape[:-1])
        height, width = a.x.shape[-1], z.shape[-1]
        abreast = math.gcd(rows, 1 << max(_TILE // max(height, width), 1).bit_length() - 1)
        operands = {name: v.reshape(rows // abreast, -1) for name, v in a.items() if v is not None}
        product = like((abreast * height + 1, abreast * width), jnp.float32)
        out = self.site.run(
            "cross_product",
            operands | dict(shift=None if shift is None else jnp.tile(shift, abreast)),
            dict(
                product=product, dz=operands["dy"] if "mask" in operands and self.keeps_dz else None
            ),
            workspace=self.site.workspace(
                min(264 * 4 * product.size, 20 * 2**20), 4 * product.size
            ),
        )
        strips = jnp.split(out["product"], abreast, 1)
        blocks = (strip[i * height : (i + 1) * height] for i, strip in enumerate(strips))
        return sum(blocks), sum(strip[-1] for strip in strips), out.get("dz", z).reshape(z.shape)

    def moments(self, x: Array) -> tuple[Array, Array]:
        x, shards = x.reshape(-1, x.shape[-1]), self.site.shards
        # Steps of the golden ratio fall into no image's rhythm.
        sampled = (np.arange(_SAMPLED_ROWS) * (5**0.5 - 1) / 2 % 1 * len(x)).astype(np.int32)
        shift = _shift(x[np.sort(sampled)])[0]
        gram, gap = (total / len(x) for total in self._cross(Arrays(x=x), shift)[:2])
        mean, covariance = widen(shift) + gap, gram - _outer(gap)
        if not shards.names:
            return mean, covariance
        whole = shards.sum(mean) / shards.count
        whole += shards.sum(mean - whole) / shards.count
        return whole, shards.sum(covariance + _outer(mean - whole)) / shards.count

    def cross(self, x: Array, dy: Array, mask: Array | None) -> tuple[Array, Array, Array]:
        product, sums, dz = self._cross(Arrays(x=x, dy=dy, mask=mask))
        return self.site.shards.sum(product), self.site.shards.sum(sums), dz

    def tall(self, a: Arrays, activation: Activation, masked: bool = False) -> dict[str, Array]:
        rows, columns = math.prod(a.x.shape[:-1]), len(a.w)
        depths = [a.x.shape[-1], *([] if a.extra is None else [a.extra.shape[-1]] * 2)]

        def cost(n: int) -> float:
            """A tile's epilogue takes as long as three steps of its depth."""
            steps = sum(count_tiles(n * depth, _TILE // 2) for depth in depths)
            return (
                count_tiles(n * columns, _TILE) * (steps + 3) / n
                if n == 1 or steps <= 8
                else math.inf
            )

        abreast = min(
            (n for n in (1, 2, 4) if n == 1 or (self.mixes_rows and rows % n == 0)), key=cost
        )
        identity, parts = (
            jnp.eye(abreast, dtype=a.w.dtype),
            jnp.split(a.w, np.cumsum(depths[:-1]), 1),
        )
        operands = dict(w=jnp.concatenate([jnp.kron(identity, part) for part in parts], 1))
        for name, v in a.items():
            if name != "w" and v is not None:
                operands[name] = (
                    jnp.tile(v, abreast) if v.ndim == 1 else v.reshape(rows // abreast, -1)
                )
        y = like((rows // abreast, abreast * columns), a.x.dtype)
        mask = like((y.shape[0], y.shape[1] // VECTOR), jnp.uint8) if masked else None
        out = self.site.run("tall_product", operands, dict(y=y, mask=mask), **activation.attributes)
        return {name: value.reshape(*a.x.shape[:-1], -1) for name, value in out.items()}
