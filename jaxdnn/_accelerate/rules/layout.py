"""A channels-first network changes its layout once at each end.

The first pass leaves a transposition on each side of every op. This one moves each through the
plain JAX that follows it, until it meets the next op's and cancels. Later passes then see the
network's channels-last twin.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxdnn._accelerate.algebra.expressions import compact
from jaxdnn._accelerate.graph.control_flow import bind_as_written
from jaxdnn._accelerate.graph.nodes import (
    Graph,
    Node,
    NoMatch,
    equations,
    only_moves,
    require,
    varying_axes,
)
from jaxdnn._accelerate.graph.rewriting import Matches, Pass
from jaxdnn._accelerate.graph.templates import activations
from jaxdnn._fusion.operations import PRIMITIVES

_ELEMENTWISE = {
    *PRIMITIVES,
    *("lt", "le", "select_n", "clamp", "pow", "integer_pow", "square", "logistic", "tanh"),
    *("convert_element_type", "copy", "pvary", "stop_gradient"),
}
# The parameters that have an entry for each axis.
_BY_AXIS = {"pad": ["padding_config"], "slice": ["start_indices", "limit_indices", "strides"]}
_WITH_CUSTOM_DERIVATIVES = {"relu": jax.nn.relu, "clipped_relu(6)": jax.nn.relu6}


class _Moved(NamedTuple):
    """A value whose channels are on `axis`. The recipe gives it with those last."""

    recipe: Node
    axis: int


def _to_last(entries: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*entries[:axis], *entries[axis + 1 :], entries[axis])


def _new_place(old: int, axis: int, ndim: int) -> int:
    return _to_last(range(ndim), axis).index(old)


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _is_an_ops_image(node: Node) -> bool:
    if node.op == "squeeze":
        node = node.args[0]
    if node.op == "get":
        node = node.args[0]
    if not node.op.startswith("jaxdnn_"):
        return False
    spec = node.params["call"].spec
    # A plain weight gradient has such a window. The optimizer after it must keep its layout.
    if node.op == "jaxdnn_conv" and any(axis.window > axis.out for axis in spec.axes):
        return False
    # An op that was itself asked for channels first has planned with its transpositions.
    return not getattr(spec, "channels_first", False)


def _moved_operand(arg: Node, axis: int) -> tuple[Node, Callable[[Any], Any]]:
    """For a value that was not moved: what to read, and how to put its channels last."""
    if not arg.shape:
        return arg, lambda scalar: scalar
    source, varying = compact(arg)
    is_in_order = axis not in varying or axis == varying[-1]
    if not is_in_order or varying != sorted(varying) or any(arg.aval.sharding.spec):
        return arg, lambda array: jnp.moveaxis(array, axis, -1)

    def spread(array: Any) -> Array:
        """The rules see through a broadcast, and not through a transposition."""
        sizes = [size if a in varying else 1 for a, size in enumerate(arg.shape)]
        array = jnp.reshape(array, _to_last(sizes, axis)) if varying else jnp.reshape(array, ())
        array = jnp.broadcast_to(array, _to_last(arg.shape, axis))
        missing = varying_axes(arg) - varying_axes(source)
        return lax.pcast(array, tuple(missing), to="varying") if missing else array

    return source, spread


def _operation(node: Node, axis: int) -> Callable[..., Any]:
    """The node's op, for operands that have their channels last."""
    op, params, ndim = node.op, node.params, len(node.args[0].shape)
    if op == "custom_jvp_call":
        activation, z, _ = next(activations(node))
        require(node.args == [z] and str(activation.chain) in _WITH_CUSTOM_DERIVATIVES)
        return _WITH_CUSTOM_DERIVATIVES[str(activation.chain)]
    require(params.get("sharding") is None and params.get("out_sharding") is None)
    changes: dict[str, Any] = {}
    if op == "concatenate":
        changes["dimension"] = _new_place(params["dimension"], axis, ndim)
    elif op == "reduce_sum":
        require(set(params["axes"]) - set(range(axis)) == set(range(axis + 1, ndim)))
        changes["axes"] = tuple(sorted(_new_place(a, axis, ndim) for a in params["axes"]))
    elif op in _BY_AXIS:
        changes = {name: _to_last(params[name], axis) for name in _BY_AXIS[op] if params[name]}
    else:
        require(op in _ELEMENTWISE)
    return lambda *operands: bind_as_written(node.eqn, operands, **changes)


def _computed(node: Node, moved: dict[Node, _Moved]) -> _Moved:
    """An op that reads a moved value runs on moved values."""
    axis = next(moved[arg].axis for arg in node.args if arg in moved)
    operation = _operation(node, axis)

    def operand(arg: Node) -> tuple[Node, Callable[[Any], Any]]:
        if arg not in moved or moved[arg].axis != axis:
            return _moved_operand(arg, axis)
        return moved[arg].recipe, lambda array: array.reshape(_to_last(arg.shape, axis))

    sources, moves = zip(*map(operand, node.args))
    run = lambda *values: operation(*(move(value) for move, value in zip(moves, values)))
    recipe = Node("moved", sources, run=run, origin=node)
    return _Moved(recipe, len(node.shape) - 1 if node.op == "reduce_sum" else axis)


def _viewed(node: Node, source: _Moved) -> _Moved:
    """A transposition that moves just the channels, or a reshape that only has other unit axes."""
    old, new, axis = node.args[0].shape, node.shape, source.axis
    if node.op == "transpose":
        order = node.params["permutation"]
        require(_to_last(order, order.index(axis)) == _to_last(range(len(old)), axis))
        return source._replace(axis=order.index(axis))
    before, after = _long_axes(old), _long_axes(new)
    require(axis in before and [old[a] for a in before] == [new[a] for a in after])
    return source._replace(axis=after[before.index(axis)])


def _restored(node: Node, value: _Moved) -> Node:
    def run(array: Array) -> Array:
        return jnp.moveaxis(array.reshape(_to_last(node.shape, value.axis)), -1, value.axis)

    return Node("moved", [value.recipe], run=run)


class _Layout(Pass):
    def has_work(self, jaxpr: Any) -> bool:
        eqns = list(equations(jaxpr))
        of_kernels = {v for eqn in eqns if "call" in eqn.params for v in eqn.outvars}
        transposed = (eqn.invars[0] for eqn in eqns if eqn.primitive.name == "transpose")
        return any(isinstance(v, core.Var) and v in of_kernels for v in transposed)

    def match(self, graph: Graph) -> Matches:
        moved: dict[Node, _Moved] = {}
        plan: dict[Node, Node] = {}
        for node in sorted(graph.live):
            with contextlib.suppress(NoMatch):
                require(node.eqn and node.args and node.shape and isinstance(node.size, int))
                first = node.args[0]
                if node.op == "transpose" and _is_an_ops_image(first):
                    value = _viewed(node, _Moved(first, len(node.shape) - 1))
                elif first in moved and only_moves(node):
                    value = _viewed(node, moved[first])
                else:
                    require(any(arg in moved for arg in node.args))
                    value = _computed(node, moved)
                plan[node] = _restored(node, value)
                if value.axis < len(node.shape) - 1:
                    moved[node] = value
        return Matches(plan, {}, {})


LAYOUT = _Layout(())
