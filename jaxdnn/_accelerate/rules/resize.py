"""`jax.image.resize` becomes `resize`."""

import itertools
from functools import partial
from typing import Any

import jax

from jaxdnn._accelerate.graph.nodes import Graph, Node, NoMatch, reachable, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.graph.templates import template, unify
from jaxdnn._accelerate.rules.replacing import in_layout, replacing, spatial_axes
from jaxdnn._ops.pool.resize import resize as resize_op

# The method and antialias of `jax.image.resize`, and our method. Without antialias, PyTorch's cubic
# is another curve.
_RESIZES = (
    ("linear", True, "linear"),
    ("linear", False, "linear"),
    ("nearest", True, "nearest-exact"),
    ("cubic", True, "cubic"),
)


def _nearest_is_certain(old: int, new: int) -> bool:
    """Whether `floor((i + 0.5) * old / new)` is the same however float32 rounds on the way.

    Shrinking by an even ratio lands on the edge between two pixels, so there it must not round.
    """
    if old == new:
        return True
    if max(old, new) % min(old, new) or max(old, new) >= 2**20:
        return False
    return new > old or old // new % 2 == 1 or (new.bit_count() == 1 and old * new < 2**24)


def resize(node: Node, graph: Graph) -> Match:
    x, options = as_resize(node)
    layout, spatial = options.pop("layout"), len(options["size"])
    return replacing(node, in_layout(partial(resize_op, **options), layout, spatial, graph), [x])


def as_resize(node: Node) -> tuple[Node, dict[str, Any]]:
    """The input and the options with which `resize` gives this value."""
    x = node.resized
    require(x is not None and x.dtype == node.dtype and isinstance(x.size, int))
    assert x is not None
    require(len(x.shape) == len(node.shape))
    sizes = list(zip(x.shape, node.shape))
    layout, span = spatial_axes([old != new for old, new in sizes])
    inside = reachable([node], lambda n: [] if n is x else n.args).keys() - {x}
    weighs = any(n.op == "dot_general" for n in inside)  # Each template is slow to trace.
    likely = (each for each in _RESIZES if weighs == (each[0] != "nearest"))
    for (method, antialias, ours), mapped in itertools.product(likely, (0, 1)):
        theirs = partial(
            jax.image.resize, shape=node.shape[mapped:], method=method, antialias=antialias
        )
        if unify(template(jax.vmap(theirs) if mapped else theirs, x), node, {"hole0": x}):
            certain = method != "nearest" or all(_nearest_is_certain(*pair) for pair in sizes)
            require(certain, "rounding decides which pixel is nearest")
            widens = method == "cubic" or (method == "linear" and any(a > b for a, b in sizes))
            size = node.shape[span]
            return x, dict(size=size, method=ours, antialias=antialias and widens, layout=layout)
    raise NoMatch("it is a resize by a method that jaxdnn lacks")
