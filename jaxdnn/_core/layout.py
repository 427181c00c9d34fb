"""Keeps XLA from spreading the layout that one kernel wants for a weight.

XLA gives a whole element-wise computation the layout of any one of its values. A gradient that is
written transposed so makes the optimizer transpose its float32 state there and back, and a shared
constant passes that on to every weight of the same shape.
"""

from typing import Any

from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_primitive = Primitive("row_major")


def row_major(x: Array) -> Array:
    """`x` itself. On a GPU, it and its gradient lie here as JAX stores arrays."""
    return _primitive.bind(x)


def _on_the_gpu(ctx: Any, x: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # The constraint has no stable form.
        return [x]
    constrained = lambda x: [with_layout_constraint(x, Layout(tuple(range(x.ndim))))]
    return mlir.lower_fun(constrained)(ctx, x)


_primitive.def_impl(lambda x: x)
_primitive.def_abstract_eval(lambda x: x)
ad.deflinear2(_primitive, lambda ct, _: [row_major(ct)])
batching.defvectorized(_primitive)
mlir.register_lowering(_primitive, lambda ctx, x: [x])
mlir.register_lowering(_primitive, _on_the_gpu, "cuda")
