"""The tensor functions that sum along axes."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdnn._ops.arguments import Checker, widen
from jaxdnn._ops.tensor.function import Function, Primitive
from jaxdnn._ops.tensor.kernels import Kernels, wide_like
from jaxdnn._ops.tensor.maps import broadcasting

_PRIMITIVES = {name: Primitive(name) for name in ("dot", "sum_to", "inverse_norm", "l2_normalize")}
# With fewer norms than this, a long one is shared between blocks, and scaling is a second launch.
_FEWEST_NORMS_TO_FUSE = 2048


@dataclass(frozen=True)
class _Sum(Function):
    """Of one array, or of the product of two. The axes are kept."""

    axes: tuple[int, ...]

    def define(self, *operands: Array) -> Array:
        return math.prod(operands[1:], start=operands[0]).sum(self.axes, keepdims=True)

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        return k.summed_product(y, *operands)

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        factors = [*operands[:index], *operands[index + 1 :], dy]
        return k.summed_product(operands[index], *factors)


def _sum(
    name: str, operands: list[Array], axes: tuple[int, ...], implementation: str | None
) -> Array:
    first = -max(a.ndim for a in operands)
    function = _Sum(tuple(axis for axis in axes if axis != first))
    return _PRIMITIVES[name](
        function, implementation, operands, operands[0].dtype, pooled=first in axes
    )


def _axes(check: Checker, axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(-ndim, 0)) if axis is None else check.axes("axis", axis, ndim)


def dot(
    a: ArrayLike,
    b: ArrayLike,
    axis: int | tuple[int, ...] | None = None,
    *,
    implementation: str | None = None,
) -> Array:
    """`sum(a * b)` over `axis`, or over all axes, in the type of `a`.

    Examples:
        >>> tensor.dot(jnp.ones((2, 3)), jnp.arange(3.0), axis=1).tolist()
        [3.0, 3.0]
    """
    check = Checker("dot", implementation)
    operands = broadcasting(check, check.floats("a", a), b=b)
    ndim = max(x.ndim for x in operands)
    axes = _axes(check, axis, ndim)
    return _sum("dot", operands, axes, implementation).squeeze([i for i in axes if i != -ndim])


def sum_to(x: ArrayLike, shape: tuple[int, ...], *, implementation: str | None = None) -> Array:
    """The reverse of broadcasting `shape` to that of `x`, as for the gradient of a bias.

    Examples:
        >>> tensor.sum_to(jnp.ones((4, 3, 2)), (2,)).tolist()
        [12.0, 12.0]
    """
    check = Checker("sum_to", implementation)
    x, shape = check.floats("x", x), check.shape("shape", shape)
    padded = (1,) * (x.ndim - len(shape)) + shape
    if len(shape) > x.ndim or any(n not in (1, full) for n, full in zip(padded, x.shape)):
        check.fail("shape", shape, f"a shape that broadcasts to x's {x.shape}")
    axes = tuple(axis for axis in range(-x.ndim, 0) if padded[axis] != x.shape[axis])
    return _sum("sum_to", [x], axes, implementation).reshape(shape)


@dataclass(frozen=True)
class _InverseNorm(Function):
    axes: tuple[int, ...]
    eps: float

    def define(self, *operands: Array) -> Array:
        return lax.rsqrt(jnp.square(operands[0]).sum(self.axes, keepdims=True) + self.eps)

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        return k.reduce(y, operands[0], finish="inverse root", eps=self.eps)

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        y = self.forward(k, wide_like(dy.shape, dy), *operands)
        return k.map(operands[0], operands[0], -widen(dy) * y**3)


@dataclass(frozen=True)
class _Normalise(Function):
    axes: tuple[int, ...]
    eps: float

    def define(self, *operands: Array) -> Array:
        total = jnp.square(operands[0]).sum(self.axes, keepdims=True)
        # The root of 0 has no derivative.
        norm = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
        return operands[0] / jnp.where(norm <= self.eps, self.eps, norm)

    def _norms(self, x: Array) -> Any:
        return wide_like([1 if a in self.axes else x.shape[a] for a in range(-x.ndim, 0)], x)

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        x, norms = operands[0], self._norms(operands[0])
        fused = norms.size >= _FEWEST_NORMS_TO_FUSE or x.size < 2**16
        out = k.reduce(norms, x, finish="inverse norm", eps=self.eps, scales=fused)
        return out if fused else k.map(y, x, out)

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        x, norms = operands[0], self._norms(operands[0])
        inverse = k.reduce(norms, x, finish="inverse norm", eps=self.eps)
        unclamped = inverse < (1 / self.eps if self.eps else math.inf)
        along = jnp.where(unclamped, k.reduce(norms, x, dy) * inverse * inverse, 0)
        return k.map(x, k.map(wide_like(x.shape, x), x, -along, dy), inverse)


def _norm(name: str, kind: Any, x: Any, axis: Any, eps: Any, implementation: str | None) -> Any:
    check = Checker(name, implementation)
    x = check.floats("x", x)
    axes = _axes(check, axis, x.ndim)
    function = kind(axes, check.real("eps", eps, 0))
    return _PRIMITIVES[name](
        function, implementation, [x], x.dtype, batch=-x.ndim not in axes
    ), axes


def inverse_norm(
    x: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    eps: float = 1e-5,
    *,
    implementation: str | None = None,
) -> Array:
    """`1 / sqrt(sum(x * x) + eps)` over `axis`, which is dropped.

    Examples:
        >>> tensor.inverse_norm(jnp.ones((1, 4)), eps=0).round(4).tolist()
        [0.5]
    """
    y, axes = _norm("inverse_norm", _InverseNorm, x, axis, eps, implementation)
    return y.squeeze(axes)


def l2_normalize(
    x: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    eps: float = 1e-12,
    *,
    implementation: str | None = None,
) -> Array:
    """`x / max(norm, eps)`, with the Euclidean norm over `axis`.

    Examples:
        >>> tensor.l2_normalize(jnp.ones(4)).round(4).tolist()
        [0.5, 0.5, 0.5, 0.5]
    """
    return _norm("l2_normalize", _Normalise, x, axis, eps, implementation)[0]
