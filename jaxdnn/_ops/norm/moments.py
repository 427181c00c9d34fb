"""The mean and variance of each channel as an op of their own, which a neighbour can take over."""

from collections.abc import Mapping
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.op import Op
from jaxdnn._fusion.chain import Chain
from jaxdnn._ops.arguments import widen
from jaxdnn._ops.norm import definition, natives, sharding
from jaxdnn._ops.norm.definition import NormSpec
from jaxdnn._ops.norm.on_cpu import OnCpu
from jaxdnn._ops.norm.on_gpu import OnGpu


def _definition(spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    return dict(zip(("mean", "var"), definition.statistics(spec, a)))


def _jvp(op: Op, call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    """Its transpose is element-wise, so XLA merges that into the sum of x's gradients."""
    outs = op.bind(call, args, results=("mean", "var"))
    if not call.spec.tracked:
        return outs, Arrays()
    axes = range(op.leading_ndim(call, "mean"), args.x.ndim - 1)
    centred, dx = widen(args.x) - jnp.expand_dims(outs.mean, axes), widen(moving.x)
    return outs, Arrays(mean=dx.mean(axes), var=2 * (centred * dx).mean(axes))


def _op(by_sample: bool) -> Op:
    kernels: dict[str, type[natives.Kernels]] = {"cpu": OnCpu, "cuda": OnGpu}
    op = Op(
        "moments",
        _definition,
        {(platform, "native"): partial(natives.forward, k) for platform, k in kernels.items()},
        batched="x mean var" if by_sample else "x",
        independent=by_sample,
        outline=definition.outline,
        labels=sharding.labels,
        spatial=sharding.on_spatial_shard,
    )
    op.jvp = partial(_jvp, op)
    return op


_OPS = {by_sample: _op(by_sample) for by_sample in (False, True)}


def moments(x: Array, by_sample: bool, tracked: bool) -> list[Array]:
    """Of `(batch, ..., channels)`. Gradients flow through them only if they are `tracked`."""
    groups = x.shape[-1] if by_sample else None
    spec = NormSpec((-1,), 0.0, Chain(), tracked=tracked, groups=groups, sample_ndim=x.ndim - 1)
    return [*_OPS[by_sample](spec, None, dict(x=x), results="mean var").values()]
