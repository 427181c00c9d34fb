"""A concatenation that extends an earlier one, as in a DenseNet, copies that one as a whole.

XLA would gather all the first pieces again, in a loop that is three times as slow as a copy.
"""

from typing import Any

from jax import lax

from jaxdnn._accelerate.graph.nodes import Graph, Node, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.rules.producer import result_of


def growing_concatenation(root: Node, graph: Graph) -> Match:
    require(root.op == "concatenate" and graph.kernel_sizes)
    readers = set(graph.readers[root])
    for reader in [r for r in readers if r and r.op.startswith("jaxdnn_")]:
        if shortcut := result_of(reader, "shortcut", graph):
            readers |= graph.readers[shortcut]
    require({"concatenate"} < {reader.op for reader in readers if reader})
    # No kernel takes a prologue in float32, so XLA would merge the gathering into that function.
    is_kernels = any(reader and reader.op.startswith("jaxdnn_") for reader in readers)
    require(is_kernels or root.dtype.itemsize == 2)

    def run(*parts: Any) -> Any:
        return lax.optimization_barrier(lax.concatenate(parts, root.params["dimension"]))

    return Match(Node("marked", root.args, run=run))
