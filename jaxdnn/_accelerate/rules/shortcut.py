"""A convolution hands its input on to that input's later readers, such as a shortcut.

Their gradient then comes back through the convolution, whose data gradient adds it in its epilogue.
"""

from dataclasses import replace
from typing import Any

from jaxdnn._accelerate.graph.nodes import Graph, Node, View, require, varying_axes
from jaxdnn._accelerate.graph.rewriting import Match, Redirecting
from jaxdnn._accelerate.rules.producer import Producer
from jaxdnn._core.call import Call
from jaxdnn._fusion.chain import Chain


def has_later_readers(value: Node, first: Node, result: Node, graph: Graph) -> bool:
    """Whether the call that gives `result` can hand `value` on to any that come after `first`."""
    later = any(reader and first < reader for reader in graph.readers[value])
    return later and varying_axes(value) == varying_axes(result)


def shared_input(conv: Producer, root: Node) -> View | None:
    """The way to the convolution's input from a value that has later readers."""
    x, readers = conv.operands["x"], conv.graph.readers
    view = View(x, conv.graph, through=len(readers[x]) == 1)
    first = view.steps[-1] if view.steps else conv.node
    return view if has_later_readers(view.source, first, root, conv.graph) else None


def handing_on(call: Call) -> Call:
    spec = replace(call.spec, prologue=Chain.emit("shortcut") + call.spec.prologue)
    return replace(call, spec=spec, results=(*call.results, "shortcut"))


def shortcut(root: Node, graph: Graph) -> Match:
    require(root.op == "jaxdnn_conv")
    conv = Producer(root, graph)
    view = None if conv.call.spec.prologue or conv.call.instances else shared_input(conv, root)
    require(view)

    def run(*values: Any) -> Redirecting:
        assert view
        out = conv.op.bind(handing_on(conv.call), dict(zip(conv.operands, values)))
        return Redirecting(out.y, {view.source: view.backward(out.shortcut)})

    return Match(Node("marked", root.args, run=run))
