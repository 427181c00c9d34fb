"""A dense layer over an image's pixels becomes a 1x1 convolution, which can fuse its neighbours.

Products over tokens, as in attention, and small ones are left to XLA.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdnn._accelerate.graph.nodes import Graph, Node, require
from jaxdnn._accelerate.graph.rewriting import Match
from jaxdnn._accelerate.rules.replacing import replacing
from jaxdnn._ops.conv.api import conv
from jaxdnn._ops.conv.spec import VECTOR

# Below this, an H100's pass over the result takes less time than a launch.
_FEWEST_ELEMENTS = 2**22


def is_large_half_product(eqn: Any) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    aval = eqn.outvars[0].aval
    is_large = isinstance(aval.size, int) and aval.size >= _FEWEST_ELEMENTS
    return is_large and aval.dtype.itemsize == 2 and aval.ndim in (4, 5)


def dense(root: Node, graph: Graph) -> Match:
    require(root.op == "dot_general" and is_large_half_product(root.eqn))
    (x, w), spatial = root.args, len(root.shape) - 2
    require(len(w.shape) == 2 and x.dtype == w.dtype == root.dtype)
    require(root.params["dimension_numbers"] == (((spatial + 1,), (0,)), ((), ())))
    require(not any(size % VECTOR for size in w.shape))
    require(not any(w.aval.sharding.spec))
    precision = root.params["precision"] or jax.lax.Precision.DEFAULT

    def run(x: Any, w: Any) -> Array:
        return conv(x, jnp.reshape(w, (*[1] * spatial, *w.shape)), precision=precision)

    return replacing(root, run, root.args)
