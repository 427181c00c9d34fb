"""Nearest upsampling joins the convolution after it, which becomes a transposed one.

Taps that read copies of one pixel share a product. After a doubling, the window `[a, b, c]` becomes
`[a, a + b, b + c, c]` on an input with zeros between its pixels. No kernel multiplies those zeros,
so a 3x3 window takes 16 products for each small pixel in place of 36.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._accelerate.algebra.places import Place, narrow, place_of
from jaxdnn._accelerate.graph.nodes import LONGEST_CHAIN, Graph, Node, NoMatch, View, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.rules.convolution import Convolution
from jaxdnn._accelerate.rules.replacing import replacing
from jaxdnn._accelerate.rules.resize import as_resize
from jaxdnn._ops.arguments import wide_type

# The larger window is written and read in each pass. On an H100, the products that are saved take
# as long as that at about 200 small pixels in the batch. This leaves a margin for partial tiles.
_FEWEST_PIXELS = 1024


def _whole(image: Node) -> Place:
    return place_of(image.shape, range(len(image.shape)))


def _repeated(small: Node, large: Node, place: Place) -> Place:
    """Where `small` lies, if `large` lies at `place` and repeats its elements along each axis."""
    pairs = [(old, new // old) for old, new in zip(small.shape, large.shape)]
    require(large.shape == tuple(map(math.prod, pairs)))
    return narrow(place, sum(pairs, ()), range(0, 2 * len(pairs), 2))


def _sources(image: Node) -> Iterator[tuple[Node, Place]]:
    """The values whose elements `image` repeats, nearest first, and where each lies in it."""
    node, place = image, _whole(image)
    for _ in range(LONGEST_CHAIN):
        if node.resized:
            source, options = as_resize(node)
            require(options["method"] == "nearest-exact")
            place = _repeated(source, node, place)
        elif node.op == "broadcast_in_dim":
            source, axes = node.args[0], list(node.params["broadcast_dimensions"])
            require(axes == sorted(axes))
            place = narrow(place, node.shape, [a for a, n in zip(axes, source.shape) if n > 1])
        else:
            is_reshape = node.op == "reshape" and node.params["dimensions"] is None
            is_cast = node.op == "convert_element_type" and node is image
            require(is_reshape or is_cast or node.op == "reshard")
            source = node.args[0]
        yield (node := source), place


def _before_upsampling(image: Node, spatial: Sequence[int]) -> tuple[Node, list[int]]:
    """The smallest value of which `image` repeats the pixels, and the factor of each axis."""
    found = None
    with contextlib.suppress(NoMatch):
        for source, place in _sources(image):
            if len(source.shape) == len(image.shape) and source.size < image.size:
                require(place == _repeated(source, image, _whole(image)))
                factors = [new // old for old, new in zip(source.shape, image.shape)]
                require(math.prod(factors[axis] for axis in spatial) == math.prod(factors))
                found = source, factors
    if not found:
        raise NoMatch
    return found


def _summed_taps(w: Array, axis: int, factor: int) -> Array:
    def shifted(by: int) -> Array:
        widths = [(by, factor - 1 - by, 0) if a == axis else (0, 0, 0) for a in range(w.ndim)]
        return lax.pad(w, jnp.zeros((), w.dtype), widths)

    return reduce(lax.add, map(shifted, range(factor)))


def upsampled_convolution(root: Node, graph: Graph) -> Match:
    conv = Convolution.of(root, graph)
    steps = (*conv.stride, *conv.input_dilation, *conv.dilation)
    require(set(steps) == {1} and conv.groups == 1)
    small, factors = _before_upsampling(conv.x, conv.x_axes[2:])
    require(small.size // small.shape[conv.x_axes[1]] >= _FEWEST_PIXELS)

    # Sums of rounded taps would be rounded again, so they are taken before the weight's cast.
    view, wide = View(conv.w, graph), wide_type(conv.w.dtype)
    is_cast = view.is_cast_from(wide)
    require(is_cast or conv.w.dtype == wide)
    require(not any(conv.w.aval.sharding.spec))
    spatial = [factors[axis] for axis in conv.x_axes[2:]]
    padding = [(low + f - 1, high + f - 1) for (low, high), f in zip(conv.padding, spatial)]
    transposed = replace(conv, input_dilation=spatial, padding=padding)

    def run(x: Any, w: Any) -> Array:
        w = view.forward(w)
        for axis, factor in zip(conv.w_axes[2:], spatial):
            w = _summed_taps(w, axis, factor)
        return transposed(jnp.asarray(x, conv.x.dtype), w.astype(conv.w.dtype))

    return replacing(root, run, [small, view.source.args[0] if is_cast else view.source])
