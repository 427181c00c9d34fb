"""Runs expressions in plain JAX. That is their definition, and how a peeled part is computed."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdnn._fusion import bit_mask, fp8
from jaxdnn._fusion.chain import Chain, Step, unused
from jaxdnn._fusion.expression import IN_FP8, Expression, Z, apply, channel, in_order, is_wide
from jaxdnn._fusion.operations import OPERATIONS


def _values(
    roots: Iterable[Expression], leaf: Any, dtype: Any, stored: Any = None
) -> dict[Expression, Any]:
    values: dict[Expression, Any] = {}
    for e in in_order(roots):
        if e.op == "constant":
            with np.errstate(over="ignore"):
                values[e] = np.dtype(dtype).type(e.label)
        elif e.op == "round":
            values[e] = OPERATIONS[e.op].jax(values[e.args[0]], jnp.finfo(stored))
        else:
            values[e] = OPERATIONS[e.op].jax(*map(values.get, e.args)) if e.args else leaf(e)
    return values


def evaluate(
    step: Step,
    z: Array,
    arrays: Mapping[str, Array],
    dtype: Any = None,
    axes: tuple[int, ...] = (-1,),
    spatial: int = 0,
) -> tuple[Array, dict[str, Array]]:
    """The step's value, in the type of sums, and its results. `axes` are those of the channels.

    Emitted tensors have `dtype`, which is that of `z` by default. A sum by sample runs over the
    `spatial` axes before the channels.
    """
    dtype, wide = dtype or z.dtype, np.float64 if z.dtype == np.float64 else np.float32
    others = [axis for axis in range(-z.ndim, 0) if axis not in axes]
    like = z if z.dtype == dtype else jnp.zeros_like(z, dtype)

    def leaf(e: Expression) -> Array:
        if e.op == "bit":
            return bit_mask.unpack(arrays[e.label], like)
        if e.op == "channel":
            return jnp.expand_dims(arrays[e.label], others)
        if e.op == "sample":
            return jnp.expand_dims(arrays[e.label], range(arrays[e.label].ndim - 1, z.ndim - 1))
        return (z if e is Z else arrays[e.label]).astype(wide)

    values = _values(step.roots, leaf, wide, dtype)

    def full(e: Expression) -> Array:
        return jnp.zeros_like(z, wide) + values[e] if e.is_by_sample else values[e]

    def emitted(name: str, e: Expression) -> Array:
        if e.is_boolean:
            return bit_mask.pack(values[e], dtype)
        if name.endswith(IN_FP8):
            return fp8.to_bytes(full(e))
        return (z if e is Z else full(e)).astype(wide if is_wide(name) else dtype)

    results = {name: emitted(name, e) for name, e in step.emits}
    results |= {name: full(e).sum(others) for name, e in step.sums}
    results |= {name: full(e).sum(range(-1 - spatial, -1)) for name, e in step.sample_sums}
    return full(step.value), results


def types_of(step: Step, like: Any, spatial: int = 0) -> dict[str, jax.ShapeDtypeStruct]:
    """Those of a step's results, where `like` has that of an emitted tensor."""
    shape, dtype = like.shape, like.dtype
    wide = np.float64 if dtype == np.float64 else np.float32
    types = {
        name: (bit_mask.shape(shape, dtype), np.uint8)
        if e.is_boolean
        else (shape, wide if is_wide(name) else dtype)
        for name, e in step.emits
    }
    for sums, batch in (step.sums, ()), (step.sample_sums, shape[: -1 - spatial]):
        types |= {name: ((*batch, shape[-1]), wide) for name, _ in sums}
    return {name: jax.ShapeDtypeStruct(*pair) for name, pair in types.items()}


def evaluate_by_channel(e: Expression, arrays: Mapping[str, Array], like: Any) -> Array:
    """An array with the shape and the type of `like`."""
    value = _values([e], lambda leaf: arrays[leaf.label], like.dtype)[e]
    return jnp.broadcast_to(value, like.shape)


def hoist(chain: Chain, arrays: Mapping[str, Array], like: Any) -> tuple[Chain, dict[str, Array]]:
    """Computes each scale and bias now. Returns a chain that reads those, and its arrays."""
    steps, computed = [], dict(arrays)
    for step in chain:
        if step.kind in ("scale", "bias") and (part := step.value.args[1]).args:
            name = unused("hoisted", computed)
            computed[name] = evaluate_by_channel(part, arrays, like)
            step = Step(apply(step.value.op, Z, channel(name)))
        steps.append(step)
    hoisted = Chain(tuple(steps))
    unread = set(chain.operands) - set(hoisted.operands)
    return hoisted, {name: array for name, array in computed.items() if name not in unread}
