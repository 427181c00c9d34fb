"""The element-wise tensor functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdnn._ops.arguments import Checker, wide_type
from jaxdnn._ops.tensor.function import Function, Primitive
from jaxdnn._ops.tensor.kernels import Kernels, wide_like

_NAMES = ("affine", "weighted_sum", "exp", "log", "log10", "threshold")
_PRIMITIVES = {name: Primitive(name) for name in _NAMES}


def broadcasting(check: Checker, x: Array, **others: Any) -> list[Array]:
    """`x`, and operands that must broadcast with it."""
    arrays, shape = [x], x.shape
    for name, value in others.items():
        arrays.append(check.beside(name, value, x))
        try:
            shape = jnp.broadcast_shapes(shape, arrays[-1].shape)
        except ValueError:
            check.fail_shape(name, arrays[-1], f"a shape that broadcasts with {shape}")
    return arrays


@dataclass(frozen=True)
class _Affine(Function):
    def define(self, *operands: Array) -> Array:
        x, scale, shift = operands
        return x * scale + shift

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        return k.map(y, *operands)

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        return k.summed_product(operands[index], dy, operands[1 - index] if index < 2 else None)


def affine(
    x: ArrayLike,
    scale: ArrayLike = 1.0,
    shift: ArrayLike = 0.0,
    *,
    implementation: str | None = None,
) -> Array:
    """`x * scale + shift`. Broadcasting makes it a bias, or a scaling of rows or channels.

    Examples:
        >>> tensor.affine(jnp.ones((2, 2)), jnp.array([2.0, 3]), 1).tolist()
        [[3.0, 4.0], [3.0, 4.0]]
    """
    check = Checker("affine", implementation)
    operands = broadcasting(check, check.floats("x", x), scale=scale, shift=shift)
    return _PRIMITIVES["affine"](_Affine(), implementation, operands, operands[0].dtype)


@dataclass(frozen=True)
class _WeightedSum(Function):
    """Of up to three arrays. The last operand has three weights and the constant."""

    def define(self, *operands: Array) -> Array:
        weights = operands[-1].ravel()
        return sum((weights[i] * a for i, a in enumerate(operands[:-1])), weights[3])

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        return k.map(y, *operands[:-1], function="weighted", weights=operands[-1].ravel())

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        *arrays, weights = operands
        if index < len(arrays):
            return k.summed_product(arrays[index], dy, weights.ravel()[index])
        total = wide_like([1], dy)
        dots = [k.reduce(total, dy, a) for a in arrays]
        return jnp.concatenate([*dots, jnp.zeros(3 - len(dots), total.dtype), k.reduce(total, dy)])


def weighted_sum(
    arrays: Sequence[ArrayLike],
    weights: Sequence[ArrayLike] | Array,
    constant: ArrayLike = 0.0,
    *,
    implementation: str | None = None,
) -> Array:
    """`sum(w * a) + constant`, in the first array's type. The scalars may be traced.

    Examples:
        >>> tensor.weighted_sum([jnp.ones(2), jnp.arange(2.0)], [2, 3], 1).tolist()
        [3.0, 6.0]
    """
    check = Checker("weighted_sum", implementation)
    if not isinstance(arrays, tuple | list):
        check.fail("arrays", type(arrays), "a list or tuple of arrays", TypeError)
    if not isinstance(weights, tuple | list) and check.array("weights", weights).ndim != 1:
        check.fail("weights", weights, "a sequence of scalars, one for each array")
    if not arrays or len(weights) != len(arrays):
        check.fail(
            "weights", weights, f"one scalar for each of the {len(arrays)} arrays, at least one"
        )
    x = check.floats("arrays[0]", arrays[0])
    terms = broadcasting(check, x, **{f"arrays[{i}]": a for i, a in enumerate(arrays) if i})
    scalars: list[Any] = [check.parameter(f"weights[{i}]", w, x, ()) for i, w in enumerate(weights)]
    last = check.parameter("constant", constant, x, ())
    while True:  # Three at a time, and rounded only at the end.
        ends = len(terms) <= 3
        vector = jnp.array([*scalars, 0, 0][:3] + [last if ends else 0], wide_type(x.dtype))
        dtype = x.dtype if ends else vector.dtype
        total = _PRIMITIVES["weighted_sum"](
            _WeightedSum(), implementation, terms[:3], dtype, shared=vector
        )
        if ends:
            return total
        terms, scalars = [total, *terms[3:]], [1, *scalars[3:]]


@dataclass(frozen=True)
class _Exp(Function):
    def define(self, *operands: Array) -> Array:
        return jnp.exp(operands[0])

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        return k.map(y, *operands, function="exp")

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        return k.map(dy, operands[0], dy, function="exp")


@dataclass(frozen=True)
class _Log(Function):
    factor: float

    def define(self, *operands: Array) -> Array:
        return jnp.log(operands[0]) * self.factor

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        return k.map(y, operands[0], function="log", factor=self.factor)

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        return k.map(dy, dy, operands[0], function="quotient", factor=self.factor)


def _unary(name: str, function: Function, x: Any, implementation: str | None) -> Array:
    x = Checker(name, implementation).floats("x", x)
    return _PRIMITIVES[name](function, implementation, [x], x.dtype)


def exp(x: ArrayLike, *, implementation: str | None = None) -> Array:
    """`e ** x`.

    Examples:
        >>> tensor.exp(jnp.array([0.0, -jnp.inf])).tolist()
        [1.0, 0.0]
    """
    return _unary("exp", _Exp(), x, implementation)


def log(x: ArrayLike, *, implementation: str | None = None) -> Array:
    """The natural logarithm.

    Examples:
        >>> tensor.log(jnp.array([1.0, 0])).tolist()
        [0.0, -inf]
    """
    return _unary("log", _Log(1.0), x, implementation)


def log10(x: ArrayLike, *, implementation: str | None = None) -> Array:
    """The logarithm to base 10.

    Examples:
        >>> tensor.log10(jnp.array([1.0, 100])).round(4).tolist()
        [0.0, 2.0]
    """
    return _unary("log10", _Log(1 / math.log(10)), x, implementation)


@dataclass(frozen=True)
class _Threshold(Function):
    def define(self, *operands: Array) -> Array:
        return (operands[0] > operands[1]).astype(operands[0].dtype)

    def forward(self, k: Kernels, y: Any, *operands: Array) -> Array:
        return k.map(y, operands[0], operands[1], function="greater")

    def gradient(self, k: Kernels, index: int, dy: Array, *operands: Array) -> Array:
        return jnp.zeros_like(operands[index])


def threshold(x: ArrayLike, value: ArrayLike, *, implementation: str | None = None) -> Array:
    """1 where `x > value` and otherwise 0, in x's type. Its gradient is zero.

    Examples:
        >>> tensor.threshold(jnp.arange(3.0), 1).tolist()
        [0.0, 0.0, 1.0]
    """
    check = Checker("threshold", implementation)
    operands = lax.stop_gradient(broadcasting(check, check.floats("x", x), value=value))
    return _PRIMITIVES["threshold"](_Threshold(), implementation, operands, operands[0].dtype)
