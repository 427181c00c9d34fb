"""The primitives of the three passes, and the `remat` policy that knows them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.derivatives import multilinear
from jaxdnn._core.kernel import Kernel
from jaxdnn._core.partition import sharded_like
from jaxdnn._ops import epilogue
from jaxdnn._ops.conv import cudnn, frozen, natives
from jaxdnn._ops.conv.definition import definition


def _with_copy(compute: Callable[..., Mapping[str, Any]], *args: Any) -> Mapping[str, Any]:
    return {**compute(*args), "copy": args[-1].x}


def _hand_on_input(forward: Kernel, data_gradient: Kernel) -> None:
    """Lets the forward pass return x too, as `copy`, and so receive both of x's gradients.

    The data gradient then adds into that of the copy, which spares a pass to sum them.
    """
    plain_jvp, plain_transpose = forward.jvp, forward.transpose

    def jvp(call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        plain = replace(call, results=("y",))
        if "copy" not in call.results or "x" not in moving:
            outs, douts = plain_jvp(plain, args, moving)
            return Arrays(outs, copy=args.x), douts
        douts = forward.bind(call, dict(x=moving.pop("x"), w=args.w), results=("y", "copy"))
        if moving:
            douts["y"] += plain_jvp(plain, args, moving)[1].y
        return Arrays(forward.bind(plain, args), copy=args.x), douts

    def transpose(cts: Any, *args: Any, call: Call) -> Any:
        given, ct = Arrays(zip(call.operands, args)), Arrays(zip(call.results, cts))
        if ct.y is None:
            return [ct["copy"] if name == "x" else None for name in given]
        if isinstance(ct.get("copy"), ad.Zero | None) or not ad.is_undefined_primal(given.x):
            return plain_transpose([ct.y], *args, call=replace(call, results=("y",)))
        operands = dict(y=ad.instantiate_zeros(ct.y), w=given.w, residual=ct["copy"])
        dx = sharded_like(data_gradient.bind(call, operands, results=("x",)).x, given.x.aval)
        return [dx if name == "x" else None for name in given]

    forward.jvp, forward.transpose = jvp, transpose


def _family(**names: str) -> dict[str, Kernel]:
    def folding(
        compute: Callable[..., Any], result: str, widens: bool = False
    ) -> Callable[..., Any]:
        return partial(_with_copy, frozen.folding(partial(compute, result), widens))

    kernels = {
        result: Kernel(
            name,
            folding(definition, result),
            {
                ("cpu", "native"): folding(natives.on_the_cpu, result, widens=True),
                ("cuda", "native"): partial(_with_copy, partial(natives.native, result)),
                ("cuda", "cudnn"): folding(cudnn.native, result),
            },
            batched="x y residual copy",
            sources=dict(copy="x"),
        )
        for result, name in names.items()
    }
    multilinear(**kernels)
    _hand_on_input(kernels["y"], kernels["x"])
    for result in "yx":
        epilogue.differentiate_through(kernels[result], result)
        frozen.differentiate_unfused(kernels[result], result)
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
