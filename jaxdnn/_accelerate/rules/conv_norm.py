"""A convolution that widens and its batch norm become one op, which need not form their tensor."""

import contextlib
from dataclasses import replace
from typing import Any

from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, part, require
from jaxdnn._accelerate.graph.rewriting import Match, Redirecting
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._accelerate.rules.shortcut import handing_on, shared_input
from jaxdnn._fusion.evaluation import evaluate_by_channel
from jaxdnn._fusion.peeling import as_fixed
from jaxdnn._ops.conv_norm.ops import CONV_NORM
from jaxdnn._ops.conv_norm.spec import ConvNormSpec, refusal, widens


def _check(conv: Producer, norm: Producer) -> None:
    z, spec, readers = conv.value, norm.call.spec, conv.graph.readers
    require(
        not (norm.call.implementation or conv.call.implementation), "an implementation is named"
    )
    require(
        readers[z] == {norm.node} and len(readers[conv.result]) == 1, "its input has other readers"
    )
    is_last = spec.axes == (-1,) and conv.channel_axis(z.shape) == len(z.shape) - 1
    require(is_last and conv.call.batch_ndim > 0, "it is not over the batch, for each channel")
    require("where" not in norm.operands, "it has `where`")
    require(not (conv.call.instances or norm.call.instances), "it is under a vmap")
    kinds = {step.kind for step in conv.call.spec.epilogue}
    is_removed = kinds <= {"bias"} and not (kinds and spec.axis_name)
    require(is_removed and not conv.call.spec.prologue, "the convolution has an epilogue")
    why = refusal(spec)
    require(not why, why)


def conv_norm(root: Node, graph: Graph) -> Match:
    require(root.op == "get" and root.args[0].op == "jaxdnn_batch_norm")
    norm = Producer(root, graph)
    conv = Producer(norm.operands["x"], graph)
    require(conv.op.name == "conv" and not norm.call.spec.frozen)
    require(widens(conv.call.spec, conv.result.dtype))
    try:
        _check(conv, norm)
    except NoMatch as why:
        norm.remark(f"it does not join its convolution: {why}")
        raise NoMatch from None
    own, shared = [name for name in norm.operands if name != "x"], shared_input(conv, root)

    def run(*values: Any) -> Redirecting:
        given, of_conv = dict(zip(own, values)), dict(zip(conv.operands, values[len(own) :]))
        for name in norm.call.spec.epilogue.operands:
            given[name] = conv.view.backward(given[name])
        x = of_conv["x"]
        bare = replace(conv.call, spec=conv.call.spec.bare)
        call = replace(norm.call, batch_ndim=bare.batch_ndim)
        out = CONV_NORM.bind(
            call,
            CONV_NORM.varying_alike(given | dict(x=x, w=of_conv["w"].astype(x.dtype))),
            spec=ConvNormSpec(handing_on(bare) if shared else bare, call),
            results=(*call.results, *["shortcut"] * bool(shared)),
        )
        out["y"] = conv.view.forward(out.y)
        if (
            fixed := as_fixed(conv.call.spec.epilogue)
        ) and fixed.bias:  # The norm removes it again.
            out["mean"] += evaluate_by_channel(fixed.bias, of_conv, out.mean)
        changes = {shared.source: shared.backward(out.shortcut)} if shared else {}
        return Redirecting(list(out.values()), changes)

    sources = [*(norm.operands[name] for name in own), *conv.node.args]
    whole = Node("joined", sources, run=run, origin=conv.node)
    return Match(part(whole, 0), {conv.node}, norm.other_results(whole))


def joins_its_convolution(norm: Node, graph: Graph) -> bool:
    with contextlib.suppress(NoMatch):
        return bool(conv_norm(norm, graph))
    return False
