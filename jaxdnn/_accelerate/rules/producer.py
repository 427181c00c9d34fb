"""The call of a jaxdnn op that a rule is about to extend."""

import contextlib

from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, View, part, require
from jaxdnn._core.call import Call
from jaxdnn._core.op import OPS


def result_of(op: Node, name: str, graph: Graph) -> Node | None:
    """That result of a jaxdnn op, if it is used."""
    results = op.params["call"].results
    if len(results) == 1:
        return op if results == (name,) else None
    return next((r for r in graph.readers[op] if r and results[r.params["index"]] == name), None)


class Producer:
    """The call whose main result, perhaps transposed, is `value`. Its op takes an epilogue."""

    def __init__(self, value: Node, graph: Graph) -> None:
        self.value, self.graph, self.view = value, graph, View(value, graph)
        self.result = node = self.view.source
        if node.op == "get" and node.params["index"] == 0:
            node = node.args[0]
        require(node.eqn and node.eqn.primitive in OPS)
        self.node, self.op, call = node, OPS[node.eqn.primitive], node.params["call"]
        require(
            hasattr(call.spec, "refusal") and call.results[0] in ("x", "y") and not call.sections
        )
        self.operands = dict(zip(call.operands, node.args))

    @property
    def call(self) -> Call:
        return self.graph.call_of(self.node)

    @property
    def is_half_convolution(self) -> bool:
        """Whether it is of the kind whose kernels emit sums."""
        is_one = self.op.name in ("conv", "conv_transpose") and not self.call.instances
        return is_one and self.result.dtype.itemsize == 2

    @property
    def is_dense_convolution(self) -> bool:
        """Whether it is of the kind whose kernels also take prologues and values by sample."""
        return self.is_half_convolution and not self.call.spec.is_depthwise

    def remark(self, text: str) -> None:
        """For `explain`. The nearest reader is looked at last, so its remark stays."""
        self.graph.remarks[self.node] = text

    def other_results(self, whole: Node) -> dict[Node, Node]:
        """Recipes that take the call's other results from `whole`."""
        readers = self.graph.readers[self.node] if len(self.call.results) > 1 else set()
        return {r: part(whole, r.params["index"]) for r in readers if r and r is not self.result}

    def channel_axis(self, shape: tuple[int, ...]) -> int:
        """Which axis of `value`, reshaped to `shape`, is the last of the op's result."""
        return self.view.axis_from_source(-1, shape)

    def batch_axis(self, shape: tuple[int, ...]) -> int | None:
        """Likewise for its batch, if that is one axis, and stays one."""
        with contextlib.suppress(NoMatch):
            require(self.call.batch_ndim == 1)
            return self.view.axis_from_source(0, shape)
        return None
