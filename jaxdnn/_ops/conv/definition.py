"""The three passes in plain JAX."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._ops import epilogue
from jaxdnn._ops.arguments import widen
from jaxdnn._ops.conv.spec import ConvSpec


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


def _product(result: str, spec: ConvSpec, exact: bool, a: dict[str, Array]) -> Array:
    if result == "y":
        return _correlate(spec, exact, a["x"], a["w"])
    y = a["y"]
    origin = jnp.zeros_like(y, shape=spec.shape(result, y.shape[: -1 - len(spec.axes)]))
    pull_back = jax.vjp(lambda v: _product("y", spec, exact, a | {result: v}), origin)[1]
    return pull_back(y)[0]


def definition(result: str, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    factors = {name: a[name] for name in "xwy" if name != result}
    dtype = next(iter(factors.values())).dtype
    # On a CPU, half precision would be summed as such. Elsewhere, widening first is slow.
    z = lax.platform_dependent(
        factors,
        cpu=lambda f: _product(result, spec, True, jax.tree.map(widen, f)),
        default=lambda f: widen(_product(result, spec, False, f)),
    )
    return {result: epilogue.apply(spec.activation, z, a.bias, a.residual).astype(dtype)}
