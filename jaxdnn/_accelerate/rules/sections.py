"""A concatenation or a split along the channels copies nothing, if kernels take its sections.

The concatenation's value is then just the list of its sections. An op that hands its input on does
so section by section, so a whole DenseNet block keeps each layer's result where it was written.
"""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from jaxdnn._accelerate.graph.nodes import Graph, Node
from jaxdnn._accelerate.graph.rewriting import Matches, Pass
from jaxdnn._accelerate.rules.growing_concatenation import growing_concatenation
from jaxdnn._accelerate.rules.producer import result_of
from jaxdnn._accelerate.rules.resize_concat import resize_concat
from jaxdnn._core.call import Call, Widths
from jaxdnn._core.explicit import mesh_axes
from jaxdnn._core.op import OPS
from jaxdnn._core.sections import GRAIN, Sections, whole, widths_of

_NORMS = ("jaxdnn_batch_norm", "jaxdnn_group_norm")
_MOST_SECTIONS = 64  # Each takes room among a kernel's parameters.


def _takes_sections(node: Node) -> bool:
    if node.op not in ("jaxdnn_conv", *_NORMS):
        return False
    call = node.params["call"]
    if call.implementation or call.instances or call.sections:
        return False
    if node.op in _NORMS:
        return call.spec.axes == (-1,) and "where" not in call.operands
    return call.spec.groups == 1 and not call.spec.channels_first


def _can_be_cut(value: Node, widths: Widths) -> bool:
    is_image = value.is_float and len(value.shape) > 2 and isinstance(value.size, int)
    fits = is_image and all(width and width % GRAIN == 0 for width in widths)
    return fits and len(widths) <= _MOST_SECTIONS and not mesh_axes(value.aval)[-1]


def _needs_no_whole(value: Node, unwritten: set[Node], graph: Graph) -> bool:
    """`unwritten` has the later values that stay in sections."""

    def takes_it(reader: Node | None) -> bool:
        if not reader or not _takes_sections(reader):
            return reader in unwritten
        names = [n for n, arg in zip(reader.params["call"].operands, reader.args) if arg is value]
        shortcut = result_of(reader, "shortcut", graph)
        return names == ["x"] and (not shortcut or _needs_no_whole(shortcut, unwritten, graph))

    return all(map(takes_it, graph.readers[value]))


def _concatenated(*values: Any) -> Any:
    arrays = tuple(a for value in values for a in (value.arrays if widths_of(value) else [value]))
    return Sections(arrays) if len(arrays) <= _MOST_SECTIONS else whole(Sections(arrays))


def _channels_taken(reader: Node | None, y: Node) -> list[tuple[int, int]]:
    """The ranges of y's channels that a split or a slice gives. Any other reader has none."""
    if reader and reader.op == "split" and reader.params["axis"] == len(y.shape) - 1:
        return [*pairwise(accumulate(map(int, reader.params["sizes"]), initial=0))]
    if reader and reader.op == "slice" and reader.shape[:-1] == y.shape[:-1]:
        start, end = reader.params["start_indices"][-1], reader.params["limit_indices"][-1]
        return [(start, end)] * (end - start == reader.shape[-1])
    return []


def _split_of(op: Node, unwritten: set[Node], graph: Graph) -> tuple[Widths, dict[Node, Node]]:
    """The sections in which the op is to write its result, and recipes for the readers."""
    y = result_of(op, "y", graph)
    if not y or op.params["call"].spec.epilogue.whole.reads("tensor"):
        return (), {}
    taken = {reader: _channels_taken(reader, y) for reader in graph.readers[y]}
    spans = sorted({span for each in taken.values() for span in each})
    edges, widths = [0, *(end for _, end in spans)], tuple(end - start for start, end in spans)
    is_tiled = spans == [*pairwise(edges)] and edges[-1] == y.shape[-1] and len(spans) > 1
    if not (all(taken.values()) and is_tiled and _can_be_cut(y, widths)):
        return (), {}
    cutters = [*filter(None, taken)]
    values = (v for c in cutters for v in (graph.readers[c] if c.op == "split" else [c]) if v)
    users = (user for value in values for user in graph.readers[value] if user)
    # XLA merges a slice into its own ops.
    if not any(user in unwritten or user.op.startswith("jaxdnn_") for user in users):
        return (), {}

    def pick(cutter: Node, value: Sections) -> Any:
        own = [value.arrays[spans.index(span)] for span in taken[cutter]]
        return own if cutter.aval is None else own[0]

    return widths, {cutter: Node("joined", [y], run=partial(pick, cutter)) for cutter in cutters}


def _on_sections(op: Node, call: Call, of_y: Widths, *values: Any) -> Any:
    operands = dict(zip(call.operands, values))
    of_results = (("y", of_y), ("shortcut", widths_of(operands["x"])))
    results = [*OPS[op.eqn.primitive].bind(call, operands, sections=of_results).values()]
    return results if len(results) > 1 else results[0]


class _InSections(Pass):
    """Its rules are for the concatenations that must still be written."""

    def match(self, graph: Graph) -> Matches:
        matches, unwritten = super().match(graph), set[Node]()
        for node in sorted(graph.live, reverse=True):
            if node.op == "concatenate" and node.params["dimension"] == len(node.shape) - 1:
                fits = _can_be_cut(node, tuple(arg.shape[-1] for arg in node.args))
                if fits and _needs_no_whole(node, unwritten, graph):
                    unwritten.add(node)
                    matches.plan[node] = Node("joined", node.args, run=_concatenated)
        in_sections = set[Node | None](unwritten)
        for op in filter(_takes_sections, sorted(graph.live)):
            widths, recipes = _split_of(op, unwritten, graph)
            if takes_x := not in_sections.isdisjoint(op.args):
                in_sections.add(result_of(op, "shortcut", graph))
            if widths or takes_x:
                run = partial(_on_sections, op, op.params["call"], widths)
                matches.plan.update({op: Node("joined", op.args, run=run, origin=op), **recipes})
        return matches


def _cuts_or_joins_an_image(eqn: Any) -> bool:
    if eqn.primitive.name not in ("concatenate", "split", "slice"):
        return False
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    return len(before) > 2 and before != after and before[:-1] == after[:-1]


SECTIONS = _InSections([resize_concat, growing_concatenation], works_on=_cuts_or_joins_an_image)
