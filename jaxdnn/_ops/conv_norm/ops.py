"""The primitive `conv_batch_norm`. Its definition is the convolution, and then the norm.

The two ways to run it keep different arrays for the backward pass. Each also defines the other's,
in plain JAX, so that the passes agree even if they choose apart. XLA drops what is not read.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.candidate import Candidate
from jaxdnn._core.derivatives import Backward
from jaxdnn._core.op import Op
from jaxdnn._core.partition import hiding_shardings
from jaxdnn._fusion import bit_mask
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.evaluation import evaluate
from jaxdnn._fusion.expression import Z, tensor
from jaxdnn._ops.arguments import like, widen
from jaxdnn._ops.conv import im2col
from jaxdnn._ops.conv.ops import CONV
from jaxdnn._ops.conv_norm import covariance
from jaxdnn._ops.conv_norm.spec import ConvNormSpec
from jaxdnn._ops.norm import definition as norm_definition
from jaxdnn._ops.norm.ops import TRAINING, TRAINING_BACKWARD


def _rows(spec: ConvNormSpec, x: Array) -> Array:
    return widen(im2col.rows(spec.conv.spec, x) if spec.needs_im2col else x)


def _forward(spec: ConvNormSpec, a: Arrays) -> Mapping[str, Array]:
    results = ("y", *spec.conv.spec.prologue.whole.results)
    out = CONV["y"].bind(spec.conv, dict(x=a.x, w=a.w), results=results)
    z, norm = out.y, spec.norm.spec
    operands = {name: v for name, v in a.items() if name != "w"} | dict(x=z)
    out |= TRAINING.bind(
        spec.norm, operands, results=("y", "mean", "var", *["mask"] * norm.takes_mask(z))
    )
    if spec.is_gated and "mask" not in out:
        gate = norm.forward(masked=True)[-1:].whole
        by_pixel = jax.P(*jax.typeof(out.y).sharding.spec[:-1])
        out |= hiding_shardings(lambda y: evaluate(gate, y, {})[1], by_pixel, out.y)
    return out | hiding_shardings(partial(_covariance, spec), jax.P(), a.x, a.w) | dict(z=z)


def _covariance(spec: ConvNormSpec, x: Array, w: Array) -> dict[str, Array]:
    rows = _rows(spec, x)
    axes = tuple(range(rows.ndim - 1))
    centre = rows.mean(axes, keepdims=True)
    centred = rows - centre
    gram = jnp.tensordot(centred, centred, (axes, axes), precision="highest")
    spread = jnp.matmul(gram, widen(spec.matrix(w)), precision="highest")
    return dict(centre=centre.ravel(), spread=spread / (rows.size // rows.shape[-1]))


def _outline(spec: ConvNormSpec, a: Arrays) -> Mapping[str, Array]:
    z = jnp.zeros_like(a.x, shape=spec.conv.spec.shape("y", a.x.shape[: spec.conv.batch_ndim]))
    w = widen(spec.matrix(a.w))
    own = dict(z=z, mask=bit_mask.like(z), centre=w[:, 0], spread=w, shortcut=a.x)
    return {**norm_definition.outline(spec.norm.spec, Arrays(x=z)), **own}


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _saved_product(bare: Call, x: Array, w: Array, z: Array) -> Array:
    """It depends on x and w, which only a second derivative needs to know."""
    return z


@_saved_product.defjvp
def _(bare: Call, primals: Any, tangents: Any) -> Any:
    product = lambda x, w: CONV["y"].bind(bare, dict(x=x, w=w), results=("y",)).y
    return jax.jvp(product, primals[:2], tangents[:2])


def _backward(spec: ConvNormSpec, a: Arrays) -> Mapping[str, Array]:
    bare = replace(spec.conv, spec=spec.conv.spec.bare)
    known = Arrays(a, x=_saved_product(bare, a.x, a.w, a.z))
    saved = {name: known[name] for name in TRAINING_BACKWARD.saved(spec.norm.spec, known)}
    wanted = ["x", *(n for n in ("scale", "bias") if n in a), *spec.epilogue.operands]
    results = tuple(f"d{name}" for name in wanted)
    out = TRAINING_BACKWARD.gradient.bind(spec.norm, dict(saved, dy=a.dy), results=results)

    dw = CONV["w"].bind(bare, dict(x=a.x, y=out.dx), results=("w",)).w
    addend = {} if a.dshortcut is None else dict(dshortcut=a.dshortcut)
    adding = replace(bare.spec, epilogue=Chain.of(*(Z + tensor(name) for name in addend)))
    dx = CONV["x"].bind(bare, dict(y=out.dx, w=a.w, **addend), spec=adding, results=("x",)).x
    return out | dict(dx=dx, dw=dw)


def _saves(spec: ConvNormSpec, a: Arrays) -> str:
    z = like([spec.conv.spec.outputs], a.x.dtype)
    of_norm = TRAINING_BACKWARD.saved(spec.norm.spec, Arrays(a, x=z))
    return " ".join(
        dict.fromkeys([*of_norm, "w", "z", "centre", "spread", *["mask"] * spec.is_gated])
    )


def _statistics(spec: ConvNormSpec, a: Arrays) -> Mapping[str, Array]:
    z = jnp.matmul(_rows(spec, a.x), widen(spec.matrix(a.w)), precision="highest")
    return norm_definition.plain_statistics(spec.norm.spec, z)


def _tracked(spec: ConvNormSpec) -> str:
    return "mean var" if spec.norm.spec.tracked else ""


def _labels(spec: ConvNormSpec, name: str, ndim: int) -> Sequence[Hashable]:
    if name in ("centre", "spread"):
        return [None] * ndim
    return CONV["y"].labels(spec.conv.spec, name.removeprefix("d"), ndim)


def _candidates(run: Any) -> list[Candidate]:
    return [Candidate("cuda", "native", run, covariance.estimate, "by the covariance")]


CONV_NORM = Op(
    "conv_batch_norm",
    _forward,
    {},
    batched="x y z mask",
    candidates=_candidates(covariance.forward),
    independent=False,
    sources=dict(mean="x w", var="x w"),
    outline=_outline,
    composite=True,
    labels=_labels,
)
BACKWARD = Backward(
    CONV_NORM,
    _backward,
    {},
    saves=_saves,
    differentiable="y shortcut?",
    also=_tracked,
    others=_statistics,
    outline=norm_definition.gradient_outline,
    candidates=_candidates(covariance.backward),
)
