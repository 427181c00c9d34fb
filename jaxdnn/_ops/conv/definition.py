"""The three passes in plain JAX."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._fusion.evaluation import evaluate, types_of
from jaxdnn._fusion.expression import Z
from jaxdnn._ops.arguments import like, wide_type, widen
from jaxdnn._ops.conv.spec import SOURCES, Y_SUM, ConvSpec
from jaxdnn._ops.slices import MOST_SLICES


def _correlate(spec: ConvSpec, exact: bool, x: Array, w: Array) -> Array:
    """With `exact`, no pass is handed negative padding, which XLA gets wrong on the CPU."""
    if not spec.axes:
        return jnp.matmul(x, w, precision=spec.precision)
    inside, outside = [], []
    for a in spec.axes:
        high = a.high if exact or a.high <= -a.stride else max(a.high, 0)
        kept = [min(max(side, 0), a.reach) for side in (a.low, high)]
        if a.size + min(a.low, 0) + min(high, 0) < 1:  # All of x is cropped away.
            kept = [0, 0]
        inside.append((kept[0], kept[1]))
        outside.append((a.low - kept[0], high - kept[1], 0))
    batch = x.shape[: -1 - len(spec.axes)]
    x = x.reshape(spec.shape("x", (math.prod(batch),)))
    if any(map(any, outside)):
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *outside, (0, 0, 0)])
    spatial = "DHW"[-len(spec.axes) :]
    y = lax.conv_general_dilated(
        x,
        w,
        [a.stride for a in spec.axes],
        inside,
        rhs_dilation=[a.dilation for a in spec.axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=spec.groups,
        precision=spec.precision,
    )
    return y.reshape(spec.shape("y", batch))


def _weight_gradient_by_tap(spec: ConvSpec, x: Array, y: Array) -> Array:
    """For groups, XLA's own weight gradient gathers a sharded batch, and is wrong for some
    shardings of the channels. A product for each tap is neither."""
    batch_ndim = x.ndim - 1 - len(spec.axes)
    lows, highs = ([max(getattr(a, side), 0) for a in spec.axes] for side in ("low", "high"))
    x = jnp.pad(x, [(0, 0)] * batch_ndim + [*zip(lows, highs), (0, 0)])
    x, y = (a.reshape(*a.shape[:-1], spec.groups, a.shape[-1] // spec.groups) for a in (x, y))
    summed = tuple(range(x.ndim - 2))
    numbers = ((summed, summed), ((x.ndim - 2,), (x.ndim - 2,)))

    def one_tap(taps: Any) -> Array:
        part = x
        for i, (a, low) in enumerate(zip(spec.axes, lows)):
            start, span = taps[i] * a.dilation + low - a.low, (a.out - 1) * a.stride + 1
            if isinstance(start, Array):
                part, start = lax.dynamic_slice_in_dim(part, start, span, batch_ndim + i), 0
            part = lax.slice_in_dim(part, start, start + span, a.stride, batch_ndim + i)
        return lax.dot_general(part, y, numbers, spec.precision).swapaxes(0, 1)

    taps = np.indices([a.window for a in spec.axes], np.int32).reshape(len(spec.axes), -1).T
    unrolled = len(taps) <= MOST_SLICES  # A loop's slices would gather a sharded image.
    each = jnp.stack([*map(one_tap, taps.tolist())]) if unrolled else lax.map(one_tap, taps)
    return each.reshape(spec.core_shape("w"))


def _product(result: str, spec: ConvSpec, exact: bool, a: dict[str, Array]) -> Array:
    if result == "y":
        return _correlate(spec, exact, a["x"], a["w"])
    y = a["y"]
    if result == "w" and spec.groups > 1 and (exact or jax.sharding.get_abstract_mesh().auto_axes):
        return _weight_gradient_by_tap(spec, a["x"], y)
    origin = jnp.zeros_like(y, shape=spec.shape(result, y.shape[: -1 - len(spec.axes)]))
    pull_back = jax.vjp(lambda v: _product("y", spec, exact, a | {result: v}), origin)[1]
    return pull_back(y)[0]


def y_sum(y: Array, instances: int = 0) -> Array:
    return widen(y).sum(range(instances, y.ndim - 1))


def definition(result: str, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    source, prologue = SOURCES[result], spec.prologue.whole
    dtype = a[source].dtype
    value, early = evaluate(prologue, a[source], a)
    factors = a if prologue.value is Z else a | {source: value}
    # On a CPU, half precision would be summed as such. Elsewhere, widening first is slow.
    z = lax.platform_dependent(
        {name: factors[name].astype(dtype) for name in "xwy" if name != result},
        cpu=lambda f: _product(result, spec, True, jax.tree.map(widen, f)),
        default=lambda f: widen(_product(result, spec, False, f)),
    )
    ending = spec.epilogue.whole.emitting(result)
    early |= {Y_SUM: y_sum(a.y)} if result == "w" else {}
    return early | evaluate(ending, z, a, dtype, spatial=len(spec.axes))[1]


def types(result: str, spec: ConvSpec, a: Arrays) -> Mapping[str, Any]:
    source = a[SOURCES[result]]
    own = like(spec.shape(result, source.shape[: -1 - len(spec.axes)]), source.dtype)
    early = types_of(spec.prologue.whole, source)
    early |= {Y_SUM: like([spec.outputs], wide_type(source.dtype))} if result == "w" else {}
    return early | types_of(spec.epilogue.whole.emitting(result), own, len(spec.axes))
