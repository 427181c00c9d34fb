"""`accelerate` leaves little between two convolutions. This checks what it marks, and
that the program still means the same: on the CPU's kernels, and on the GPU's or their emulator."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulator
import jaxdnn
from accelerated import jitter, recognised, results
from jaxdnn._accelerate.graph.nodes import equations
from jaxdnn._accelerate.rules import moments
from jaxdnn._core import device
from jaxdnn._ops.conv import kernel
from jaxdnn._ops.conv.candidates import implicit_gemm
from support import assert_close, cases, in_float64, normal, only_candidates, strictly
from test_nvrtc import collected

pytestmark = pytest.mark.usefixtures("as_users_write")


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(moments, "_MOST_BYTES_ON_CHIP", 0)


class Layers:
    def __init__(self, module, dtype, axis_name):
        self.param, self.dtype, self.axis_name = module.param, dtype, axis_name

    def conv(self, x, channels=16, window=3, **options):
        return nn.Conv(channels, (window, window), dtype=self.dtype, **options)(x)

    def batch_norm(self, x, **options):
        return nn.BatchNorm(False, dtype=self.dtype, axis_name=self.axis_name, **options)(x)

    def group_norm(self, x, groups=4):
        return nn.GroupNorm(groups, dtype=self.dtype)(x)

    def embedded(self, x):
        return nn.Dense(16, dtype=self.dtype)(8 * x.mean((1, 2)))[:, None, None]


def bottleneck(m, x):
    y = m.conv(nn.relu(m.batch_norm(m.conv(x, window=1, use_bias=False))), use_bias=False)
    y = m.conv(nn.relu(m.batch_norm(y)), window=1, use_bias=False)
    return nn.relu(m.batch_norm(y) + x)


def gated_blocks(m, x):
    """The first norm is a kernel of its own, and the others join their widening convolutions."""
    layer = lambda x, channels: m.batch_norm(m.conv(x, channels, 1, use_bias=False))
    x = jnp.tile(x, 2)
    for width in (32, 8, 8):
        x = nn.relu(x + layer(jnp.tanh(m.conv(x, width, 1, use_bias=False)), 32))
    return x


def residual_stream(m, x):
    x = m.conv(x)
    for _ in range(2):
        x = (x + m.conv(nn.silu(m.group_norm(x)))) / 2**0.5
    return m.group_norm(x)


def inverted_bottleneck(m, x):
    y = m.conv(nn.LayerNorm(dtype=m.dtype)(x), 32, window=1)
    return x + m.conv(nn.gelu(y, approximate=False))


def diffusion_block(m, x):
    y = m.conv(nn.silu(m.group_norm(x))) + m.embedded(x)
    return x + m.conv(nn.silu(m.group_norm(y) * (1 + m.embedded(x)) + m.embedded(x)))


def dense_block(m, x):
    for _ in range(3):
        x = jnp.concatenate([x, m.conv(nn.silu(m.batch_norm(x)), 8, window=1, use_bias=False)], -1)
    return x


def squeeze_and_excitation(m, x):
    y = nn.silu(m.batch_norm(m.conv(x)))
    return m.conv(y * nn.sigmoid(m.embedded(y)), window=1)


def snake_unit(m, x):
    a = m.param("alpha", nn.initializers.ones, (16,)).astype(x.dtype)
    return x + m.conv(x + jnp.sin(a * x) ** 2 / a)


def channels_first(m, x):
    def conv(x, name):
        w = m.param(name, nn.initializers.normal(0.1), (16, 16, 1, 1))
        return jax.lax.conv(x, w.astype(x.dtype), (1, 1), "SAME")

    return conv(nn.silu(m.batch_norm(conv(x.transpose(0, 3, 1, 2), "a"), axis=1)), "b")


NETWORKS = {
    "a bottleneck": (
        bottleneck,
        {
            "conv+sums": 2,
            "conv+prologue+sums": 1,
            "batch_norm+relu": 1,
            "batch_norm+residual+relu": 1,
        },
    ),
    "gated blocks": (
        gated_blocks,
        {"batch_norm+residual+relu": 3, "conv": 2, "conv+sums": 1, "conv+tanh": 3},
    ),
    "a residual stream": (
        residual_stream,
        {
            "conv+bias+sums": 1,
            "conv+bias+residual+function+sums": 2,
            "group_norm+silu": 2,
            "group_norm": 1,
        },
    ),
    "an inverted bottleneck": (
        inverted_bottleneck,
        {"layer_norm": 1, "conv+bias+gelu": 1, "conv+bias+residual": 1},
    ),
    "a diffusion block": (
        diffusion_block,
        {"group_norm+silu": 2, "conv+function+sums": 1, "conv+bias+residual": 1},
    ),
    # Each channel is measured once, though three norms read the first.
    "a dense block": (dense_block, {"moments": 1, "conv+prologue+sums": 2, "conv+prologue": 1}),
    "instance norm": (
        lambda m, x: m.conv(nn.silu(m.group_norm(nn.relu(m.conv(x, strides=2)), 16)), window=1),
        {"conv+bias+relu+sums": 1, "conv+prologue+bias": 1},
    ),
    "a float32 norm": (
        lambda m, x: m.conv(nn.silu(nn.GroupNorm(4)(m.conv(x))), window=1),
        {"conv+bias+sums": 1, "conv+prologue+bias": 1},
    ),
    "Snake first": (snake_unit, {"conv+prologue+bias+residual": 1}),
    "a gate": (
        lambda m, x: m.conv(x * nn.sigmoid(m.embedded(x)), window=1),
        {"conv+prologue+bias": 1},
    ),
    "squeeze-and-excitation": (
        squeeze_and_excitation,
        {"conv+bias+sums": 1, "sample_sum+sums": 1, "conv+prologue+bias": 1},
    ),
    "drop path": (
        lambda m, x: x + m.conv(x) / 0.75 * (jnp.arange(len(x)) > 0)[:, None, None, None],
        {"conv+function+function+residual": 1},
    ),
    "channels first": (channels_first, {"conv+sums": 1, "conv+prologue": 1}),
    "a norm with two readers": (
        lambda m, x: m.conv(y := nn.silu(m.batch_norm(x))) * y,
        {"batch_norm+silu": 1, "conv+bias": 1},
    ),
    "a depthwise layer": (
        lambda m, x: m.conv(nn.silu(m.batch_norm(m.conv(x, feature_group_count=16))), window=1),
        {"conv+bias+sums": 1, "conv+prologue+bias": 1},
    ),
}


def model(name, dtype="bfloat16", axis_name=None):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return NETWORKS[name][0](Layers(self, dtype, axis_name), x)

    return Model()


def applied(name, *options):
    return partial(model(name, *options).apply, mutable=["batch_stats"])


def arguments(name, dtype="bfloat16", shape=(4, 9, 10, 16)):
    x = normal(*shape, dtype=dtype)
    return jitter(jax.jit(model(name, dtype).init)(jax.random.key(0), x)), x


def assert_as_good_as_plain(name, got, args, measure=results, want=None):
    """Against float64. A gradient that is zero but for rounding is measured against the largest."""
    want = want or in_float64(lambda *a: measure(applied(name, "float64"), a), *args)
    plain = measure(applied(name, args[1].dtype), args, strictly)
    ours, theirs = (
        np.array([np.linalg.norm(np.float64(a) - b) for a, b in zip(side, want, strict=True)])
        for side in (got, plain)
    )
    sizes = np.array([*map(np.linalg.norm, want)])
    assert (ours <= 2 * theirs + 2e-3 * sizes + 1e-4 * sizes.max()).all(), (ours, theirs, sizes)


@pytest.mark.slow
@cases("name", NETWORKS)
def test_it_is_marked_and_keeps_its_meaning(name):
    fast, args = jaxdnn.accelerate(applied(name)), arguments(name)
    assert recognised(fast, *args) == NETWORKS[name][1]
    assert_as_good_as_plain(name, results(fast, args, strictly), args)


@pytest.mark.gpu
@pytest.mark.exhaustive
@cases("name", NETWORKS)
def test_at_a_size_where_it_is_chosen(name, monkeypatch):
    """A CPU would take minutes, so the reference is plain JAX in float32."""
    monkeypatch.undo()
    variables, _ = arguments(name)
    x = normal(40, 169, 171, 16, dtype="bfloat16") * np.linspace(1, 2, 40)[:, None, None, None]
    args = variables, x.astype(jnp.bfloat16)
    want = jax.device_get(results(applied(name, "float32"), (variables, np.float32(args[1]))))
    got = results(jaxdnn.accelerate(applied(name)), args, strictly)
    assert_as_good_as_plain(name, got, args, want=want)


@cases(
    "name, op, gradient, count",
    [
        ("a residual stream", "group_norm_grad", "_before", 3),
        ("a residual stream", "group_norm_grad", "dshortcut", 2),
        ("an inverted bottleneck", "conv_transpose", "primal", 1),
        ("gated blocks", "conv_transpose", "mask", 2),
    ],
)
def test_a_gradient_is_taken_by_the_kernel_that_has_it_at_hand(name, op, gradient, count):
    step = partial(results, jaxdnn.accelerate(applied(name)), jit=lambda f: f)
    eqns = equations(jax.make_jaxpr(step)(arguments(name)))
    calls = [eqn.params["call"] for eqn in eqns if eqn.primitive.name == f"jaxdnn_{op}"]
    assert sum(gradient in " ".join(call.operands + call.results) for call in calls) == count


def test_a_dense_layer_over_pixels_takes_its_gelu_and_others_are_left():
    def layer(x, w, bias):
        return nn.gelu(x @ w.astype(x.dtype) + bias.astype(x.dtype), approximate=False)

    x, w, bias = normal(8, 64, 64, 8, dtype="bfloat16"), normal(8, 128, scale=0.3), normal(128)
    fast = jaxdnn.accelerate(layer)
    assert recognised(fast, x, w, bias) == {"conv+bias+gelu": 1}
    assert_close(jax.jit(fast)(x, w, bias), in_float64(layer, x, w, bias), 8e-3)
    with pytest.warns(jaxdnn.AccelerateWarning):
        assert not recognised(fast, x[:7], w, bias) + recognised(fast, x.reshape(8, -1, 8), w, bias)
    narrowed, wide = jaxdnn.accelerate(layer, dtype=jnp.bfloat16), np.float32(x)
    with jax.default_matmul_precision("default"):
        assert recognised(narrowed, wide, w, bias) == {"conv+bias+gelu": 1}
        assert_close(jax.jit(narrowed)(wide, w, bias), in_float64(layer, wide, w, bias), 2e-2)


@cases("dtype, copies", [("bfloat16", 2), ("float32", 0)])
def test_a_growing_concatenation_is_copied_only_for_a_kernel(dtype, copies):
    def block(x, w):
        for _ in range(3):
            x = jnp.concatenate([x, jaxdnn.conv(nn.relu(2 * x), w[:, :, : x.shape[-1]])], -1)
        return x

    args = normal(2, 5, 5, 8, dtype=dtype), normal(1, 1, 24, 8, dtype=dtype)
    eqns = equations(jax.make_jaxpr(jaxdnn.accelerate(block))(*args))
    assert [eqn.primitive.name for eqn in eqns].count("optimization_barrier") == copies


def test_a_norm_whose_input_stays_on_the_chip_stays_a_kernel(monkeypatch):
    monkeypatch.undo()
    name = "a bottleneck"
    variables, x = arguments(name)
    fast = jaxdnn.accelerate(applied(name))
    small, large = (jax.ShapeDtypeStruct((n, 64, 64, 16), x.dtype) for n in (256, 512))
    stays = {"conv": 3, "batch_norm+relu": 2, "batch_norm+residual+relu": 1}
    assert recognised(fast, variables, small) == stays
    assert recognised(fast, variables, large) == NETWORKS[name][1]


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
@cases(
    "name",
    [
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("a bottleneck", "a residual stream", "gated blocks")
        ),
        *(
            pytest.param(n, marks=pytest.mark.exhaustive)
            for n in (
                "a diffusion block",
                "a dense block",
                "squeeze-and-excitation",
                "an inverted bottleneck",
            )
        ),
    ],
)
def test_on_the_gpus_kernels(name, monkeypatch):
    monkeypatch.setattr(kernel, "_pass_in_xla", lambda *_: 1e9)
    args = arguments(name)
    with ExitStack() as stack:
        stack.enter_context(only_candidates(implicit_gemm))
        card = replace(device.CARDS["H100"], multiprocessors=4)
        stack.enter_context(emulator.unless_on_a_gpu(card))
        found = stack.enter_context(collected())
        got = results(jaxdnn.accelerate(applied(name)), args, strictly)
    assert any(("implicit_gemm" in v and "kSums = 2" in v) or "kSums = 1" in v for v in found)
    assert_as_good_as_plain(name, got, args)


@cases("dtype", ["bfloat16", "float16"])
@cases("spread", [0, 1 / 8])
def test_a_large_mean_and_a_constant_channel(dtype, spread):
    def layer(x, w, bias, v):
        z = jaxdnn.conv(x, w, bias, padding=1)
        return jaxdnn.conv(jaxdnn.batch_norm(z, training=True, eps=1e-3)[0], v[:1, :1])

    x, bias = normal(4, 9, 10, 16, dtype=dtype), 3.3 + normal(16, scale=0.1)
    w, v = (
        normal(3, 3, 16, 16, dtype=dtype, scale=s / 12, seed=i) for i, s in enumerate([spread, 1])
    )
    fast = jaxdnn.accelerate(layer)
    assert recognised(fast, x, w, bias, v) == {"conv+bias+sums": 1, "conv+prologue": 1}
    got, apart = (np.float64(jax.jit(f)(x, w, bias, v)) for f in (fast, layer))
    np.testing.assert_allclose(got, apart, atol=0.04 if spread else 1e-3)


def penalty(f, args, jit=jax.jit):
    """A second derivative, through the gradients of both the image and the weights."""
    loss = lambda *a: jnp.sin(f(*a)[0].astype(args[0]["params"]["Conv_0"]["kernel"].dtype)).sum()
    squares = lambda *a: sum(
        jnp.square(g).sum() for g in jax.tree.leaves(jax.grad(loss, (0, 1))(*a))
    )
    return jax.tree.leaves(jit(jax.grad(lambda *a: squares(*a), (0, 1)))(*args))


def forward_mode(f, args, jit=jax.jit):
    return jax.tree.leaves(jit(lambda *a: jax.jvp(f, a, jax.tree.map(jnp.cos, a)))(*args))


def ensemble(f, args, jit=jax.jit):
    twice = lambda tree: jax.tree.map(lambda a: jnp.stack([a, a / 2]), tree)
    return results(lambda v, x: jax.vmap(f, (0, None))(twice(v), x), args, jit)


def stacked(f, args, jit=jax.jit):
    return results(lambda v, x: jax.vmap(f, (None, 0))(v, jnp.stack([x, x[::-1] / 2])), args, jit)


def rematerialised(f, args, jit=jax.jit):
    return results(jax.checkpoint(f), args, jit)


@pytest.mark.slow
@cases("measure", [penalty, forward_mode, ensemble, stacked, rematerialised])
@cases(
    "name",
    [
        "a diffusion block",
        "a dense block",
        "squeeze-and-excitation",
        "a residual stream",
        "gated blocks",
        "an inverted bottleneck",
    ],
)
def test_the_transforms(name, measure):
    args = arguments(name)
    got = measure(jaxdnn.accelerate(applied(name)), args, strictly)
    assert_as_good_as_plain(name, got, args, measure)


@pytest.mark.slow
@cases("how", ["auto", "explicit", "explicit rows", "shard_map"])
@cases(
    "name",
    [
        "a bottleneck",
        "a diffusion block",
        "a dense block",
        "squeeze-and-excitation",
        "a residual stream",
        "gated blocks",
        "an inverted bottleneck",
    ],
)
def test_statistics_span_the_shards(name, how):
    kind = jax.sharding.AxisType.Explicit if "explicit" in how else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    variables, x = args = arguments(name, shape=(4, 10, 9, 16))
    fast = jaxdnn.accelerate(applied(name, "bfloat16", "data" if how == "shard_map" else None))
    spec = jax.P(None, "data") if "rows" in how else jax.P("data")
    if how == "shard_map":
        fast = jax.shard_map(fast, mesh=mesh, in_specs=(jax.P(), spec), out_specs=(spec, jax.P()))
    with jax.set_mesh(mesh):
        placed = jax.device_put(variables, jax.P()), jax.device_put(x, spec)
        assert recognised(fast, *placed)
        got = results(fast, placed, strictly)
    assert_as_good_as_plain(name, got, args)
