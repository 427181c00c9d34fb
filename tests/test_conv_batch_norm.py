"""The batch norm that `accelerate` joins to a widening 1x1 convolution."""

import os
import re
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdnn
from accelerated import assert_alike, recognised
from by_covariance import by_covariance
from jaxdnn._core.partition import Shards
from jaxdnn._core.site import Site
from jaxdnn._ops.conv_norm import small_gemm
from layers import grad, jvp
from support import (
    assert_close,
    both_ways,
    cases,
    errors,
    in_float64,
    normal,
    python,
    strictly,
    targets,
)

ACTIVATIONS = {None: lambda z: z, "relu": jax.nn.relu, "relu6": jax.nn.relu6, "silu": jax.nn.silu}


@pytest.fixture(autouse=True)
def at_any_size(request):
    apart = getattr(request, "param", None) == "apart"
    with nullcontext() if apart else by_covariance(), jax.numpy_rank_promotion("allow"):
        yield


either_way = cases("at_any_size", ["covariance", "apart"], indirect=True)


def arrays(shape=(4, 6, 6), narrow=16, wide=64, offset=0.0):
    x = (np.maximum(normal(*shape, narrow), 0) + offset).astype(jnp.bfloat16)
    w = normal(1, 1, narrow, wide, dtype="bfloat16", scale=narrow**-0.5)
    return x, w, 3 + normal(wide), normal(wide, seed=1), normal(*shape, wide, dtype="bfloat16")


def layer(x, w, scale, bias, residual=None, activation="relu", axis_name=None, stride=1):
    """As Flax computes it: statistics in float32 or wider, of a product in x's type."""
    z = lax.conv_general_dilated(
        x, w, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    z = z.astype(jnp.promote_types(x.dtype, "float32"))
    average = lambda v: lax.pmean(v.mean((0, 1, 2)), axis_name) if axis_name else v.mean((0, 1, 2))
    mean = average(z)
    var = average(jnp.square(z - mean))
    y = ((z - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias).astype(x.dtype)
    return ACTIVATIONS[activation](y if residual is None else y + residual), mean, var


def compare(args, activation, stride=1):
    """The errors against float64 of the joined and the plain layer: y, statistics, gradients."""
    f = partial(layer, activation=activation, stride=stride)
    assert any("conv_batch_norm" in name for name in recognised(jaxdnn.accelerate(f), *args))
    z = in_float64(partial(f, activation=None), *args)[0]
    # Much of it is along the result, where the terms of dx cancel. None is next to a kink.
    dy = (normal(*z.shape, seed=7) + z / 4 + 0.5) * (abs(z) > 0.1) * (abs(z - 6) > 0.1)
    cotangent = dy.astype(jnp.bfloat16), *[np.zeros(z.shape[-1], "float32")] * 2
    want = in_float64(both_ways(f), cotangent, *args)
    got = [strictly(both_ways(g))(cotangent, *args) for g in (jaxdnn.accelerate(f), f)]
    return errors(got[0], want), errors(got[1], want)


@cases(
    "shape, narrow, wide, activation, operands",
    [
        ((4, 6, 6), 16, 64, "relu", 5),
        ((3, 11, 13), 24, 144, "relu6", 4),
        ((2, 37, 41), 64, 256, None, 4),
        ((5, 9, 7), 8, 40, None, 5),
        ((4, 11, 13), 16, 96, "silu", 4),
        ((3, 17, 16), 200, 648, "relu", 5),
        pytest.param((9, 120, 121), 32, 136, "relu6", 5, marks=pytest.mark.gpu),
    ],
)
def test_its_error_is_at_most_twice_the_plain_layers(shape, narrow, wide, activation, operands):
    ours, plain = compare(arrays(shape, narrow, wide)[:operands], activation)
    assert (ours <= 2 * plain + 1e-5).all() and ours.max() < 8e-3, (ours, plain)


@cases("window, channels, stride", [(3, 3, 1), (3, 3, 2), (5, 1, 3), (1, 5, 1)])
def test_a_first_layer_goes_through_im2col(window, channels, stride):
    x, _, scale, bias, _ = arrays((3, 19, 22), channels, 32)
    w = normal(window, window, channels, 32, dtype="bfloat16", scale=0.2)
    ours, plain = compare((x, w, scale, bias), "relu", stride=stride)
    assert (ours <= 2 * plain + 1e-5).all() and ours.max() < 8e-3, (ours, plain)


def test_a_mean_that_dwarfs_the_spread():
    ours, _ = compare(arrays((4, 20, 20), offset=60.0), "relu")
    assert ours.max() < 8e-3 and ours[2] < 1e-4, ours


def test_inputs_that_nearly_cancel():
    """Each output is the small difference of two channels, so `w.T @ cov(x) @ w` cancels."""
    x, w, *rest = arrays((4, 20, 20))
    x[..., 8:] = x[..., :8] + normal(4, 20, 20, 8, dtype="bfloat16", scale=0.03)
    w[:, :, 8:] = -w[:, :, :8]
    ours, plain = compare((x, w, *rest), "relu")
    y_dx_and_dw = [0, 3, 4]
    assert (ours <= 2 * plain)[y_dx_and_dw].all() and ours.max() < 8e-3, (ours, plain)


@pytest.mark.gpu
@cases("narrow", [64, 200])
def test_no_entry_of_the_weight_gradient_is_far_off(narrow):
    """A shift that x is not near rounds most rows one way, and many rows add that bias up."""
    x = np.maximum(normal(31, 57, 55, narrow) + normal(narrow) / 2, 0).astype(jnp.bfloat16)
    w = normal(1, 1, narrow, 3 * narrow, dtype="bfloat16", scale=narrow**-0.5)
    dy = (normal(31, 57, 55, 3 * narrow, seed=1) + 0.5).astype(jnp.bfloat16)
    f = lambda x, w: layer(x, w, 1.0, 0.0, activation=None)[0]
    fast = jaxdnn.accelerate(f)
    assert "split_k_gemm" in targets(fast, x, w)
    got, want = jax.jit(both_ways(fast))(dy, x, w)[1][1], in_float64(both_ways(f), dy, x, w)[1][1]
    np.testing.assert_allclose(np.float64(got), want, rtol=2**-7, atol=0.01 * want.std())


def test_a_constant_input_gives_the_bias():
    x, w, scale, bias, _ = arrays()
    y, _, var = jaxdnn.accelerate(layer)(jnp.full_like(x, 3), w, scale, bias, activation=None)
    assert_close(y, np.broadcast_to(bias, y.shape), 8e-3)
    assert not var.any()


@pytest.mark.gpu
def test_the_kernels_for_cards_before_hopper():
    tests = ["-q", "-p", "no:cacheprovider", __file__, "-k", "its_error or dwarfs"]
    assert " passed" in python("-m", "pytest", *tests, env={"JAXDNN_GENERAL_KERNELS": "1"}).stdout


@pytest.mark.slow
def test_on_pretrained_weights_and_photographs():
    """The stem and first stage of ResNet-50, in training."""
    import classify

    if os.getenv("RESNET18_FOLDER"):
        pytest.skip("this machine is offline")
    path = classify.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    weights = {
        k: v
        for k, v in classify.load_file(path).items()
        if re.match(r"(conv1|bn1|layer1).*(weight|bias)", k)
    }
    photos = [
        classify.prepare(classify.Image.open(p)) for p in classify.load_sample_images().filenames
    ]
    args = weights, np.stack(photos).transpose(0, 2, 3, 1).astype(jnp.bfloat16)

    def network(p, x):
        def unit(x, conv, norm, residual=None, activation="relu", stride=1):
            w = p[f"{conv}.weight"].transpose(2, 3, 1, 0).astype(x.dtype)
            return layer(
                x, w, p[f"{norm}.weight"], p[f"{norm}.bias"], residual, activation, None, stride
            )[0]

        x = unit(x, "conv1", "bn1", stride=4)
        for at in ("layer1.0.", "layer1.1.", "layer1.2."):
            first = at == "layer1.0."
            shortcut = unit(x, at + "downsample.0", at + "downsample.1", None, None) if first else x
            h = unit(unit(x, at + "conv1", at + "bn1"), at + "conv2", at + "bn2")
            x = unit(h, at + "conv3", at + "bn3", shortcut)
        return x

    def results(f, p, x):
        y, pull_back = jax.vjp(f, p, x)
        dp, dx = pull_back(y)
        return y, dx, jnp.concatenate([a.ravel() for a in dp.values()])

    assert (
        sum(
            "conv_batch_norm" in op
            for op in recognised(jaxdnn.accelerate(network), *args).elements()
        )
        == 4
    )
    want = in_float64(partial(results, network), *args)
    ours, plain = (
        errors(strictly(partial(results, f))(*args), want)
        for f in (jaxdnn.accelerate(network), network)
    )
    assert (ours <= 2 * plain).all(), (ours, plain)


def smooth(x, w, scale, bias, **options):
    y, mean, var = layer(x, w, scale, bias, activation=None, **options)
    return jnp.tanh(y.astype("float32") / 4) / 3 + (mean + var) / 30


def per_sample(f):
    one = lambda x, *rest: f(x[None], *rest, axis_name="n")[0]
    return jax.vmap(one, (0, None, None, None), axis_name="n")


@cases(
    "transform",
    [
        grad,
        jvp,
        lambda f: jvp(grad(f)),
        lambda f: grad(jax.checkpoint(f)),
        lambda f: grad(per_sample(f)),
        lambda f: grad(
            lambda x, w, *a: jax.vmap(f, (None, 0, None, None))(
                x, w * jnp.array([1, -2], w.dtype).reshape(2, 1, 1, 1, 1), *a
            )
        ),
    ],
)
@either_way
def test_transforms(transform):
    args = arrays()[:4]
    got, want = (
        jax.jit(transform(jaxdnn.accelerate(smooth)))(*args),
        in_float64(transform(smooth), *args),
    )
    assert errors(got, want).max() < 0.03


@cases("how", ["auto", "explicit", "shard_map"])
@either_way
def test_a_sharded_batch_has_the_whole_batchs_statistics(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("n",), (kind,), devices=jax.devices("cpu"))
    specs, (x, *rest) = (P("n"), P(), P(), P()), arrays()[:4]
    x = x + np.arange(4, dtype=x.dtype)[:, None, None, None]
    f = jaxdnn.accelerate(smooth)
    if how == "shard_map":
        f = jax.shard_map(partial(f, axis_name="n"), mesh=mesh, in_specs=specs, out_specs=P("n"))
    want = in_float64(grad(smooth), x, *rest)
    with jax.set_mesh(mesh):
        args = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip((x, *rest), specs)]
        compiled = jax.jit(grad(f)).lower(*args).compile()
        assert "all-gather" not in compiled.as_text()
        assert errors(compiled(*args), want).max() < 0.03


def test_an_inverted_residual_block_on_jaxdnns_functions():
    def block(x, w, scale, bias):
        h = jaxdnn.conv(x, w, bias)
        h, stats = jaxdnn.batch_norm(h, scale, bias, training=True, activation="relu6")
        return x + jaxdnn.conv(h, w.mT), stats

    args = arrays()[:4]
    fast = jaxdnn.accelerate(block)
    assert recognised(fast, *args) == {"conv_batch_norm+clipped_relu(6)": 1, "conv+residual": 1}
    assert_alike(fast(*args), block(*args), 0.02)
    found = targets(grad(lambda *a: fast(*a)[0]), *args, platform="cuda")
    assert {"gemm", "split_k_gemm"} <= found and not {"norm", "norm_grad"} & found


@cases("change", ["float32", "narrowing", "read twice", "SiLU after a residual"])
def test_what_is_not_joined(change):
    x, w, scale, bias, residual = arrays(wide=16 if change == "narrowing" else 64)
    ending = dict(residual=residual, activation="silu") if "SiLU" in change else {}

    def f(x):
        z = jaxdnn.conv(x, w)
        y, _ = jaxdnn.batch_norm(z, scale, bias, training=True, **ending)
        return (y, z) if change == "read twice" else y

    found = recognised(jaxdnn.accelerate(f), x.astype("float32") if change == "float32" else x)
    assert found["conv"] == 1 and len(found) == 2


@cases("at_any_size", ["apart"], indirect=True)
@cases("wide", [64, 56])  # The norm alone keeps a mask only of whole words.
def test_a_small_layer_runs_apart_and_says_why(wide):
    args = arrays(wide=wide)
    rows = jaxdnn.explain(jaxdnn.accelerate(layer), *args, platform="H100").rows
    assert [row.op for row in rows] == ["conv", "batch_norm"]
    assert re.search("runs apart.*would take about", rows[1].reason)
    fast, cotangent = jaxdnn.accelerate(layer), layer(*args)
    assert_alike(*(strictly(both_ways(f))(cotangent, *args) for f in (fast, layer)), 0.02)


@pytest.mark.gpu
@cases("transposed", [False, True])
@cases("rows, depth, columns", [(8, 8, 40), (200, 200, 648), (200, 648, 200), (33, 7, 1)])
def test_the_product_of_small_matrices(rows, depth, columns, transposed):
    a, w = normal(rows, depth), normal(depth, columns, dtype="bfloat16")
    site = Site(None, "cuda", Shards((), 1), asked=True)
    multiply = jax.jit(partial(small_gemm.multiply, site, transposed=transposed))
    got = multiply(a, w.T if transposed else w)
    assert_close(got, np.float64(a) @ np.float64(w), 1e-6)
