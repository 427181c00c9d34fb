"""The third pass: a 1x1 convolution that widens becomes one op with the batch norm after it."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxdnn._accelerate.fuse import Producer
from jaxdnn._accelerate.graph import Graph, Node, part, require
from jaxdnn._accelerate.rewriting import Match, Pass
from jaxdnn._ops.conv.kernels import CONV
from jaxdnn._ops.conv.products import VECTOR
from jaxdnn._ops.norm import folded

# Folding costs a dozen small kernels, and products that grow as the square of the narrow side.
FEWEST_ELEMENTS = 12_000_000
_MOST_INPUTS = 256
_LEAST_WIDENING = 3


def _gains(conv: Producer) -> bool:
    spec = conv.call.spec
    return (
        conv.result.dtype == jnp.bfloat16
        and conv.result.size >= FEWEST_ELEMENTS
        and spec.inputs <= min(_MOST_INPUTS, spec.outputs // _LEAST_WIDENING)
        and spec.outputs < 2**15
        and spec.inputs % VECTOR == spec.outputs % VECTOR == 0
    )


def _fold(root: Node, graph: Graph) -> Match:
    require(root.op == "get" and root.args[0].op == "jaxdnn_batch_norm")
    norm = Producer(root, graph)
    call, operands, spec, z = norm.call, norm.operands, norm.call.spec, norm.operands["x"]
    require(not spec.frozen and spec.axes == (-1,) and spec.activation.name in folded.ACTIVATIONS)
    conv = Producer(z, graph)
    require(conv.kernel is CONV["y"] and conv.call.spec.is_pointwise and _gains(conv))
    require(not (call.implementation or conv.call.implementation))
    require(graph.readers[z] == {norm.node} and len(graph.readers[conv.result]) == 1)
    require(conv.channel_axis(z.shape) == len(z.shape) - 1 and "where" not in operands)
    require(not conv.call.spec.activation and "residual" not in conv.operands)
    require(not ("bias" in conv.operands and spec.axis_name) and conv.call.batch_ndim > 0)
    own = [name for name in operands if name != "x"]

    def run(*values: Any) -> list[Any]:
        given, of_conv = dict(zip(own, values)), dict(zip(conv.operands, values[len(own) :]))
        if "residual" in given:
            given["residual"] = conv.view.backward(given["residual"])
        given |= dict(x=of_conv["x"], w=of_conv["w"].reshape(-1, z.shape[-1]))
        masked = replace(spec, masked=bool(spec.activation))
        out = folded.FOLDED.bind(call, folded.FOLDED.varying_alike(given), spec=masked)
        out["y"] = conv.view.forward(out.y)
        if "bias" in of_conv:  # The norm removes it again.
            out["mean"] += of_conv["bias"]
        return list(out.values())

    whole = Node("folded", [*(operands[name] for name in own), *conv.node.args], run=run)
    # What read the convolution's copy of x reads x itself.
    copies = graph.readers[conv.node] - {conv.result} if "copy" in conv.call.results else ()
    x = Node("same", [conv.operands["x"]], run=lambda x: x)
    return Match(part(whole, 0), extras=norm.other_results(whole) | {r: x for r in copies if r})


FOLD = Pass([_fold])
