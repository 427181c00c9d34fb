"""`f(op * scale + bias + residual)` becomes one call, for any element-wise function `f`.

That may read one more tensor, as a gate does, or a residual after the activation. And it may give
a float32 residual stream, beside the half-precision copy that the next layer reads.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdnn._accelerate.algebra import polynomial as poly
from jaxdnn._accelerate.algebra.expansion import Expansion, keeps_precision, spine, unwritten
from jaxdnn._accelerate.algebra.expressions import (
    Builder,
    functions_of_several,
    is_elementwise,
    sample_axes,
)
from jaxdnn._accelerate.algebra.places import place_of
from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, View, part, require, varying_axes
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.graph.templates import activations
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._fusion.chain import Chain, Step, unused
from jaxdnn._fusion.evaluation import hoist
from jaxdnn._fusion.expression import WIDE, Expression, Z, tensor
from jaxdnn._fusion.peeling import as_fixed, has_arithmetic_by_channel
from jaxdnn._ops.arguments import like, wide_type

_STREAM = "stream" + WIDE


class _Ending(NamedTuple):
    """One way to see a value as `f(z)`."""

    z: Node
    inside: set[Node]
    named: Chain | None  # A named activation or nothing, and `None` for any other function.
    other: Node | None = None  # A second tensor that it reads.

    def describe(self) -> str:
        return "the function" if self.named is None else str(self.named or "the arithmetic")


def _endings(root: Node) -> Iterator[_Ending]:
    for activation, z, inside in activations(root):
        yield _Ending(z, inside, activation.chain)
    # A kernel too computes in the wide type, and rounds at the end.
    if root.op == "convert_element_type" and root.args[0].dtype == wide_type(root.dtype):
        for activation, z, inside in activations(root.args[0]):
            yield _Ending(z, inside | {root}, activation.chain)
    found = [*functions_of_several(root)]
    yield from (_Ending(z, inside, None) for z, others, inside in found if not others)
    yield from (
        _Ending(z, inside, None, *others) for z, others, inside in found if len(others) == 1
    )


def _readings(root: Node, graph: Graph) -> Iterator[tuple[_Ending, Node, Node | None, Producer]]:
    """Each way to see `root` as `f(y + residual)`, where y may be affine in an op's result."""
    for ending in _endings(root):
        z = ending.z
        splits: list[Any] = [(z, None)]
        if z.op == "add" and z.args[0].shape == z.args[1].shape and z.args[0] is not z.args[1]:
            # The later term first: the earlier one is then there already.
            splits += [sorted(z.args, reverse=True), sorted(z.args)]
        for y, residual in splits:
            for x in spine(y):
                try:
                    yield ending, y, residual, Producer(x, graph)
                except NoMatch:
                    continue


def _as_stored(value: Node, dtype: Any) -> Node:
    """A kernel reads a tensor in the type that it writes, and widens it itself."""
    is_widened = keeps_precision(value, dtype) and value.args[0].dtype == dtype
    return value.args[0] if is_widened else value


def _narrow_copies(root: Node, producer: Producer) -> list[Node]:
    """If `root` is a wide stream that a convolution can write: its casts to that op's type."""
    dtype = producer.result.dtype
    if not (producer.is_dense_convolution and root.dtype == wide_type(dtype)):
        return []
    readers = filter(None, producer.graph.readers[root])
    return [r for r in readers if r.op == "convert_element_type" and r.dtype == dtype]


def _in_steps(function: Expression) -> Chain:
    """A last sum with a tensor is a step of its own, which more kernels know."""
    for first, second in (function.args, function.args[::-1]) * (function.op == "add"):
        if second.op == "tensor" and first is not Z and not Step(first).reads("tensor"):
            return Chain.of(first, Z + second)
    return Chain.of(function)


def epilogue(root: Node, graph: Graph) -> Match:
    require(root.size in graph.kernel_sizes)
    refusals = []
    for ending, y, residual, producer in _readings(root, graph):
        try:
            return _fused(root, producer, y, residual, ending)
        except NoMatch as why:
            if str(why):
                refusals.append((producer, f"{ending.describe()} after it is not fused: {why}"))
    for producer, reason in reversed(refusals):
        producer.remark(reason)
    raise NoMatch


def _axes(producer: Producer, shape: tuple[int, ...]) -> tuple[int, int | None]:
    """The channels, and the batch if the epilogue may vary along that."""
    by_sample = producer.is_dense_convolution
    return producer.channel_axis(shape), producer.batch_axis(shape) if by_sample else None


def _affine(e: Expansion, producer: Producer, builder: Builder) -> Chain:
    scale, bias = poly.coefficient(e.polynomial, e.atom), poly.coefficient(e.polynomial)
    require(poly.same(e.polynomial, poly.add(poly.mul(poly.of(e.atom), scale), bias)))
    shape, by_sample = e.y.shape, []
    if places := {atom.place for p in (scale, bias) for product in p for atom in product} - {()}:
        axes = _axes(producer, shape)
        by_sample = [place_of(shape, each) for each in sample_axes(shape, *axes)]
        fits = places <= {place_of(shape, axes[:1]), *by_sample}
        require(fits, "it reads values that vary by more than the channel")
    scaled = [Z * builder.polynomial(scale, by_sample)] if poly.number(scale) != 1 else []
    return Chain.of(*scaled, *([Z + builder.polynomial(bias, by_sample)] if bias else []))


def _is_written(root: Node, graph: Graph) -> bool:
    """XLA would compute a value inside an element-wise reader or a sum, and never store it."""
    merges = lambda reader: reader and (is_elementwise(reader) or reader.op.startswith("reduce_s"))
    return not all(map(merges, graph.readers[root]))


def _fused(
    root: Node, producer: Producer, y: Node, residual: Node | None, ending: _Ending
) -> Match:
    graph, view, spec = producer.graph, producer.view, producer.call.spec
    require(root is not producer.value)
    shape, e = producer.result.shape, Expansion(y, producer.value)
    builder = Builder(producer.operands, shape[0], shape[-1], root.dtype)
    copies = _narrow_copies(root, producer)
    dtype = producer.result.dtype if copies else root.dtype
    tensors: dict[str, Node] = {}

    def read(value: Node) -> Expression:
        value = _as_stored(value, dtype)
        require(value.dtype in (dtype, root.dtype), "its residual has another type")
        name = unused("residual" + WIDE * (value.dtype != dtype), [*producer.operands, *tensors])
        tensors[name] = value
        return tensor(name)

    more = _affine(e, producer, builder)
    require(root.shape == y.shape and (more or residual or ending.inside))
    uncast = {} if dtype == producer.result.dtype else _narrow_input(producer, dtype)
    require(not producer.call.instances, "the op is under a vmap over more than its batch")
    fixed = as_fixed(spec.epilogue + Chain(tuple(step for step in more if not step.is_by_sample)))
    require(fixed and not fixed.activation, f"the op ends with {spec.epilogue} already")
    inside = e.made_from_x() | ending.inside | {ending.z, *view.steps, producer.result}
    absorbed = unwritten(root, inside, set(), graph)
    more += Chain.of(Z + read(residual)) if residual else Chain()
    if ending.named is None:
        require(copies or _is_written(root, graph), "XLA merges it into the op that reads it")
        is_transposed = any(step.op == "transpose" for step in view.steps)
        require(not (ending.other and is_transposed), "its other tensor has another layout")
        others = {ending.other: read(ending.other)} if ending.other else {}
        more += _in_steps(builder.function(root, ending.z, *_axes(producer, root.shape), others))
    else:
        more += ending.named
    require(inside.isdisjoint(tensors.values()) and all(step.value is not Z for step in more))
    require(not copies or (tensors and len(producer.call.results) == 1))
    stream = [_STREAM] * bool(copies and graph.readers[root] - {*copies})
    more += Chain.emit(_STREAM) if stream else Chain()
    refusal = spec.refusal(spec.epilogue + more)
    require(not refusal, refusal)
    # All of a call's results vary alike under `shard_map`, so its others must do so already.
    alike = len(producer.call.results) == 1 or varying_axes(root) == varying_axes(producer.result)
    require(alike, "it varies over more of the mesh than the op's statistics")

    sources = producer.operands | {name: node for node, name in builder.leaves.items()}
    sources |= tensors
    if has_arithmetic_by_channel(more):
        # One kernel can then do all of a small layer.
        uncast |= _before_its_cast(producer, "w", jnp.float32)
    sources |= {name: cast.source.args[0] for name, cast in uncast.items()}

    def run(*values: Any) -> list[Any]:
        call, chain, operands = producer.call, more, dict(zip(sources, values))
        is_constant = not any(
            isinstance(operands[n], jax.core.Tracer) for n in builder.leaves.values()
        )
        operands |= builder.arrays(operands)
        if is_constant:  # XLA does that arithmetic once, while it compiles.
            chain, operands = hoist(chain, operands, like(shape[-1:], wide_type(root.dtype)))
        operands |= {name: cast.forward(operands[name]) for name, cast in uncast.items()}
        for name in tensors:
            operands[name] = view.backward(jnp.reshape(operands[name], producer.value.shape))
        fused = replace(spec, epilogue=spec.epilogue + chain)
        results = (*call.results, *stream)
        out = producer.op.bind(
            call, producer.op.varying_alike(operands), spec=fused, results=results
        )
        as_root = lambda array: view.forward(array).reshape(root.shape)
        return [as_root(v) if n in (results[0], _STREAM) else v for n, v in out.items()]

    whole = Node("fused", sources.values(), run=run, origin=producer.node)
    if copies:
        widened = Node("widened", [whole], run=lambda results: results[-1].astype(root.dtype))
        return Match(widened, absorbed, {copy: part(whole, 0) for copy in copies})
    return Match(part(whole, 0), absorbed, producer.other_results(whole))


def _before_its_cast(producer: Producer, name: str, dtype: Any) -> dict[str, View]:
    """The way to an operand from its cast, if that is from `dtype`."""
    if name not in producer.operands:
        return {}
    view = View(producer.operands[name], producer.graph)
    return {name: view} if view.is_cast_from(dtype) else {}


def _narrow_input(producer: Producer, dtype: Any) -> dict[str, View]:
    """A norm computes in the wide type anyway, so it takes in a cast to that and one back."""
    has_one_tensor = "w" not in producer.operands and not producer.call.spec.epilogue.batched
    require(has_one_tensor and producer.result.dtype == wide_type(dtype))
    uncast = _before_its_cast(producer, "x", dtype)
    require(uncast)
    return uncast
