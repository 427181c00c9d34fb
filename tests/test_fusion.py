"""Prologues and epilogues as data: their values, their derivatives, and what a kernel takes."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxdnn
from jaxdnn._core import device
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.expression import Z, apply, channel, tensor
from jaxdnn._fusion.peeling import peel, unless_fixed
from jaxdnn._ops.conv.ops import CONV
from jaxdnn._ops.conv.spec import ConvSpec
from jaxdnn._ops.window import Axis
from reference import F, check, through_first, torch
from support import assert_close, cases, has_wgmma, normal, taking, targets, with_gradients

pytestmark = pytest.mark.usefixtures("as_users_write")


def snake(m, z, a):
    return z + m.sin(a * z) ** 2 / a


def special(m):
    return torch.special if m is torch else jax.scipy.special


# Each is written once for `jax.numpy` and `torch`. Between them they use every operation.
FUNCTIONS = {
    "snake": snake,
    "cosine": lambda m, z, a: -m.cos(z - z * a),
    "softplus": lambda m, z, a: m.log1p(m.exp(z * a)) / a,
    "elu": lambda m, z, a: m.where(z > 0, z, m.expm1(z)) * a,
    "roots": lambda m, z, a: m.log(m.sqrt(z * z + a)) + z / (z * z + a),
    "inverse root": lambda m, z, a: z * (torch if m is torch else jax.lax).rsqrt(z * z + a),
    "error functions": lambda m, z, a: special(m).erf(z * a) + z * special(m).erfc(z),
    "soft sign": lambda m, z, a: z / (a + m.abs(z)),
    "smooth clip": lambda m, z, a: m.maximum(z, 0 * a) ** 2 - m.minimum(z, 0 * a) ** 3 * a,
    "bump": lambda m, z, a: m.where((z >= -1) & (z < 1), (1 - z * z) ** 2 * a, 0.0),
    "zeros": lambda m, z, a: m.where(z == 9, 0.0, z) * m.where(z != 9, a, 0.0),
    "mish": lambda m, z, a: z * m.tanh(m.log1p(m.exp(z))) * a,
}


def torch_conv(x, w, **options):
    conv = lambda x: F.conv2d(x, w.permute(3, 2, 0, 1), padding="same", **options)
    return through_first("channels_last", conv)(x)


def arrays(shape=(2, 9, 11), inputs=16, outputs=24, window=3, groups=1, dtype="float32"):
    """x, w, a bias, a positive value by channel, and a residual."""
    fan_in = window**2 * inputs // groups
    w = normal(window, window, inputs // groups, outputs, dtype=dtype, scale=fan_in**-0.5)
    bias, a = normal(outputs, scale=0.3), 0.5 + abs(normal(outputs, seed=1))
    residual = normal(*shape, outputs, dtype=dtype, seed=2, scale=0.5)
    return normal(*shape, inputs, dtype=dtype), w, bias, a, residual


def layers(function, groups=1, has_residual=False, **options):
    """Ours, and PyTorch's."""

    def ours(x, w, bias, a, *residual):
        activation = lambda z: function(jnp, z, a)
        extra = dict(residual=residual[0]) if has_residual else {}
        return jaxdnn.conv(
            x, w, bias, padding="same", groups=groups, activation=activation, **extra, **options
        )

    def theirs(x, w, bias, a, residual=0):
        return function(torch, torch_conv(x, w, groups=groups) + bias + residual, a)

    return ours, theirs


@cases("name", FUNCTIONS)
@cases("dtype", ["float32", "float64"])
def test_a_function_is_fused_with_its_gradients(name, dtype):
    """On a GPU, the depthwise kernel computes the function, and another kernel its adjoint."""
    ours, theirs = layers(FUNCTIONS[name], groups=16)
    ours = jaxdnn.accelerate(ours)
    args = [a.astype(dtype) for a in arrays(outputs=16, groups=16)[:4]]
    with jax.enable_x64(dtype == "float64"):
        (row,) = jaxdnn.explain(ours, *args, platform="H100").rows
    assert (row.implementation, row.fused) == ("native", ("bias", "function"))
    assert "XLA adds" not in row.reason
    check(ours, theirs, *args)


@pytest.mark.gpu
@cases("has_residual", [False, True])
@cases(
    "target, sizes",
    [
        ("conv3x3", dict(shape=(19, 56, 60), inputs=64, outputs=64)),
        ("conv3x3", dict(shape=(3, 37, 21), inputs=72, outputs=136)),
        ("gemm", dict(shape=(5, 57, 55), inputs=96, outputs=200, window=1)),
        ("implicit_gemm", dict(shape=(3, 37, 21), inputs=72, outputs=136)),
        ("implicit_gemm", dict(shape=(3, 19, 21), inputs=12, outputs=15, groups=3, window=5)),
        ("depthwise", dict(shape=(3, 19, 21), inputs=40, outputs=40, groups=40)),
        ("depthwise", dict(shape=(3, 19, 21), inputs=13, outputs=13, groups=13, window=9)),
    ],
    ids=str,
)
def test_snake_on_each_kernel(target, sizes, has_residual):
    if target == "conv3x3" and not has_wgmma():
        pytest.skip("it needs a Hopper")
    ours, theirs = layers(snake, sizes.get("groups", 1), has_residual, implementation="native")
    args = arrays(**sizes, dtype="bfloat16")[: 4 + has_residual]
    with taking(target):
        assert targets(ours, *args) == {target}
        check(ours, theirs, *args, slack=2)


ENDINGS = {
    "residual": lambda z, a, residual: z + residual,
    "silu": lambda z, a, residual: jax.nn.silu(z),
    "function": lambda z, a, residual: snake(jnp, z, a.astype(z.dtype)),
}


@cases("name", ENDINGS)
def test_a_3x3_in_plain_jax_stays_on_our_kernel_in_all_three_passes(name):
    def layer(x, w, bias, a, residual):
        numbers = ("NHWC", "HWIO", "NHWC")
        z = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers)
        return ENDINGS[name](z + bias.astype(z.dtype), a, residual)

    make = lambda: arrays((32, 64, 64), 64, 64, dtype="bfloat16")
    step = with_gradients(jaxdnn.accelerate(layer))
    rows = {r.op: r for r in jaxdnn.explain(step, *jax.eval_shape(make), platform="H100").rows}
    for op in ("conv", "conv_transpose", "conv_weight_grad"):
        assert rows[op].implementation == "native" and "XLA adds" not in rows[op].reason
    assert rows["conv"].fused == ("bias", name)


@cases("norm", ["batch", "group"])
def test_a_norm_takes_a_function_of_its_result(norm):
    def ours(x, scale, bias, a):
        activation = lambda z: snake(jnp, z, a)
        if norm == "group":
            return jaxdnn.group_norm(x, 4, scale, bias, activation=activation)
        return jaxdnn.batch_norm(x, scale, bias, training=True, activation=activation)[0]

    def theirs(x, scale, bias, a):
        first = x.movedim(-1, 1)
        if norm == "group":
            return snake(torch, F.group_norm(first, 4, scale, bias).movedim(1, -1), a)
        return snake(torch, F.batch_norm(first, None, None, scale, bias, True).movedim(1, -1), a)

    x, _, bias, a, _ = arrays(outputs=16)
    check(ours, theirs, x, 1 + bias[::-1], bias, a)


def test_a_prologue_and_emitted_sums_follow_from_the_one_rule():
    """The middle of three layers: the first's norm on the way in, and the third's sums out."""
    prologue = Chain.of(Z * channel("gain"), Z + channel("shift"), apply("silu", Z))
    moments = Chain((Step(sums=(("total", Z), ("squares", Z * Z))),))
    axes = Axis(9, 9, 3, low=1), Axis(11, 11, 3, low=1)
    spec = ConvSpec(axes, 16, 24, 1, "highest", prologue, Chain.of(Z + tensor("skip")) + moments)

    def ours(x, w, gain, shift, skip):
        operands = dict(x=x, w=w, gain=gain, shift=shift, skip=skip)
        out = CONV["y"](spec, None, operands, results="y total squares")
        return out.y * out.total + out.squares

    def theirs(x, w, gain, shift, skip):
        y = torch_conv(F.silu(x * gain + shift), w) + skip
        return y * y.sum((0, 1, 2)) + (y * y).sum((0, 1, 2))

    x, w, _, _, skip = arrays()
    check(ours, theirs, x, w, 1 + normal(16, scale=0.2), normal(16, seed=1), skip)


def test_a_kernel_gets_the_longest_start_that_it_takes():
    chain = Chain.of(Z + channel("bias"), apply("relu", Z), Z + tensor("residual"))
    taken, rest, reason = peel(chain, unless_fixed)
    assert (taken, rest) == (chain[:2], chain[2:]) and "fuses only" in reason
    assert peel(chain, lambda _: "") == (chain, Chain(), "")


@cases("card, implementation", [("H100", "native"), ("A100", "native"), ("B200", "cudnn")])
def test_explain_answers_for_a_card_that_is_not_there(card, implementation):
    types = jax.eval_shape(lambda: arrays((32, 64, 64), 64, 64, dtype="bfloat16")[:4])
    (row,) = jaxdnn.explain(layers(snake)[0], *types, platform=card).rows
    assert row.implementation == implementation
    assert ("XLA adds function, since it fuses only" in row.reason) == (implementation == "cudnn")


def test_explain_names_the_cards_that_it_knows():
    with pytest.raises(ValueError, match=r"platform is 'V100'.*'H100'"):
        jaxdnn.explain(jaxdnn.relu, normal(4), platform="V100")


@cases("devices, target", [(1, "conv3x3"), (4, "implicit_gemm")])
def test_the_choice_follows_the_size_of_a_shard(devices, target):
    kinds, cpus = (jax.sharding.AxisType.Explicit,), jax.devices("cpu")[:devices]
    mesh = jax.make_mesh((devices,), ("data",), kinds, devices=cpus)
    placed = lambda *axes: jax.NamedSharding(mesh, jax.P(*axes))
    x = jax.ShapeDtypeStruct((32, 64, 64, 64), "bfloat16", sharding=placed("data"))
    w = jax.ShapeDtypeStruct((3, 3, 64, 64), "bfloat16", sharding=placed())
    with device.imagining(device.CARDS["H100"]):
        assert targets(partial(jaxdnn.conv, padding=1), x, w, platform="cuda") == {target}


@cases(
    "ending, reason",
    [
        (lambda z, a: jnp.sin(z * a[:9, None, None]), "vary by more than the channel"),
        (lambda z, a: (jax.nn.relu(z), z), "read"),
        (lambda z, a: jnp.cumsum(z, 1), "cumsum"),
    ],
)
def test_a_refusal_to_fuse_has_a_reason(ending, reason):
    x, w, _, a, _ = arrays()
    layer = lambda x, w, a: ending(jaxdnn.conv(x, w, padding=1), a)
    (row,) = jaxdnn.explain(jaxdnn.accelerate(layer), x, w, a, platform="H100").rows
    assert not row.fused and reason in row.reason
    assert_close(jaxdnn.accelerate(layer)(x, w, a), layer(x, w, a))


def test_an_activation_with_variables_of_its_own_is_called_once():
    x, w, *_ = arrays()

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jaxdnn.conv(x, w, padding=1, activation=nn.PReLU(negative_slope_init=0.25))

    variables = jax.jit(Layer().init)(jax.random.key(0), x)
    want = jax.nn.leaky_relu(jaxdnn.conv(x, w, padding=1), 0.25)
    assert_close(jax.jit(Layer().apply)(variables, x), want)
