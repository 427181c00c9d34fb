"""ResNet-50 in plain Flax, and the same network on jaxdnn's functions with the same variables."""

import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdnn

STAGES = (3, 4, 6, 3)


def _blocks() -> list[tuple[int, int, bool]]:
    """The width and stride of each block, and whether its shortcut is a convolution."""
    return [
        (64 << stage, 2 if stage and not index else 1, not index)
        for stage, count in enumerate(STAGES)
        for index in range(count)
    ]


class ResNet50(nn.Module):
    dtype: Any = jnp.bfloat16

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.BatchNorm, False, momentum=0.9, dtype=self.dtype)

        def layer(x: Array, width: int, k: int, stride: int = 1) -> Array:
            return norm()(conv(width, (k, k), (stride, stride), [(k // 2, k // 2)] * 2)(x))

        x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for width, stride, projects in _blocks():
            shortcut = layer(x, 4 * width, 1, stride) if projects else x
            x = nn.relu(layer(nn.relu(layer(x, width, 1)), width, 3, stride))
            x = nn.relu(layer(x, 4 * width, 1) + shortcut)
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))


def resnet50_on_flax(variables: Any, x: Array) -> tuple[Array, Any]:
    logits, updated = ResNet50(x.dtype).apply(variables, x, mutable=["batch_stats"])
    return logits, updated["batch_stats"]


def resnet50_on_functions(variables: Any, x: Array) -> tuple[Array, Any]:
    params, numbers, updated = variables["params"], itertools.count(), {}

    def layer(x: Array, stride: int = 1, **fused: Any) -> Array:
        number = next(numbers)
        w, name = params[f"Conv_{number}"]["kernel"], f"BatchNorm_{number}"
        old = variables["batch_stats"][name]
        y, stats = jaxdnn.batch_norm(
            jaxdnn.conv(x, w, stride=stride, padding=len(w) // 2),
            params[name]["scale"],
            params[name]["bias"],
            jaxdnn.RunningStats(**old),
            training=True,
            unbiased=False,
            **fused,
        )
        updated[name] = stats._asdict()
        return y

    x = jaxdnn.max_pool(layer(x, 2, activation="relu"), (3, 3), stride=2, padding=1)
    for _, stride, projects in _blocks():
        shortcut = layer(x, stride) if projects else x
        x = layer(layer(x, activation="relu"), stride, activation="relu")
        x = layer(x, residual=shortcut, activation="relu")
    x = jaxdnn.adaptive_avg_pool(x, (1, 1))[:, 0, 0]
    return jaxdnn.dense(x, params["Dense_0"]["kernel"], params["Dense_0"]["bias"]), updated


def random_variables() -> Any:
    """Each block starts near the identity. Otherwise the gradients are chaotic in any precision."""
    image = jnp.zeros((2, 32, 32, 3))
    shapes = jax.eval_shape(ResNet50().init, jax.random.key(0), image)
    rng = np.random.default_rng(0)

    def draw(like: Any) -> np.ndarray:
        noise = rng.standard_normal(like.shape, np.float32)
        return 1 + 0.05 * noise if like.ndim == 1 else noise / np.prod(like.shape[:-1]) ** 0.5

    variables = jax.tree.map(lambda like: draw(like).astype(np.float32), shapes)
    number = 0
    for _, _, projects in _blocks():
        number += 3 + projects
        variables["params"][f"BatchNorm_{number}"]["scale"] *= 0.1
    return variables
