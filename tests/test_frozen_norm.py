"""A half-precision convolution that `accelerate` joins with its frozen batch norm."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdnn
from accelerated import jitter, recognised
from support import (
    TOLERANCES,
    assert_close,
    cases,
    errors,
    has_wgmma,
    in_float64,
    normal,
    strictly,
    taking,
    targets,
)

pytestmark = pytest.mark.usefixtures("as_users_write")


NORMS = {
    "flax": lambda z, m, v, s, b: (z - m) * (lax.rsqrt(v + 0.25) * s) + b,
    "textbook": lambda z, m, v, s, b: (z - m) / jnp.sqrt(v + 0.25) * s + b,
    "one quotient": lambda z, m, v, s, b: (z - m) * (s / jnp.sqrt(v)) + b,
    "bare": lambda z, m, v, s, b: z * lax.rsqrt(v + 0.25),
    "mean added": lambda z, m, v, s, b: (z + m) * lax.rsqrt(v + 0.25) * s + b,
    "shuffled": lambda z, m, v, s, b: z * (lax.rsqrt(v.reshape(4, 6).T.ravel()) * s),
    "mean as bias": lambda z, m, v, s, b: (z - m) * lax.rsqrt(v) + m,
}
LOOK_ALIKES = {
    "times the root": lambda z, m, v, s, b: (z - m) * jnp.sqrt(v + 0.25) * s + b,
    "over the scale": lambda z, m, v, s, b: (z - m) * lax.rsqrt(v + 0.25) / s + b,
    "bias inside": lambda z, m, v, s, b: ((z - m) * lax.rsqrt(v + 0.25) + b) * s,
    "two means": lambda z, m, v, s, b: (z - m - b) * lax.rsqrt(v + 0.25),
    "doubled": lambda z, m, v, s, b: 2 * (z - m) * lax.rsqrt(v + 0.25),
    "one variance": lambda z, m, v, s, b: (z - m) * lax.rsqrt(v[0] + 0.25) * s,
}


def layer(x, w, *vectors, norm=NORMS["flax"], activation=jnp.tanh, residual=None, **geometry):
    geometry = dict(window_strides=(1, 1), padding="SAME") | geometry
    numbers = ("NHWC", "HWIO", "NHWC")
    z = lax.conv_general_dilated(x, w.astype(x.dtype), dimension_numbers=numbers, **geometry)
    y = norm(z, *vectors).astype(x.dtype)
    return activation(y if residual is None else y + residual.astype(x.dtype))


def arrays(x_shape=(2, 5, 6, 16), window=(3, 3), outputs=24, dtype="bfloat16"):
    w = normal(*window, x_shape[-1], outputs, scale=(np.prod(window) * x_shape[-1]) ** -0.5)
    mean, var, scale, bias = (normal(outputs, seed=i, scale=0.3) for i in range(4))
    return normal(*x_shape, dtype=dtype), w, mean, 1 + abs(var), 1 + scale / 2, bias


@cases("name", NORMS | LOOK_ALIKES)
def test_meaning_is_kept(name):
    f, args = partial(layer, norm=(NORMS | LOOK_ALIKES)[name]), arrays()
    fast = jaxdnn.accelerate(f)
    assert targets(fast, *args, platform="cuda") == {"conv_small"}
    got, want = jax.jit(fast)(*args), in_float64(f, *args)
    assert_close(got, want, TOLERANCES["bfloat16"])
    assert errors(got, want) <= 2 * errors(strictly(f)(*args), want)


@pytest.mark.gpu
@cases("dtype, stored", [("bfloat16", "float32"), ("float16", "float32"), ("bfloat16",) * 2])
@cases(
    "x_shape, window, outputs, geometry",
    [
        ((1, 2, 1, 8), (1, 1), 8, {}),
        ((1, 7, 7, 512), (3, 3), 72, {}),
        ((1, 14, 14, 200), (3, 3), 256, {}),
        ((2, 57, 55, 64), (1, 1), 264, {}),
        ((3, 28, 29, 24), (2, 5), 136, dict(window_strides=(2, 1), rhs_dilation=(1, 2))),
        ((1, 31, 30, 40), (3, 1), 520, dict(padding=[(-1, 3), (2, 0)])),
    ],
    ids=str,
)
def test_small_layers_in_one_kernel(dtype, stored, x_shape, window, outputs, geometry):
    x, w, *vectors = arrays(x_shape, window, outputs, dtype)
    f = lambda residual, *args: layer(*args, residual=residual, activation=jax.nn.relu, **geometry)
    shape = jax.eval_shape(partial(layer, **geometry), x, w, *vectors).shape
    args = normal(*shape, dtype=dtype, seed=9), x, w.astype(stored), *vectors
    assert targets(jaxdnn.accelerate(f), *args) == {"conv_small"}
    assert_close(jax.jit(jaxdnn.accelerate(f))(*args), in_float64(f, *args), TOLERANCES[dtype])


@pytest.mark.gpu
@cases("dtype", ["bfloat16", "float16"])
@cases(
    "target, x_shape, window, geometry",
    [
        ("cudnn_conv", (16, 56, 56, 64), (1, 3), {}),
        ("cudnn_conv", (16, 56, 56, 3), (7, 7), dict(window_strides=(2, 2))),
        ("implicit_gemm", (16, 56, 56, 64), (1, 3), {}),
        ("implicit_gemm", (16, 56, 56, 3), (7, 7), dict(window_strides=(2, 2))),
        ("conv3x3", (33, 56, 56, 64), (3, 3), {}),
        ("gemm", (33, 56, 56, 128), (1, 1), {}),
        ("depthwise", (4, 19, 21, 64), (3, 3), dict(feature_group_count=64)),
        ("depthwise", (4, 19, 21, 64), (2, 4), dict(feature_group_count=64)),
    ],
    ids=str,
)
def test_each_kernel_scales_its_sums_and_not_its_weight(dtype, target, x_shape, window, geometry):
    """The filters cancel x's offset, which they would no longer do if they were rounded again."""
    if target == "conv3x3" and not has_wgmma():
        pytest.skip("it needs a Hopper")
    x, _, *vectors = arrays(x_shape, window, 64, dtype)
    w = np.round(normal(*window, x_shape[-1] // geometry.get("feature_group_count", 1), 64)) / 8
    w[0, 0, 0] -= w.sum((0, 1, 2))
    f = partial(layer, activation=jax.nn.relu, padding="VALID", **geometry)
    if target == "gemm":
        f = partial(f, residual=normal(*x_shape[:3], 64, dtype=dtype))
    if target == "conv3x3":
        x = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    args = (x + 20).astype(x.dtype), w, *vectors
    with taking(target):
        assert targets(jaxdnn.accelerate(f), *args) == {target}
        got = jax.jit(jaxdnn.accelerate(f))(*args)
    assert_close(got, in_float64(f, *args), TOLERANCES[dtype] / 2)


def test_a_large_layer_goes_to_another_kernel():
    found = targets(jaxdnn.accelerate(layer), *arrays((64, 56, 56, 64), (1, 3)), platform="cuda")
    assert found == {"implicit_gemm"}


def test_xla_computes_constant_statistics_once():
    x, *rest = arrays()
    assert targets(lambda x: jaxdnn.accelerate(layer)(x, *rest), x, platform="cuda") == {
        "implicit_gemm"
    }


loss = lambda f: lambda *args: jnp.sin(f(*args)).sum()
twice = lambda a: jnp.stack([a, a / 2])
TRANSFORMS = {
    "grad": lambda f: jax.grad(loss(f), range(6)),
    **{f"grad {i}": lambda f, i=i: jax.grad(loss(f), i) for i in range(6)},
    "jvp": lambda f: lambda *a: jax.jvp(f, a, tuple(map(jnp.cos, a))),
    "vmap": lambda f: lambda x, *a: jax.vmap(f, (0, *[None] * 5))(twice(x), *a),
    "ensemble": lambda f: lambda *a: jax.vmap(f)(*map(twice, a)),
    "ensemble's grad": lambda f: lambda *a: TRANSFORMS["grad"](jax.vmap(f))(*map(twice, a)),
    "remat": lambda f: jax.grad(loss(jax.checkpoint(f)), range(6)),
}


@cases("name", TRANSFORMS)
def test_transforms(name):
    block = lambda x, *rest: layer(layer(x, *rest), *rest, residual=x)
    args = arrays(outputs=16, dtype="float16")
    got = jax.jit(TRANSFORMS[name](jaxdnn.accelerate(block)))(*args)
    assert_close(got, in_float64(TRANSFORMS[name](block), *args), 4 * TOLERANCES["float16"])


@cases("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu")[:4])
    x, *rest = args = arrays((8, 5, 6, 16), dtype="float16")
    both = lambda f: lambda *a: (f(*a), TRANSFORMS["grad"](f)(*a))
    with jax.set_mesh(mesh):
        got = jax.jit(both(jaxdnn.accelerate(layer)))(jax.device_put(x, jax.P("data")), *rest)
    assert_close(got, in_float64(both(layer), *args), 4 * TOLERANCES["float16"])


@cases("use_bias", [False, True])
def test_flaxs_layers(use_bias):
    def model(dtype):
        conv = nn.Conv(24, (3,), use_bias=use_bias, dtype=dtype)
        return nn.Sequential([conv, nn.BatchNorm(True, epsilon=0.1, dtype=dtype), nn.relu])

    x = normal(2, 9, 16, dtype="bfloat16")
    variables = jitter(model("float32").init(jax.random.key(0), x))
    fast = jaxdnn.accelerate(model("bfloat16").apply)
    assert recognised(fast, variables, x) == {"conv+bias+relu": 1}
    assert targets(fast, variables, x, platform="cuda") == {"conv_small"}
    assert_close(
        jax.jit(fast)(variables, x), model("float32").apply(variables, x), TOLERANCES["bfloat16"]
    )
