"""What `dtype` costs a real model in accuracy. With `-s`, pytest prints the docs' figures."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdnn
from jaxdnn._accelerate.rules import fp8
from support import cases

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.usefixtures("as_users_write", "at_default_precision"),
]

LEAST_AGREEMENT = dict(bfloat16=0.99, float16=0.99, float8_e4m3fn=0.95)
CROPS, CONFIDENT = 640, 0.5


@pytest.fixture
def in_fp8_as_at_the_largest_batch(monkeypatch):
    """More layers gain by FP8 as the batch grows, and a small one would test none."""
    gains = fp8._gains
    monkeypatch.setattr(fp8, "_gains", lambda p, given: gains(p._replace(batch=2**20), given))


@pytest.fixture
def in_fp8_wherever_it_may(monkeypatch):
    """No layer of a small network would gain by FP8."""
    monkeypatch.setattr(fp8, "_gains", lambda *_: True)


def resnet50(p, x):
    """In plain JAX, on timm's weights."""

    def unit(x, conv, norm, stride=1):
        w = p[f"{conv}.weight"]
        x = lax.conv_general_dilated(x, w, (stride,) * 2, [(w.shape[-1] // 2,) * 2] * 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, var, scale, bias = (p[f"{norm}.{part}"][:, None, None] for part in parts)
        return (x - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias

    x = jax.nn.relu(unit(x, "conv1", "bn1", 2))
    edges = [(0, 0), (0, 0), (1, 1), (1, 1)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), edges)
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        for index in range(depth):
            at, stride = f"layer{stage}.{index}.", 2 if stage > 1 and not index else 1
            shortcut = x if index else unit(x, at + "downsample.0", at + "downsample.1", stride)
            x = jax.nn.relu(unit(x, at + "conv1", at + "bn1"))
            x = jax.nn.relu(unit(x, at + "conv2", at + "bn2", stride))
            x = jax.nn.relu(unit(x, at + "conv3", at + "bn3") + shortcut)
    return x.mean((2, 3)) @ p["fc.weight"].T + p["fc.bias"]


@pytest.fixture(scope="module")
def logits_of():
    """Runs a ResNet-50 on random squares of scikit-learn's and Matplotlib's photographs."""
    from matplotlib import cbook

    import classify

    weights = classify.load_file(
        classify.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    )
    paths = classify.load_sample_images().filenames
    paths = [*paths, cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)]
    photographs, rng, crops = map(classify.Image.open, paths), np.random.default_rng(0), []
    for photograph in itertools.islice(itertools.cycle(photographs), CROPS):
        side = int(min(photograph.size) * rng.uniform(0.4, 1))
        left, top = (int(rng.integers(size - side + 1)) for size in photograph.size)
        crops.append(classify.prepare(photograph.crop((left, top, left + side, top + side))))
    batches = np.split(np.stack(crops), CROPS // 16)
    return lambda network: np.concatenate([jax.jit(network)(weights, x) for x in batches])


def test_pretrained_resnet50_keeps_its_top_class(logits_of, in_fp8_as_at_the_largest_batch):
    with jax.default_matmul_precision("highest"):
        want = logits_of(resnet50)
    sure = jax.nn.softmax(want).max(-1) > CONFIDENT
    assert sure.sum() >= 200
    got = {dtype: logits_of(jaxdnn.accelerate(resnet50, dtype=dtype)) for dtype in LEAST_AGREEMENT}
    assert (got["float8_e4m3fn"] != got["bfloat16"]).mean() > 0.5
    for dtype, logits in got.items():
        same = logits.argmax(-1) == want.argmax(-1)
        print(f"\n{dtype}: {same[sure].sum()} of {sure.sum()} confident, {same.sum()} of {CROPS}")
        assert same[sure].mean() >= LEAST_AGREEMENT[dtype]


def held_out_accuracy(network, seed):
    import train_digits as demo

    train_x, test_x, train_y, test_y = demo.digits()
    variables = demo.train(network, train_x, train_y, epochs=20, seed=seed)
    return demo.accuracy_of(network, variables, test_x, test_y)


@cases("dtype", LEAST_AGREEMENT)
def test_training_reaches_float32s_accuracy(dtype, in_fp8_wherever_it_may):
    from train_digits import resnet

    networks = resnet, jaxdnn.accelerate(resnet, dtype=dtype)
    want, got = ([held_out_accuracy(each, seed) for seed in range(3)] for each in networks)
    print(f"\nfloat32: {np.round(want, 4)}, {dtype}: {np.round(got, 4)}")
    assert np.mean(got) >= np.mean(want) - np.ptp(want)
