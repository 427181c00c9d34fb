"""The second pass: `activation(op * scale + bias + residual)` becomes one call of a jaxdnn op."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdnn._accelerate import polynomial as poly
from jaxdnn._accelerate.expansion import Expansion, spine, unwritten
from jaxdnn._accelerate.frozen import frozen_norm
from jaxdnn._accelerate.graph import Graph, Node, NoMatch, View, part, require, varying_axes
from jaxdnn._accelerate.rewriting import Match, Pass, Redirecting
from jaxdnn._accelerate.templates import activations
from jaxdnn._core.kernel import KERNELS
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.conv.kernels import CONV
from jaxdnn._ops.conv.spec import ConvSpec
from jaxdnn._ops.norm.definition import NormSpec, takes_mask

_FUSING = ("conv", "conv_transpose", "dense", "batch_norm", "group_norm", "layer_norm")


def _chain(root: Node, graph: Graph) -> Match:
    require(root.size in graph.kernel_sizes)
    for activation, z, outer in activations(root):
        splits: list[Any] = [(z, None)]
        if z.op == "add" and z.args[0].shape == z.args[1].shape and z.args[0] is not z.args[1]:
            # The later term first: the earlier one is then there already.
            splits += [sorted(z.args, reverse=True), sorted(z.args)]
        for y, residual in splits:
            for x in spine(y):
                try:
                    return _fused(root, Producer(x, graph), y, activation, residual, outer | {z})
                except NoMatch:
                    continue
    raise NoMatch


class Producer:
    """The call of a jaxdnn op whose main result, perhaps transposed, is `value`."""

    def __init__(self, value: Node, graph: Graph) -> None:
        self.value, self.graph, self.view = value, graph, View(value, graph)
        self.result = node = self.view.source
        if node.op == "get" and node.params["index"] == 0:
            node = node.args[0]
        require(node.eqn and node.eqn.primitive in KERNELS)
        self.node, self.kernel, self.call = node, KERNELS[node.eqn.primitive], node.params["call"]
        require(self.kernel.name in _FUSING and self.call.results[0] in ("x", "y"))
        require(not self.call.groups)
        self.operands = dict(zip(self.call.operands, node.args))

    def other_results(self, whole: Node) -> dict[Node, Node]:
        """Recipes that take the call's other results from `whole`."""
        readers = self.graph.readers[self.node] if len(self.call.results) > 1 else set()
        return {r: part(whole, r.params["index"]) for r in readers if r and r is not self.result}

    def channel_axis(self, shape: tuple[int, ...]) -> int:
        """Which axis of `value`, reshaped to `shape`, is the last of the op's result."""
        size, stride = self.result.shape[-1], 1
        for step in reversed(self.view.steps):
            if order := step.params.get("permutation"):
                at = _axis_with(step.args[0].shape, size, stride)
                stride = int(np.prod(step.shape[order.index(at) + 1 :]))
        return _axis_with(shape, size, stride)


def _axis_with(shape: tuple[int, ...], size: int, stride: int) -> int:
    axes = [a for a, n in enumerate(shape) if n == size and np.prod(shape[a + 1 :]) == stride]
    require(axes)
    return axes[-1]


class _Absorber(NamedTuple):
    """Takes `op * scale + bias` into a call."""

    leaves: list[Node]
    absorb: Callable[..., None]  # Changes the call's operands, given the values of the leaves.
    options: dict[str, Any]  # For its spec.


def _absorber(
    producer: Producer, scale: poly.Polynomial, bias: poly.Polynomial, y: Node
) -> _Absorber:
    leaves, evaluate = poly.scale_and_bias(scale, bias, y.shape, [producer.channel_axis(y.shape)])
    try:
        return _frozen_absorber(producer, scale, bias)
    except NoMatch:

        def absorb(operands: dict[str, Any], *values: Any) -> None:
            _scale_and_shift(operands, *evaluate(producer.result.dtype, *values))

        return _Absorber(leaves, absorb, {})


def _frozen_absorber(
    producer: Producer, scale: poly.Polynomial, bias: poly.Polynomial
) -> _Absorber:
    """A frozen norm stays whole, and w stays in float32, so that one kernel can read them all."""
    require(producer.kernel is CONV["y"] and producer.result.dtype.itemsize == 2)
    found, eps = frozen_norm(scale, bias, producer.result.shape[-1])
    w = View(producer.operands["w"], producer.graph)
    stored = w.source
    if stored.op == "convert_element_type" and stored.args[0].dtype == jnp.float32:
        stored = stored.args[0]
    # XLA casts and transposes a constant weight for cuDNN once, while it compiles.
    require(stored.op != "input" or isinstance(stored.run(), jax.core.Tracer))

    def absorb(operands: dict[str, Any], weight: Any, *values: Any) -> None:
        norm = {name: jnp.asarray(v, jnp.float32).ravel() for name, v in zip(found, values)}
        for offset in (operands.pop("bias", None), norm.pop("offset", None)):
            if offset is not None:
                norm["mean"] = norm.get("mean", 0) - offset
        operands.update(norm, w=w.forward(weight))

    return _Absorber([stored, *found.values()], absorb, dict(eps=eps))


def _fused(
    root: Node,
    producer: Producer,
    y: Node,
    activation: Activation,
    residual: Node | None,
    outer: set[Node],
) -> Match:
    call, graph, view = producer.call, producer.graph, producer.view
    require("copy" not in call.results)
    e = Expansion(y, producer.value)
    scale, bias = poly.coefficient(e.polynomial, e.atom), poly.coefficient(e.polynomial)
    require(poly.same(e.polynomial, poly.add(poly.mul(poly.of(e.atom), scale), bias)))
    require(root.dtype == producer.result.dtype and root.shape == y.shape)
    affine, scales = bool(bias) or poly.number(scale) != 1, poly.number(scale) != 1
    if affine or activation or residual:
        require(not call.spec.activation and not (residual and "residual" in producer.operands))
    absorber = _Absorber([], lambda operands: None, {})
    if affine:
        require(
            isinstance(call.spec, ConvSpec) and not (scales and "residual" in producer.operands)
        )
        require(not scales or producer.operands.keys().isdisjoint(("scale", "var")))
        require(not scales or call.results[0] == "y" or call.spec.groups == 1)
        absorber = _absorber(producer, scale, bias, y)
    leaves = absorber.leaves
    inside = e.made_from_x() | outer | {*view.steps, producer.result}
    absorbed = unwritten(root, inside, set(), graph)
    require(residual not in inside)
    # All of a call's results vary alike under `shard_map`, so its others must do so already.
    require(len(call.results) == 1 or varying_axes(root) == varying_axes(producer.result))
    shared = _shared_input(producer, root)
    require(affine or activation or residual or shared)

    def run(*values: Any) -> Any:
        operands = dict(zip(call.operands, values))
        absorber.absorb(operands, *values[len(operands) :][: len(leaves)])
        if residual:
            operands["residual"] = view.backward(jnp.reshape(values[-1], producer.value.shape))
        spec = replace(call.spec, activation=activation or call.spec.activation, **absorber.options)
        if isinstance(spec, NormSpec):
            spec = replace(
                spec,
                masked=takes_mask(
                    operands["x"], spec.axes, spec.activation, operands.get("residual")
                ),
            )
        results = (*call.results, "copy") if shared else call.results
        out = producer.kernel.bind(
            call, producer.kernel.varying_alike(operands), spec=spec, results=results
        )
        arrays = [
            view.forward(out[results[0]]).reshape(root.shape),
            *(out[r] for r in call.results[1:]),
        ]
        return Redirecting(arrays, {shared.source: shared.backward(out["copy"])} if shared else {})

    whole = Node("fused", [*producer.node.args, *leaves, *[residual] * bool(residual)], run=run)  # type: ignore[list-item]
    return Match(part(whole, 0), absorbed, producer.other_results(whole))


def _scale_and_shift(operands: dict[str, Any], scale: Any, bias: Any) -> None:
    if scale is not None:
        operands["scale"] = scale
        if "bias" in operands:
            operands["bias"] *= scale
    if bias is not None:
        operands["bias"] = operands["bias"] + bias if "bias" in operands else bias


def _shared_input(producer: Producer, root: Node) -> View | None:
    """The way to a convolution's input from a value that has other readers, such as a shortcut.

    They read a copy that the convolution hands on, so that their gradient comes back through it,
    and its data gradient adds into theirs.
    """
    if producer.kernel is not CONV["y"]:
        return None
    x, readers = producer.operands["x"], producer.graph.readers
    view = View(x, producer.graph, through=len(readers[x]) == 1)
    first = view.steps[-1] if view.steps else producer.node
    later = any(reader and first < reader for reader in readers[view.source])
    return view if later and varying_axes(view.source) == varying_axes(root) else None


FUSE = Pass([_chain])
