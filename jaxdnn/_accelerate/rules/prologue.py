"""What comes just before a convolution becomes its prologue: an element-wise function, or a norm.

The tensor between the two is then neither written nor kept for the backward pass.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax import Array

from jaxdnn._accelerate.algebra.expansion import keeps_precision, unwritten
from jaxdnn._accelerate.algebra.expressions import Builder, functions, is_elementwise
from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, View, require
from jaxdnn._accelerate.graph.rewriting import Match, Redirecting
from jaxdnn._accelerate.rules.conv_norm import joins_its_convolution
from jaxdnn._accelerate.rules.dissolving import Dissolved
from jaxdnn._accelerate.rules.moments import outgrows_the_chip, statistics_of, training_norm
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._accelerate.rules.shortcut import handing_on, has_later_readers
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.expression import Z
from jaxdnn._fusion.program import program_of
from jaxdnn._ops.sample_sum import sample_sum


def _convolution(root: Node, graph: Graph) -> tuple[Producer, View]:
    """One that is free to take a prologue, and the way to its input."""
    require(root.op == "jaxdnn_conv")
    conv = Producer(root, graph)
    require(conv.is_half_convolution and not conv.call.spec.prologue)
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


def _summed_casts(z: Node, inside: set[Node], graph: Graph) -> set[Node]:
    """The casts of z that a function shares with sums alone, which need no copy either."""
    is_sum = lambda reader: reader and reader.op == "reduce_sum"
    casts = (node for node in inside if keeps_precision(node, z.dtype) and node.args[0] is z)
    return {cast for cast in casts if all(map(is_sum, graph.readers[cast] - inside))}


def _function_of(
    z: Node, inside: set[Node], conv: Producer, view: View, taken: Collection[str]
) -> tuple[Chain, Builder]:
    """What leads from `z` to the convolution's input."""
    value, x = view.source, conv.operands["x"]
    require((z.shape, z.dtype) == (value.shape, value.dtype))
    unwritten(value, inside, _summed_casts(z, inside, conv.graph), conv.graph)
    builder = Builder(taken, x.shape[0], x.shape[-1], value.dtype)
    by_sample = conv.call.batch_ndim == 1 and conv.is_dense_convolution
    batch_axis = view.axis_of_source(0) if by_sample else None
    function = builder.function(value, z, view.axis_of_source(-1), batch_axis)
    return Chain() if function is Z else Chain.of(function), builder


def _arrays(builder: Builder, *values: Any) -> dict[str, Array]:
    return builder.arrays(dict(zip(builder.leaves.values(), values)))


def function_prologue(root: Node, graph: Graph) -> Match:
    conv, view = _convolution(root, graph)
    for z, inside in reversed([*functions(view.source)]):
        with contextlib.suppress(NoMatch):
            # XLA would compute the function along with a z that nothing else reads.
            require(not is_elementwise(z) or not graph.readers[z] <= inside)
            chain, builder = _function_of(z, inside, conv, view, conv.operands)
            require(chain)
            arrays = partial(_arrays, builder)
            return Match(_starting_with(conv, view, chain, z, [*builder.leaves], arrays), inside)
    raise NoMatch


def norm_prologue(root: Node, graph: Graph) -> Match:
    conv, view = _convolution(root, graph)
    for y, inside in [(view.source, set[Node]()), *functions(view.source)]:
        with contextlib.suppress(NoMatch):
            return _dissolved(training_norm(y, graph), inside, conv, view)
    raise NoMatch


def _sum_by(reader: Node | None, graph: Graph) -> Node:
    """Squeeze-and-excitation sums a norm's result over its pixels, perhaps in a wider type."""
    if reader and keeps_precision(reader, reader.args[0].dtype) and len(graph.readers[reader]) == 1:
        (reader,) = graph.readers[reader]
    if not reader or reader.op != "reduce_sum":
        raise NoMatch
    require(tuple(reader.params["axes"]) == tuple(range(1, len(reader.args[0].shape) - 1)))
    return reader


def _pays(norm: Producer, conv: Producer, is_alone: bool) -> bool:
    """Under a window, the prologue and its adjoint mostly cost more than the norm takes."""
    z, spec = norm.operands["x"], conv.call.spec
    if spec.is_depthwise:
        is_3x3 = [(axis.window, axis.stride) for axis in spec.axes] == [(3, 1)] * 2
        is_cheap = program_of(norm.call.spec.epilogue.whole).instructions <= 2 and is_alone
        return is_3x3 and is_cheap and outgrows_the_chip(z)
    return spec.is_pointwise and (outgrows_the_chip(z) or z.op == "concatenate")


def _dissolved(norm: Producer, inside: set[Node], conv: Producer, view: View) -> Match:
    """`inside` has the nodes of a function between the norm and the convolution, such as a gate."""
    graph, spec, y, z = norm.graph, norm.call.spec, norm.value, norm.operands["x"]
    require(y is norm.result and not spec.epilogue.batched and _pays(norm, conv, not inside))
    require(not joins_its_convolution(y, graph))
    require(view.axis_of_source(-1) == len(z.shape) - 1)
    require(
        not spec.groups
        or (conv.is_dense_convolution and conv.call.batch_ndim == 1 and view.axis_of_source(0) == 0)
    )
    readers = graph.readers[y].union(*(graph.readers[c] for c in _summed_casts(y, inside, graph)))
    sums = [_sum_by(reader, graph) for reader in readers - inside] if inside else []
    dissolved = Dissolved(norm, conv.operands)
    chain = dissolved.chain
    function, builder = _function_of(y, inside, conv, view, [*conv.operands, *chain.operands])

    def total(node: Node, z: Array, operands: dict[str, Array]) -> Array:
        return sample_sum(chain, z, operands).astype(node.dtype)

    statistics = statistics_of(norm, tracked=True)
    of_norm = dissolved.operands(statistics)
    arrays = lambda operands, *values: operands | _arrays(builder, *values)
    recipe = _starting_with(conv, view, chain + function, z, [of_norm, *builder.leaves], arrays)
    others = dissolved.other_results(statistics)
    others |= {node: Node("joined", [z, of_norm], run=partial(total, node)) for node in sums}
    return Match(recipe, {norm.node, norm.result, *inside}, others)
