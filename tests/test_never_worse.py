"""Each of `accelerate`'s rules against the plain function and float64, on seeded hard inputs.

A value or gradient must be finite where the plain one is. It must be at most twice as far from
float64 as the plain one, or within one rounding of the activations' type.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdnn
from accelerated import recognised
from by_covariance import by_covariance
from support import cases, in_float64, strictly

pytestmark = pytest.mark.usefixtures("as_users_write")

NUMBERS = ("NHWC", "HWIO", "NHWC")
CHANNELS = 16
UNBOUNDED = [
    lambda z: z,
    jax.nn.relu,
    jax.nn.leaky_relu,
    jax.nn.silu,
    jax.nn.gelu,
    jax.nn.hard_swish,
]
BOUNDED = [jax.nn.relu6, jax.nn.sigmoid, jax.nn.hard_sigmoid, jnp.tanh]
KINKS = np.array([-3, 0, 3, 6])


def wide(x):
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def rounded(z):
    """On a CPU, XLA would otherwise hand the next op a convolution's unrounded sums."""
    return lax.optimization_barrier(z)


def conv(a, hold, groups=1):
    w = a["w"][:, :, : CHANNELS // groups].astype(a["x"].dtype)
    options = dict(dimension_numbers=NUMBERS, feature_group_count=groups)
    return hold(lax.conv_general_dilated(a["x"], w, (1, 1), "VALID", **options))


def transposed(a, hold):
    return hold(lax.conv_transpose(a["x"], a["w"].astype(a["x"].dtype), (2, 2), "SAME"))


def widening(a, hold):
    w = a["w"].reshape(1, 1, CHANNELS, -1)[..., : 4 * CHANNELS].astype(a["x"].dtype)
    return hold(lax.conv_general_dilated(a["x"], w, (1, 1), "VALID", dimension_numbers=NUMBERS))


def normalised(z, axes):
    z = wide(z)
    centred = z - z.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-5)


def in_groups(z):
    return normalised(z.reshape(len(z), -1, 4, CHANNELS // 4), (1, 3)).reshape(z.shape)


def frozen(z, a):
    return (z - a["mean"]) * (lax.rsqrt(a["var"] + 1e-5) * a["scale"]) + a["bias"]


def pool(x, op, side, stride):
    start = -jnp.inf if op is lax.max else 0.0
    return lax.reduce_window(x, start, op, (1, side, side, 1), (1, stride, stride, 1), "SAME")


def resized(x, side, method):
    return jax.image.resize(x, (len(x), side, side, x.shape[-1]), method)


def joined(a):
    return jnp.concatenate([a["x"], resized(a["x"][:, ::2, ::2], a["x"].shape[1], "linear")], -1)


def narrow(a, name):
    return a[name].astype(a["x"].dtype)


# These are followed by a cast to x's type, and perhaps by a residual and an activation.
LAYERS = {
    "bias": lambda a, h: conv(a, h) + narrow(a, "bias"),
    "layer scale": lambda a, h: (conv(a, h) + narrow(a, "bias")) * a["scale"],
    "narrow scale": lambda a, h: conv(a, h) * narrow(a, "scale"),
    "constant scale": lambda a, h: wide(conv(a, h)) * 1e-3,
    "divisor": lambda a, h: conv(a, h) / a["var"],
    "depthwise scale": lambda a, h: conv(a, h, CHANNELS) * a["scale"] + a["bias"],
    "transposed scale": lambda a, h: transposed(a, h) * a["scale"] + a["bias"],
    "frozen norm": lambda a, h: frozen(conv(a, h), a),
    "batch norm": lambda a, h: normalised(a["x"], (0, 1, 2)) * a["scale"] + a["bias"],
    "group norm": lambda a, h: in_groups(a["x"]) * a["scale"] + a["bias"],
    "norm by covariance": lambda a, h: (
        normalised(widening(a, h), (0, 1, 2)) * jnp.tile(a["scale"], 4)
    ),
}
# These stand alone.
MAPS = {
    "shortcut": lambda a, h: conv(a, h) + a["x"][:, 1:-1, 1:-1],
    "max pool": lambda a, h: pool(a["x"], lax.max, 2, 2) + a["x"][:, ::2, ::2],
    "sum pool": lambda a, h: pool(a["x"], lax.add, 5, 1),
    "average pool": lambda a, h: pool(a["x"], lax.add, 3, 2) / 9,
    "nearest": lambda a, h: resized(a["x"], 36, "nearest"),
    "linear": lambda a, h: resized(a["x"], 7, "linear"),
    "cubic": lambda a, h: resized(a["x"], 19, "cubic"),
    "resize and join": lambda a, h: joined(a),
}


def drawn(seed, dtype):
    """Arguments that `dtype` holds exactly, of the sizes and offsets that break a careless rule."""
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    exact = lambda v: np.asarray(v).astype(jnp.dtype(dtype)).astype("float32")
    x = rng.standard_normal((4, 12, 12, CHANNELS))
    x = pick([x, np.maximum(x, 0), x + 10, np.round(x * 40 + 128), x / 1000])
    w = rng.standard_normal((3, 3, CHANNELS, CHANNELS)) * pick([0.1, 0.01])
    w -= pick([0, 1]) * w.mean((0, 1))  # Such filters cancel an offset.
    a = dict(x=exact(x).astype(jnp.dtype(dtype)), w=exact(w))
    z = np.asarray(conv(dict(a, x=exact(x)), rounded))
    scale = (1 + rng.uniform(size=CHANNELS)) * pick([1, 1, 1e-6, 100])
    bias = rng.standard_normal(CHANNELS) * scale
    return a | dict(
        mean=z.mean((0, 1, 2)), var=z.var((0, 1, 2)), scale=exact(scale), bias=exact(bias)
    )


def assert_never_worse(f, a, dy, dtype):
    """`f(a, hold)` passes each convolution's result through `hold`."""

    def both_ways(f):
        def run(a, dy):
            y, pull_back = jax.vjp(f, a)
            return dict(inference=f(a), y=y, **pull_back(dy)[0])

        return run

    args, fast = (a, dy.astype(jnp.dtype(dtype))), jaxdnn.accelerate(lambda a: f(a, lambda z: z))
    assert recognised(fast, a)
    plain_run = both_ways(lambda a: f(a, rounded))
    want, plain = in_float64(plain_run, *args), strictly(plain_run)(*args)
    for name, value in strictly(both_ways(fast))(*args).items():
        ours, theirs = (np.asarray(v, "float64") for v in (value, plain[name]))
        finite = np.isfinite(theirs)
        assert np.isfinite(ours[finite]).all(), name
        rounding = float(jnp.finfo(dtype).eps)
        for size in (np.linalg.norm, lambda v: np.abs(v).max(initial=0)):
            error, allowed = (size(v[finite] - want[name][finite]) for v in (ours, theirs))
            assert error <= max(2 * allowed, rounding * size(want[name][finite])), name


def seeds(numbers, mark):
    return [pytest.param(number, marks=mark) for number in numbers]


@cases("seed", [0, *seeds([1, 2], pytest.mark.slow), *seeds(range(3, 12), pytest.mark.exhaustive)])
@cases("dtype", ["bfloat16", "float16"])
@cases("name", LAYERS | MAPS)
def test_half_precision(name, dtype, seed):
    rng = random.Random(f"{name} {dtype} {seed}")
    a, has_residual = drawn(rng.getrandbits(32), dtype), rng.random() < 0.5

    def linear_part(a, hold):
        if name in MAPS:
            return MAPS[name](a, hold)
        y = LAYERS[name](a, hold).astype(a["x"].dtype)
        return y + jnp.resize(lax.stop_gradient(a["x"]), y.shape) / 64 if has_residual else y

    z = in_float64(lambda a: linear_part(a, rounded), a)
    dy = (np.random.default_rng(seed).standard_normal(z.shape) + 0.1) * rng.choice([1, 1, 256])
    activation = UNBOUNDED[0]
    if name in LAYERS:
        # A saturated activation leaves no gradient to compare, and by a kink either slope is right.
        activation = rng.choice(UNBOUNDED + BOUNDED * bool(np.abs(z).mean() < 5))
        error = np.abs(np.float64(strictly(lambda a: linear_part(a, rounded))(a)) - z)
        dy *= np.abs(z[..., None] - KINKS).min(-1) > 4 * error
    with by_covariance():
        assert_never_worse(lambda a, hold: activation(linear_part(a, hold)), a, dy, dtype)


@cases("dtype", ["bfloat16", "float16"])
@cases("activation", [lambda z: z, jax.nn.silu, lambda z: z * jnp.tanh(jnp.square(z))])
@cases("name", ["batch norm", "group norm"])
def test_a_wide_norm_between_narrow_layers_takes_in_both_casts(name, activation, dtype):
    def f(a, hold=None):
        return activation(LAYERS[name](a, hold)).astype(a["x"].dtype)

    a = drawn(3, dtype)
    assert_never_worse(f, a, np.random.default_rng(0).standard_normal(a["x"].shape), dtype)
    (row,) = jaxdnn.explain(jaxdnn.accelerate(f), a).rows
    assert "f32[4,12,12" not in row.shapes


@cases("side", [3, 5, 7])
@cases("shape", [(1, 32, 32, 1), (2, 17, 9, 8)], ids=str)
def test_pools_of_whole_numbers_are_as_exact_as_the_plain_ones(side, shape):
    x = np.random.default_rng(side).integers(0, 9, shape).astype("float32")
    total = lambda x: pool(x, lax.add, side, 1)
    for f in (total, lambda x: total(x) / side**2):
        assert recognised(jaxdnn.accelerate(f), x) == {"avg_pool": 1}
        np.testing.assert_array_max_ulp(
            jax.jit(jaxdnn.accelerate(f))(x), jax.jit(f)(x), f is not total
        )


@cases("old, new", [(82, 41), (94, 47), (244, 61), (141, 47), (47, 141), (41, 82), (64, 16)])
def test_nearest_takes_the_pixels_that_jax_takes(old, new):
    f = lambda x: jax.image.resize(x, (1, new, 1), "nearest")
    x = jnp.arange(old, dtype="float32").reshape(1, -1, 1)
    assert bool(recognised(jaxdnn.accelerate(f), x)) == (old not in (82, 94, 244))
    np.testing.assert_array_equal(jax.jit(jaxdnn.accelerate(f))(x), jax.jit(f)(x))


def test_constants_that_nearly_cancel_are_kept():
    f = lambda a: (conv(a, lambda z: z) + 1e8) - (1e8 - 1)
    with jax.enable_x64():
        a = {name: np.float64(v) for name, v in drawn(0, "float32").items()}
        np.testing.assert_allclose(jaxdnn.accelerate(f)(a), f(a), atol=1e-7)
