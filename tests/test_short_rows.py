"""The kernel for layer and RMS norm of short rows, on a GPU or its emulator."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import emulator
import jaxdnn
from jaxdnn._core import device
from reference import F, check
from support import assert_close, cases, normal, targets, with_gradients
from test_nvrtc import CARDS, assert_all_compile, collected

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux"),
    pytest.mark.slow,
]


@contextmanager
def running():
    """With so few multiprocessors, a block of the backward pass takes several turns."""
    card = replace(device.CARDS["H100"], multiprocessors=1)
    with emulator.unless_on_a_gpu(card), collected() as found:
        yield
    assert found and all("short_rows" in variant for variant in found)


@cases(
    "name, shape, dtype, activation",
    [
        ("layer_norm", (3, 67, 96), "bfloat16", None),
        ("rms_norm", (53, 384), "float16", "silu"),
        ("layer_norm", (29, 468), "float32", "gelu"),
        ("rms_norm", (501, 4), "float32", None),
    ],
    ids=str,
)
def test_values_and_gradients(name, shape, dtype, activation):
    options = dict(eps=0.1, activation=activation, implementation="native")
    ours = lambda x, s, b, r: getattr(jaxdnn, name)(x, s, b, residual=r, **options)
    theirs = lambda x, s, b, r: getattr(F, name)(x, shape[-1:], s, eps=0.1) + b + r
    x, r = (normal(*shape, dtype=dtype, seed=seed) for seed in (0, 3))
    small = [normal(shape[-1], seed=seed) for seed in (1, 2)]
    with running():
        check(ours, theirs, (x + 1).astype(x.dtype), *small, r, activation=activation)


def test_large_means_and_constants():
    x = np.float32([np.tile([10000, 10000.5, 10001, 10001.5], 75), np.full(300, 1e15)])
    with running():
        y = jax.jit(partial(jaxdnn.layer_norm, implementation="native"))(x)
    assert_close(y[0], (x[0] - 10000.75) / (0.3125 + 1e-5) ** 0.5, 1e-3)
    assert not y[1].any()


def test_longer_rows_keep_the_general_kernel():
    step = with_gradients(jaxdnn.layer_norm)
    assert targets(step, normal(8, 512), platform="cuda") == {"norm", "norm_grad"}
    assert targets(step, normal(8, 516), platform="cuda") == {"layer_norm", "layer_norm_grad"}


@cases("card, dtype", [*zip(CARDS, ["float16", "bfloat16", "float32"])])
def test_its_variants_compile(card, dtype):
    x, row = jax.ShapeDtypeStruct((4096, 384), dtype), jax.ShapeDtypeStruct((384,), "float32")
    step = with_gradients(partial(jaxdnn.rms_norm, activation="silu"))
    with collected() as found:
        jaxdnn.explain(step, x, row, row, platform=card)
    assert_all_compile(found, card)
