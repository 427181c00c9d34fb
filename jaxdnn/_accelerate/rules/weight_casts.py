"""The casts of neighbouring layers' small weights share a launch."""

from functools import partial
from typing import Any

import jax

from jaxdnn._accelerate.graph.nodes import Graph, Node, part, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._ops.cast_weights import VECTOR, cast_weights

_LARGEST = 2**20  # From about this many elements on, a cast takes longer than its launch.
_FEWEST, _MOST_AT_ONCE = 8, 32  # The later layers' copies take memory before they are needed.


def _is_weight_cast(node: Node, graph: Graph) -> bool:
    if node.op != "convert_element_type" or node.args[0].op != "input" or not node.is_float:
        return False
    is_halved = node.args[0].dtype == "float32" and node.dtype.itemsize == 2
    is_small = isinstance(node.size, int) and 0 < node.size <= _LARGEST and node.size % VECTOR == 0
    readers = graph.readers[node]
    return is_halved and is_small and all(r and r.op.startswith("jaxdnn_") for r in readers)


def _is_nonlinear(node: Node) -> bool:
    """`jax.linear_transpose` needs the weight that it is asked for apart from all others."""
    epilogue = getattr(getattr(node.params.get("call"), "spec", None), "epilogue", ())
    return node.op.endswith("_norm") or any(step.kind == "activation" for step in epilogue)


def _cast(dtype: Any, *weights: Any) -> list[Any]:
    """XLA casts a constant once, while it compiles."""
    if all(isinstance(w, jax.core.Tracer) for w in weights):
        return cast_weights(dtype, *weights)
    return [jax.lax.convert_element_type(w, dtype) for w in weights]


def weight_casts(root: Node, graph: Graph) -> Match:
    """Rules go backwards, so this takes the casts before `root` along."""
    require(_is_weight_cast(root, graph))
    require(any(root < node and _is_nonlinear(node) for node in reversed(graph.nodes)))
    casts = [n for n in graph.nodes if n.op == root.op and n.dtype == root.dtype and not root < n]
    casts = [n for n in casts if n in graph.live and _is_weight_cast(n, graph)][-_MOST_AT_ONCE:]
    require(len(casts) >= _FEWEST)
    whole = Node("joined", [cast.args[0] for cast in casts], run=partial(_cast, root.dtype))
    recipes = {cast: part(whole, i) for i, cast in enumerate(casts)}
    return Match(recipes.pop(root), {*recipes}, recipes)
