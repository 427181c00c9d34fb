"""Flax NNX's layers on jaxdnn's kernels, with `residual=` and `activation=` added to the call.

Constructors, variables and numbers are Flax's, so a checkpoint of its layers loads unchanged.
"""

from typing import Any as _Any

from flax import nnx as _nnx
from jax import Array as _Array

from jaxdnn._accelerate.frameworks import nnx_objects as _nnx_objects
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
    def run(layer: _Any, activation: _Any, *args: _Any, **kwargs: _Any) -> _Array:
        return _finish(layer, base.__call__(layer, *args, **kwargs), residual, activation)

    trace = lambda thunk: _rewritten(thunk, state=tuple)
    return _nnx_objects.call(trace, run, (layer, activation, *args), kwargs)


class Conv(_nnx.Conv):
    """`flax.nnx.Conv`, then `activation(y + residual)`."""

    def __call__(
        self,
        inputs: _Array,
        *args: _Any,
        residual: _Any = None,
        activation: _Any = None,
        **kwargs: _Any,
    ) -> _Array:
        return _call(self, _nnx.Conv, residual, activation, inputs, *args, **kwargs)


class ConvTranspose(_nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, then `activation(y + residual)`."""

    def __call__(
        self,
        inputs: _Array,
        *args: _Any,
        residual: _Any = None,
        activation: _Any = None,
        **kwargs: _Any,
    ) -> _Array:
        return _call(self, _nnx.ConvTranspose, residual, activation, inputs, *args, **kwargs)


class BatchNorm(_nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, then `activation(y + residual)`."""

    def __call__(
        self, x: _Array, *args: _Any, residual: _Any = None, activation: _Any = None, **kwargs: _Any
    ) -> _Array:
        return _call(self, _nnx.BatchNorm, residual, activation, x, *args, **kwargs)


class GroupNorm(_nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, then `activation(y + residual)`."""

    def __call__(
        self, x: _Array, *args: _Any, residual: _Any = None, activation: _Any = None, **kwargs: _Any
    ) -> _Array:
        return _call(self, _nnx.GroupNorm, residual, activation, x, *args, **kwargs)


class InstanceNorm(_nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, then `activation(y + residual)`."""

    def __call__(
        self, x: _Array, *args: _Any, residual: _Any = None, activation: _Any = None, **kwargs: _Any
    ) -> _Array:
        return _call(self, _nnx.InstanceNorm, residual, activation, x, *args, **kwargs)


class LayerNorm(_nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, then `activation(y + residual)`."""

    def __call__(
        self, x: _Array, *args: _Any, residual: _Any = None, activation: _Any = None, **kwargs: _Any
    ) -> _Array:
        return _call(self, _nnx.LayerNorm, residual, activation, x, *args, **kwargs)


class RMSNorm(_nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, then `activation(y + residual)`."""

    def __call__(
        self, x: _Array, *args: _Any, residual: _Any = None, activation: _Any = None, **kwargs: _Any
    ) -> _Array:
        return _call(self, _nnx.RMSNorm, residual, activation, x, *args, **kwargs)
