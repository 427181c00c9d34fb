"""`layer_norm`, and `rms_norm`, which is the same without the mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdnn._core.call import Arrays
from jaxdnn._core.derivatives import Backward
from jaxdnn._core.op import Op, own
from jaxdnn._core.site import Site
from jaxdnn._fusion import adjoint
from jaxdnn._fusion.activation import Activation
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.evaluation import evaluate
from jaxdnn._fusion.peeling import fixed_form, unless_plain_ending
from jaxdnn._nvrtc.launch import Target
from jaxdnn._nvrtc.parameters import pointer, pointers
from jaxdnn._ops import activation as activations
from jaxdnn._ops import columns
from jaxdnn._ops.activation import ActivationLike
from jaxdnn._ops.arguments import Checker, like, wide_type, widen
from jaxdnn._ops.norm import short_rows
from jaxdnn._ops.norm.definition import moments
from jaxdnn._ops.rows import Rows, leading_ndim, native_rows


@dataclass(frozen=True)
class LayerNormSpec:
    axes: tuple[int, ...]
    eps: float
    epilogue: Chain  # Its only operand is `residual`.
    rms: bool = False  # Whether the mean is taken to be 0.

    @property
    def activation(self) -> Activation:
        return fixed_form(self.epilogue).activation

    @property
    def backward(self) -> Step:
        return adjoint.adjoint(self.epilogue, ("residual",))

    def refusal(self, epilogue: Chain) -> str:
        """Why `accelerate` may not give it this epilogue."""
        return unless_plain_ending(epilogue)


def _normalise(spec: LayerNormSpec, a: Arrays) -> tuple[Array, dict[str, Array]]:
    """The epilogue's input, and the statistics."""
    x = widen(a.x)
    others = [axis for axis in range(-x.ndim, 0) if axis not in spec.axes]
    if spec.rms:
        var = jnp.square(x).mean(spec.axes, keepdims=True)
        mean = jnp.zeros_like(var)
    else:
        mean, var, _ = moments(x, spec.axes, sampled=spec.axes[0])
    rstd = lax.rsqrt(var + spec.eps)
    z = (x - mean) * rstd
    z = z if a.scale is None else z * jnp.expand_dims(a.scale, others)
    z = z if a.bias is None else z + jnp.expand_dims(a.bias, others)
    return z, dict(mean=mean.squeeze(spec.axes), rstd=rstd.squeeze(spec.axes))


def _definition(spec: LayerNormSpec, a: Arrays) -> Mapping[str, Array]:
    z, statistics = _normalise(spec, a)
    return statistics | evaluate(spec.epilogue.whole.emitting("y"), z, a, a.x.dtype)[1]


def _saves(spec: LayerNormSpec, operands: Arrays) -> str:
    return "x scale? bias? mean rstd" + " residual?" * bool(spec.activation)


def _gradient_definition(spec: LayerNormSpec, a: Arrays) -> Mapping[str, Array]:
    moving = {name: a[name] for name in ("x", "scale", "bias") if name in a}
    z, pull_back = jax.vjp(lambda m: _normalise(spec, Arrays(a | m))[0], moving)
    dz, gradients = evaluate(spec.backward, a.dy, a | {adjoint.INPUT.label: z})
    return gradients | {f"d{name}": value for name, value in pull_back(dz)[0].items()}


def _operands(rows: Rows, a: Arrays) -> dict[str, Array]:
    return {k: rows.of(v) if k in ("x", "residual", "dy") else v.ravel() for k, v in a.items()}


def _attributes(spec: LayerNormSpec) -> dict[str, Any]:
    return spec.activation.attributes | ({"rms": True} if spec.rms else {})


def _native(site: Site, spec: LayerNormSpec, a: Arrays) -> Mapping[str, Array]:
    rows = native_rows(site, a.x, spec.axes)
    operands, statistic = _operands(rows, a), like([rows.count], wide_type(a.x.dtype))
    if short_rows.takes(site, operands["x"]):
        out = short_rows.normalise(site, operands, spec.epilogue.whole, spec.eps, not spec.rms)
    else:
        results = dict(y=operands["x"], mean=statistic, rstd=statistic)
        out = site.run("layer_norm", operands, results, eps=spec.eps, **_attributes(spec))
    return {k: (rows.restore if k == "y" else rows.restore_reduced)(v) for k, v in out.items()}


_SUMS = Target("layer_norm_sums")


def _sum_columns(site: Site, a: Mapping[str, Array], sums: Mapping[str, Any]) -> dict[str, Array]:
    """On a GPU, the parameters' gradients have a kernel of their own."""
    (rows, width), dtype = a["x"].shape, a["x"].dtype
    work = columns.Work(1, rows, width, dtype, passes=2, sums=True, streams=2)
    fields = {name: pointer("T" if v.ndim == 2 else "A", name) for name, v in a.items()}
    fields["sums"] = pointers("A", list(sums))
    return columns.run(site, _SUMS, "norm/layer_norm_sums", work, a, sums, {}, fields)


def _gradients_of_any_rows(
    site: Site, spec: LayerNormSpec, operands: Mapping[str, Array]
) -> dict[str, Array]:
    x = operands["x"]
    names = ("dscale", "dbias") if site.wants("dscale") or site.wants("dbias") else ()
    sums = dict.fromkeys(names, like(x.shape[1:], wide_type(x.dtype)))
    out = site.run(
        "layer_norm_grad",
        operands,
        dict(dx=x, dz=x if spec.activation else None) | (sums if site.platform == "cpu" else {}),
        **_attributes(spec),
    )
    dz = out.pop("dz", operands["dy"])
    if sums and site.platform == "cuda":
        saved = {name: operands[name] for name in ("x", "mean", "rstd")}
        out |= _sum_columns(site, saved | dict(dz=dz), sums)
    return out | dict(dresidual=dz)


def _native_gradient(site: Site, spec: LayerNormSpec, a: Arrays) -> Mapping[str, Array]:
    rows = native_rows(site, a.x, spec.axes)
    operands, features = _operands(rows, a), [a.x.shape[axis] for axis in spec.axes]
    if short_rows.takes(site, operands["x"]):
        out = short_rows.gradients(site, operands, spec.backward, not spec.rms)
    else:
        out = _gradients_of_any_rows(site, spec, operands)
    return {
        name: rows.restore(v) if v.ndim == 2 else site.shards.sum(v).reshape(features)
        for name, v in out.items()
    }


def _labels(spec: LayerNormSpec, name: str, ndim: int) -> Sequence[int]:
    if name in ("mean", "rstd"):
        return [axis for axis in range(-ndim - len(spec.axes), 0) if axis not in spec.axes]
    return spec.axes if name.endswith(("scale", "bias")) else range(-ndim, 0)


def _op(name: str) -> Op:
    op = Op(name, _definition, own(_native), batched="x residual y mean rstd", labels=_labels)
    Backward(op, _gradient_definition, own(_native_gradient), saves=_saves)
    return op


# They differ only in the name that errors and `explain` give.
_OPS = {name: _op(name) for name in ("layer_norm", "rms_norm")}


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    axis: int | tuple[int, ...] = -1,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    implementation: str | None = None,
) -> Array:
    """Normalises over `axis`, one or several. `scale` and `bias` have the shape of those axes.

    That is `activation((x - mean) / sqrt(var + eps) * scale + bias + residual)`, in x's shape.

    `residual`, `activation` and `implementation` are as in `conv`.

    Examples:
        >>> jaxdnn.layer_norm(jnp.array([[1.0, 3], [30, 10]]), eps=0).round(4).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """
    return _apply("layer_norm", x, scale, bias, eps, axis, residual, activation, implementation)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: int | tuple[int, ...] = -1,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    implementation: str | None = None,
) -> Array:
    """Divides by the root mean square over `axis`. The arguments are as in `layer_norm`.

    That is `activation(x / sqrt(mean(x * x) + eps) * scale + bias + residual)`, in x's shape.

    Only the CPU has a kernel. A GPU runs the plain JAX definition, and refuses `"native"`.

    Examples:
        >>> jaxdnn.rms_norm(jnp.array([[2.0, -2], [3, 3]]), eps=0).round(4).tolist()
        [[1.0, -1.0], [1.0, 1.0]]
    """
    return _apply("rms_norm", x, scale, bias, eps, axis, residual, activation, implementation)


def _apply(
    name: str,
    x: Any,
    scale: Any,
    bias: Any,
    eps: Any,
    axis: Any,
    residual: Any,
    activation: Any,
    implementation: str | None,
) -> Array:
    check = Checker(name, implementation)
    x = check.floats("x", x)
    axes = check.axes("axis", axis, x.ndim)
    features = tuple(x.shape[a] for a in axes)
    fused, afterwards = activations.parse(check, activation, x.dtype)
    operands = dict(
        x=x,
        scale=check.parameter("scale", scale, x, features),
        bias=check.parameter("bias", bias, x, features),
        residual=check.broadcast("residual", residual, x),
    )
    epilogue = activations.epilogue(fused, residual)
    spec = LayerNormSpec(axes, check.real("eps", eps, 0), epilogue, rms=name == "rms_norm")
    return afterwards(
        _OPS[name](spec, implementation, operands, batch_ndim=leading_ndim(x, axes)).y
    )
