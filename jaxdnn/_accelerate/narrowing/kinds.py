"""Tells a program's activations from the values that must never be rounded."""

import enum
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdnn._accelerate.algebra.expansion import SUMS
from jaxdnn._accelerate.algebra.expressions import compact
from jaxdnn._accelerate.graph.nodes import Node
from jaxdnn._accelerate.narrowing.flow import Flow
from jaxdnn._core.op import OPS
from jaxdnn._core.sections import array_of
from jaxdnn._ops.arguments import HALVES

PRODUCTS = ("conv_general_dilated", "dot_general") + tuple(
    f"jaxdnn_{name}" for name in ("conv", "conv_transpose", "dense")
)
_SUMS = (*SUMS, "reduce_prod", "reduce_scatter", "cumsum", "cumprod", "cumlogsumexp")
_EXPONENTIALS = ("exp", "exp2", "sinh", "cosh", "jaxdnn_exp")
_BROADCASTING = ("add", "sub", "mul", "div", "max", "min", "pow", "select_n", "clamp")
_STATISTICS = ("mean", "var", "rstd")
_FAST_PRECISIONS = (None, lax.Precision.DEFAULT, lax.Precision.HIGH)


class Kind(enum.IntEnum):
    """A result has the highest kind among its operands.

    So `weight - rate * gradient` and `image + step * model(image)` are exact, and keep float32 even
    where a later convolution reads a rounded copy.
    """

    NEUTRAL = 0  # A number, a mask or an integer.
    ACTIVATION = 1  # It comes from products that run in half precision.
    STATISTIC = 2  # It comes from a sum of activations.
    EXACT = 3  # An argument, a coordinate, a random number or an exponential.


def why_stays_wide(product: Node) -> str:
    """Why a float32 convolution or matrix product does not run in half precision, if so."""
    call = product.params.get("call")
    precision = call.spec.precision if call else product.params["precision"]
    pair = precision if type(precision) is tuple else (precision,)
    if any(each not in _FAST_PRECISIONS for each in pair):
        return "it asks for the highest precision, or names an algorithm"
    if product.op == "dot_general":
        (summed, _), (batch, _) = product.params["dimension_numbers"]
        if math.prod(product.args[0].shape[axis] for axis in summed) == 1:
            return "it is an outer product"
        if len(product.shape) == len(batch):
            return "it is a sum"
    return ""


def operands_of(op: Node) -> Iterator[tuple[str, Node]]:
    """Those of a jaxdnn op, with their names. Sections have that of their array."""
    return zip(map(array_of, op.params["call"].operands), op.args)


def input_of(op: Node) -> Node:
    """The operand that sets the type of a jaxdnn op. A transposed one calls it y."""
    return next(arg for name, arg in operands_of(op) if name in ("x", "y"))


def is_float32_product(node: Node) -> bool:
    """One that the model gave half-precision operands keeps its types, a float32 result too."""
    if node.op not in PRODUCTS:
        return False
    types = {arg.dtype for arg in ([input_of(node)] if "call" in node.params else node.args)}
    wide = np.dtype(np.float32)
    return wide in types and types <= {wide, *HALVES} and node.eqn.outvars[0].aval.dtype == wide


def kinds_of(flow: Flow) -> dict[Node, Kind]:
    kinds = dict.fromkeys(flow.values, Kind.NEUTRAL)
    changed = True
    while changed:  # A loop's carry depends on later values.
        changed = False
        for node in flow.values:
            if (kind := _kind(node, flow, kinds)) > kinds[node]:
                kinds[node], changed = kind, bool(flow.bodies)
    return kinds


def _is_inexact(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact)


def _kind(node: Node, flow: Flow, kinds: dict[Node, Kind]) -> Kind:
    if node.scalar is not None or (node.aval and not _is_inexact(node.dtype)):
        return Kind.NEUTRAL
    if node.is_float and node.dtype in HALVES:
        return Kind.ACTIVATION
    if node in flow.sources:
        return max(kinds[source] for source in flow.sources[node])
    if node.op in PRODUCTS:
        return Kind.EXACT if why_stays_wide(node) else Kind.ACTIVATION
    if node.op in _EXPONENTIALS or not node.args:
        return Kind.EXACT
    if node.op == "get" and (call := node.args[0].params.get("call")):
        is_statistic = call.results[node.params["index"]] in _STATISTICS
        return max(kinds[node.args[0]], Kind.STATISTIC if is_statistic else Kind.NEUTRAL)
    if node.eqn and node.eqn.primitive in OPS:  # Its other operands are parameters.
        operands = dict(operands_of(node))
        return kinds[operands["x"]] if "x" in operands else Kind.EXACT
    if node.op != "get" and not any(_is_inexact(arg.dtype) for arg in node.args):
        return Kind.NEUTRAL if node.args[0].dtype == bool else Kind.EXACT
    if node.op in _BROADCASTING:
        return _of_arithmetic(node, kinds)
    highest = max(kinds[arg] for arg in node.args)
    return max(highest, Kind.STATISTIC) if node.op in _SUMS else highest


def _of_arithmetic(node: Node, kinds: dict[Node, Kind]) -> Kind:
    """An activation stays one when it meets a broadcast statistic, bias or scale."""
    is_in_model = any(kinds[arg] in (Kind.ACTIVATION, Kind.STATISTIC) for arg in node.args)

    def counts(arg: Node) -> bool:
        source, axes = compact(arg)
        if source.size == node.size or kinds[arg] == Kind.ACTIVATION:
            return True
        return kinds[arg] == Kind.EXACT and not (is_in_model and len(axes) <= 1)

    return max((kinds[arg] for arg in node.args if counts(arg)), default=Kind.NEUTRAL)
