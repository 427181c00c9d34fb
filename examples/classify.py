"""Classifies photographs with a pretrained ResNet-18, whose PyTorch weights pass unchanged.

Without arguments it reads the two photographs that ship with scikit-learn.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import jaxdnn

MODEL = "timm/resnet18.a1_in1k"
NAMED_CLASSES = "microsoft/resnet-50"  # Its configuration lists ImageNet's class names.
MEAN, STD, SIZE, CROP_SHARE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224, 0.95
FIRST = "channels_first"


def load_weights(folder: Path | None = None) -> dict[str, np.ndarray]:
    path = folder / "model.safetensors" if folder else hf_hub_download(MODEL, "model.safetensors")
    return {name: a for name, a in load_file(path).items() if a.dtype.kind != "i"}


def class_names(folder: Path | None) -> Mapping[str, str]:
    """From a folder, only if its config.json has `id2label`, so that nothing is downloaded."""
    path = folder / "config.json" if folder else Path(hf_hub_download(NAMED_CLASSES, "config.json"))
    return json.loads(path.read_text()).get("id2label", {}) if path.exists() else {}


def prepare(photograph: Image.Image) -> np.ndarray:
    """The centre of a photograph, as the model saw them in training: `(3, 224, 224)`."""
    upright = ImageOps.exif_transpose(photograph).convert("RGB")
    bleed = (1 - CROP_SHARE) / 2
    square = ImageOps.fit(upright, (SIZE, SIZE), Image.Resampling.BICUBIC, bleed)
    return ((np.asarray(square) / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)


@jax.jit
def resnet18(weights: Mapping[str, Any], x: Array) -> Array:
    def layer(x: Array, conv: str, norm: str, stride: int = 1, **fused: Any) -> Array:
        w = weights[f"{conv}.weight"]
        # float32 would otherwise use TF32 on a GPU, which is good to three digits.
        x = jaxdnn.conv(
            x, w, stride=stride, padding=w.shape[-1] // 2, precision="highest", layout=FIRST
        )
        parts = ("weight", "bias", "running_mean", "running_var")
        scale, bias, *stats = (weights[f"{norm}.{part}"] for part in parts)
        return jaxdnn.batch_norm(x, scale, bias, stats, training=False, axis=1, **fused)[0]

    x = layer(x, "conv1", "bn1", 2, activation="relu")
    x = jaxdnn.max_pool(x, (3, 3), stride=2, padding=1, layout=FIRST)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shortcut, stride = x, 1
        if f"{block}.downsample.0.weight" in weights:
            shortcut, stride = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2), 2
        x = layer(x, f"{block}.conv1", f"{block}.bn1", stride, activation="relu")
        x = layer(x, f"{block}.conv2", f"{block}.bn2", residual=shortcut, activation="relu")
    x = jaxdnn.adaptive_avg_pool(x, (1, 1), layout=FIRST)[:, :, 0, 0]
    return jaxdnn.dense(x, weights["fc.weight"].T, weights["fc.bias"], precision="highest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="*", type=Path)
    parser.add_argument("--weights", type=Path, help=f"a folder with {MODEL}'s model.safetensors")
    args = parser.parse_args()
    paths = args.photographs or [Path(name) for name in load_sample_images().filenames]
    try:
        images = np.stack([prepare(Image.open(path)) for path in paths])
        weights, names = load_weights(args.weights), class_names(args.weights)
    except OSError as error:
        parser.error(str(error))
    for path, chances in zip(paths, jaxdnn.softmax(resnet18(weights, images))):
        print(path.name)
        for index in map(int, jnp.argsort(-chances)[:3]):
            print(f"  {chances[index]:6.1%}  {names.get(str(index), f'ImageNet class {index}')}")


if __name__ == "__main__":
    main()
