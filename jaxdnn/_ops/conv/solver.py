"""Runs one pass of a convolution through its rewrites, and then on a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.site import Site
from jaxdnn._ops import window
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import like, widen
from jaxdnn._ops.conv.definition import finish
from jaxdnn._ops.conv.rewrites import Rewriter
from jaxdnn._ops.conv.spec import ConvSpec

SUFFIXES = {"y": "", "x": "_dx", "w": "_dw"}
OUTPUTS_FIRST = (4, 0, 1, 2, 3)  # How cuDNN's fast engines want the weight.
_EPILOGUE = ("gain", "bias", "residual")

Solve = Callable[[ConvSpec, Arrays], Array]


def batch_of(a: Arrays) -> tuple[int, ...]:
    return (a.y if a.x is None else a.x).shape[:1]


def dtype_of(a: Arrays) -> Any:
    return (a.y if a.x is None else a.x).dtype


def has_epilogue(spec: ConvSpec, a: Arrays) -> bool:
    return bool(spec.activation) or any(name in a for name in _EPILOGUE)


def then_epilogue(spec: ConvSpec, a: Arrays, solve: Solve, keep: str = "") -> Array:
    """Solves the problem with at most the operand `keep` fused, and leaves the rest to XLA."""
    keep = "" if "gain" in a else keep  # The gain comes first.
    rest = Arrays((k, v) for k, v in a.items() if k in _EPILOGUE and k != keep)
    bare = Arrays((k, v) for k, v in a.items() if k not in rest)
    z = widen(solve(replace(spec, activation=Activation()), bare))
    return finish(spec, z, rest).astype(dtype_of(a))


def summed_over_shards(site: Site, result: str, value: Array) -> Mapping[str, Array]:
    if result == "w" and site.shards.names:
        value = site.shards.sum(widen(value)).astype(value.dtype)
    return {result: value}


def shapes_in_3d(spec: ConvSpec, batch: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Those of x, w and y, as targets take them."""
    solid = replace(spec, axes=window.in_3d(spec.axes))
    return {name: solid.shape(name, batch) for name in "xwy"}


def attributes_of(spec: ConvSpec) -> dict[str, Any]:
    """What cc/common/conv.h reads."""
    geometry = window.attributes(spec.axes)
    return dict(feature_groups=spec.groups, **geometry, **spec.activation.attributes)


def launch(
    site: Site, family: str, result: str, spec: ConvSpec, a: Arrays, **options: Any
) -> Array:
    shapes = shapes_in_3d(spec, batch_of(a))
    shapes |= {"residual": shapes[result], **dict.fromkeys(("gain", "bias"), shapes[result][-1:])}
    out = site.run(
        family + SUFFIXES[result],
        {name: v.reshape(shapes[name]) for name, v in sorted(a.items())},
        {result: like(shapes[result], dtype_of(a))},
        **attributes_of(spec),
        **options,
    )
    return out[result].reshape(spec.shape(result, batch_of(a)))


@dataclass(frozen=True)
class Solver:
    """`on_target` solves the problem that the rewrites leave."""

    site: Site
    result: str
    on_target: Solve
    takes_groups: bool = True

    def rewritten(self, spec: ConvSpec, a: Arrays, steps: Sequence[Rewriter]) -> Array:
        if not steps:
            return self._merging_vmaps(spec, a)
        rewrite = steps[0](spec)
        if rewrite is None:
            return self.rewritten(spec, a, steps[1:])
        back = rewrite.maps.get(self.result)
        if back and self.result == "x" and has_epilogue(spec, a) and "x" not in rewrite.reshaped:
            return then_epilogue(spec, a, partial(self.rewritten, steps=steps))
        self.site.notes.append(rewrite.note)
        maps = {**rewrite.maps, "residual": back}
        if rewrite.spec.outputs != spec.outputs:
            maps |= {"gain": back, "bias": back}
        mapped = Arrays((name, f(v) if (f := maps.get(name)) else v) for name, v in a.items())
        value = self.rewritten(rewrite.spec, mapped, steps[1:])
        if back is None:
            return value
        origin = jnp.zeros_like(value, shape=spec.shape(self.result, batch_of(a)))
        return jax.vjp(back, origin)[1](value)[0]

    def _merging_vmaps(self, spec: ConvSpec, a: Arrays) -> Array:
        """A vmap over weights becomes more feature groups, and so stays one launch."""
        # XLA cannot partition those.
        if self.site.shards.names or not self.takes_groups or not self.site.call.groups:
            return self.on_target(spec, a)

        @jax.custom_batching.custom_vmap
        def solve(arrays: dict[str, Array]) -> Array:
            return self.on_target(spec, Arrays(arrays))

        @solve.def_vmap
        def merge(size: int, mapped: Any, arrays: dict[str, Array]) -> tuple[Array, bool]:
            def merged(v: Array, is_mapped: bool) -> Array:
                v = jnp.moveaxis(v if is_mapped else lax.broadcast(v, [size]), 0, -2)
                return v.reshape(*v.shape[:-2], -1)

            sizes = {k: size * getattr(spec, k) for k in ("inputs", "outputs", "groups")}
            operands = Arrays(jax.tree.map(merged, arrays, mapped[0]))
            out = self._merging_vmaps(replace(spec, **sizes), operands)
            return jnp.moveaxis(out.reshape(*out.shape[:-1], size, -1), -2, 0), True

        return solve(dict(a))
