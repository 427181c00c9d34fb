"""Batch and group norm on this package's kernels. cc/common/norm.h has the targets' signature."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._ops import bit_mask
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import like, wide_type
from jaxdnn._ops.epilogue import column_workspace
from jaxdnn._ops.norm.definition import NormSpec, merge_moments

_WIDEST_GROUP = 512  # In vectors: kColumnThreads.


class Columns:
    """Views a call's arrays as `(samples, rows, channels)` and `(samples, channels)`."""

    def __init__(self, spec: NormSpec, a: Arrays) -> None:
        if a.where is not None:
            raise Unsupported("it does not take `where`")
        self._axes, self._last = spec.axes, tuple(range(-len(spec.axes), 0))
        self._moved = jnp.moveaxis(a.x, self._axes, self._last).shape
        features = self._moved[-len(spec.axes) :]
        self._parameter_shape = (len(a.x), *features) if spec.groups else features
        self.samples, self.channels = len(a.x) if spec.groups else 1, math.prod(features)
        self.rows = a.x.size // (self.samples * self.channels)
        self.transposes = self._axes != self._last
        self.statistic = like((self.samples, self.channels), wide_type(a.x.dtype))

    def full(self, x: Array | None) -> Any:
        if x is None:
            return None
        return jnp.moveaxis(x, self._axes, self._last).reshape(self.samples, self.rows, -1)

    def small(self, values: Array | None) -> Any:
        return None if values is None else values.reshape(self.samples, self.channels)

    def restore_full(self, x: Array) -> Array:
        return jnp.moveaxis(x.reshape(self._moved), self._last, self._axes)

    def restore_small(self, values: Array) -> Array:
        return values.reshape(self._parameter_shape)


class _Target:
    """What the forward and the backward calls share."""

    def __init__(self, site: Site, spec: NormSpec, a: Arrays) -> None:
        self.site, self.spec, self.view = site, spec, Columns(spec, a)
        view, vector = self.view, bit_mask.bits(a.x.dtype)
        self.pooled = view.channels // spec.groups if spec.groups else 1
        if view.transposes:
            site.yield_to_next("the channels are not last, and XLA needs no transposes")
        if site.platform == "cuda":
            if view.channels % vector:
                site.yield_to_next("the channels do not fill 16-byte vectors")
                vector = 1
            if math.lcm(self.pooled, vector) > _WIDEST_GROUP * vector:
                raise Unsupported(f"a group of {self.pooled} channels is too wide")
        self.workspace = column_workspace(site, view.channels, a.x.dtype)
        self.operands = dict(x=view.full(a.x), scale=view.small(a.scale), bias=view.small(a.bias))
        # Statistics that span devices or a named axis are pooled between two launches.
        self.spans = not (spec.groups or spec.frozen) and bool(site.shards.names or spec.axis_name)

    def run(self, name: str, operands: Mapping[str, Any], results: Any, **attributes: Any) -> Any:
        return self.site.run(
            name,
            self.operands | dict(operands),
            results,
            workspace=self.workspace,
            pooled=self.pooled,
            eps=self.spec.eps,
            **(self.spec.activation.attributes | attributes),
        )

    def average(self, values: Array) -> Array:
        shards = self.site.shards
        return lax.pmean(shards.sum(values) / shards.count, self.spec.axis_name)


def forward(site: Site, spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    if spec.frozen and not spec.activation and a.residual is None and site.platform == "cuda":
        site.yield_to_next("XLA fuses an element-wise op into its neighbours")
    target = _Target(site, spec, a)
    view, x = target.view, target.operands["x"]
    measured = dict(mean=view.statistic, var=view.statistic)
    stats = dict(mean=view.small(a.mean), var=view.small(a.var)) if spec.frozen else {}
    writes = site.wants("y") or site.wants("mask")
    if not spec.frozen and (target.spans or not writes):
        stats = target.run("norm", {}, measured, measure=True)
        if target.spans:
            stats = dict(zip(stats, merge_moments(stats["mean"], stats["var"], target.average)))
    results = {}
    if writes:
        mask_shape = (*x.shape[:2], view.channels // bit_mask.bits(x.dtype))
        wanted = dict(y=x, mask=like(mask_shape, jnp.uint8) if site.wants("mask") else None)
        operands = stats | dict(residual=view.full(a.residual))
        out = target.run("norm", operands, wanted | ({} if stats else measured), measure=not stats)
        stats = stats or {name: out[name] for name in measured}
        results["y"] = view.restore_full(out["y"])
        if site.wants("mask"):
            results["mask"] = out["mask"].reshape(*a.x.shape[:-1], -1)
    return results | {name: view.restore_small(value) for name, value in stats.items()}


def frozen_gradients(spec: NormSpec, a: Arrays, dscale: Array, dbias: Array) -> dict[str, Array]:
    """Those of the statistics, which follow from the parameters'."""
    rstd, scale = lax.rsqrt(a.var + spec.eps), 1 if a.scale is None else a.scale
    return dict(dmean=-dbias * scale * rstd, dvar=-0.5 * dscale * scale * rstd * rstd)


def backward(site: Site, spec: NormSpec, a: Arrays) -> Mapping[str, Array]:
    target = _Target(site, spec, a)
    view, x = target.view, target.operands["x"]
    operands = dict(mean=view.small(a.mean), var=view.small(a.var), dy=view.full(a.dy))
    gates = dict(mask=view.full(a.mask), residual=view.full(a.residual))
    gated = a.mask is not None or a.residual is not None
    results = dict(dscale=view.statistic, dbias=view.statistic, dz=x if gated else None)
    results["dx"] = x if site.wants("dx") and not target.spans else None
    out = target.run("norm_grad", operands | gates, results, frozen=spec.frozen)

    if site.wants("dx") and target.spans:
        # The scale comes in before the pooling, since it may differ along the named axis.
        weight = (1 if a.scale is None else view.small(a.scale)) / view.rows
        means = dict(offset=out["dbias"], slope=out["dscale"])
        operands |= {name: target.average(weight * sums) for name, sums in means.items()}
        operands["dy"] = out.get("dz", operands["dy"])
        undone = Activation().attributes if gated else {}
        out |= target.run("norm_grad", operands, dict(dx=x), frozen=False, **undone)

    gradients = {name: view.restore_small(out[name]) for name in ("dscale", "dbias")}
    if not spec.groups:  # Over `axis_name`, JAX itself sums the gradients of shared operands.
        gradients = {name: site.shards.sum(value) for name, value in gradients.items()}
    if spec.frozen:
        gradients |= frozen_gradients(spec, a, **gradients)
    if site.wants("dx"):
        gradients["dx"] = view.restore_full(out["dx"])
    return gradients | {"dresidual": view.restore_full(out["dz"]) if gated else a.dy}
