"""Models of Keras Applications, diffusers and transformers, as their authors spell them.

What `accelerate` fuses and leaves is on record, so that an upgrade cannot switch a fusion off
unseen. After a change that is meant, `python test_others_models.py` writes the record again.
"""

import json
import os
from collections import Counter
from functools import partial
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import numpy as np
import pytest

import jaxdnn
from accelerated import check, results
from support import cases, normal, strictly

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_users_write")]

RECORD = Path(__file__).with_name("others_models.json")


def application(name, dtype):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16" if dtype == "bfloat16" else dtype)
    try:
        model = getattr(keras.applications, name)(
            weights=None, include_top=False, input_shape=(64, 64, 3)
        )
    finally:
        keras.config.set_dtype_policy("float32")
    variables = [
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    images = np.abs(normal(4, 64, 64, 3)) * 100
    return partial(model.stateless_call, training=True), (*variables, images)


def linen(module, *inputs, **options):
    """Its weights are drawn here, since compiling its own initialisers would take longer."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    rng = np.random.default_rng(0)

    def draw(path, a):
        if a.ndim > 1:
            return np.float32(rng.standard_normal(a.shape) * (a.size / a.shape[-1]) ** -0.5)
        return np.float32(rng.uniform(0, 0.1, a.shape) + (path[-1].key in ("scale", "var")))

    return partial(module.apply, **options), (jax.tree.map_with_path(draw, shapes), *inputs)


def autoencoder(dtype):
    module = pytest.importorskip("diffusers").FlaxAutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(32, 64),
        dtype=dtype,
    )
    return linen(module, normal(4, 3, 32, 32))


def diffusion_unet(dtype):
    module = pytest.importorskip("diffusers").FlaxUNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=32,
        dtype=dtype,
    )
    inputs = normal(16, 4, 16, 16), np.arange(16), normal(16, 7, 32, dtype=dtype)
    return linen(module, *inputs, return_dict=False)


def transformers_module(name, dtype, **sizes):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(**sizes)
    return getattr(transformers, f"Flax{name}Model").module_class(config, dtype=dtype)


def classifier(name, dtype):
    module = transformers_module(name, dtype, depths=[1, 2], hidden_sizes=[64, 128])
    options = dict(deterministic=False, return_dict=False, mutable=["batch_stats"])
    return linen(module, normal(4, 32, 32, 3), **options)


def wav2vec2(dtype):
    sizes = dict(conv_dim=[32] * 7, hidden_size=64, num_attention_heads=2, intermediate_size=64)
    kinds = dict(do_stable_layer_norm=True, feat_extract_norm="layer", conv_bias=True)
    module = transformers_module("Wav2Vec2", dtype, num_hidden_layers=1, **sizes, **kinds)
    return linen(module, normal(2, 4000), return_dict=False)


OF_KERAS = ("ResNet50", "MobileNetV2", "EfficientNetB0", "ConvNeXtTiny")
OF_FLAX = {
    "diffusers AutoencoderKL": autoencoder,
    "diffusers UNet2DConditionModel": diffusion_unet,
    "transformers ResNet": partial(classifier, "ResNet"),
    "transformers RegNet": partial(classifier, "RegNet"),
    "transformers Wav2Vec2": wav2vec2,
}
MODELS = {f"Keras {name}": partial(application, name) for name in OF_KERAS} | OF_FLAX


def outcome(fn, args):
    """How often each op occurs, with what it fuses and leaves, and each pass that stays XLA's."""
    report = jaxdnn.explain(jaxdnn.accelerate(fn), *args, platform="cpu")
    calls = (f"{'+'.join([row.op, *row.fused])}: {row.left}".rstrip(": ") for row in report.rows)
    return dict(sorted(Counter(calls).items())) | {"passes of XLA's": len(report.passes)}


@cases("name", MODELS)
def test_it_is_fused_as_recorded(name):
    assert outcome(*MODELS[name]("bfloat16")) == json.loads(RECORD.read_text())[name]


@cases("name", MODELS)
def test_its_meaning_is_kept(name):
    """An untrained network as deep as Keras's magnifies float32's rounding."""
    check(*MODELS[name]("float32"), tolerance=1e-3 if name in OF_FLAX else 0.05)


@pytest.mark.exhaustive
@cases("name", OF_FLAX)
def test_in_bfloat16_it_is_as_near_to_float32_as_the_plain_model(name):
    def flat(fn, args):
        return np.concatenate([np.float64(a).ravel() for a in results(fn, args, strictly)])

    want, (fn, args) = flat(*OF_FLAX[name]("float32")), OF_FLAX[name]("bfloat16")
    ours, plain = (np.linalg.norm(flat(f, args) - want) for f in (jaxdnn.accelerate(fn), fn))
    assert ours < 2 * plain < 0.5 * np.linalg.norm(want)


if __name__ == "__main__":
    outcomes = {name: outcome(*build("bfloat16")) for name, build in MODELS.items()}
    RECORD.write_text(json.dumps(outcomes, indent=1) + "\n")
