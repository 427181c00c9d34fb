"""A training norm gets its statistics from the `moments` op, which a later pass may fuse."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._accelerate.graph.nodes import Graph, Node, require
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._ops.norm.definition import group_means, merge_moments
from jaxdnn._ops.norm.moments import moments

_MOST_BYTES_ON_CHIP = 2**25  # In the shared memory and the L2 cache of an H100.


def training_norm(value: Node, graph: Graph) -> Producer:
    """The batch or group norm that gives `value`, if its statistics can be taken apart from it."""
    norm = Producer(value, graph)
    call = norm.call
    require(norm.op.name in ("batch_norm", "group_norm") and not call.spec.frozen)
    require(call.spec.axes == (-1,) and call.batch_ndim == 1 and "where" not in norm.operands)
    require(not (call.implementation or call.instances))
    return norm


def outgrows_the_chip(x: Node) -> bool:
    """A smaller tensor stays on the chip between a norm kernel's two passes."""
    return x.size * x.dtype.itemsize > _MOST_BYTES_ON_CHIP


def _moments_of(x: Node, by_sample: bool, tracked: bool, graph: Graph) -> Node:
    """Each channel is measured once, however many concatenations it goes through."""
    key = moments, x, by_sample, tracked
    if key not in graph.recipes:
        if x.op == "concatenate" and x.params["dimension"] == len(x.shape) - 1:
            args = [_moments_of(arg, by_sample, tracked, graph) for arg in x.args if arg.size]
            run: Any = lambda *each: [jnp.concatenate(parts, -1) for parts in zip(*each)]
        else:
            args, run = [x], partial(moments, by_sample=by_sample, tracked=tracked)
        graph.recipes[key] = Node("recognised", args, run=run, origin=x)
    return graph.recipes[key]


def statistics_of(norm: Producer, tracked: bool) -> Node:
    """A recipe for its mean and variance."""
    spec = norm.call.spec

    def pooled(own: list[Array]) -> tuple[Array, Array]:
        mean, var = own
        if spec.groups:
            mean, var = merge_moments(mean, var, partial(group_means, groups=spec.groups))
        if spec.axis_name:
            mean, var = merge_moments(mean, var, partial(lax.pmean, axis_name=spec.axis_name))
        return mean, var

    own = _moments_of(norm.operands["x"], bool(spec.groups), tracked, norm.graph)
    return Node("recognised", [own], run=pooled, origin=norm.node)
