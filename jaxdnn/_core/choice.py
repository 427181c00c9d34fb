"""Chooses a call's implementation. Lowering is the first point at which the platform is known."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax import Array
from jax.interpreters import mlir

from jaxdnn._core import partition
from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site

if TYPE_CHECKING:
    from jaxdnn._core.kernel import Kernel


class Choice(NamedTuple):
    implementation: str
    reason: str
    scope: str


_record: ContextVar[dict[Hashable, Choice] | None] = ContextVar("record", default=None)


@contextmanager
def recording() -> Iterator[dict[Hashable, Choice]]:
    """Collects the choices made inside, by `key`."""
    choices: dict[Hashable, Choice] = {}
    token = _record.set(choices)
    try:
        yield choices
    finally:
        _record.reset(token)


def key(kernel: Kernel, call: Call, avals: Sequence[Any]) -> Hashable:
    return kernel, call, tuple((a.shape, a.dtype, a.sharding.spec) for a in avals)


def lower(kernel: Kernel, platform: str | None, ctx: Any, *args: Any, call: Call) -> Any:
    # JAX's profiler shows the scope. While recording, it also tells different calls apart.
    scope, choices = f"jaxdnn.{kernel.name}", _record.get()
    if choices is not None:
        own = key(kernel, call, ctx.avals_in)
        scope = choices[own].scope if own in choices else f"{scope}.{len(choices)}"

    def emit(f: partition.Function) -> Any:
        f = jax.named_scope(scope)(partition.with_auto_axes(f, ctx.avals_in, ctx.avals_out))
        return mlir.lower_fun(f)(ctx, *args)

    def record(implementation: str, reasons: Sequence[str]) -> None:
        if choices is not None:
            choices[own] = Choice(implementation, "; ".join(dict.fromkeys(reasons)), scope)

    named = call.implementation
    preferred = named or call.settings.implementation
    asked_for = "named in the call" if named else "preferred by the settings"
    reasons = [asked_for] if preferred == "xla" else _bars_to_kernels(kernel, call, ctx)
    if not reasons:
        offered = [i for p, i in kernel.natives if p == platform and named in (None, i)]
        for implementation in sorted(offered, key=lambda i: i != preferred):
            notes = [asked_for] if implementation == preferred else []
            assert platform is not None
            site = partial(Site, call, platform, asked=implementation == preferred, notes=notes)
            try:  # A native refuses while it is traced, before any IR is written.
                outs = emit(
                    _whole(kernel, kernel.natives[platform, implementation], site, call, ctx)
                )
            except Unsupported as error:
                reasons.append(str(error) if named else f"not {implementation}: {error}")
                continue
            record(implementation, notes + reasons or ["the first choice for this op"])
            return outs
        reasons = reasons or [f"there is no such kernel for {ctx.module_context.platforms[0]}"]
        if named:
            raise Unsupported(f"{kernel.name}: implementation={named!r} cannot run: {reasons[0]}")
    record("xla", reasons)
    return emit(kernel.defined(call))


def _bars_to_kernels(kernel: Kernel, call: Call, ctx: Any) -> list[str]:
    if any(isinstance(a.size, int) and a.size == 0 for a in (*ctx.avals_in, *ctx.avals_out)):
        return ["an array is empty"]
    if call.implementation is not None:
        return []
    if ctx.module_context.lowering_parameters.for_export:
        return ["an exported program must run without jaxdnn"]
    for name, aval in zip(call.operands, ctx.avals_in):
        if any(tuple(aval.sharding.spec)[kernel.leading_ndim(call, name) :]):
            return [f"{name} is sharded, and kernels partition only the batch"]
    return []


def _whole(kernel: Kernel, native: Any, site: Any, call: Call, ctx: Any) -> partition.Function:
    """Extends a native from one shard to the primitive's own operands."""

    def shard(shards: partition.Shards, *args: Array) -> list[Array]:
        results = native(site(shards), call.spec, Arrays(zip(call.operands, args)))
        return [results[name] for name in call.results]

    one_group = partition.over_shards(
        shard,
        partition.count_devices(ctx),
        call.batch_ndim,
        [name in kernel.batched for name in call.operands],
        [name in kernel.batched for name in call.results],
    )
    return partition.vmapped(one_group, call.groups)
