"""`accelerate(fn, dtype=jnp.float8_e4m3fn)`: which convolutions take FP8, and what they give."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import emulator
import jaxdnn
from accelerated import jitter
from jaxdnn._accelerate.rules import fp8
from jaxdnn._core import device
from jaxdnn._ops.conv.candidates import fp8 as fp8_kernel
from jaxdnn._ops.conv.candidates import implicit_gemm
from support import (
    assert_close,
    both_ways,
    cases,
    errors,
    has_wgmma,
    in_float64,
    normal,
    only_candidates,
)
from test_nvrtc import assert_all_compile, collected

pytestmark = pytest.mark.usefixtures("as_users_write", "at_default_precision")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
FP8 = jnp.float8_e4m3fn
in_fp8 = partial(jaxdnn.accelerate, dtype=FP8)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(fp8, "_gains", lambda *_: True)


def conv(x, w, stride=1):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=numbers)


def middle_layer(x, w, stride=1):
    """Under `remat`, a layer is neither the first nor the last."""
    return jax.checkpoint(partial(conv, stride=stride))(x, w)


def rounded(array, axes=None):
    """In NumPy, and independently."""
    array = np.float64(array)
    scale = np.abs(array).max(axes, keepdims=True) / 448
    return np.float64((array / scale).astype(ml_dtypes.float8_e4m3fn)) * scale


def with_few_digits(*shape, seed):
    """Scaling these is exact, so no implementation meets a tie that another does not."""
    values = np.clip(normal(*shape, seed=seed, scale=60), -440, 440).astype(jnp.bfloat16)
    diagonal = np.arange(max(shape[-2:]))
    values[0, 0, diagonal % shape[-2], diagonal % shape[-1]] = 448
    return np.float32(values) / 64


def assert_rounds_its_factors(shape, outputs, stride, wrap):
    x, w = with_few_digits(*shape, seed=0), with_few_digits(3, 3, shape[-1], outputs, seed=1)
    layer = partial(middle_layer, stride=stride)
    dy = with_few_digits(*jax.eval_shape(layer, x, w).shape, seed=2)
    y, (dx, dw) = wrap(jax.jit(both_ways(in_fp8(layer))))(dy, x, w)
    exact = jax.jit(both_ways(layer))
    with jax.default_matmul_precision("highest"):
        want_y = exact(dy, np.float32(rounded(x)), np.float32(rounded(w, (0, 1, 2))))[0]
        want_dx = exact(np.float32(rounded(dy)), x, np.float32(rounded(w, (0, 1, 3))))[1][0]
        unrounded, (_, want_dw) = exact(dy, x, w)
    assert_close((y, dx, dw), (want_y, want_dx, want_dw), 5e-3)
    assert errors(y, unrounded) > 0.02


@cases("stride", [1, 2])
def test_a_cpu_rounds_both_factors_of_two_passes(stride, as_if_large):
    with jax.default_device(jax.devices("cpu")[0]):
        assert_rounds_its_factors((2, 6, 7, 32), 64, stride, lambda f: f)


@on_linux
@pytest.mark.slow
@cases(
    "shape, outputs, stride",
    [
        ((2, 6, 7, 64), 32, 1),
        pytest.param((2, 9, 7, 32), 96, 2, marks=pytest.mark.exhaustive),
        pytest.param((8, 61, 67, 256), 384, 1, marks=pytest.mark.gpu),
        pytest.param((16, 61, 67, 160), 128, 2, marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_does_too(shape, outputs, stride, as_if_large):
    if not has_wgmma():
        pytest.skip("it is for Hopper")

    def on_the_kernels(f):
        def run(*args):
            card = replace(device.CARDS["H100"], multiprocessors=4)
            with only_ours(), emulator.unless_on_a_gpu(card), collected() as found:
                results = jax.block_until_ready(f(*args))
            assert sum("using T = uint8_t" in variant for variant in found) >= 2
            return results

        return run

    assert_rounds_its_factors(shape, outputs, stride, on_the_kernels)


def only_ours():
    return only_candidates(fp8_kernel, implicit_gemm)


class Decoder(nn.Module):
    width: int = 32

    @nn.compact
    def __call__(self, x):
        layer = partial(nn.Conv, self.width, (3, 3))
        x = layer()(x)
        x += layer()(nn.silu(nn.GroupNorm(8)(layer()(nn.relu(nn.BatchNorm(False)(x))))))
        x = layer(feature_group_count=self.width)(layer()(x))
        return layer()(x)


def decoder(width, shape):
    model, x = Decoder(width), normal(*shape)
    variables = model.init(jax.random.key(0), x[:1, :4, :4])
    variables = jax.tree.map(lambda a: a if a.ndim > 1 else jitter(a), variables)
    return lambda v, x: model.apply(v, x, mutable=["batch_stats"])[0], variables, x


def reasons(f, *args, platform):
    return [r.reason for r in jaxdnn.explain(f, *args, platform=platform).rows if r.op == "conv"]


def test_explain_says_which_type_each_layer_takes_and_why():
    apply, variables, _ = decoder(512, (1, 4, 4, 512))
    large, small = (jax.ShapeDtypeStruct((n, 32, 32, 512), "float32") for n in (32, 1))
    first, *middle, depthwise, last = reasons(in_fp8(apply), variables, large, platform="H100")
    assert ["float8_e4m3fn" in reason for reason in middle] == [True] * 3
    assert "first or the last" in first and "first or the last" in last and "groups" in depthwise
    assert "too small" in reasons(in_fp8(apply), variables, small, platform="H100")[1]
    older = reasons(in_fp8(apply), variables, large, platform="A100")[1]
    assert "bfloat16 on this card" in older and "float8" not in older


@cases("batch, marked", [(256, True), (1, False)])
def test_layers_with_a_function_between_them(batch, marked):
    """Those that stay bfloat16 still share the way back through that function."""

    def layers(x, w):
        for _ in range(6):
            x = nn.silu(conv(x, w))
        return x

    x, w = (jax.ShapeDtypeStruct(s, "float32") for s in ((batch, 14, 14, 512), (3, 3, 512, 512)))
    found = reasons(in_fp8(layers), x, w, platform="H100")[1:-1]
    assert [("float8_e4m3fn" if marked else "too small") in each for each in found] == [True] * 4
    assert ("custom_jvp_call" in str(jax.make_jaxpr(in_fp8(layers))(x, w))) != marked


@on_linux
@pytest.mark.slow
@cases("card", ["H100", "A100"])
def test_the_variants_compile(card):
    apply, variables, _ = decoder(256, (1, 4, 4, 3))
    x, fast = jax.ShapeDtypeStruct((32, 64, 64, 3), "float32"), in_fp8(apply)
    with collected() as found:
        for f in (fast, jax.grad(lambda *args: fast(*args).sum())):
            jaxdnn.explain(f, variables, x, platform=card)
    assert any("kWritesFp8 = 1" in variant for variant in found) == (card == "H100")
    assert_all_compile(found, card)


@pytest.mark.slow
@cases("on_kernels", [False, pytest.param(True, marks=on_linux)])
def test_a_network_stays_near_float64(on_kernels, as_if_large):
    """Each of three layers adds an error of about 3.6%."""
    apply, variables, x = decoder(32, (2, 8, 8, 16))
    dy, fast = normal(2, 8, 8, 32), in_fp8(apply)
    want = in_float64(both_ways(apply), dy, variables, x)
    with ExitStack() as stack:
        if on_kernels:
            stack.enter_context(only_ours())
            stack.enter_context(emulator.unless_on_a_gpu(device.CARDS["H100"]))
        alone, (y, (_, dx)) = (
            jax.jit(fast)(variables, x),
            jax.jit(both_ways(fast))(dy, variables, x),
        )
    assert alone.dtype == dx.dtype == "float32"
    assert_close(alone, y, 0.01)
    found = errors((y, dx), (want[0], want[1][1]))
    assert (found > 0.015).all() and (found < (0.08, 0.16)).all(), found


@cases("outlier", [1e4, 3e38, np.inf])
def test_an_outlier_saturates(outlier, as_if_large):
    x, w = normal(2, 6, 6, 32), normal(3, 3, 32, 32, scale=1e-3)
    x[0, 0, 0, 0] = outlier
    y = jax.jit(in_fp8(middle_layer))(x, w)
    assert np.isfinite(y).all()
    assert outlier == 3e38 or errors(y[1], conv(x[1:], w)[0]) < 0.1


def test_a_norms_outlier_saturates_and_zeros_stay_zero(as_if_large):
    def layer(x, w):
        return jax.checkpoint(lambda x: conv(jaxdnn.group_norm(x, 1), w))(x)

    x, w = np.zeros((1, 64, 64, 32), "float32"), np.zeros((1, 1, 32, 32), "float32")
    assert not np.any(jax.jit(in_fp8(middle_layer))(x, w))
    x[0, 0, 0, 0], w[0, 0] = 1, np.eye(32)
    y = jax.jit(in_fp8(layer))(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16))
    assert layer(x, w)[0, 0, 0, 0] > 200 and y[0, 0, 0, 0] == 64


@pytest.mark.slow
@cases("how", ["vmap", "jvp", "second derivative", "explicit mesh", "shard_map"])
def test_the_transforms(how, as_if_large):
    apply, variables, x = decoder(32, (4, 8, 8, 16))
    kind = jax.sharding.AxisType.Explicit if "explicit" in how else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])

    def run(f):
        slope = jax.grad(lambda x: jnp.square(f(variables, x)).sum())
        if how == "vmap":
            return jax.jit(jax.vmap(slope))(np.stack([x, x / 2]))
        if how == "jvp":
            return jax.jit(lambda x: jax.jvp(partial(f, variables), [x], [jnp.cos(x)]))(x)
        if how == "second derivative":
            return jax.jit(jax.grad(lambda x: jnp.square(slope(x)).sum()))(x)
        if how == "shard_map":
            slope = jax.shard_map(slope, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        with jax.set_mesh(mesh):
            return jax.jit(slope)(jax.device_put(x, jax.P("data")))

    found = errors(run(in_fp8(apply)), run(apply))
    assert (found > 0.01).all() and (found < 0.2).all(), found
