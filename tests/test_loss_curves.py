"""Training follows plain JAX's loss curve as closely as another rounding of it does.

The images are scikit-learn's handwritten digits, enlarged. With `-s`, pytest prints the figures.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jaxdnn
from jaxdnn._bench import steps
from support import cases

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.exhaustive,
    pytest.mark.usefixtures("as_users_write", "at_default_precision"),
]

STEPS = 300
# At these sizes, the first layers' norms are large enough to dissolve.
CASES = {
    "resnet50": steps.Case("resnet50", 32),
    "convnext": steps.Case("convnext", 32),
    "diffusion_unet": steps.Case("diffusion_unet", 20, (64, 64, 3)),
}
OPTIMIZER = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-4, STEPS // 3, STEPS))
# XLA's own convolutions are a thousand times slower without tuning.
TUNING = dict(
    xla_gpu_autotune_level=2,
    xla_gpu_enable_triton_gemm=False,
    xla_gpu_experimental_enable_fusion_autotuner=False,
)


def loss_of(case, apply, variables, digits, labels, key):
    """The U-Net predicts the noise in an image, and the others its digit."""
    images = jax.image.resize(digits[..., None] / 8 - 1, case.shape, "linear")
    if case.network != "diffusion_unet":
        logits = apply(variables, images.astype(case.dtype))[0].astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    noise = jax.random.normal(key, case.shape)
    angle = jnp.linspace(0.1, 1.4, case.batch)[:, None, None, None]
    noisy = jnp.cos(angle) * images + jnp.sin(angle) * noise
    return jnp.square(apply(variables, noisy.astype(case.dtype))[0] - noise).mean()


def training(case, wrap):
    """The lowered step, and its first state."""
    variables, apply = steps.network_of(case)
    unbiased = lambda path, a: a * ("bias" not in jax.tree_util.keystr(path))
    params, apply = jax.tree.map_with_path(unbiased, variables["params"]), wrap(apply)

    def step(state, *batch):
        loss = lambda params: loss_of(case, apply, variables | {"params": params}, *batch)
        value, gradients = jax.value_and_grad(loss)(state[0])
        updates, moments = OPTIMIZER.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    zeros = lambda like: np.zeros(like.shape, like.dtype)
    state = params, jax.tree.map(zeros, jax.eval_shape(OPTIMIZER.init, params))
    return jax.jit(step, donate_argnums=0).lower(state, *next(batches(case))), state


def batches(case):
    digits, rng = load_digits(), np.random.default_rng(0)
    for picks in rng.integers(0, len(digits.images), (STEPS, case.batch)):
        key = rng.integers(0, 2**32, 2, "uint32")
        yield np.float32(digits.images[picks]), np.int32(digits.target[picks]), key


def curve(case, lowered, state):
    step, state, losses = lowered.compile(TUNING), jax.device_put(state), []
    for batch in batches(case):
        state, loss = step(state, *batch)
        losses.append(loss)
    return np.array(jax.device_get(losses))


@cases("name", CASES)
def test_it_follows_the_plain_curve(name):
    case, same = CASES[name], lambda apply: apply
    runs = training(case, same), training(replace(case, dtype="float32"), same)
    with ThreadPoolExecutor() as pool:
        plain, in_float32 = (pool.submit(curve, case, *run) for run in runs)
        ours = curve(case, *training(case, jaxdnn.accelerate))
    gap, of_rounding = (
        np.abs(each - plain.result()).mean() for each in (ours, in_float32.result())
    )
    first, last = ours[:20].mean(), ours[-20:].mean()
    print(f"\n{name}: from {first:.3f} to {last:.3f}, gap {gap:.5f}, in float32 {of_rounding:.5f}")
    assert last < first / 2 and gap < 2 * of_rounding
