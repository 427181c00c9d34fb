"""Seeded draws from the convolutions of well-known networks, at batches that they train with."""

import random
from dataclasses import replace

from jaxdnn._bench.cases import Case, conv, depthwise, transposed


def _vision() -> list[Case]:
    """Mostly classifiers, and so the backbones of detectors."""
    found = [
        conv("resnet stem", (64, 224, 224, 3), 7, 64, stride=2),
        conv("mobilenet stem", (128, 224, 224, 3), 3, 32, stride=2),
        conv("vgg first", (32, 224, 224, 3), 3, 64),
        conv("alexnet first", (128, 224, 224, 3), 11, 64, stride=4, padding=2),
        conv("alexnet second", (128, 27, 27, 64), 5, 192),
        conv("convnext stem", (64, 224, 224, 3), 4, 96, stride=4, padding=0),
        conv("segformer reduction", (16, 128, 128, 64), 8, 64, stride=8, padding=0),
        conv("diffusion in", (16, 64, 64, 4), 3, 320),
        conv("diffusion out", (16, 64, 64, 320), 3, 4),
        conv("segmentation head", (16, 128, 128, 256), 1, 19),
        conv("yolo head", (32, 40, 40, 256), 1, 255),
        conv("inception 1x7", (128, 17, 17, 160), (1, 7), 160),
        conv("inception 7x1", (128, 17, 17, 160), (7, 1), 192),
        conv("shufflenet", (128, 28, 28, 58), 1, 58),
        depthwise("shufflenet", (128, 14, 14, 116), 3),
        conv("wav2vec first", (8, 64000, 1), 10, 512, stride=5, padding=0),
        conv("wav2vec", (8, 6400, 512), 3, 512, stride=2, padding=0),
        conv("whisper", (16, 3000, 80), 3, 512),
        depthwise("conformer", (32, 400, 256), 15),
        conv("r3d", (8, 8, 28, 28, 128), 3, 128),
        conv("r(2+1)d", (8, 16, 56, 56, 144), (3, 1, 1), 64),
        conv("3d u-net", (2, 32, 32, 32, 64), 3, 128, stride=2),
        depthwise("x3d", (8, 16, 14, 14, 216), 3),
    ]
    for size, c in [(56, 64), (28, 128), (14, 256), (7, 512)]:
        found += [
            conv("resnet", (64, size, size, c), 3, c),
            conv("resnet", (64, size, size, c), 1, 4 * c),
            conv("resnet", (64, size, size, 4 * c), 1, c),
            conv("resnet", (64, 2 * size, 2 * size, c), 3, c, stride=2),
            conv("resnet", (64, 2 * size, 2 * size, 2 * c), 1, 4 * c, stride=2),
            conv("resnext", (64, size, size, 2 * c), 3, 2 * c, groups=32),
            conv("regnet", (64, size, size, c * 3 // 2), 3, c * 3 // 2, groups=c // 16),
            conv("densenet", (64, size, size, 128), 3, 32),
            depthwise("convnext", (64, size, size, c * 3 // 2), 7),
            conv(
                "convnext", (64, 2 * size, 2 * size, c * 3 // 4), 2, c * 3 // 2, stride=2, padding=0
            ),
            conv("u-net", (8, 16384 // c, 16384 // c, c), 3, c),
        ]
    for size, c, k in [(112, 16, 3), (56, 24, 3), (28, 40, 5), (14, 112, 5), (7, 160, 3)]:
        found += [
            conv("mobilenet", (64, size, size, c), 1, 6 * c),
            conv("mobilenet", (64, size, size, 6 * c), 1, c),
            depthwise("mobilenet", (64, size, size, 6 * c), k),
            depthwise("mobilenet", (64, size, size, 6 * c), k, stride=2),
        ]
    for size, c, k, d in [(64, 320, 3, 1), (32, 640, 7, 3), (16, 1280, 11, 5)]:
        found += [
            conv("diffusion", (8, size, size, c), 3, c),
            conv("diffusion", (8, size, size, c), 3, c, stride=2),
            conv("hifi-gan", (16, 128 * size, c // 10), k, c // 10, dilation=d),
            conv("deeplab", (8, 33, 33, 512), 3, 256, dilation=d + 1),
            conv("squeeze-excite", (64, 1, 1, c), 1, c // 16),
        ]
    return found


def _audio() -> list[Case]:
    found = [
        conv("codec in", (16, 16384, 1), 7, 64),
        conv("codec out", (16, 16384, 96), 7, 1),
        conv("wav2vec first", (8, 64000, 1), 10, 512, stride=5, padding=0),
        conv("wav2vec", (8, 6400, 512), 3, 512, stride=2, padding=0),
        conv("wav2vec positions", (16, 249, 768), 128, 768, groups=16),
        conv("whisper", (16, 3000, 80), 3, 512),
        conv("whisper", (16, 3000, 512), 3, 512, stride=2),
        conv("tacotron postnet", (32, 800, 512), 5, 512),
        conv("fastspeech", (32, 800, 256), 9, 1024),
        conv("spectrogram", (32, 1000, 80, 1), 3, 32, stride=2),
        conv("spectrogram", (16, 500, 40, 256), 3, 256, stride=2),
        conv("spectrum discriminator", (16, 128, 513, 32), (3, 9), 32),
        depthwise("conformer", (32, 400, 512), 31),
        depthwise("quartznet", (32, 800, 512), 63),
    ]
    for length, c, stride in [(16384, 64, 2), (8192, 128, 4), (2048, 256, 8), (256, 512, 8)]:
        found += [conv("codec", (16, length, c), 7, c, dilation=d) for d in (1, 3, 9)]
        found += [
            conv("codec", (16, length, c), 1, c),
            conv(
                "codec down", (16, length, c), 2 * stride, 2 * c, stride=stride, padding=stride // 2
            ),
            transposed(
                "codec up",
                (16, length // stride, 2 * c),
                2 * stride,
                c,
                stride=stride,
                padding=stride // 2,
            ),
            conv("hifi-gan", (16, length, c // 2), 11, c // 2, dilation=5),
            conv("demucs", (8, 4 * length, c * 3 // 4), 8, c * 3 // 2, stride=4, padding=2),
        ]
    for d in (2, 8, 64, 512):
        found += [
            conv("wavenet", (8, 16000, 128), 3, 256, dilation=d),
            conv("tcn", (32, 1024, 512), 5, 512, dilation=min(d, 128)),
            depthwise("conv-tasnet", (8, 4000, 512), 3, dilation=min(d, 128)),
        ]
    for length, c, groups in [(8192, 16, 4), (2048, 64, 16), (512, 256, 16), (128, 1024, 64)]:
        out = min(4 * c, 1024)
        found += [conv("scale discriminator", (32, length, c), 41, out, stride=4, groups=groups)]
    return found


def _video() -> list[Case]:
    found = [
        conv("r3d stem", (8, 16, 112, 112, 3), (3, 7, 7), 64, stride=2),
        conv("slowfast stem", (4, 32, 112, 112, 3), (5, 7, 7), 8, stride=2),
        conv("tubelets", (8, 16, 224, 224, 3), (2, 16, 16), 768, stride=(2, 16, 16), padding=0),
        conv("decoder in", (1, 9, 48, 48, 16), 3, 384),
        conv("decoder out", (1, 9, 128, 128, 96), 3, 3),
        conv("encoder in", (1, 9, 128, 128, 3), 3, 96),
    ]
    for frames, size, c in [(16, 56, 64), (8, 28, 128), (4, 14, 256), (2, 7, 512)]:
        shape = (8, frames, size, size)
        found += [
            conv("r3d", (*shape, c), 3, c),
            conv("r3d", (*shape, c), 3, 2 * c, stride=2),
            conv("r(2+1)d", (*shape, c), (1, 3, 3), c * 9 // 4),
            conv("r(2+1)d", (*shape, c * 9 // 4), (3, 1, 1), c),
            conv("slowfast", (8, 32, size, size, c // 8), (1, 3, 3), c // 8),
            conv("resnext 3d", (*shape, 2 * c), 3, 2 * c, groups=32),
            depthwise("x3d", (8, 16, size, size, c * 27 // 32), 3),
        ]
    for size, c in [(128, 96), (64, 192), (32, 384)]:
        found += [conv("decoder", (1, 9, size, size, c), 3, c)]
    return found


def _medical() -> list[Case]:
    found = [
        conv("3d u-net in", (2, 96, 96, 96, 1), 3, 32),
        conv("brats in", (2, 96, 96, 96, 4), 3, 32),
        conv("3d u-net out", (2, 96, 96, 96, 32), 1, 4),
        conv("v-net", (2, 64, 64, 64, 16), 5, 16),
        conv("ecg", (128, 5000, 12), 15, 64, stride=2),
        conv("eeg", (256, 64, 256, 1), (1, 65), 8),
        conv("genome", (1, 131072, 4), 15, 768),
        conv("x-ray in", (16, 512, 512, 1), 3, 32),
    ]
    for size, c in [(64, 32), (48, 64), (24, 128), (12, 256)]:
        shape = (2, size, size, size)
        found += [
            conv("3d u-net", (*shape, c), 3, c),
            conv("3d u-net", (*shape, 2 * c), 3, c),
            conv("3d u-net", (*shape, c), 3, 2 * c, stride=2),
            transposed("3d u-net up", (2, *[size // 2] * 3, 2 * c), 2, c, stride=2, padding=0),
            conv("highres3dnet", (*shape, c // 2), 3, c // 2, dilation=2 if size > 48 else 4),
            depthwise("mednext", (*shape, c), 5),
            transposed("u-net up", (16, 2 * size, 2 * size, 2 * c), 2, c, stride=2, padding=0),
        ]
    return found


def _detection() -> list[Case]:
    found = [
        conv("yolo stem", (16, 640, 640, 3), 3, 32, stride=2),
        conv("yolo stem", (16, 640, 640, 3), 6, 32, stride=2, padding=2),
        conv("mask head", (512, 14, 14, 256), 3, 256),
        transposed("mask head", (512, 14, 14, 256), 2, 256, stride=2, padding=0),
        transposed("centernet", (32, 32, 32, 256), 4, 128, stride=2, padding=1),
        conv("ssd fc6", (32, 19, 19, 512), 3, 1024, dilation=6),
        conv("pointpillars", (4, 496, 432, 64), 3, 64, stride=2),
        *(conv("aspp", (8, 33, 33, 2048), 3, 256, dilation=d) for d in (6, 12, 18)),
        *(conv("dilated resnet", (8, 65, 65, 256), 3, 256, dilation=d) for d in (2, 4)),
    ]
    for size, c in [(160, 32), (80, 64), (40, 128), (20, 256)]:
        shape = (32, size, size)
        found += [
            conv("yolo", (*shape, c), 3, c),
            conv("yolo", (*shape, 3 * c), 1, 2 * c),
            conv("yolo", (*shape, 2 * c), 3, 4 * c, stride=2),
            conv("yolo head", (16, size, size, 2 * c), 1, 255),
            conv("retinanet boxes", (4, size, size, 256), 3, 36),
            conv("resnext", (8, size, size, 4 * c), 3, 4 * c, groups=32),
            conv("regnet", (16, size, size, 3 * c), 3, 3 * c, groups=c // 8),
            depthwise("bifpn", (*shape, 88), 3),
        ]
    return found


def _reinforcement_learning() -> list[Case]:
    found = [
        conv("minatar", (8192, 10, 10, 6), 3, 16, padding=0),
        conv("minigrid", (8192, 7, 7, 3), 2, 16, padding=0),
        conv("alphazero in", (256, 19, 19, 17), 3, 256),
        conv("alphazero", (256, 19, 19, 256), 3, 256),
        conv("alphazero policy", (1024, 19, 19, 256), 1, 2),
        conv("chess", (1024, 8, 8, 128), 3, 128),
        conv("muzero", (1024, 6, 6, 64), 3, 64),
        conv("drq in", (512, 84, 84, 9), 3, 32, stride=2, padding=0),
        conv("drq", (512, 41, 41, 32), 3, 32, padding=0),
        transposed("dreamer out", (1024, 32, 32, 32), 4, 3, stride=2, padding=1),
    ]
    for batch in (256, 1024):
        found += [
            conv("dqn", (2 * batch, 84, 84, 4), 8, 32, stride=4, padding=0),
            conv("dqn", (2 * batch, 20, 20, 32), 4, 64, stride=2, padding=0),
            conv("dqn", (2 * batch, 9, 9, 64), 3, 64, padding=0),
            conv("impala", (batch, 84, 84, 4), 3, 16),
            conv("procgen", (batch, 64, 64, 3), 3, 16),
            conv("impala", (batch, 42, 42, 16), 3, 16),
            conv("impala", (batch, 42, 42, 16), 3, 32),
            conv("impala", (batch, 21, 21, 32), 3, 32),
            conv("impala", (batch, 11, 11, 32), 3, 32),
        ]
    for size, c, out in [(64, 3, 32), (32, 32, 64), (16, 64, 128), (8, 128, 256)]:
        found += [
            conv("dreamer", (1024, size, size, c), 4, out, stride=2, padding=1),
            conv("dreamer", (256, size, size, c), 5, out),
            transposed(
                "dreamer", (512, size // 2, size // 2, 2 * out), 4, out, stride=2, padding=1
            ),
        ]
    return found


def _named(case: Case, dtype: str) -> Case:
    o = case.options
    sizes = lambda values: "x".join(map(str, values)) if isinstance(values, tuple) else values
    name = f"{case.name} {sizes(case.shape)} {sizes(o['window'])}/{sizes(o['stride'])}"
    name += f" {'dw' if o['groups'] == case.shape[-1] > 1 else o['out']} {dtype}"
    return replace(case, name=name, dtype=dtype)


def vision(count: int = 100, seed: int = 0) -> list[Case]:
    rng = random.Random(seed)
    types = ["bfloat16"] * 3 + ["float16", "float32"]
    return [_named(case, rng.choice(types)) for case in rng.sample(_vision(), count)]


def across_fields(each: int = 40, seed: int = 0) -> list[Case]:
    """As many from each of five fields. A third are in float32, and a quarter channels-first."""
    rng, cases = random.Random(seed), []
    for field in (_audio, _video, _medical, _detection, _reinforcement_learning):
        layers = field()
        # A layer that is drawn twice differs in its type.
        drawn = (rng.sample(layers, len(layers)) * 2)[:each]
        types = rng.choices(["bfloat16"] * 3 + ["float16"] + ["float32"] * 2, k=len(layers))
        types += ["bfloat16" if dtype == "float32" else "float32" for dtype in types]
        for layer, dtype in zip(drawn, types):
            case, o = _named(layer, dtype), layer.options
            name = case.name + f" d{o['dilation']}" * (o["dilation"] > 1)
            name += f" g{o['groups']}" * (1 < o["groups"] < layer.shape[-1])
            if rng.random() < 0.25:
                name, o = f"{name} channels-first", o | dict(layout="channels_first")
            cases.append(replace(case, name=name, options=o))
    return cases
