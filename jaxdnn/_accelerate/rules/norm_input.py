"""What a training norm that stays a kernel takes over on the side of its input.

It hands that input on to later readers, so that its backward pass adds their gradient. And it need
not measure what a convolution has just written.
"""

import contextlib
from typing import Any

from jax import Array

from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, part, require
from jaxdnn._accelerate.graph.rewriting import Match, Redirecting
from jaxdnn._accelerate.rules.emitted_moments import emitter_of
from jaxdnn._accelerate.rules.moments import (
    outgrows_the_chip,
    sections_of,
    statistics_of,
    training_norm,
)
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._accelerate.rules.shortcut import handing_on, has_later_readers


def _known_statistics(norm: Producer) -> list[Node]:
    x = norm.operands["x"]
    for section in sections_of(x) * outgrows_the_chip(x):
        with contextlib.suppress(NoMatch):
            emitter_of(section, bool(norm.call.spec.groups), norm.graph)
            return [statistics_of(norm, tracked=False)]
    return []


def norm_input(root: Node, graph: Graph) -> Match:
    norm = training_norm(root, graph)
    require(norm.result is root)
    x, statistics = norm.operands["x"], _known_statistics(norm)
    is_shared = has_later_readers(x, norm.node, root, graph)
    require(statistics or is_shared)

    def run(*values: Any) -> Redirecting:
        operands: dict[str, Array] = dict(zip(norm.operands, values))
        if statistics:
            operands["known_mean"], operands["known_var"] = values[-1]
        call = handing_on(norm.call) if is_shared else norm.call
        out = norm.op.bind(call, norm.op.varying_alike(operands))
        return Redirecting([*out.values()], {x: out.shortcut} if is_shared else {})

    whole = Node("joined", [*norm.node.args, *statistics], run=run, origin=norm.node)
    return Match(part(whole, 0), {norm.node}, norm.other_results(whole))
