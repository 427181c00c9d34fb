"""Batch norm on cuDNN."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.evaluation import evaluate
from jaxdnn._fusion.peeling import fixed_form, unless_plain_ending
from jaxdnn._ops import cudnn
from jaxdnn._ops.arguments import widen
from jaxdnn._ops.norm import definition
from jaxdnn._ops.norm.definition import NormSpec
from jaxdnn._ops.norm.natives import ending_in_xla, frozen_gradients, summed_over_shards
from jaxdnn._ops.norm.view import Columns

_WORKSPACE = 32 * 2**20


def _view(site: Site, spec: NormSpec, a: Arrays) -> tuple[Columns, dict[str, Any]]:
    site.yield_to_next("it is slower than the kernels of jaxdnn and XLA")
    if not spec.frozen and (site.shards.names or spec.axis_name):
        raise Unsupported("it cannot pool statistics over devices or a named axis")
    if a.x.dtype == jnp.float64:
        raise Unsupported("it has no batch norm in float64")
    view = Columns(spec, a)
    ones = jnp.ones(view.statistic.shape, view.statistic.dtype)
    scale = ones if a.scale is None else view.small(a.scale)
    return view, dict(x=view.full(a.x), scale=scale)


def _saved(spec: NormSpec, view: Columns, a: Arrays) -> dict[str, Array]:
    return dict(mean=view.small(a.mean), rstd=view.small(lax.rsqrt(a.var + spec.eps)))


def forward(site: Site, spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    view, operands = _view(site, spec, a)
    operands["bias"] = jnp.zeros_like(operands["scale"]) if a.bias is None else view.small(a.bias)

    def run(epilogue: Chain) -> dict[str, Array]:
        if refusal := unless_plain_ending(epilogue):
            raise Unsupported(refusal)
        if spec.frozen and epilogue:
            raise Unsupported("it fuses nothing into a frozen norm")
        if spec.frozen:
            x, stats = widen(operands["x"]), dict(mean=view.small(a.mean), var=view.small(a.var))
            given = operands | stats | dict(x=x)
            return cudnn.run(site, "frozen_batch_norm", given, dict(y=x), eps=spec.eps)
        fixed = fixed_form(epilogue)
        return cudnn.run(
            site,
            "batch_norm",
            operands | dict(residual=view.full(a.get(fixed.residual or ""))),
            dict(y=operands["x"], mean=view.statistic, rstd=view.statistic),
            workspace=site.workspace(_WORKSPACE),
            eps=spec.eps,
            **fixed.activation.attributes,
        )

    try:
        out = run(spec.epilogue)
        y = view.restore_full(out["y"])
    except Unsupported:
        out = run(Chain())
        site.notes.append("cuDNN has no fused engine for it, so XLA adds the epilogue")
        y, _ = evaluate(spec.epilogue.whole, view.restore_full(out["y"]), a, axes=spec.axes)

    mean, var = a.mean, a.var
    if not spec.frozen:
        mean = view.restore_small(out["mean"])
        var = view.restore_small(jnp.maximum(out["rstd"] ** -2 - spec.eps, 0))
    results = dict(y=y.astype(a.x.dtype), mean=mean, var=var) | definition.handed_on(spec, a)
    if site.wants("mask"):
        z = definition.normalise(spec, a, mean, var)
        results |= evaluate(spec.forward(masked=True).whole, z, a, a.x.dtype)[1]
    return results


def backward(site: Site, spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    view, operands = _view(site, spec, a)
    z = definition.normalise(spec, a, a.mean, a.var)
    wide_dz, gradients = definition.undo_epilogue(spec, a, z)
    dz = wide_dz.astype(a.dy.dtype)
    out = cudnn.run(
        site,
        "batch_norm_grad",
        operands | _saved(spec, view, a) | dict(dy=view.full(dz)),
        dict(dx=operands["x"], dscale=view.statistic, dbias=view.statistic),
        workspace=site.workspace(_WORKSPACE),
    )
    sums = {name: site.shards.sum(view.restore_small(out[name])) for name in ("dscale", "dbias")}
    gradients = summed_over_shards(site, spec, gradients)
    if not spec.frozen:
        return gradients | sums | ending_in_xla(site, spec, a, view.restore_full(out["dx"]))
    # cuDNN's sums hold for any statistics, but its dx only for the batch's own.
    gain = lax.rsqrt(a.var + spec.eps) * view.restore_small(operands["scale"])
    dx = (wide_dz * spec.spread(gain, dz)).astype(dz.dtype)
    return gradients | sums | frozen_gradients(spec, a, **sums) | dict(dx=dx)
