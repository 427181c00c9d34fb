"""The primitives of the three passes, and the `remat` policy that knows them."""

from functools import partial
from typing import Any

import jax

from jaxdnn._core.derivatives import multilinear
from jaxdnn._core.kernel import Kernel
from jaxdnn._ops import epilogue
from jaxdnn._ops.conv import natives
from jaxdnn._ops.conv.definition import definition


def _family(**names: str) -> dict[str, Kernel]:
    kernels = {
        result: Kernel(
            name,
            partial(definition, result),
            {
                ("cuda", "native"): partial(natives.native, result),
                ("cuda", "cudnn"): partial(natives.cudnn, result),
            },
            batched="x y residual",
        )
        for result, name in names.items()
    }
    multilinear(**kernels)
    epilogue.differentiate_through(kernels["y"])
    epilogue.differentiate_through(kernels["x"])
    return kernels


# Keyed by the array that each computes. A data gradient is a transposed convolution.
CONV = _family(y="conv", x="conv_transpose", w="conv_weight_grad")
DENSE = _family(y="dense", x="dense_input_grad", w="dense_weight_grad")
_PRODUCTS = {kernel.primitive for kernel in (*CONV.values(), *DENSE.values())}


def convs_saveable(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy: `dots_saveable`, plus jaxdnn's convolutions and `dense`."""
    return primitive in _PRODUCTS or jax.checkpoint_policies.dots_saveable(
        primitive, *args, **params
    )
