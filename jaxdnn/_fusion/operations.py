"""Each element-wise operation in JAX, in CUDA, and its derivative. At a kink, that is JAX's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdnn._fusion.expression import Expression, Operand, apply, select

Terms = Sequence[Operand | None]


class Operation(NamedTuple):
    """`adjoint(g, out, *args)` gives each argument's share of the result's gradient `g`.

    Where it can, it reads `out` and not the arguments, since a layer's result is kept anyway.
    """

    jax: Callable[..., Any]
    cuda: str
    adjoint: Callable[..., Terms] = lambda *_: ()


def _between(value: Expression, low: Operand, high: Operand) -> Expression:
    return (value > low) & (value < high)


def _larger(g: Expression, a: Expression, b: Expression) -> Expression:
    return g * select(a > b, 1, select(apply("eq", a, b), 0.5, 0))


def _bell(a: Expression, spread: float) -> Expression:
    return apply("exp", a * a * (-1 / spread)) * (1 / math.sqrt(spread * math.pi))


def _leaky_relu(g: Expression, out: Expression, z: Expression, slope: Expression) -> Terms:
    return [select((out if float(slope.label) > 0 else z) >= 0, g, g * slope)]


def _silu(g: Expression, _: Expression, z: Expression) -> Terms:
    gate = apply("sigmoid", z)
    return [g * (gate + z * gate * (1 - gate))]


def _hard_swish(g: Expression, _: Expression, z: Expression) -> Terms:
    return [g * (apply("hard_sigmoid", z) + select(_between(z, -3, 3), z * (1 / 6), 0))]


def _gelu(g: Expression, _: Expression, z: Expression) -> Terms:
    return [g * (apply("normal_cdf", z) + z * _bell(z, 2))]


def _gelu_tanh(g: Expression, _: Expression, z: Expression) -> Terms:
    gain, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = apply("sigmoid", gain * z * (1 + cubic * z * z))
    return [g * (gate + z * gate * (1 - gate) * gain * (1 + 3 * cubic * z * z))]


@jax.custom_jvp
def _known(known: Any, value: Any) -> Any:
    return known


@_known.defjvp
def _(primals: Any, tangents: Any) -> Any:
    return _known(*primals), tangents[1]


# The named activations, in the order of Activation::Kind in cc/common/activation.h. A second
# argument is a constant.
ACTIVATIONS = {
    "relu": Operation(jax.nn.relu, "Maximum({0}, A(0))", lambda g, out, z: [select(out > 0, g, 0)]),
    "clipped_relu": Operation(
        lambda z, ceiling: jnp.where(z >= ceiling, ceiling, jax.nn.relu(z)),
        "Minimum(Maximum({0}, A(0)), {1})",
        lambda g, out, z, ceiling: [select(_between(out, 0, ceiling), g, 0)],
    ),
    "leaky_relu": Operation(jax.nn.leaky_relu, "{0} >= 0 ? {0} : {0} * {1}", _leaky_relu),
    "sigmoid": Operation(jax.nn.sigmoid, "Sigmoid({0})", lambda g, out, z: [g * out * (1 - out)]),
    "hard_sigmoid": Operation(
        jax.nn.hard_sigmoid,
        "HardSigmoid({0})",
        lambda g, out, z: [select(_between(out, 0, 1), g * (1 / 6), 0)],
    ),
    "tanh": Operation(jnp.tanh, "Tanh({0})", lambda g, out, z: [g * (1 - out * out)]),
    "silu": Operation(jax.nn.silu, "{0} * Sigmoid({0})", _silu),
    "hard_swish": Operation(jax.nn.hard_swish, "{0} * HardSigmoid({0})", _hard_swish),
    "gelu": Operation(partial(jax.nn.gelu, approximate=False), "{0} * NormalCdf({0})", _gelu),
    "gelu_tanh": Operation(jax.nn.gelu, "{0} * TanhCdf({0})", _gelu_tanh),
}

# These have the names of JAX's primitives.
PRIMITIVES = {
    "add": Operation(jnp.add, "{0} + {1}", lambda g, out, a, b: [g, g]),
    "sub": Operation(jnp.subtract, "{0} - {1}", lambda g, out, a, b: [g, -g]),
    "mul": Operation(jnp.multiply, "{0} * {1}", lambda g, out, a, b: [g * b, g * a]),
    "div": Operation(jnp.divide, "{0} / {1}", lambda g, out, a, b: [g / b, -(g / b) * (a / b)]),
    "neg": Operation(lax.neg, "-{0}", lambda g, out, a: [-g]),
    "abs": Operation(lax.abs, "fabs({0})", lambda g, out, a: [select(a >= 0, g, -g)]),
    "max": Operation(
        jnp.maximum, "Maximum({0}, {1})", lambda g, out, a, b: [_larger(g, a, b), _larger(g, b, a)]
    ),
    "min": Operation(
        jnp.minimum, "Minimum({0}, {1})", lambda g, out, a, b: [_larger(g, b, a), _larger(g, a, b)]
    ),
    "sin": Operation(lax.sin, "Sin<Rounded>({0})", lambda g, out, a: [g * apply("cos", a)]),
    "cos": Operation(lax.cos, "Cos<Rounded>({0})", lambda g, out, a: [-g * apply("sin", a)]),
    "exp": Operation(lax.exp, "Exp({0})", lambda g, out, a: [g * out]),
    "expm1": Operation(lax.expm1, "expm1({0})", lambda g, out, a: [g * apply("exp", a)]),
    "log": Operation(lax.log, "log({0})", lambda g, out, a: [g / a]),
    "log1p": Operation(lax.log1p, "log1p({0})", lambda g, out, a: [g / (a + 1)]),
    "sqrt": Operation(lax.sqrt, "sqrt({0})", lambda g, out, a: [g * (0.5 / out)]),
    "rsqrt": Operation(lax.rsqrt, "InverseRoot({0})", lambda g, out, a: [g * (-0.5 * out / a)]),
    "erf": Operation(lax.erf, "erf({0})", lambda g, out, a: [2 * g * _bell(a, 1)]),
    "erfc": Operation(lax.erfc, "erfc({0})", lambda g, out, a: [-2 * g * _bell(a, 1)]),
    "gt": Operation(jnp.greater, "{0} > {1}"),
    "ge": Operation(jnp.greater_equal, "{0} >= {1}"),
    "eq": Operation(jnp.equal, "{0} == {1}"),
    "ne": Operation(jnp.not_equal, "{0} != {1}"),
    "and": Operation(jnp.logical_and, "{0} && {1}"),
}

_SELECT = Operation(
    jnp.where, "{0} ? {1} : {2}", lambda g, out, p, a, b: [None, select(p, g, 0), select(p, 0, g)]
)
OPERATIONS = {
    **ACTIVATIONS,
    **PRIMITIVES,
    "select": _SELECT,
    "normal_cdf": Operation(
        lambda z: 0.5 + 0.5 * lax.erf(z * math.sqrt(0.5)),
        "NormalCdf({0})",
        lambda g, out, z: [g * _bell(z, 2)],
    ),
    # The second value, which is not computed, since the first is known to equal it.
    "known": Operation(_known, "{0}", lambda g, out, known, value: [None, g]),
    "stop_gradient": Operation(lax.stop_gradient, "{0}"),
    # The value as a tensor stores it. In JAX, that takes the tensor's `jnp.finfo` too.
    "round": Operation(
        lambda a, stored: lax.reduce_precision(a, stored.nexp, stored.nmant),
        "A(Stored({0}))",
        lambda g, out, a: [g],
    ),
}
