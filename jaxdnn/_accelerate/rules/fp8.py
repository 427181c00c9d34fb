"""Under `dtype=jnp.float8_e4m3fn`, marks the passes of convolutions that gain by FP8 operands.

This depends on shapes alone, so a CPU rounds just what an H100 does.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params

from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, equations, part, require
from jaxdnn._accelerate.graph.rewriting import Matches, Pass
from jaxdnn._accelerate.narrowing.kinds import PRODUCTS, input_of
from jaxdnn._core import sections
from jaxdnn._core.call import Call
from jaxdnn._core.device import CARDS
from jaxdnn._core.op import OPS
from jaxdnn._fusion import fp8
from jaxdnn._ops.conv.kernel import LAUNCH_MICROSECONDS
from jaxdnn._ops.conv.spec import GIVEN_BYTES, GIVEN_SCALE, SOURCES, Problem
from jaxdnn._ops.norm.definition import FP8_GAIN, Y_IN_FP8

_CARD = CARDS["H100"]
_SHARE_OF_TIME = 0.6  # That FP8's products take, against those of half precision.
_WEIGHT_MICROSECONDS = 5  # For the launch that scales and rounds a weight.
_MEASURING_BYTES = 5  # For an element that XLA reads twice, and writes.
_DEPTH = 32  # Of one product.
_DEVIATIONS = 64  # A norm's result saturates at so many.
_RESULTS = {"jaxdnn_conv": "y", "jaxdnn_conv_transpose": "x"}


def _gains(problem: Problem, is_given: bool) -> bool:
    source = problem.shape(SOURCES[problem.result])
    measuring = _CARD.copying(_MEASURING_BYTES * math.prod(source)) + 2 * LAUNCH_MICROSECONDS
    measuring *= not is_given
    in_fp8 = max(_SHARE_OF_TIME * problem.multiplying(_CARD), problem.copying(_CARD))
    return in_fp8 + measuring + _WEIGHT_MICROSECONDS < problem.floor(_CARD)


def _writing_norm(conv: Node, source: Node, graph: Graph) -> Node | None:
    """The norm that gives the source to nothing else, if its parameters bound that."""
    norm = source.args[0] if source.op == "get" and source.params["index"] == 0 else source
    if norm.op not in ("jaxdnn_batch_norm", "jaxdnn_group_norm"):
        return None
    call, prologue = norm.params["call"], conv.params["call"].spec.prologue
    is_bounded = [step.kind for step in call.spec.epilogue] in ([], ["activation"])
    is_special = call.spec.frozen or call.implementation or call.instances
    is_plain = call.spec.axes == (-1,) and not is_special
    is_only = graph.readers[source] == {conv} and conv.args.count(source) == 1 and not prologue
    return norm if is_bounded and is_plain and is_only and call.results[0] == "y" else None


def _bind(node: Node, call: Call, values: Any, **more: Array) -> list[Any]:
    """The op's results as its primitive lists them, with more operands."""
    op, operands = OPS[node.eqn.primitive], sections.grouped(zip(call.operands, values))
    varying = op.varying_alike(dict(more, like=values[0]))
    out = op.bind(sections.by_array(call), operands | {name: varying[name] for name in more})
    return [*sections.flat(out).values()]


def _normalise(norm: Node, *values: Array) -> tuple[list[Any], Array]:
    """Its results, the last of them in FP8, and that one's scale."""
    call = norm.params["call"]
    given = dict(zip(call.operands, values))
    spread, centre = given.get("scale", jnp.ones(())), given.get("bias", jnp.zeros(()))
    bound = _DEVIATIONS * abs(spread) + abs(centre)
    scale = fp8.scale_for(jnp.maximum(bound, 1).astype(jnp.float32), range(bound.ndim)).reshape(())
    gain = jnp.broadcast_to(1 / scale, norm.eqn.outvars[0].aval.shape[-1:])
    own = replace(call, spec=call.spec.writing_fp8(), results=(*call.results, Y_IN_FP8))
    return _bind(norm, own, values, **{FP8_GAIN: gain}), scale


def _passes_that_gain(call: Call, result: str, source: Node, is_given: bool) -> str:
    """They are named by their results. The data gradient only follows the forward pass."""
    spec, batch = call.spec, math.prod(source.shape[: call.batch_ndim])
    require(not call.implementation, "it names an implementation")
    require(not call.instances, "it is under a vmap over more than its batch")
    require(spec.groups == 1, "it has groups")
    is_aligned = spec.inputs % _DEPTH == spec.outputs % _DEPTH == 0
    require(is_aligned, f"its channels are no multiple of {_DEPTH}")
    require(isinstance(batch, int), "its size is symbolic")
    forward = Problem(result, spec.bare, batch, source.dtype)
    backward = forward._replace(result=SOURCES[result])
    require(_gains(forward, is_given), "it is too small, or bound by memory")
    return result + backward.result * _gains(backward, False)


def _convolve(conv: Node, call: Call, *values: Any, **more: Array) -> Any:
    results = _bind(conv, call, values, **more)
    return results if len(results) > 1 else results[0]


def _convolve_after_norm(conv: Node, *values: Any) -> Any:
    """The last value is what `_normalise` gives."""
    *operands, (of_norm, scale) = values
    given = {GIVEN_BYTES: of_norm[-1], GIVEN_SCALE: scale}
    return _convolve(conv, conv.params["call"], *operands, **given)


def _marked(conv: Node, graph: Graph) -> Node:
    """Its weight is rounded from float32, if it is stored so."""
    call, source = conv.params["call"], input_of(conv)
    is_given = bool(_writing_norm(conv, source, graph))
    passes = _passes_that_gain(call, _RESULTS[conv.op], source, is_given)
    call = replace(call, spec=replace(call.spec, fp8_passes=passes))
    is_cast = lambda arg: arg.op == "convert_element_type" and arg.args[0].dtype == jnp.float32
    args = [a.args[0] if n == "w" and is_cast(a) else a for n, a in zip(call.operands, conv.args)]
    return Node("marked", args, run=partial(_convolve, conv, call))


def _multiplies(node: Node) -> bool:
    inner = (eqn for body in jaxprs_in_params(node.params) for eqn in equations(body))
    return any(op.startswith(PRODUCTS) for op in (node.op, *(e.primitive.name for e in inner)))


class _Marking(Pass):
    def match(self, graph: Graph) -> Matches:
        products, plan = [*filter(_multiplies, sorted(graph.live))], dict[Node, Node]()
        ends = [] if graph.has_arguments else products[:1] + products[-1:]
        for node in products:
            if node.op in _RESULTS and node.eqn.outvars[0].aval.dtype == jnp.bfloat16:
                try:
                    require(node not in ends, "it is the first or the last layer")
                    plan[node] = _marked(node, graph)
                except NoMatch as why:
                    earlier = [text for _, text in node.params["call"].notes]
                    graph.remarks[node] = "; ".join([*earlier, f"it stays bfloat16, because {why}"])
        return Matches(plan, {}, {})


def _is_marked(op: str, params: dict[str, Any]) -> bool:
    return op in _RESULTS and bool(params["call"].spec.fp8_passes)


class _WrittenByNorms(Pass):
    """The norm before a marked convolution writes its result in FP8 too."""

    def match(self, graph: Graph) -> Matches:
        plan = dict[Node, Node]()
        for conv in (node for node in sorted(graph.live) if _is_marked(node.op, node.params)):
            if norm := _writing_norm(conv, source := input_of(conv), graph):
                first = Node("joined", norm.args, run=partial(_normalise, norm), origin=norm)
                of_norm = Node("joined", [first], run=lambda pair: pair[0][:-1])
                convolve = partial(_convolve_after_norm, conv)
                plan[conv] = Node("marked", [*conv.args, first], run=convolve)
                plan[norm] = part(of_norm, 0) if norm is source else of_norm
        return Matches(plan, {}, {})


MARK_FP8 = _Marking(())
WRITE_FP8 = _WrittenByNorms((), works_on=lambda eqn: _is_marked(eqn.primitive.name, eqn.params))
