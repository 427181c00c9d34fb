"""The custom call. Each vmap round it adds a leading instance axis to all its buffers, which the
target works through and XLA may partition."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxdnn._core import library

Attribute = tuple[str, tuple[int, ...], float]  # A name, and either integers or a real number.
Layout = tuple[int, ...]  # Axes from the slowest in memory to the fastest.


@dataclass(frozen=True)
class CustomCall:
    platform: str
    target: str
    operands: tuple[str, ...]
    results: tuple[tuple[str, tuple[int, ...], np.dtype], ...]
    attributes: tuple[Attribute, ...]
    texts: tuple[tuple[str, str], ...] = ()  # The attributes that are strings.
    layouts: tuple[tuple[str, Layout], ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()  # An operand, and the result that may overwrite it.
    workspace: int = 0
    instance_axes: int = 0

    @property
    def result_names(self) -> list[str]:
        return [name for name, _, _ in self.results] + ["workspace"] * bool(self.workspace)

    def __call__(self, *operands: Array) -> dict[str, Array]:
        outs = _primitive.bind(*operands, call=self)
        return {name: out for (name, _, _), out in zip(self.results, outs)}


def encode(attributes: Mapping[str, Any]) -> tuple[Attribute, ...]:
    return tuple(
        (name, (), value)
        if isinstance(value, float)
        else (name, tuple(map(int, np.atleast_1d(value))), 0.0)
        for name, value in sorted(attributes.items())
    )


_primitive = Primitive("jaxdnn_custom_call")
_primitive.multiple_results = True


@_primitive.def_abstract_eval
def _types(first: Any, *_: Any, call: CustomCall) -> list[Any]:
    instances = first.shape[: call.instance_axes]
    types = [(instances + shape, dtype) for _, shape, dtype in call.results]
    if call.workspace:
        # All instances share one workspace. The partitioner still needs it to have their axes.
        types.append(((1,) * call.instance_axes + (call.workspace,), np.dtype(np.uint8)))
    sharding = first.sharding.update(spec=jax.P())
    return [first.update(shape=s, dtype=t, sharding=sharding, weak_type=False) for s, t in types]


def _vmap(args: Any, dims: Any, *, call: CustomCall) -> tuple[Any, list[int | None]]:
    size = next(a.shape[d] for a, d in zip(args, dims) if d is not None)
    args = [batching.bdim_at_front(a, d, size) for a, d in zip(args, dims)]
    outs = _primitive.bind(*args, call=replace(call, instance_axes=call.instance_axes + 1))
    mapped: list[int | None] = [0] * len(call.results)
    if call.workspace:
        return [*outs[:-1], outs[-1][0]], [*mapped, None]
    return outs, mapped


def _sharding_rule(call: CustomCall, operands: Sequence[Any], results: Sequence[Any]) -> str:
    """The buffers share a factor for each instance axis, and have their own for the other axes."""
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{i}" for i in itertools.count(1)))
    sizes: dict[str, int] = {}

    def fresh(shape: Sequence[int]) -> list[str]:
        factors = {next(names): size for size in shape}
        sizes.update(factors)
        return list(factors)

    shared = fresh(operands[0].shape[: call.instance_axes])

    def mapping(name: str, aval: Any) -> str:
        leading = [] if name == "workspace" else shared
        return f"[{', '.join(leading + fresh(aval.shape[len(leading) :]))}]"

    ins = ", ".join(map(mapping, call.operands, operands))
    outs = ", ".join(map(mapping, call.result_names, results))
    table = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return f"#sdy.op_sharding_rule<({ins})->({outs}) {{{table}}}, custom>"


def _lower(ctx: Any, *args: Any, call: CustomCall) -> Any:
    instances, layouts, results = call.instance_axes, dict(call.layouts), call.result_names

    def minor_to_major(name: str) -> Layout | None:
        if name not in layouts:
            return None
        return (*range(instances), *(instances + axis for axis in layouts[name]))[::-1]

    extra = {}
    if instances:
        rule = _sharding_rule(call, ctx.avals_in, ctx.avals_out)
        extra["sdy.sharding_rule"] = mlir.ir.Attribute.parse(rule)
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(instances)})
    lowering = jax.ffi.ffi_lowering(
        library.cuda_target(call.target) if call.platform == "cuda" else call.target,
        operand_layouts=[minor_to_major(name) for name in call.operands],
        result_layouts=[minor_to_major(name) for name in results],
        operand_output_aliases={call.operands.index(a): results.index(b) for a, b in call.aliases},
        extra_attributes=extra,
    )
    problem = repr((call, [(aval.shape, aval.dtype) for aval in ctx.avals_in])).encode()
    digest = int.from_bytes(hashlib.sha256(problem).digest()[:7])
    framing = encode(dict(build=library.BUILD_ID, digest=digest, instance_axes=instances))
    attributes = {
        name: np.array(integers, np.int64) if integers else np.float64(real)
        for name, integers, real in call.attributes + framing
    }
    buffers = "".join(f"{name} " for name in (*call.operands, *results))
    return lowering(
        ctx, *args, target=call.target, buffers=buffers, **attributes, **dict(call.texts)
    )


batching.primitive_batchers[_primitive] = _vmap
mlir.register_lowering(_primitive, _lower)
