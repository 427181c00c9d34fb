"""Flax NNX's layers on jaxdnn's kernels, with `residual=` and `activation=` added to the call.

Constructors, variables and numbers are Flax's, so a checkpoint of its layers loads unchanged.
"""

from typing import Any as _Any

from flax import nnx as _nnx
from jax import Array as _Array

from jaxdnn._accelerate.entry import accelerate as _accelerate
from jaxdnn._accelerate.layers import finish as _finish

__all__ = ["BatchNorm", "Conv", "ConvTranspose", "GroupNorm"]


@_accelerate
def _call(
    layer: _Any, base: _Any, residual: _Any, activation: _Any, *args: _Any, **kwargs: _Any
) -> _Array:
    return _finish(layer, base.__call__(layer, *args, **kwargs), residual, activation)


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
