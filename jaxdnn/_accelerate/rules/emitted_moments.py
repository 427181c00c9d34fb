"""A convolution's epilogue emits the sums from which the moments of its result follow.

They are sums of the rounded result, so a channel that is constant stays so. In half precision they
need no shift: where their difference cancels, rounding has taken far more from each value.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array, lax

from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, only_moves, part, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.expression import Z, apply


def emitter_of(x: Node, by_sample: bool, graph: Graph) -> Producer:
    """The convolution that writes `x`, if it can sum that."""
    conv = Producer(x, graph)
    require(conv.is_half_convolution and conv.channel_axis(x.shape) == len(x.shape) - 1)
    require(not by_sample or (conv.is_dense_convolution and conv.batch_axis(x.shape) == 0))
    return conv


def _measuring(value: Node, graph: Graph) -> Iterator[Node]:
    """The calls of `moments` on a value, perhaps transposed."""
    for reader in sorted(filter(None, graph.readers[value])):
        if reader.op == "jaxdnn_moments":
            yield reader
        elif only_moves(reader):
            yield from _measuring(reader, graph)


def emitted_moments(root: Node, graph: Graph) -> Match:
    require(Producer(root, graph).result is root)
    if (measuring := next(_measuring(root, graph), None)) is None:
        raise NoMatch
    of_moments = measuring.params["call"]
    by_sample, tracked = bool(of_moments.spec.groups), of_moments.spec.tracked
    conv = emitter_of(measuring.args[0], by_sample, graph)

    stored = apply("round", Z)
    term = stored if tracked else apply("stop_gradient", stored)
    sums = (("total", term), ("squares", term * term))
    step = Step(stored, sample_sums=sums) if by_sample else Step(stored, sums=sums)
    spec = replace(conv.call.spec, epilogue=conv.call.spec.epilogue + Chain((step,)))

    def run(*values: Any) -> list[Array]:
        operands, results = dict(zip(conv.operands, values)), (*conv.call.results, *dict(sums))
        *own, total, squares = conv.op.bind(
            conv.call, operands, spec=spec, results=results
        ).values()
        count = root.size // total.size
        mean = total / count
        var = squares / count - mean * mean
        statistics = [mean, lax.max(var, np.zeros((), var.dtype))]
        return [*own, *(statistics if tracked else lax.stop_gradient(statistics))]

    whole = Node("joined", conv.node.args, run=run, origin=conv.node)
    statistics = Node("joined", [whole], run=lambda results: results[-2:])
    return Match(part(whole, 0), {conv.node}, conv.other_results(whole) | {measuring: statistics})
