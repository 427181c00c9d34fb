"""A training norm gets its statistics from the `moments` op, which a later pass may fuse."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._accelerate.graph.nodes import Graph, Node, require
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._ops.norm.definition import NormSpec, group_means, merge_moments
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


def sections_of(x: Node) -> list[Node]:
    is_joined = x.op == "concatenate" and x.params["dimension"] == len(x.shape) - 1
    return [arg for arg in x.args if arg.size] if is_joined else [x]


def moments_of(x: Node, by_sample: bool, tracked: bool, graph: Graph) -> Node:
    """Each channel is measured once, however many concatenations it goes through."""
    key = moments, x, by_sample, tracked
    if key not in graph.recipes:
        if (sections := sections_of(x)) != [x]:
            args = [moments_of(section, by_sample, tracked, graph) for section in sections]
            run: Any = lambda *each: [jnp.concatenate(parts, -1) for parts in zip(*each)]
        else:
            args, run = [x], partial(moments, by_sample=by_sample, tracked=tracked)
        graph.recipes[key] = Node("recognised", args, run=run, origin=x)
    return graph.recipes[key]


def pooled(spec: NormSpec, own: list[Array]) -> tuple[Array, Array]:
    """A norm's mean and variance, from those that `moments` gives."""
    mean, var = own
    if spec.groups:
        mean, var = merge_moments(mean, var, partial(group_means, groups=spec.groups))
    if spec.axis_name:
        mean, var = merge_moments(mean, var, partial(lax.pmean, axis_name=spec.axis_name))
    return mean, var


def statistics_of(norm: Producer, tracked: bool) -> Node:
    """A recipe for its mean and variance."""
    spec = norm.call.spec
    own = moments_of(norm.operands["x"], bool(spec.groups), tracked, norm.graph)
    return Node("recognised", [own], run=partial(pooled, spec), origin=norm.node)
