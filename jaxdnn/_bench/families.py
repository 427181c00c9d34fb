"""Eleven families of network in plain Flax, each spelled as its public implementations spell it.

In a layer, `c` is its channels, `k` its window, `s` its stride and `g` its groups.
"""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxdnn._bench.networks import Network, drawn


class _Family(nn.Module):
    dtype: Any
    training: bool

    @nn.nowrap
    def conv(self, features: int, window: tuple[int, ...], strides: int = 1, **options: Any) -> Any:
        return nn.Conv(features, window, strides, dtype=self.dtype, **options)

    @nn.nowrap
    def batch_norm(self, x: Array) -> Array:
        return nn.BatchNorm(not self.training, dtype=self.dtype)(x)

    @nn.nowrap
    def drop_path(self, x: Array, keep: float = 0.9) -> Array:
        if not self.training:
            return x
        return (
            x
            / keep
            * jax.random.bernoulli(self.make_rng("dropout"), keep, (len(x), 1, 1, 1)).astype(
                x.dtype
            )
        )

    @nn.nowrap
    def head(self, x: Array) -> Array:
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))


def _join(*arrays: Array) -> Array:
    return jnp.concatenate(arrays, -1)


def _doubled(x: Array) -> Array:
    return jax.image.resize(x, (len(x), 2 * x.shape[1], 2 * x.shape[2], x.shape[3]), "nearest")


class Autoencoder(_Family):
    """That of latent diffusion. As is common, its group norms have no type, and return float32."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = lambda x: nn.swish(nn.GroupNorm(32)(x))

        def block(x: Array, c: int) -> Array:
            y = self.conv(c, (3, 3))(norm(self.conv(c, (3, 3))(norm(x))))
            return y + (x if x.shape[-1] == c else self.conv(c, (1, 1))(x))

        x = self.conv(128, (3, 3))(x)
        for level, c in enumerate((128, 256, 512, 512)):
            x = block(block(x, c), c)
            if level < 3:
                x = self.conv(c, (3, 3), 2, padding="VALID")(
                    jnp.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])
                )
        x = self.conv(512, (3, 3))(self.conv(4, (3, 3))(norm(x)))
        for level, c in enumerate((512, 512, 256, 128)):
            x = block(block(block(x, c), c), c)
            if level < 3:
                x = self.conv(c, (3, 3))(_doubled(x))
        return self.conv(3, (3, 3))(norm(x))


class DiffusionUNet(_Family):
    """The time embedding is added before one norm, and scales and shifts another."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = lambda x: nn.GroupNorm(32, dtype=self.dtype)(x)
        time = nn.silu(nn.Dense(512, dtype=self.dtype)(x[:, 0, 0]))
        embedded = lambda c: nn.Dense(c, dtype=self.dtype)(time)[:, None, None]

        def block(x: Array, c: int) -> Array:
            y = self.conv(c, (3, 3))(nn.silu(norm(x)))
            y = norm(y + embedded(c)) if c < 256 else norm(y) * (1 + embedded(c)) + embedded(c)
            y = self.conv(c, (3, 3))(nn.silu(y))
            return (y + (x if x.shape[-1] == c else self.conv(c, (1, 1))(x))) / 2**0.5

        x, skips = self.conv(128, (3, 3))(x), []
        for c in (128, 256, 384):
            for _ in range(2):
                skips.append(x := block(x, c))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        x = block(x, 384)
        for c in (384, 256, 128):
            x = x.repeat(2, 1).repeat(2, 2)
            for _ in range(2):
                x = block(_join(x, skips.pop()), c)
        return self.conv(3, (3, 3))(nn.silu(norm(x)))


class ConvNeXt(_Family):
    """ConvNeXt-T. Its layer scale is float32, and so the residual stream is."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm, dense = partial(nn.LayerNorm, dtype=self.dtype), partial(nn.Dense, dtype=self.dtype)
        for stage, (c, depth) in enumerate(zip((96, 192, 384, 768), (3, 3, 9, 3))):
            x = self.conv(c, (2, 2), 2)(norm()(x)) if stage else norm()(self.conv(c, (4, 4), 4)(x))
            for i in range(depth):
                y = norm()(self.conv(c, (7, 7), feature_group_count=c)(x))
                y = dense(c)(nn.gelu(dense(4 * c)(y), approximate=False))
                x = x + self.drop_path(
                    y * self.param(f"scale{stage}_{i}", nn.initializers.ones, (c,))
                )
        return self.head(norm()(x))


class EfficientNet(_Family):
    """B0, with squeeze and excitation, drop path, and padding as an op of its own."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def layer(x: Array, c: int, k: int = 1, s: int = 1, g: int = 1) -> Array:
            x = jnp.pad(x, [(0, 0), *[(k // 2 - 1, k // 2)] * 2, (0, 0)]) if s == 2 else x
            conv = self.conv(
                c,
                (k, k),
                s,
                padding="VALID" if s == 2 else "SAME",
                feature_group_count=g,
                use_bias=False,
            )
            return self.batch_norm(conv(x))

        x = nn.silu(layer(x, 32, 3, 2))
        stages = (
            (1, 16, 1, 3, 1),
            (6, 24, 2, 3, 2),
            (6, 40, 2, 5, 2),
            (6, 80, 3, 3, 2),
            (6, 112, 3, 5, 1),
            (6, 192, 4, 5, 2),
            (6, 320, 1, 3, 1),
        )
        for t, c, n, k, s in stages:
            for i in range(n):
                wide = t * x.shape[-1]
                y = nn.silu(layer(x, wide)) if t > 1 else x
                y = nn.silu(layer(y, wide, k, 1 if i else s, wide))
                squeezed = nn.silu(
                    self.conv(x.shape[-1] // 4, (1, 1))(y.mean((1, 2), keepdims=True))
                )
                y = layer(y * nn.sigmoid(self.conv(wide, (1, 1))(squeezed)), c)
                x = x + self.drop_path(y) if i else y
        return self.head(nn.silu(layer(x, 1280)))


class DenseNet(_Family):
    """121 layers. Each normalises the concatenation of all before it."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer = lambda x, c, k: self.conv(c, (k, k), use_bias=False)(
            jnp.maximum(self.batch_norm(x), 0)
        )
        x = nn.relu(self.batch_norm(self.conv(64, (7, 7), 2, padding=3, use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, depth in enumerate((6, 12, 24, 16)):
            x = nn.avg_pool(layer(x, x.shape[-1] // 2, 1), (2, 2), (2, 2)) if stage else x
            for _ in range(depth):
                x = _join(x, layer(layer(x, 128, 1), 32, 3))
        return self.head(nn.relu(self.batch_norm(x)))


class RegNet(_Family):
    """RegNetY-1.6GF: groups of 24 channels."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer = lambda x, c, k=1, s=1, g=1: self.batch_norm(
            self.conv(c, (k, k), s, padding=k // 2, feature_group_count=g, use_bias=False)(x)
        )
        x = nn.relu(layer(x, 32, 3, 2))
        for c, depth in zip((48, 120, 336, 888), (2, 6, 17, 2)):
            for i in range(depth):
                y = nn.relu(layer(nn.relu(layer(x, c)), c, 3, 1 if i else 2, c // 24))
                squeezed = nn.relu(
                    self.conv(x.shape[-1] // 4, (1, 1))(y.mean((1, 2), keepdims=True))
                )
                y = layer(y * nn.sigmoid(self.conv(c, (1, 1))(squeezed)), c)
                x = nn.relu(y + (x if i else layer(x, c, 1, 2)))
        return self.head(x)


class Detector(_Family):
    """YOLOv8s: splits, concatenations and a feature pyramid."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer = lambda x, c, k=1, s=1: nn.silu(
            self.batch_norm(self.conv(c, (k, k), s, padding=k // 2, use_bias=False)(x))
        )

        def stage(x: Array, c: int, n: int = 1, shortcut: bool = False) -> Array:
            parts = list(jnp.split(layer(x, c), 2, -1))
            for _ in range(n):
                y = layer(layer(parts[-1], c // 2, 3), c // 2, 3)
                parts.append(parts[-1] + y if shortcut else y)
            return layer(_join(*parts), c)

        x, levels = layer(x, 32, 3, 2), []
        for c, n in zip((64, 128, 256, 512), (1, 2, 2, 1)):
            levels.append(x := stage(layer(x, c, 3, 2), c, n, True))
        pooled = [layer(x, 256)]
        for _ in range(3):
            pooled.append(nn.max_pool(pooled[-1], (5, 5), padding="SAME"))
        top = layer(_join(*pooled), 512)
        middle = stage(_join(_doubled(top), levels[2]), 256)
        outs = [stage(_join(_doubled(middle), levels[1]), 128)]
        for c, beside in ((256, middle), (512, top)):
            outs.append(stage(_join(layer(outs[-1], c // 2, 3, 2), beside), c))
        head = lambda x, c, n: self.conv(n, (1, 1))(layer(layer(x, c, 3), c, 3))
        return jnp.concatenate(
            [_join(head(o, 64, 64), head(o, 128, 80)).reshape(len(o), -1, 144) for o in outs], 1
        )


class Codec(_Family):
    """An audio codec: dilated 1-d convolutions with normalised weights, and Snake activations."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        names = (f"alpha{i}" for i in range(999))
        conv = lambda c, k, s=1, d=1: nn.WeightNorm(self.conv(c, (k,), s, kernel_dilation=d))

        def snake(x: Array) -> Array:
            alpha = self.param(next(names), nn.initializers.ones, x.shape[-1:]).astype(x.dtype)
            return x + jnp.sin(alpha * x) ** 2 / (alpha + 1e-9)

        def units(x: Array) -> Array:
            for dilation in (1, 3, 9):
                x = x + conv(x.shape[-1], 1)(snake(conv(x.shape[-1], 7, d=dilation)(snake(x))))
            return snake(x)

        x = conv(64, 7)(x)
        for s in (2, 4, 8, 8):
            x = conv(2 * x.shape[-1], 2 * s, s)(units(x))
        x = snake(conv(1536, 7)(x))
        for s in (8, 8, 4, 2):
            x = units(nn.ConvTranspose(x.shape[-1] // 2, (2 * s,), (s,), dtype=self.dtype)(x))
        return jnp.tanh(conv(1, 7)(x))


class Impala(_Family):
    """An encoder for reinforcement learning: few channels, and ReLU before each convolution."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for c in (16, 32, 32):
            x = nn.max_pool(self.conv(c, (3, 3))(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                x = x + self.conv(c, (3, 3))(nn.relu(self.conv(c, (3, 3))(nn.relu(x))))
        return nn.Dense(256, dtype=self.dtype)(nn.relu(x).reshape(len(x), -1))


class UNet3d(_Family):
    """For medical volumes: instance norm, strided and transposed 3-d convolutions."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer = lambda x, c, s=1: nn.leaky_relu(
            nn.InstanceNorm(dtype=self.dtype)(self.conv(c, (3, 3, 3), s, padding=1)(x))
        )
        skips = []
        for level, c in enumerate((32, 64, 128, 256, 320)):
            skips.append(x := layer(layer(x, c, 2 if level else 1), c))
        for skip in skips[-2::-1]:
            c = skip.shape[-1]
            x = layer(
                layer(
                    _join(nn.ConvTranspose(c, (2, 2, 2), (2, 2, 2), dtype=self.dtype)(x), skip), c
                ),
                c,
            )
        return self.conv(4, (1, 1, 1))(x)


class VideoDecoder(_Family):
    """Causal 3-d convolutions, with RMS norm and SiLU."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        causal = lambda x, c: self.conv(c, (3, 3, 3), padding="VALID")(
            jnp.pad(x, [(0, 0), (2, 0), (1, 1), (1, 1), (0, 0)])
        )
        norm = lambda x: nn.silu(nn.RMSNorm(dtype=self.dtype)(x))
        x = causal(x, 384)
        for level, c in enumerate((384, 192, 96)):
            for _ in range(3):
                x = x + causal(norm(causal(norm(x), c)), c)
            if level < 2:
                frames = self.conv(c // 2, (3, 3))(_doubled(x.reshape(-1, *x.shape[2:])))
                x = frames.reshape(len(x), -1, *frames.shape[1:])
        return causal(norm(x), 3)


_FAMILIES: dict[str, type[_Family]] = {
    "autoencoder": Autoencoder,
    "diffusion_unet": DiffusionUNet,
    "convnext": ConvNeXt,
    "efficientnet": EfficientNet,
    "densenet": DenseNet,
    "regnet": RegNet,
    "detector": Detector,
    "video_decoder": VideoDecoder,
    "impala": Impala,
    "codec": Codec,
    "unet3d": UNet3d,
}


def network(name: str, sample: tuple[int, ...], dtype: str, training: bool) -> Network:
    model = _FAMILIES[name](jnp.dtype(dtype), training)

    def apply(variables: Any, x: Array) -> tuple[Array, Any]:
        rngs = {"dropout": jax.random.key(0)}
        y, updated = model.apply(variables, x, mutable=["batch_stats"] * training, rngs=rngs)
        return y, updated.get("batch_stats", {})

    shapes = jax.eval_shape(
        model.init, jax.random.key(0), jax.ShapeDtypeStruct((2, *sample), dtype)
    )
    variables = {"batch_stats": {}} | drawn(shapes)

    def trained_like(path: Any, a: Any) -> Any:
        if path[-1].key in ("bias", "mean"):
            return a - 1
        # With filters of unit length, the codec's gradient is chaotic in half precision.
        return a / 2 if name == "codec" and "scale" in path[-1].key else a

    return Network(jax.tree.map_with_path(trained_like, variables), apply)
