"""One call of each family of kernels, which `doctor` compares with the op's plain JAX definition.

The sizes reach the paths that depend on the card, such as rows that a cluster of blocks shares.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdnn
from jaxdnn import optim, tensor
from jaxdnn._core import settings
from jaxdnn._core.call import Call
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.expression import Z, apply, channel
from jaxdnn._ops.cast_weights import cast_weights
from jaxdnn._ops.conv.ops import CONV
from jaxdnn._ops.conv.spec import ConvSpec
from jaxdnn._ops.conv_norm.ops import CONV_NORM
from jaxdnn._ops.conv_norm.spec import ConvNormSpec
from jaxdnn._ops.norm.definition import NormSpec
from jaxdnn._ops.window import Axis

# Of the largest element. The definition runs in float32, on the same rounded inputs.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


class Family(NamedTuple):
    """`call(*arrays, implementation=...)`, with a shape for each array."""

    call: Callable[..., Array]
    shapes: list[tuple[int, ...]]
    implementations: tuple[str, ...] = ("native",)
    dtype: str = "float32"  # The kernels that need bfloat16 exist only on a GPU.
    has_gradients: bool = True


def _conv(x: Array, w: Array, bias: Array | None = None, **options: Any) -> Array:
    return jaxdnn.conv(x, w / 8, bias, padding="same", precision="highest", **options)


def _small_layer(x: Array, w: Array, var: Array, implementation: str) -> Array:
    frozen_norm = Chain.of(Z * apply("rsqrt", channel("var")))
    spec = ConvSpec(
        (Axis(7, 5, 3),) * 2, x.shape[-1], w.shape[-1], 1, "highest", epilogue=frozen_norm
    )
    return CONV["y"](spec, implementation, dict(x=x, w=w, var=1 + jnp.float32(var) ** 2)).y


def _first_layer(x: Array, w: Array, implementation: str) -> Array:
    conv = ConvSpec((Axis(33, 32, 2),) * 2, x.shape[-1], w.shape[-1], 1, "highest")
    specs = conv, NormSpec((-1,), 1e-5, Chain())
    parts = (Call(spec, settings.current(), implementation, (), (), 1) for spec in specs)
    return CONV_NORM(ConvNormSpec(*parts), implementation, dict(x=x, w=w)).y


def _in_fp8(x: Array, w: Array, implementation: str) -> Array:
    """Signs lose nothing by rounding."""
    axes = (Axis(16, 14, 3),) * 2
    spec = ConvSpec(axes, x.shape[-1], w.shape[-1], 1, "highest", fp8_passes="y")
    return CONV["y"](spec, implementation, dict(x=jnp.sign(x), w=jnp.sign(w))).y


def _cast(*weights: Array, implementation: str) -> Array:
    with jaxdnn.config(implementation=implementation):
        rounded = cast_weights(jnp.dtype(jnp.bfloat16), *map(jnp.float32, weights))
    return jnp.concatenate([w.ravel() for w in rounded])


def _batch_norm(x: Array, **options: Any) -> Array:
    return jaxdnn.batch_norm(x, training=True, **options)[0]


def _frozen_norm(x: Array, mean: Array, **options: Any) -> Array:
    return jaxdnn.batch_norm(x, stats=(mean, 1 + mean**2), training=False, **options)[0]


def _unpool(x: Array, **options: Any) -> Array:
    pooled, indices = jaxdnn.max_pool(x, (2, 2), return_indices=True, **options)
    return jaxdnn.max_unpool(pooled, indices, x.shape[1:3], **options)


def _cross_entropy(x: Array, **options: Any) -> Array:
    return jaxdnn.softmax_cross_entropy(x, jnp.arange(len(x)), **options)


def _tensor_functions(x: Array, **options: Any) -> Array:
    return tensor.to_channels_first(tensor.l2_normalize(x, **options), **options)


def _adam(p: Array, g: Array, **options: Any) -> Array:
    return optim.adam_update(p, g, optim.adam_init(p), learning_rate=0.5, **options)[0]


_IMAGES, _ROWS, _BOTH = (4, 16, 16, 32), (3, 50_304), ("native", "cudnn")
FAMILIES = {
    "convolution": Family(partial(_conv, activation="silu"), [(2, 9, 8), (3, 8, 8), (8,)], _BOTH),
    "depthwise": Family(partial(_conv, groups=32), [_IMAGES, (3, 3, 1, 32)]),
    "3x3": Family(_conv, [(33, 64, 32, 64), (3, 3, 64, 64)], dtype="bfloat16"),
    "implicit GEMM": Family(_conv, [_IMAGES, (5, 5, 32, 32)], dtype="bfloat16"),
    "few channels": Family(_conv, [(4, 16, 16, 3), (3, 3, 3, 16)], dtype="bfloat16"),
    "1x1": Family(_conv, [_IMAGES, (1, 1, 32, 64), (64,)], dtype="bfloat16"),
    "one position": Family(_conv, [(19, 1, 1, 222), (1, 1, 222, 30), (30,)], dtype="bfloat16"),
    "small layer": Family(
        _small_layer,
        [(1, 7, 7, 512), (3, 3, 512, 64), (64,)],
        dtype="bfloat16",
        has_gradients=False,
    ),
    "norm by covariance": Family(_first_layer, [(4, 33, 33, 8), (2, 2, 8, 128)], dtype="bfloat16"),
    "FP8": Family(_in_fp8, [_IMAGES, (3, 3, 32, 64)], dtype="bfloat16", has_gradients=False),
    "weight casts": Family(_cast, [(3, 3, 8, 8), (12,), (70, 30)], dtype="bfloat16"),
    "batch norm": Family(_batch_norm, [_IMAGES], _BOTH),
    "frozen norm": Family(_frozen_norm, [_IMAGES, (32,)], _BOTH, has_gradients=False),
    "layer norm": Family(jaxdnn.layer_norm, [_ROWS, _ROWS[1:], _ROWS[1:]]),
    "local response": Family(partial(jaxdnn.local_response_norm, size=3), [_IMAGES], ("cudnn",)),
    "max pool": Family(partial(jaxdnn.max_pool, window=(2, 2)), [_IMAGES], _BOTH),
    "unpool": Family(_unpool, [_IMAGES]),
    "resize": Family(partial(jaxdnn.resize, size=(24, 9)), [_IMAGES]),
    "grid sample": Family(jaxdnn.grid_sample, [_IMAGES, (4, 9, 7, 2)]),
    "softmax": Family(jaxdnn.softmax, [_ROWS], _BOTH),
    "cross-entropy": Family(_cross_entropy, [(3, 50_257)]),
    "activation": Family(jaxdnn.tanh, [_IMAGES], _BOTH),
    "tensor functions": Family(_tensor_functions, [_IMAGES]),
    "optimizer": Family(_adam, [_IMAGES, _IMAGES], has_gradients=False),
}


def families(implementation: str, platform: str) -> dict[str, Family]:
    return {
        name: family
        for name, family in FAMILIES.items()
        if implementation in family.implementations
        and (platform == "gpu" or family.dtype == "float32")
    }


def results(family: Family, implementation: str, *arrays: Array) -> list[Array]:
    """The value, and the gradients."""
    call = partial(family.call, implementation=implementation)
    if not family.has_gradients:
        return [call(*arrays)]
    y, pull_back = jax.vjp(call, *arrays)
    dy = (jnp.arange(y.size) % 7 - 3).astype(y.dtype).reshape(y.shape)
    return [y, *pull_back(dy)]


def is_right(family: Family, implementation: str, device: Any) -> bool:
    rng, dtype = np.random.default_rng(0), jnp.dtype(family.dtype)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in family.shapes]

    def run(implementation: str, dtype: Any) -> list[np.ndarray]:
        on_device = jax.device_put([array.astype(dtype) for array in arrays], device)
        found = jax.jit(partial(results, family, implementation))(*on_device)
        return [np.asarray(value, np.float64) for value in found]

    return all(
        np.abs(got - want).max() <= _TOLERANCES[family.dtype] * np.abs(want).max()
        for got, want in zip(run(implementation, dtype), run("xla", np.float32))
    )
