"""Products of tall arrays of 16-bit floats, whose rows are all but their last axis.

`Plain` computes them in JAX, and `OnTensorCores` with cc/cuda/tall_product.cu and cross_product.cu.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.site import Site
from jaxdnn._ops import bit_mask
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import like, wide_type, widen

VECTOR = 8  # The kernels take rows of a multiple of this many elements.


def _row_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(x.ndim - 1))


def _matrix(x: Array | None) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])


def _outer(v: Array) -> Array:
    return v[:, None] * v[None]


def _contract(a: Array, b: Array, axes: Any) -> Array:
    return lax.dot_general(a, b, (axes, ((), ())), "highest", wide_type(a.dtype))


class Plain:
    def count(self, x: Array) -> Any:
        """Of the rows."""
        return math.prod(x.shape[:-1])

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean of the rows, and their covariance."""
        axes, wide = _row_axes(x), lax.stop_gradient(widen(x))
        mean = wide.mean(axes, keepdims=True)
        shift = jnp.where(abs(mean) > 8 * wide.std(axes, keepdims=True), mean, 0).astype(x.dtype)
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


@dataclass(frozen=True)
class OnTensorCores(Plain):
    """Sums run over all shards."""

    site: Site
    keeps_dz: bool = True  # Without it, `cross` returns dy in place of dz.

    def count(self, x: Array) -> int:
        return super().count(x) * self.site.shards.count

    def _cross(self, operands: Arrays, z: Array, **results: Any) -> dict[str, Array]:
        product = like((operands.x.shape[-1] + 1, z.shape[-1]), jnp.float32)
        size = 4 * math.prod(product.shape)
        workspace = self.site.workspace(min(264 * size, 20 * 2**20), needed=size)
        results["product"] = product
        return self.site.run("cross_product", operands, results, workspace=workspace)

    def moments(self, x: Array) -> tuple[Array, Array]:
        x, shards = _matrix(x), self.site.shards
        # Where three rows nearly agree, the mean may dwarf the spread. Subtracting one is exact.
        first, *others = (x[len(x) * share // 1024] for share in (197, 541, 887))
        near = [abs(widen(row) - widen(first)) <= abs(widen(first)) / 4 for row in others]
        shift = jnp.where(near[0] & near[1], first, 0)
        # Short rows go side by side, to fill the kernel's tile.
        rows, width = x.shape
        abreast = math.gcd(rows, 1 << max(128 // width, 1).bit_length() - 1)
        x = x.reshape(-1, abreast * width)
        sums = self._cross(Arrays(x=x, shift=jnp.tile(shift, abreast)), x)["product"]
        blocks = [slice(i * width, (i + 1) * width) for i in range(abreast)]
        gap, gram = sum(sums[-1, b] for b in blocks) / rows, sum(sums[b, b] for b in blocks) / rows
        mean, covariance = widen(shift) + gap, gram - _outer(jnp.asarray(gap))
        if not shards.names:
            return mean, covariance
        whole = shards.sum(mean) / shards.count
        whole += shards.sum(mean - whole) / shards.count
        return whole, shards.sum(covariance + _outer(mean - whole)) / shards.count

    def cross(self, x: Array, dy: Array, mask: Array | None) -> tuple[Array, Array, Array]:
        operands = Arrays(x=_matrix(x), dy=_matrix(dy), mask=_matrix(mask))
        out = self._cross(
            operands, dy, dz=operands.dy if mask is not None and self.keeps_dz else None
        )
        product = self.site.shards.sum(out["product"])
        return product[:-1], product[-1], out.get("dz", dy).reshape(dy.shape)

    def tall(self, a: Arrays, activation: Activation, masked: bool = False) -> dict[str, Array]:
        rows, columns = math.prod(a.x.shape[:-1]), len(a.w)
        out = self.site.run(
            "tall_product",
            a | {name: _matrix(a.get(name)) for name in ("x", "extra", "residual")},
            dict(
                y=like((rows, columns), a.x.dtype),
                mask=like((rows, columns // VECTOR), jnp.uint8) if masked else None,
            ),
            **activation.attributes,
        )
        return {name: value.reshape(*a.x.shape[:-1], -1) for name, value in out.items()}
