"""Rounds many small float32 weights to half precision in one launch. XLA makes one for each."""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdnn._core import partition, settings
from jaxdnn._core.call import Call
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.sections import Sections
from jaxdnn._core.site import Site
from jaxdnn._nvrtc.launch import Launch, Target
from jaxdnn._nvrtc.parameters import Value, in_sections, pointer, record
from jaxdnn._ops.arguments import ceil_div, like

VECTOR = 4  # A weight's size must be a multiple of this.
_THREADS = 256
_TARGET = Target("cast_weights")
_primitive = Primitive("cast_weights")
_primitive.multiple_results = True


def cast_weights(dtype: Any, *weights: Array) -> list[Array]:
    return _primitive.bind(*weights, dtype=dtype, options=settings.current())


def _one_by_one(*weights: Array, dtype: Any, **_: Any) -> list[Array]:
    return [lax.convert_element_type(w, dtype) for w in weights]


def _in_one_launch(*weights: Array, dtype: Any, options: settings.Settings) -> Sequence[Array]:
    def of_weight(section: str, _: int) -> Value:
        return record(
            "Weight", wide=pointer("float", f"wide{section}"), to=pointer("T", f"to{section}")
        )

    if sum(w.size for w in weights) >= 2**31:
        raise Unsupported("it takes fewer than 2**31 elements")
    vectors = [w.size // VECTOR for w in weights]
    launch = Launch(
        "tensor/cast_weights",
        dtype,
        dict(V=VECTOR, kThreads=_THREADS),
        dict(weights=in_sections(vectors, sum(vectors), of_weight)),
        blocks=[ceil_div(sum(vectors), _THREADS)],
        threads=[_THREADS],
    )
    site = Site(Call(None, options, None, (), (), 0), "cuda", partition.Shards((), 1), False)
    results = Sections(tuple(like(w.shape, dtype) for w in weights))
    return _TARGET(site, [launch], dict(wide=Sections(weights)), dict(to=results))["to"].arrays


def _on_the_gpu(ctx: Any, *weights: Any, **params: Any) -> Any:
    """On several devices, XLA would gather a sharded weight before the kernel has halved it."""
    is_exported = ctx.module_context.lowering_parameters.for_export
    is_wanted = params["options"].implementation in (None, "native")
    if is_wanted and not is_exported and partition.count_devices(ctx) == 1:
        with contextlib.suppress(Unsupported):
            return mlir.lower_fun(_in_one_launch)(ctx, *weights, **params)
    return mlir.lower_fun(_one_by_one)(ctx, *weights, **params)


def _jvp(weights: Any, tangents: Any, *, dtype: Any, **params: Any) -> Any:
    """XLA merges the cast of each gradient into the optimizer's update."""
    rounded = lambda t: (
        ad.Zero(t.aval.update(dtype=dtype))
        if isinstance(t, ad.Zero)
        else lax.convert_element_type(t, dtype)
    )
    return _primitive.bind(*weights, dtype=dtype, **params), [*map(rounded, tangents)]


def _transpose(cts: Any, *weights: Any, **_: Any) -> list[Any]:
    is_wanted = lambda ct, w: ad.is_undefined_primal(w) and not isinstance(ct, ad.Zero)
    return [ct.astype(w.aval.dtype) if is_wanted(ct, w) else None for ct, w in zip(cts, weights)]


_primitive.def_impl(_one_by_one)
_primitive.def_abstract_eval(lambda *avals, dtype, **_: [a.update(dtype=dtype) for a in avals])
ad.primitive_jvps[_primitive], ad.primitive_transposes[_primitive] = _jvp, _transpose
batching.primitive_batchers[_primitive] = lambda args, dims, **p: (_one_by_one(*args, **p), dims)
mlir.register_lowering(_primitive, mlir.lower_fun(_one_by_one))
mlir.register_lowering(_primitive, _on_the_gpu, "cuda")
