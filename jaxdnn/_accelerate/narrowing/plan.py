"""Decides which values are stored in half precision, and which ops run in it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.extend import core

from jaxdnn._accelerate.advice import is_derivative
from jaxdnn._accelerate.algebra.expansion import spine
from jaxdnn._accelerate.graph.nodes import LONGEST_CHAIN, Node, equations, only_moves, reachable
from jaxdnn._accelerate.graph.templates import activations
from jaxdnn._accelerate.narrowing.flow import Flow
from jaxdnn._accelerate.narrowing.kinds import (
    PRODUCTS,
    Kind,
    input_of,
    is_float32_product,
    kinds_of,
    operands_of,
    why_stays_wide,
)
from jaxdnn._core.sections import array_of

_FLOAT32 = np.dtype(np.float32)
# These lose nothing but one rounding of their result, so they take any activation narrow.
_NORMS_AND_MAXIMA = tuple(
    f"jaxdnn_{name}"
    for name in (
        "batch_norm",
        "group_norm",
        "layer_norm",
        "rms_norm",
        "max_pool",
        "adaptive_max_pool",
    )
)
# These run narrow only for a reader that rounds anyway: `pool(x * x) - pool(x) ** 2` would cancel.
_WEIGHTED_SUMS = tuple(
    f"jaxdnn_{name}" for name in ("avg_pool", "adaptive_avg_pool", "resize", "prelu")
)
_MOVES = (
    *("slice", "dynamic_slice", "dynamic_update_slice", "split", "concatenate", "pad", "rev"),
    *("copy", "name", "stop_gradient", "pvary", "reshard", "sharding_constraint", "ppermute"),
)
_TENSORS = frozenset({"x", "y", "w", "residual"})  # Of a jaxdnn op. The rest is float32 already.
# Half precision is too coarse near their ends for a logarithm or a difference that may follow.
_SATURATING = ("sigmoid", "hard_sigmoid", "tanh")


class Plan:
    def __init__(self, flow: Flow, dtype: np.dtype) -> None:
        self.dtype, self._flow, self._kinds = dtype, flow, kinds_of(flow)
        self.narrow_ops: set[Node] = set()
        self.reasons: dict[Node, str] = {}  # Why a product or a norm stays float32.
        self._rounded: set[Node] = set()
        self._wanted: list[Node] = []
        self._choose()
        while self._wanted:
            self._round(self._wanted.pop())
        for node in flow.values:
            self._keep_narrow(node)

    def stored_type(self, node: Node) -> Any:
        return self.dtype if node in self._rounded else node.dtype

    def operand_types(self, node: Node) -> list[Any]:
        narrowed = _tensors(node) if node in self.narrow_ops else ()
        return [self.dtype if arg in narrowed else arg.dtype for arg in node.args]

    def _choose(self) -> None:
        """Finds the ops and values that are narrow whatever follows them."""
        inside_activations: set[Node] = set()
        for node in reversed(self._flow.values):  # So that the longest activation wins.
            if is_float32_product(node):
                self._choose_product(node)
            elif node.op in _NORMS_AND_MAXIMA and input_of(node).dtype == _FLOAT32:
                self._choose_kernel(node)
            elif self._is_cast(node) and node.dtype == self.dtype:
                self._run_narrow(node)
            elif self._may_round(node) and node not in inside_activations:
                activation, _, inside = next(activations(node))
                inside_activations |= inside
                is_rectifier = node.op == "max" and any(arg.scalar == 0 for arg in node.args)
                if is_rectifier or (activation and activation.name not in _SATURATING):
                    self._wanted.append(node)
                elif node.op == "add":
                    self._wanted += self._terms_to_round(node)

    def _choose_product(self, node: Node) -> None:
        if reason := why_stays_wide(node):
            self.reasons[node] = reason
        elif _can_be_retyped(node):
            self.narrow_ops.add(node)
            # A weight is cast for this op alone. So are both sides of a batched product.
            if call := node.params.get("call"):
                self._wanted += (arg for name, arg in zip(call.operands, node.args) if name != "w")
            elif node.op != "dot_general":
                self._wanted.append(node.args[0])
            elif not node.params["dimension_numbers"][1][0]:
                self._wanted += node.args

    def _choose_kernel(self, node: Node) -> None:
        if self._kinds[node] != Kind.ACTIVATION:
            self.reasons[node] = "its input is not a half-precision activation"
        elif _can_be_retyped(node):
            self._run_narrow(node)

    def _terms_to_round(self, total: Node) -> Iterable[Node]:
        """The shortcut of a residual sum, and a term that a pool or resize writes."""
        earlier, later = sorted(total.args)
        if earlier.shape == later.shape and all(self._kinds[n] for n in (earlier, later)):
            if _is_output_of_layer(earlier) or _feeds_through_a_product(earlier, later):
                yield earlier
            if _before_moves(later).op in _WEIGHTED_SUMS:
                yield later

    def _may_round(self, node: Node) -> bool:
        return node.is_float and node.dtype == _FLOAT32 and self._kinds[node] == Kind.ACTIVATION

    def _is_cast(self, node: Node) -> bool:
        is_cast = node.op == "convert_element_type"
        return is_cast and {node.dtype, node.args[0].dtype} <= {_FLOAT32, self.dtype}

    def _moves(self, node: Node) -> bool:
        return node.op in _MOVES or only_moves(node) or self._is_cast(node)

    def _run_narrow(self, node: Node) -> None:
        self.narrow_ops.add(node)
        self._wanted += _tensors(node)

    def _round(self, node: Node) -> None:
        """Stores an activation narrow, for all its readers, and so too what it is moved from."""
        if node in self._rounded or not self._may_round(node):
            return
        self._rounded.add(node)
        maker = _maker(node)
        if self._moves(maker) or (maker.op in _WEIGHTED_SUMS and _can_be_retyped(maker)):
            self._run_narrow(maker)
        elif node not in self._flow.loop_results:  # A sum over a loop's turns is rounded once.
            self._wanted += self._flow.sources.get(node, ())

    def _keep_narrow(self, node: Node) -> None:
        """What a narrow op writes, and what is only moved from narrow values, is narrow too."""
        is_narrow = lambda value: self.stored_type(value) == self.dtype
        tensors = _tensors(node) if self._moves(node) else ()
        if tensors and all(map(is_narrow, tensors)):
            self.narrow_ops.add(node)
        if node.is_float and node.dtype == _FLOAT32:
            sources = self._flow.sources.get(node)
            is_written_narrow = _maker(node) in self.narrow_ops and _is_tensor_result(node)
            if is_written_narrow or (sources and all(map(is_narrow, sources))):
                self._rounded.add(node)


def _maker(node: Node) -> Node:
    return node.args[0] if node.op == "get" else node


def _tensor_names(call: Any) -> frozenset[str]:
    return _TENSORS | getattr(call.spec, "batched", frozenset())


def _tensors(node: Node) -> list[Node]:
    """The operands whose type is that of the op."""
    if call := node.params.get("call"):
        named = operands_of(node)
        return [arg for name, arg in named if arg.is_float and name in _tensor_names(call)]
    return [arg for arg in node.args if arg.is_float]


def _is_tensor_result(node: Node) -> bool:
    call = _maker(node).params.get("call")
    return not call or array_of(call.results[node.params.get("index", 0)]) in _tensor_names(call)


def _can_be_retyped(node: Node) -> bool:
    """A fused op under a `grad` may have saved values for its backward pass, in its own layout."""
    call = node.params.get("call")
    is_bare_product = node.op in PRODUCTS and not (call and call.spec.epilogue)
    return is_bare_product or not is_derivative(node.scope)


def _before_moves(node: Node) -> Node:
    for _ in range(LONGEST_CHAIN):
        node = node.args[0] if only_moves(node) else node
    return _maker(node)


def _is_output_of_layer(node: Node) -> bool:
    """Whether it is what a product or a kernel writes, but for a scale and a bias."""
    layers = (*PRODUCTS, *_NORMS_AND_MAXIMA, *_WEIGHTED_SUMS)
    return any(_before_moves(each).op in layers for each in spine(node))


def _feeds_through_a_product(earlier: Node, later: Node) -> bool:
    between = reachable([later], lambda node: node.args if earlier < node else [])
    return earlier in between and any(_multiplies(node) for node in between if earlier < node)


def _multiplies(node: Node) -> bool:
    """Whether it is a product, or control flow with one inside."""
    jaxprs = core.jaxprs_in_params(node.params)
    inside = (eqn.primitive.name for jaxpr in jaxprs for eqn in equations(jaxpr))
    return any(op in PRODUCTS for op in (node.op, *inside))
