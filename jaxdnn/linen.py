"""Flax linen's layers on jaxdnn's kernels, with `residual=` and `activation=` added to the call.

Constructors, variables and numbers are Flax's, so a checkpoint of its layers loads unchanged.
"""

import inspect as _inspect
from typing import Any as _Any

import flax.linen as _nn
from jax import Array as _Array

from jaxdnn._accelerate.layers import finish as _finish
from jaxdnn._accelerate.tracing import rewritten as _rewritten

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
]


def _call(
    layer: _Any, base: _Any, residual: _Any, activation: _Any, *args: _Any, **kwargs: _Any
) -> _Array:
    # Flax has wrapped our `__call__` already. Its own wrapper would run the interceptors again.
    method = _inspect.unwrap(base.__call__)
    run = lambda: _finish(layer, method(layer, *args, **kwargs), residual, activation)
    makes_variables = layer.is_initializing() or layer.is_mutable_collection("params")
    if makes_variables or getattr(layer, "conv_general_dilated_cls", None):
        return run()
    return _rewritten(run, state=lambda: [layer.variables])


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


class InstanceNorm(_nn.InstanceNorm):
    """`flax.linen.InstanceNorm`, then `activation(y + residual)`."""

    @_nn.compact
    def __call__(
        self,
        x: _Array,
        *,
        mask: _Array | None = None,
        residual: _Any = None,
        activation: _Any = None,
    ) -> _Array:
        return _call(self, _nn.InstanceNorm, residual, activation, x, mask=mask)


class LayerNorm(_nn.LayerNorm):
    """`flax.linen.LayerNorm`, then `activation(y + residual)`."""

    @_nn.compact
    def __call__(
        self,
        x: _Array,
        *,
        mask: _Array | None = None,
        residual: _Any = None,
        activation: _Any = None,
    ) -> _Array:
        return _call(self, _nn.LayerNorm, residual, activation, x, mask=mask)


class RMSNorm(_nn.RMSNorm):
    """`flax.linen.RMSNorm`, then `activation(y + residual)`."""

    @_nn.compact
    def __call__(
        self,
        x: _Array,
        *,
        mask: _Array | None = None,
        residual: _Any = None,
        activation: _Any = None,
    ) -> _Array:
        return _call(self, _nn.RMSNorm, residual, activation, x, mask=mask)
