"""The weight gradient sums a bias's gradient, exactly, and under every transform."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdnn
from support import assert_close, both_ways, cases, normal
from test_implicit_gemm import KINDS, Case, assert_exact, integers, random_case, running
from test_nvrtc import collected

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")


def check(case, seed=None, runs=1, **traits):
    theirs = lambda x, w, bias: case.in_torch(x, w) + bias
    with running(seed, **traits), collected() as found:
        arrays = integers(case.shape, case.weights, (case.outputs,))
        assert_exact(case.conv, theirs, arrays, case.dtype, runs)
    assert any("kSumsDy = 1" in variant for variant in found) == (case.dtype != "float32")


@cases(
    "kind",
    [
        pytest.param(
            kind,
            marks=pytest.mark.slow if kind in ("groups of 12", "wide") else pytest.mark.exhaustive,
        )
        for kind in KINDS
    ],
)
def test_each_kind_is_exact(kind):
    check(KINDS[kind])


@pytest.mark.exhaustive
@cases("seed", range(24))
def test_any_plan_is_exact(seed):
    check(random_case(seed), seed)


@pytest.mark.gpu
@cases("case", [Case((300, 42, 42, 16), (3, 3), 16), Case((1, 5, 48, 48, 96), (3, 3, 3), 96)])
def test_a_whole_card_repeats_it(case):
    check(case, runs=20, multiprocessors=132)


@cases("activation, is_summed", [(None, True), ("relu", False)])
def test_it_is_left_to_a_pass_that_is_made_anyway(activation, is_summed):
    layer = lambda x, w, bias: jaxdnn.conv(x, w, bias, padding=1, activation=activation)
    x, w, bias = (normal(*s, dtype="bfloat16") for s in ((64, 42, 42, 16), (3, 3, 16, 16), (16,)))
    report = jaxdnn.explain(both_ways(layer), x, x, w, bias, platform="H100")
    assert ("it sums the bias gradient" in str(report)) == is_summed


def plain(x, w, bias):
    numbers = "NWC", "WIO", "NWC"
    return jax.lax.conv_general_dilated(x, w, [2], "VALID", None, None, numbers) + bias[None, None]


def gradients(layer):
    return jax.grad(lambda *args: jnp.sin(layer(*args)).sum(), (0, 1, 2))


def penalty(layer):
    return jax.grad(lambda *args: sum((g**2).sum() for g in gradients(layer)(*args)), (0, 1, 2))


def hessian_product(layer):
    return lambda *args: jax.jvp(gradients(layer), args, args)[1]


def transposed_twice(layer):
    def run(*args):
        y, pull_back = jax.vjp(layer, *args)
        return jax.linear_transpose(pull_back, y)(args)

    return run


def per_example(layer):
    return lambda x, w, bias: jax.vmap(gradients(layer), (0, None, None))(x[:, None], w, bias)


def bias_alone(layer):
    return lambda *args: gradients(layer)(*args)[2]


@cases("transform", [penalty, hessian_product, transposed_twice, per_example, bias_alone])
def test_transforms(transform):
    args = normal(3, 9, 4), normal(3, 4, 5, scale=0.3), normal(5)
    ours = lambda *args: jaxdnn.conv(*args, stride=2)
    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(transform(layer))(*args) for layer in (ours, plain))
    assert_close(got, jax.tree.map(np.float64, want), 1e-4)
