"""A frozen batch norm inside a convolution, as `accelerate` finds it.

The operand `var` marks one. `mean` and `scale` are optional, and w may still be in float32.
A small layer is one kernel. Everywhere else, the norm is folded into the weight and the bias.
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
from jaxdnn._ops import window
from jaxdnn._ops.arguments import like
from jaxdnn._ops.conv.products import VECTOR, count_tiles
from jaxdnn._ops.conv.spec import ConvSpec

_TILE = 32
_MOST_TILE_STEPS = 12_000


def scaled(w: Array, gain: Array, channel_axis: int = -1) -> Array:
    """In the gain's type. The axes before the gain's last are w's first."""
    others = [a for a in range(gain.ndim - 1, w.ndim) if a != channel_axis % w.ndim]
    return w.astype(gain.dtype) * jnp.expand_dims(gain, others)


def _weight_and_bias(spec: ConvSpec, a: Arrays) -> dict[str, Array]:
    gain = lax.rsqrt(a.var + spec.eps) * (1 if a.scale is None else a.scale)
    bias = a.bias if a.mean is None else a.get("bias", 0) - a.mean * gain
    return dict(w=scaled(a.w, gain).astype(a.x.dtype)) | ({} if bias is None else dict(bias=bias))


def _activations(a: Arrays) -> Arrays:
    return Arrays((name, v) for name, v in a.items() if name in ("x", "residual"))


def folded(spec: ConvSpec, a: Arrays) -> Arrays:
    return a if a.var is None else Arrays(_activations(a) | _weight_and_bias(spec, a))


def folding(compute: Callable[..., Mapping[str, Any]]) -> Callable[..., Mapping[str, Any]]:
    """For a definition or a native that knows of no norm."""
    return lambda *args: compute(*args[:-1], folded(*args[-2:]))


def differentiate_folded(kernel: Kernel) -> None:
    plain_jvp = kernel.jvp

    def jvp(call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        if args.var is None:
            return plain_jvp(call, args, moving)
        plain, dplain = folded(call.spec, args), _activations(moving)
        if others := {name: t for name, t in moving.items() if name not in dplain}:
            fold = lambda values: _weight_and_bias(call.spec, Arrays(args | values))
            dplain |= jax.jvp(fold, [{name: args[name] for name in others}], [others])[1]
            if others.keys().isdisjoint(("w", "var", "scale")):
                del dplain["w"]
        return plain_jvp(replace(call, operands=tuple(plain)), plain, dplain)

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
