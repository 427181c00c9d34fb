"""What comes just before a convolution becomes its prologue: an element-wise function, or a norm.

The tensor between the two is then neither written nor kept for the backward pass.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax import Array, lax

from jaxdnn._accelerate.algebra.expansion import unwritten
from jaxdnn._accelerate.algebra.expressions import Builder, functions, is_elementwise
from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, View, require
from jaxdnn._accelerate.graph.rewriting import Match, Redirecting
from jaxdnn._accelerate.rules.moments import statistics_of, training_norm
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._accelerate.rules.shortcut import handing_on, has_later_readers
from jaxdnn._fusion.chain import Chain, unused
from jaxdnn._fusion.expression import Z, channel, sample


def _convolution(root: Node, graph: Graph) -> tuple[Producer, View]:
    """One that is free to take a prologue, and the way to its input."""
    require(root.op == "jaxdnn_conv")
    conv = Producer(root, graph)
    require(conv.is_dense_convolution and not conv.call.spec.prologue)
    require(graph.readers[conv.operands["x"]] == {root})
    view = View(conv.operands["x"], graph)
    require(len(graph.readers[view.source]) == 1)
    return conv, view


def _starting_with(
    conv: Producer,
    view: View,
    chain: Chain,
    z: Node,
    sources: Sequence[Node],
    operands_from: Callable[..., Mapping[str, Array]],
) -> Node:
    """The recipe for the convolution of `chain(z)`. The chain's operands follow from `sources`."""
    call = replace(conv.call, spec=replace(conv.call.spec, prologue=chain))
    is_shared = has_later_readers(z, conv.node, conv.node, conv.graph)
    own = [name for name in conv.operands if name != "x"]

    def run(x: Any, *values: Any) -> Redirecting:
        operands = dict(zip(own, values), x=view.forward(x), **operands_from(*values[len(own) :]))
        out = conv.op.bind(handing_on(call) if is_shared else call, conv.op.varying_alike(operands))
        return Redirecting(out.y, {z: view.backward(out.shortcut)} if is_shared else {})

    return Node("fused", [z, *(conv.operands[name] for name in own), *sources], run=run)


def function_prologue(root: Node, graph: Graph) -> Match:
    conv, view = _convolution(root, graph)
    for z, inside in reversed([*functions(view.source)]):
        with contextlib.suppress(NoMatch):
            return _function_of(z, inside, conv, view)
    raise NoMatch


def _function_of(z: Node, inside: set[Node], conv: Producer, view: View) -> Match:
    value, graph, x = view.source, conv.graph, conv.operands["x"]
    require((z.shape, z.dtype) == (value.shape, value.dtype))
    # XLA would compute the function along with a z that nothing else reads, and never store z.
    require(not is_elementwise(z) or not graph.readers[z] <= inside)
    absorbed = unwritten(value, inside, set(), graph) | {value}
    builder = Builder(conv.operands, x.shape[0], x.shape[-1], value.dtype)
    batch_axis = view.axis_of_source(0) if conv.call.batch_ndim == 1 else None
    function = builder.function(value, z, view.axis_of_source(-1), batch_axis)
    require(function is not Z)
    arrays = lambda *values: builder.arrays(dict(zip(builder.leaves.values(), values)))
    recipe = _starting_with(conv, view, Chain.of(function), z, [*builder.leaves], arrays)
    return Match(recipe, absorbed)


def norm_prologue(root: Node, graph: Graph) -> Match:
    """The norm becomes its statistics, a little arithmetic on those, and an affine map."""
    conv, view = _convolution(root, graph)
    norm = training_norm(view.source, graph)
    spec, z = norm.call.spec, norm.operands["x"]
    require(not spec.epilogue.batched and view.axis_of_source(-1) == len(z.shape) - 1)
    require(not spec.groups or (conv.call.batch_ndim == 1 and view.axis_of_source(0) == 0))
    own = [name for name in norm.operands if name != "x"]
    chain, names = spec.epilogue.apart_from(conv.operands)
    gain, offset = (unused(name, [*conv.operands, *chain.operands]) for name in ("gain", "offset"))
    leaf = sample if spec.groups else channel

    def operands_from(statistics: tuple[Array, Array], *values: Array) -> dict[str, Array]:
        (mean, var), given = statistics, dict(zip(own, values))
        factor = lax.rsqrt(var + spec.eps) * given.get("scale", 1)
        affine = {gain: factor, offset: given.get("bias", 0) - mean * factor}
        return affine | {new: given[old] for old, new in names.items()}

    statistics = statistics_of(norm, tracked=True)
    sources = [statistics, *(norm.operands[name] for name in own)]
    affine = Chain.of(Z * leaf(gain), Z + leaf(offset))
    recipe = _starting_with(conv, view, affine + chain, z, sources, operands_from)

    def results(pair: tuple[Array, Array]) -> list[Any]:
        known = dict(zip(("mean", "var"), pair if spec.tracked else lax.stop_gradient(pair)))
        return [known.get(name) for name in norm.call.results]

    others = norm.other_results(Node("joined", [statistics], run=results))
    return Match(recipe, {norm.node, norm.result}, others)
