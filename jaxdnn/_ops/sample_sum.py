"""The sum of a function over each sample's pixels, as squeeze-and-excitation takes it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.op import Op
from jaxdnn._core.partition import vmapped
from jaxdnn._core.site import Site
from jaxdnn._fusion import adjoint
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.evaluation import evaluate, types_of
from jaxdnn._fusion.expression import Expression
from jaxdnn._ops import elementwise_kernel
from jaxdnn._ops.arguments import widen
from jaxdnn._ops.epilogue import EpilogueSpec, on_spatial_shard


def _definition(spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    return evaluate(spec.epilogue.whole, a.x, a, spatial=spec.spatial)[1]


def _on_the_gpu(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    return elementwise_kernel.run(site, spec.epilogue.whole, a.x, a)


def _summing(terms: Mapping[str, Expression]) -> Chain:
    return Chain((Step(sample_sums=tuple(terms.items())),))


@partial(jax.checkpoint, static_argnums=(0, 1), prevent_cse=False)
def _along_x(slope: Expression, spatial: int, a: dict[str, Array], dx: Array) -> Array:
    """Its transpose is element-wise, so XLA merges that into the sum of x's gradients."""
    return (evaluate(Step(slope), a["x"], a)[0] * widen(dx)).sum(range(-1 - spatial, -1))


def _jvp(call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    """The forward pass also sums the slopes along the small operands, which spares another pass."""
    spec, terms = call.spec, call.spec.epilogue.whole.results
    small = [name for name in moving if name != "x"]
    slopes = {name: adjoint.slopes(terms[name]) for name in call.results}
    terms |= {f"{name}_by_{n}": slopes[name][n] for name in call.results for n in small}
    outs = _OP.bind(call, args, spec=replace(spec, epilogue=_summing(terms)), results=tuple(terms))

    def tangent(name: str, outs: dict[str, Array], *given: dict[str, Array]) -> list[Array]:
        args, moving = given
        shares = [
            jnp.broadcast_to(moving[n], outs[name].shape) * outs[f"{name}_by_{n}"] for n in small
        ]
        if "x" in moving:
            shares.append(
                _along_x(slopes[name][adjoint.INPUT.label], spec.spatial, args, moving["x"])
            )
        return [reduce(lax.add, shares)]

    each = lambda name: vmapped(partial(tangent, name), call.instances)(
        *map(dict, (outs, args, moving))
    )
    return outs, Arrays((name, each(name)[0]) for name in call.results)


_OP = Op(
    "sample_sum",
    _definition,
    {("cuda", "native"): _on_the_gpu},
    batched="x",
    types=lambda spec, a: types_of(spec.epilogue.whole, a.x, spec.spatial),
    spatial=on_spatial_shard,
)
_OP.jvp = _jvp


def sample_sum(chain: Chain, x: Array, operands: Mapping[str, Array]) -> Array:
    """Of `chain(x)`, for x of `(batch, ..., channels)` and operands by channel or by sample."""
    spec = EpilogueSpec(_summing(dict(total=chain.whole.value)), spatial=x.ndim - 2)
    return _OP(spec, None, dict(x=x, **operands), results="total").total
