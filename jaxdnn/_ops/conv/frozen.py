"""A scale or a frozen batch norm after a convolution, as `accelerate` finds it.

The operands `scale`, `mean` and `var` are each optional, and with `var`, w may still be in float32.
A small layer with a `var` is one kernel. Everywhere else, they become a gain and a bias.

The gain goes into the weight only where that is float32 or wider. In half precision the product
would be rounded again, and could leave float16's range, so there the gain multiplies the sums.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.kernel import Kernel
from jaxdnn._core.site import Site
from jaxdnn._ops import epilogue, window
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import like, widen
from jaxdnn._ops.conv.products import VECTOR, count_tiles
from jaxdnn._ops.conv.spec import ConvSpec

_TILE = 32
_MOST_TILE_STEPS = 12_000


def _is_scaled(a: Arrays) -> bool:
    return "scale" in a or "var" in a


def _gain(spec: ConvSpec, a: Arrays) -> Array:
    if a.var is None:
        return a.scale
    return lax.rsqrt(a.var + spec.eps) * (1 if a.scale is None else a.scale)


def folded(spec: ConvSpec, a: Arrays, widens: bool = False) -> Arrays:
    """The operands with at most a `gain`. `widens` says that the target computes in float32."""
    if not _is_scaled(a):
        return a
    gain, source = _gain(spec, a), a.y if a.x is None else a.x
    plain = Arrays((name, v) for name, v in a.items() if name not in ("scale", "mean", "var"))
    plain["w"] = a.w.astype(source.dtype)
    if a.mean is not None:
        plain["bias"] = a.get("bias", 0) - a.mean * gain
    if source.dtype.itemsize == 2 and not widens:
        return Arrays(plain, gain=gain)
    along_results = gain if a.y is None else gain[:, None]
    return Arrays(plain, w=widen(plain.w) * lax.broadcast_to_rank(along_results, a.w.ndim))


def folding(
    compute: Callable[..., Mapping[str, Any]], widens: bool = False
) -> Callable[..., Mapping[str, Any]]:
    """For a definition or a native that knows only of a gain."""
    return lambda *args: compute(*args[:-1], folded(args[-2], args[-1], widens))


def differentiate_unfused(kernel: Kernel, result: str) -> None:
    """Derivatives take the steps apart, as the model wrote them.

    The scale's gradient needs the bare convolution. Found from the weight's, it would cancel.
    """
    plain_jvp = kernel.jvp

    def unfused(call: Call, a: Arrays) -> dict[str, Array]:
        source = {name: a[name] for name in "xy" if name != result}
        (dtype,) = (v.dtype for v in source.values())
        bare = replace(call.spec, activation=Activation())
        outs = kernel.bind(call, source | dict(w=a.w.astype(dtype)), spec=bare)
        z = widen(outs[result])
        spread = lambda v: jnp.expand_dims(v, range(len(call.groups), z.ndim - 1))
        z = (z if a.mean is None else z - spread(a.mean)) * spread(_gain(call.spec, a))
        z = z if a.bias is None else z + spread(a.bias)
        y = epilogue.apply(call.spec.activation, z, None, a.residual).astype(dtype)
        return {**outs, result: y}

    def jvp(call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        if not _is_scaled(args):
            return plain_jvp(call, args, moving)
        whole = replace(call, results=tuple(dict.fromkeys([result, *call.results])))
        of_moving = lambda values: unfused(whole, Arrays(args | values))
        outs, douts = jax.jvp(of_moving, [{name: args[name] for name in moving}], [dict(moving)])
        return Arrays(outs), Arrays(douts if "x" in moving else {result: douts[result]})

    kernel.jvp = jvp


def fits_one_kernel(spec: ConvSpec, a: Arrays) -> bool:
    if a.var is None:
        return False
    positions = len(a.x) * math.prod(axis.out for axis in spec.axes)
    sides = positions, spec.outputs, a.w.size // spec.outputs
    return (
        len(spec.axes) <= 2
        and spec.groups == 1
        and a.x.dtype.itemsize == 2
        and spec.inputs % VECTOR == spec.outputs % VECTOR == 0
        and math.prod(count_tiles(side, _TILE) for side in sides) <= _MOST_TILE_STEPS
        and a.x.size < 2**30
    )


def in_one_kernel(site: Site, spec: ConvSpec, a: Arrays) -> Array:
    """That of cc/cuda/conv_small.cu."""
    solid, batch = replace(spec, axes=window.in_3d(spec.axes)), a.x.shape[:1]
    y = like(solid.shape("y", batch), a.x.dtype)
    site.notes.append("a small layer and its frozen norm in one kernel")
    shapes = dict(x=solid.shape("x", batch), w=solid.core_shape("w"), residual=y.shape)
    out = site.run(
        "conv_small",
        {name: v.reshape(shapes.get(name, v.shape)) for name, v in a.items()},
        dict(y=y),
        eps=spec.eps,
        **window.attributes(solid.axes),
        **spec.activation.attributes,
    )
    return out["y"].reshape(spec.shape("y", batch))
