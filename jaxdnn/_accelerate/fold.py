"""The third pass: neighbouring ops become one, so that the tensor between them is never formed."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxdnn._accelerate.fuse import Producer
from jaxdnn._accelerate.graph import Graph, Node, part, require
from jaxdnn._accelerate.rewriting import Match, Pass
from jaxdnn._core.call import Call
from jaxdnn._core.kernel import KERNELS
from jaxdnn._ops.conv import patches
from jaxdnn._ops.conv.kernels import CONV
from jaxdnn._ops.conv.products import VECTOR
from jaxdnn._ops.norm import folded
from jaxdnn._ops.pool.resize_concat import RESIZE_CONCAT, ResizeConcatSpec

# Folding costs a dozen small kernels, and products that grow as the square of the narrow side.
FEWEST_ELEMENTS = 24_000_000
_MOST_INPUTS = 256
_LEAST_WIDENING = 3
_WIDEST_PATCH = 32


def _gains(conv: Producer) -> bool:
    spec = conv.call.spec
    if spec.is_pointwise:
        narrow = spec.inputs <= min(_MOST_INPUTS, spec.outputs // _LEAST_WIDENING)
    else:  # Such a first layer has no data gradient to pay for.
        narrow = spec.groups == 1 and patches.width(spec) <= min(_WIDEST_PATCH, spec.outputs)
    return (
        conv.result.dtype == jnp.bfloat16
        and conv.result.size >= FEWEST_ELEMENTS
        and narrow
        and spec.outputs < 2**15
        and spec.outputs % VECTOR == 0
    )


def _as_product(call: Call, x: Any, w: Any) -> dict[str, Any]:
    w = w.reshape(-1, w.shape[-1])
    if not call.spec.is_pointwise or len(w) % VECTOR:
        x = patches.PATCHES.bind(call, dict(x=x), results=("y",)).y
    return dict(x=x, w=jnp.pad(w, [(0, x.shape[-1] - len(w)), (0, 0)]))


def _fold(root: Node, graph: Graph) -> Match:
    """A convolution that widens, and its batch norm."""
    require(root.op == "get" and root.args[0].op == "jaxdnn_batch_norm")
    norm = Producer(root, graph)
    call, operands, spec, z = norm.call, norm.operands, norm.call.spec, norm.operands["x"]
    require(not spec.frozen and spec.axes == (-1,) and spec.activation.name in folded.ACTIVATIONS)
    conv = Producer(z, graph)
    require(conv.kernel is CONV["y"] and _gains(conv))
    require(not (call.implementation or conv.call.implementation))
    require(graph.readers[z] == {norm.node} and len(graph.readers[conv.result]) == 1)
    require(conv.channel_axis(z.shape) == len(z.shape) - 1 and "where" not in operands)
    require(not conv.call.spec.activation and conv.operands.keys() <= {"x", "w", "bias"})
    require(not ("bias" in conv.operands and spec.axis_name) and conv.call.batch_ndim > 0)
    own = [name for name in operands if name != "x"]

    def run(*values: Any) -> list[Any]:
        given, of_conv = dict(zip(own, values)), dict(zip(conv.operands, values[len(own) :]))
        if "residual" in given:
            given["residual"] = conv.view.backward(given["residual"])
        given |= _as_product(conv.call, of_conv["x"], of_conv["w"])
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


def _join(root: Node, graph: Graph) -> Match:
    """A resize, and its concatenation with another array along the channels."""
    require(root.op == "concatenate" and len(root.args) == len(set(root.args)) == 2)
    found = [a for a in root.args if a.op == "jaxdnn_resize" and graph.readers[a] == {root}]
    require(found and root.params["dimension"] == len(root.shape) - 1)
    resized, (skip,) = found[-1], set(root.args) - {found[-1]}
    call, widths = resized.params["call"], (resized.shape[-1], skip.shape[-1])
    require(len(call.spec.maps) > 1 and not (call.implementation or call.groups))
    require(all(n and n * root.dtype.itemsize % 16 == 0 for n in widths))
    first = root.args.index(resized) * skip.shape[-1]
    spec = ResizeConcatSpec(call.spec.maps, False, range(first, first + widths[0]))

    def run(x: Any, skip: Any) -> Any:
        return RESIZE_CONCAT.bind(
            call, RESIZE_CONCAT.varying_alike(dict(x=x, skip=skip)), spec=spec
        ).y

    return Match(Node("joined", [*resized.args, skip], run=run))


def _pool_beside_a_skip(root: Node, graph: Graph) -> Match:
    """A max pool's gradient, and its sum with that of its input's other readers."""
    require(root.op == "jaxdnn_max_pool" and len(graph.readers[root.args[0]]) > 1)
    kernel, call = KERNELS[root.eqn.primitive], root.params["call"]
    spec = replace(call.spec, shares_input=True)
    return Match(Node("marked", root.args, run=lambda x: kernel.bind(call, dict(x=x), spec=spec).y))


FOLD = Pass([_fold, _join, _pool_beside_a_skip])
