"""`softmax_cross_entropy`. The backward pass keeps the logits and two numbers for each row."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdnn._core.call import Arrays
from jaxdnn._core.derivatives import Backward
from jaxdnn._core.kernel import Kernel
from jaxdnn._ops.arguments import Checker, widen
from jaxdnn._ops.rows import leading_ndim

# What labels become, besides a class. As in cc/cuda/cross_entropy.cu.
_IGNORED, _INVALID = -1, -2


@dataclass(frozen=True)
class CrossEntropySpec:
    axis: int
    smoothing: float


def _parts(spec: CrossEntropySpec, a: Arrays) -> tuple[Array, Array, Array, Array]:
    """The logits less their maximum, that maximum, the sum of exponentials, and the one-hot."""
    x = widen(a.x)
    top = lax.stop_gradient(x.max(spec.axis, keepdims=True))
    classes = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim + spec.axis)
    chosen = classes == jnp.expand_dims(a.labels, spec.axis)
    return x - top, top, jnp.exp(x - top).sum(spec.axis, keepdims=True), chosen


def _labelled(labels: Array, value: Array) -> Array:
    return jnp.where(labels == _IGNORED, 0, value * jnp.where(labels == _INVALID, jnp.nan, 1))


def _definition(spec: CrossEntropySpec, a: Arrays) -> Mapping[str, Array]:
    shifted, top, total, chosen = _parts(spec, a)
    target = jnp.where(chosen, shifted, 0).sum(spec.axis)
    if spec.smoothing:
        target = (1 - spec.smoothing) * target + spec.smoothing * shifted.mean(spec.axis)
    top, total = top.squeeze(spec.axis), total.squeeze(spec.axis)
    return dict(y=_labelled(a.labels, jnp.log(total) - target), top=top, total=total)


def _gradient_definition(spec: CrossEntropySpec, a: Arrays) -> Mapping[str, Array]:
    shifted, _, total, chosen = _parts(spec, a)
    target = (1 - spec.smoothing) * chosen.astype(total.dtype) + spec.smoothing / a.x.shape[spec.axis]
    dx = (jnp.exp(shifted) / total - target) * jnp.expand_dims(a.dy, spec.axis)
    return dict(dx=_labelled(jnp.expand_dims(a.labels, spec.axis), dx).astype(a.x.dtype))


_KERNEL = Kernel("softmax_cross_entropy", _definition, {}, batched="x labels y top total")
Backward(_KERNEL, _gradient_definition, {}, saves="x labels top total")


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    axis: int = -1,
    implementation: str | None = None,
) -> Array:
    """`-log_softmax(logits)[label]` for each integer label, in float32 or wider.

    Args:
        labels: They have the shape of `logits` without `axis`. One out of range gives NaN.
        label_smoothing: The share of the target that is spread evenly over all classes.
        ignore_index: A label whose loss and gradient are 0.
    """
    check = Checker("softmax_cross_entropy", implementation)
    x, labels = check.floats("logits", logits), check.array("labels", labels)
    at = check.axis("axis", axis, x.ndim)
    batch_ndim, classes = leading_ndim(x, (at,)), x.shape[at]
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        check.fail("the type of labels", labels.dtype.name, "an integer type", TypeError)
    if labels.shape != (shape := x.shape[:batch_ndim] + x.shape[batch_ndim + 1 :]):
        check.fail_shape("labels", labels, f"shape {shape}, that of logits without axis {axis}")
    if not 0 < classes < 2**31:
        check.fail_shape("logits", x, "at least one class, and fewer than 2**31")
    if (smoothing := check.real("label_smoothing", label_smoothing, 0)) > 1:
        check.fail("label_smoothing", label_smoothing, "between 0 and 1")

    # Compared in the labels' own type, which may be too narrow for the bounds or wider than int32.
    limits = jnp.iinfo(labels.dtype)
    valid = (labels >= 0) & (labels <= min(classes - 1, limits.max))
    codes = jnp.where(valid, labels.astype(jnp.int32), _INVALID)
    if ignore_index is not None:
        ignored = check.integer("ignore_index", ignore_index)
        if limits.min <= ignored <= limits.max:
            codes = jnp.where(labels == labels.dtype.type(ignored), _IGNORED, codes)
    spec = CrossEntropySpec(at, smoothing)
    return _KERNEL(spec, implementation, dict(x=x, labels=codes), batch_ndim=batch_ndim).y
