"""`lax.reduce_window` becomes a max or an average pool."""

import math
from functools import partial
from typing import Any

from jaxdnn._accelerate.graph.nodes import Graph, Node, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.rules.replacing import in_layout, replacing, spatial_axes
from jaxdnn._ops.pool.avg_pool import scaled_sum_pool
from jaxdnn._ops.pool.max_pool import max_pool


def pool(root: Node, graph: Graph) -> Match:
    """A window's maximum or sum, or that sum divided by a constant."""
    node, divisor = root, 1.0
    if root.op == "div" and root.args[0].op == "reduce_window_sum" and root.args[1].scalar:
        node, divisor = root.args[0], root.args[1].scalar
        require(graph.readers[node] == {root})
    require(node.op in ("reduce_window_max", "reduce_window_sum") and node.args[0].scalar is None)
    p = node.params
    require(set(p["base_dilation"]) == {1}, "its input is dilated")
    axes = p["window_dimensions"], p["window_strides"], p["padding"]
    layout, span = spatial_axes([axis != (1, 1, (0, 0)) for axis in zip(*axes)])
    window, stride, padding = (values[span] for values in axes)
    options: dict[str, Any] = dict(window=window, stride=stride, padding=padding)
    if node.op == "reduce_window_max":
        run = partial(max_pool, dilation=p["window_dilation"][span], **options)
        return replacing(root, in_layout(run, layout, len(window), graph), node.args)
    require(set(p["window_dilation"]) == {1}, "its window is dilated")
    require(math.isfinite(divisor) and math.isfinite(1 / divisor))
    run = partial(scaled_sum_pool, factor=1 / divisor, **options)
    match = replacing(root, in_layout(run, layout, len(window), graph), node.args)
    return Match(match.recipe, {node})
