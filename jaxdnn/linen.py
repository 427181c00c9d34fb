"""Flax linen's layers on jaxdnn's kernels, with `residual=` and `activation=` added to the call.

Constructors, variables and numbers are Flax's, so a checkpoint of its layers loads unchanged.
"""

import dataclasses as _dataclasses
from typing import Any as _Any

import flax.linen as _nn
from jax import Array as _Array

from jaxdnn._accelerate.entry import rewritten as _rewritten
from jaxdnn._accelerate.layers import finish as _finish

__all__ = ["BatchNorm", "Conv", "ConvTranspose", "GroupNorm"]


def _call(
    layer: _Any, base: _Any, residual: _Any, activation: _Any, *args: _Any, **kwargs: _Any
) -> _Array:
    makes_variables = layer.is_initializing() or layer.is_mutable_collection("params")
    if makes_variables or getattr(layer, "conv_general_dilated_cls", None):
        return _finish(layer, base.__call__(layer, *args, **kwargs), residual, activation)
    # A bound module cannot change its variables inside a trace, so a detached twin runs there.
    fields = (f.name for f in _dataclasses.fields(base) if f.name not in ("parent", "name"))
    twin = base(**{name: getattr(layer, name) for name in fields}, parent=None)
    mutable = ["batch_stats"] * layer.is_mutable_collection("batch_stats")

    def run() -> _Any:
        y, changed = twin.apply(layer.variables, *args, **kwargs, mutable=mutable)
        return _finish(layer, y, residual, activation), changed

    y, changed = _rewritten(run)
    for name, value in changed.get("batch_stats", {}).items():
        layer.put_variable("batch_stats", name, value)
    return y


class Conv(_nn.Conv):
    """`flax.linen.Conv`, then `activation(y + residual)`."""

    @_nn.compact
    def __call__(self, inputs: _Array, *, residual: _Any = None, activation: _Any = None) -> _Array:
        return _call(self, _nn.Conv, residual, activation, inputs)


class ConvTranspose(_nn.ConvTranspose):
    """`flax.linen.ConvTranspose`, then `activation(y + residual)`."""

    @_nn.compact
    def __call__(self, inputs: _Array, *, residual: _Any = None, activation: _Any = None) -> _Array:
        return _call(self, _nn.ConvTranspose, residual, activation, inputs)


class BatchNorm(_nn.BatchNorm):
    """`flax.linen.BatchNorm`, then `activation(y + residual)`."""

    @_nn.compact
    def __call__(
        self,
        x: _Array,
        use_running_average: bool | None = None,
        *,
        mask: _Array | None = None,
        residual: _Any = None,
        activation: _Any = None,
    ) -> _Array:
        return _call(self, _nn.BatchNorm, residual, activation, x, use_running_average, mask=mask)


class GroupNorm(_nn.GroupNorm):
    """`flax.linen.GroupNorm`, then `activation(y + residual)`."""

    @_nn.compact
    def __call__(
        self,
        x: _Array,
        *,
        mask: _Array | None = None,
        residual: _Any = None,
        activation: _Any = None,
    ) -> _Array:
        return _call(self, _nn.GroupNorm, residual, activation, x, mask=mask)
