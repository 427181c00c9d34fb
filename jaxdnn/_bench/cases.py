"""The single-op cases. Shapes are channels-last."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    shape: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return self.name

    @property
    def has_torch_peer(self) -> bool:
        return self.kind.startswith(("conv", "grid_sample")) or not self.channels_first

    @property
    def channels_first(self) -> bool:
        return self.options.get("layout") == "channels_first"

    def operands(self) -> list[tuple[tuple[int, ...], str]]:
        """Their shapes in the case's layout, and their types."""
        operands = self._channels_last_operands()
        if not self.channels_first:
            return operands
        moved = [((s[0], s[-1], *s[1:-1]) if len(s) > 2 else s, dtype) for s, dtype in operands]
        if self.kind.startswith("conv"):
            (*window, inputs, outputs), dtype = operands[1]
            moved[1] = (outputs, inputs, *window), dtype
        return moved

    def arrays(self) -> list[np.ndarray]:
        arrays = [random_array(*like, seed) for seed, like in enumerate(self.operands())]
        return arrays + [_flow_grid(self.shape[:-1])] if self.kind == "grid_sample" else arrays

    def _channels_last_operands(self) -> list[tuple[tuple[int, ...], str]]:
        x, o = (self.shape, self.dtype), self.options
        vector = (self.shape[-1:], "float32")
        if self.kind == "conv":
            return [x, ((*o["window"], self.shape[-1] // o["groups"], o["out"]), self.dtype)]
        if self.kind == "conv_transpose":
            return [x, ((*o["window"], o["out"], self.shape[-1]), self.dtype)]
        if self.kind.endswith("norm"):
            return [x, vector, vector] + [x] * o.get("residual", False)
        return [x, vector] if self.kind == "prelu" else [x]


@functools.cache
def _noise(dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(4_000_037, np.float32).astype(jnp.dtype(dtype))


def random_array(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    """The same for every peer. One long draw is repeated, since a billion take too long."""
    return np.resize(_noise(dtype)[1009 * seed :], math.prod(shape)).reshape(shape)


def _flow_grid(shape: tuple[int, ...]) -> np.ndarray:
    """As in optical flow, each pixel moves a few pixels in a smooth field, with some noise."""
    size = np.array(shape[:0:-1], np.float32)
    pixels = np.moveaxis(np.indices(shape[1:])[::-1], 0, -1)
    moved = (pixels + 4 * np.sin(pixels[..., ::-1] / 10)).astype(np.float32)
    noisy = moved + random_array((*shape, len(size)), "float32", 1) / 4
    return np.ascontiguousarray((2 * noisy + 1) / size - 1)


def conv(name: str, shape: tuple[int, ...], window: Any, out: int, **options: Any) -> Case:
    kind, dtype = options.pop("kind", "conv"), options.pop("dtype", "bfloat16")
    window = (window,) * (len(shape) - 2) if isinstance(window, int) else window
    padding = [options.get("dilation", 1) * (k // 2) for k in window]
    defaults = dict(window=window, out=out, stride=1, dilation=1, groups=1, padding=padding)
    if "padding" in options:
        options["padding"] = [options["padding"]] * len(window)
    return Case(name, kind, shape, defaults | options, dtype)


def depthwise(name: str, shape: tuple[int, ...], window: int, **options: Any) -> Case:
    return conv(name, shape, window, shape[-1], groups=shape[-1], **options)


def _pool(kind: str, shape: tuple[int, ...], window: int, stride: int) -> Case:
    options = dict(window=window, stride=stride, padding=(window - 1) // 2)
    return Case(f"{kind} {window}x{window}/{stride}", kind, shape, options)


def _norm(size: int, channels: int, residual: bool) -> Case:
    name = f"bn_{'add_' * residual}relu {size}x{size}x{channels}"
    return Case(name, "batch_norm", (256, size, size, channels), dict(residual=residual))


transposed = functools.partial(conv, kind="conv_transpose")

MEMORY_BOUND = [
    _norm(112, 64, False),
    _norm(56, 64, False),
    _norm(14, 256, False),
    _norm(56, 256, True),
    _norm(14, 1024, True),
    _norm(7, 2048, True),
    Case("gn_silu 64x64x320", "group_norm", (32, 64, 64, 320)),
    Case("gn_silu 256x256x128", "group_norm", (8, 256, 256, 128)),
    _pool("max_pool", (256, 112, 112, 64), 3, 2),
    _pool("max_pool", (64, 224, 224, 64), 2, 2),
    _pool("max_pool", (64, 40, 40, 512), 5, 1),
    _pool("avg_pool", (128, 35, 35, 256), 3, 1),
    Case("resize 128->256 x128", "resize", (32, 128, 128, 128), dict(to=256)),
    Case("resize 64->512 x19", "resize", (16, 64, 64, 19), dict(to=512)),
    Case("softmax 65536x1000", "softmax", (65536, 1000)),
    Case("softmax 8192x32768", "softmax", (8192, 32768)),
    Case("softmax 2048x131072", "softmax", (2048, 131072)),
    Case("prelu 56x56x256", "prelu", (256, 56, 56, 256)),
]

CONVOLUTIONS = [
    conv("conv 7x7/2 3->64", (256, 224, 224, 3), 7, 64, stride=2),
    conv("conv 3x3 64->64", (256, 56, 56, 64), 3, 64),
    conv("conv 1x1 64->256", (256, 56, 56, 64), 1, 256),
    conv("conv 3x3 256->256", (256, 14, 14, 256), 3, 256),
    conv("conv 3x3 groups=32", (256, 56, 56, 128), 3, 128, groups=32),
    depthwise("depthwise 3x3 x144", (256, 56, 56, 144), 3),
    depthwise("depthwise 3x3/2 x96", (256, 112, 112, 96), 3, stride=2),
    depthwise("depthwise 7x7 x96", (128, 56, 56, 96), 7),
]

# XLA takes up to 0.7 s to run one of these, and 40 s to compile it.
SLOW_IN_XLA = [
    transposed(
        "transposed 1d istft", (8, 224, 1026), 1024, 1, stride=256, padding=0, dtype="float32"
    ),
    transposed("transposed 1d vocoder", (16, 256, 512), 16, 256, stride=8, padding=4),
    transposed("transposed 2d 4x4/2", (64, 32, 32, 256), 4, 128, stride=2, padding=1),
    transposed("transposed 3d 64->1", (1, 64, 64, 32, 64), 3, 1, stride=2),
    conv("conv 3d 32->32", (2, 96, 96, 96, 32), 3, 32),
    conv("patch 16x16/16", (128, 224, 224, 3), 16, 768, stride=16, padding=0),
    depthwise("depthwise 1d k5", (32, 4096, 512), 5),
    depthwise("depthwise 1d k5 d8", (32, 4096, 512), 5, dilation=8),
    depthwise("depthwise 1d k31", (32, 1024, 512), 31),
    depthwise("depthwise 2d 3x3 d4", (16, 64, 64, 1024), 3, dilation=4),
]

# Layers of audio, genome, medical, video and control networks, most of which cuDNN is slow at.
OF_REAL_NETWORKS = [
    conv("codec k7 d3", (16, 16384, 64), 7, 64, dilation=3),
    conv("codec k7 d9", (16, 2048, 384), 7, 384, dilation=9),
    conv("codec k7 d3 float32", (16, 8192, 128), 7, 128, dilation=3, dtype="float32"),
    conv("wavenet k3 d64", (8, 16000, 128), 3, 256, dilation=64),
    conv("positional k128 g16", (32, 249, 768), 128, 768, groups=16, padding=63),
    conv("discriminator k41/4 g16", (16, 8192, 256), 41, 512, stride=4, groups=16),
    conv("genome k15 4->768", (1, 131072, 4), 15, 768),
    conv("aspp 3x3 d12", (8, 65, 65, 2048), 3, 256, dilation=12),
    conv("impala 3x3 4->16", (4096, 84, 84, 4), 3, 16),
    conv("impala 3x3 16->16", (4096, 42, 42, 16), 3, 16),
    conv("impala 3x3 32->32", (4096, 21, 21, 32), 3, 32),
    conv("densenet 3x3 128->32", (128, 56, 56, 128), 3, 32),
    conv("decoder 3x3 128->3", (8, 256, 256, 128), 3, 3),
    conv("resnext 3x3 g32", (128, 56, 56, 128), 3, 128, groups=32),
    conv("regnet 3x3 g8", (128, 14, 14, 512), 3, 512, groups=8),
    conv("video 3x3x3 96", (1, 9, 192, 192, 96), 3, 96),
    conv("medical 3x3x3 1->32", (2, 128, 128, 128, 1), 3, 32),
    conv("medical 3x3x3 32->32", (2, 96, 96, 96, 32), 3, 32),
]

_FIRST = dict(layout="channels_first")
# Other sizes, types and layouts, on which `None` must not lose to plain JAX.
OTHERS = [
    replace(_norm(28, 96, False), name="bn_relu 28x28x96 float16", dtype="float16"),
    replace(_norm(28, 128, True), name="bn_add_relu 28x28x128 float32", dtype="float32"),
    Case("bn_relu 28x28x58", "batch_norm", (256, 28, 28, 58)),
    Case("bn_relu 14x14x256 batch 32", "batch_norm", (32, 14, 14, 256)),
    Case("bn_relu 14x14x256 batch 2560", "batch_norm", (2560, 14, 14, 256)),
    Case("bn_relu channels-first", "batch_norm", (256, 56, 56, 64), _FIRST),
    Case("gn_silu channels-first", "group_norm", (32, 64, 64, 320), _FIRST),
    Case("gn_silu channels-first 256x256x128", "group_norm", (8, 256, 256, 128), _FIRST),
    Case("gn_silu channels-first float32", "group_norm", (16, 32, 32, 640), _FIRST, "float32"),
    Case("gn_silu channels-first batch 2", "group_norm", (2, 64, 64, 320), _FIRST),
    Case("gn_silu 8x8x1280", "group_norm", (64, 8, 8, 1280), dtype="float16"),
    Case("layer_norm 56x56x96", "layer_norm", (128, 56, 56, 96)),
    Case("layer_norm 8192x4096", "layer_norm", (8192, 4096)),
    Case(
        "max_pool channels-first",
        "max_pool",
        (64, 112, 112, 64),
        dict(window=3, stride=2, padding=1) | _FIRST,
    ),
    Case(
        "avg_pool channels-first",
        "avg_pool",
        (128, 35, 35, 256),
        dict(window=3, stride=1, padding=1) | _FIRST,
    ),
    Case(
        "avg_pool 2x2/2 channels-first",
        "avg_pool",
        (128, 56, 56, 128),
        dict(window=2, stride=2, padding=0) | _FIRST,
    ),
    _pool("avg_pool", (128, 56, 56, 128), 2, 2),
    Case("resize channels-first", "resize", (32, 64, 64, 128), dict(to=128) | _FIRST),
    Case("softmax 4096x50257", "softmax", (4096, 50257)),
    Case("softmax 1048576x16", "softmax", (1048576, 16)),
    Case("softmax 64x2097152", "softmax", (64, 2097152), dtype="float32"),
]

# In float32, since PyTorch wants the grid in the image's type.
WARPS = [
    Case(f"grid_sample {name}{suffix}", "grid_sample", shape, layout, "float32")
    for name, shape in {
        "384x512x3": (64, 384, 512, 3),
        "96x128x32": (128, 96, 128, 32),
        "48x64x256": (64, 48, 64, 256),
        "96x96x96x1": (4, 96, 96, 96, 1),
        "32x32x32x16": (64, 32, 32, 32, 16),
    }.items()
    for suffix, layout in {"": {}, " channels-first": _FIRST}.items()
]
