"""What the Flax layers share. Each runs Flax's own layer through `accelerate`, so it has Flax's
variables, type promotion and numbers for every option."""

from typing import Any

from jax import Array

from jaxdnn._ops import activation as activations
from jaxdnn._ops.arguments import Checker
from jaxdnn._ops.elementwise import apply_activation


def finish(layer: Any, y: Array, residual: Any, activation: Any) -> Array:
    """`activation(y + residual)`, in a form that is fused into the op before it."""
    check = Checker(type(layer).__name__, None)
    fused, afterwards = activations.parse(check, activation, y.dtype)
    if (residual := check.broadcast("residual", residual, y)) is not None:
        y = y + residual
    return afterwards(apply_activation(fused, y) if fused else y)
