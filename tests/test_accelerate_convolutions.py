"""Spellings of a convolution that `accelerate` restates. Small integers make every sum exact."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdnn
from accelerated import check, recognised
from support import both_ways, cases, errors, in_float64, normal, strictly

pytestmark = pytest.mark.usefixtures("as_users_write")

IMAGE, WINDOW = (4, 16, 18, 6), (3, 3, 6, 4)
UPSAMPLED, APART = {"conv_transpose": 1}, {"conv": 1}


def conv(x, w, stride=1, padding="SAME", **options):
    space = "DHW"[2 - x.ndim :]
    numbers = f"N{space}C", f"{space}IO", f"N{space}C"
    return lax.conv_general_dilated(
        x, w.astype(x.dtype), (stride,) * len(space), padding, dimension_numbers=numbers, **options
    )


def doubled(x):
    return x.repeat(2, 1).repeat(2, 2)


def resized(x, rows=2, columns=2, method="nearest"):
    batch, height, width, channels = x.shape
    return jax.image.resize(x, (batch, int(rows * height), columns * width, channels), method)


def broadcast(x):
    n, h, w, c = x.shape
    return jnp.broadcast_to(x[:, :, None, :, None], (n, h, 2, w, 2, c)).reshape(n, 2 * h, 2 * w, c)


def causal(x):
    return jnp.pad(x, [(0, 0), (2, 0), (1, 1), (1, 1), (0, 0)])


def one_sample_channels_first(x, w):
    return lax.conv(x.repeat(2, 1).repeat(2, 2)[None], w, (1, 1), "SAME")[0]


def assert_exact(fn, shapes, expected):
    rng = np.random.default_rng(0)
    integers = lambda shape: np.float32(rng.integers(-3, 4, shape))
    args, fast = [*map(integers, shapes)], jaxdnn.accelerate(fn)
    assert recognised(fast, *args) == expected
    seed = integers(jax.eval_shape(fn, *args).shape)
    got, want = jax.jit(both_ways(fast))(seed, *args), in_float64(both_ways(fn), seed, *args)
    jax.tree.map(np.testing.assert_array_equal, got, want)


JOINED = {
    "repeat": (lambda x, w: conv(doubled(x), w), IMAGE, WINDOW),
    "resize": (lambda x, w: conv(resized(x), w), IMAGE, WINDOW),
    "broadcast": (lambda x, w: conv(broadcast(x), w, padding="VALID"), IMAGE, WINDOW),
    "other factors": (lambda x, w: conv(resized(x, 3, 1).repeat(4, 2), w), IMAGE, (2, 5, 6, 4)),
    "a window of one": (lambda x, w: conv(doubled(x), w), IMAGE, (1, 1, 6, 4)),
    "cropped": (lambda x, w: conv(doubled(x), w, padding=[(-3, 4), (0, -1)]), IMAGE, WINDOW),
    "1-d": (lambda x, w: conv(x.repeat(5, 1), w), (2, 600, 3), (7, 3, 2)),
    "causal video": (
        lambda x, w: conv(causal(x.repeat(2, 2).repeat(2, 3)), w, padding="VALID"),
        (1, 5, 16, 14, 3),
        (3, 3, 3, 3, 4),
    ),
    "Equinox's": (jax.vmap(one_sample_channels_first, (0, None)), (4, 6, 16, 18), (4, 6, 3, 3)),
}


@cases("name", JOINED)
def test_nearest_upsampling_joins_its_convolution(name):
    fn, *shapes = JOINED[name]
    assert_exact(fn, shapes, UPSAMPLED)


LEFT = {
    "tiled": (lambda x, w: conv(jnp.tile(x, (1, 2, 2, 1)), w), APART),
    "repeated channels": (lambda x, w: conv(x[..., :3].repeat(2, 3), w), APART),
    "repeated samples": (lambda x, w: conv(x.repeat(2, 0), w), APART),
    "rows reshaped": (lambda x, w: conv(x.repeat(2, 1).reshape(4, 16, 36, 6), w), APART),
    "rounded on the way": (
        lambda x, w: conv(doubled(x / 2).astype("int32").astype(x.dtype), w),
        APART,
    ),
    "strided": (lambda x, w: conv(doubled(x), w, 2), APART),
    "dilated": (lambda x, w: conv(doubled(x), w, rhs_dilation=(2, 1)), APART),
    "grouped": (lambda x, w: conv(doubled(x), w[:, :, :3], feature_group_count=2), APART),
    "few pixels": (lambda x, w: conv(doubled(x[:1]), w), APART),
    "bilinear": (lambda x, w: conv(resized(x, method="linear"), w), APART | {"resize": 1}),
    "not a whole factor": (lambda x, w: conv(resized(x, 1.5), w), APART),
}


@cases("name", LEFT)
def test_what_only_looks_like_it_stays_apart(name):
    fn, expected = LEFT[name]
    assert_exact(fn, (IMAGE, WINDOW), expected)


@cases("dtype", ["bfloat16", "float16"])
def test_the_summed_window_is_rounded_once(dtype):
    def layer(x, w, dtype=dtype):
        return jax.nn.silu(conv(resized(x).astype(dtype), w))

    x, w, fast = normal(*IMAGE), normal(*WINDOW, scale=0.2), jaxdnn.accelerate(layer)
    assert recognised(fast, x, w) == {"conv_transpose+silu": 1}
    assert recognised(fast, x, w.astype(dtype)) == {"resize": 1, "conv+silu": 1}
    seed = normal(4, 32, 36, 4, dtype=dtype)
    want = in_float64(both_ways(partial(layer, dtype="float64")), seed, x, w)
    ours, plain = (errors(strictly(both_ways(f))(seed, x, w), want) for f in (fast, layer))
    assert (ours < 1.5 * plain).all()


@pytest.mark.usefixtures("at_default_precision")
def test_a_dtype_keeps_the_upsampling_joined():
    fast = jaxdnn.accelerate(JOINED["resize"][0], dtype="bfloat16")
    (row,) = jaxdnn.explain(fast, normal(*IMAGE), normal(*WINDOW)).rows
    assert (row.op, row.shapes) == ("conv_transpose", "bf16[4,16,18,6] -> bf16[4,32,36,4]")


@cases("spec", [jax.P("data"), jax.P(None, "data")])
def test_upsampling_on_an_explicit_mesh(spec):
    kinds = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), kinds, devices=jax.devices("cpu")[:2])):
        args = jax.device_put(normal(*IMAGE), spec), jax.device_put(normal(*WINDOW), jax.P())
        check(lambda x, w: conv(x.repeat(2, 2), w), args, UPSAMPLED)


@cases("groups, outputs", [(2, 4), (3, 15), (6, 6), (6, 12)])
def test_grouped_and_transposed(groups, outputs):
    options = dict(lhs_dilation=(2, 3), rhs_dilation=(2, 1), feature_group_count=groups)
    fn = partial(conv, padding=[(2, 1), (0, 4)], **options)
    assert_exact(fn, [(2, 5, 4, 6), (3, 4, 6 // groups, outputs)], {"conv_transpose": 1})


@cases("dtype", ["bfloat16", "float16"])
@cases("rounded", [False, True])
def test_a_preferred_element_type(dtype, rounded):
    """Its sums pass the precision of both narrow types, and the range of float16."""

    def layer(x, w):
        y = conv(x, w, preferred_element_type="float32")
        return y.astype(dtype) if rounded else y - 1

    rng = np.random.default_rng(0)
    x, w = (jnp.asarray(rng.integers(0, 120, shape), dtype) for shape in (IMAGE, WINDOW))
    fast = jaxdnn.accelerate(layer)
    (row,) = jaxdnn.explain(fast, x, w).rows
    assert row.op == "conv" and row.shapes.startswith("f32") != rounded
    sums = jnp.asarray(in_float64(conv, x, w), "float32")
    np.testing.assert_array_equal(jax.jit(fast)(x, w), sums.astype(dtype) if rounded else sums - 1)


def test_a_convolution_of_integers_runs_as_written():
    fn = partial(conv, preferred_element_type="int32")
    x, w = np.ones(IMAGE, "int8"), np.ones(WINDOW, "int8")
    # XLA has no such convolution on a GPU.
    with jax.default_device(jax.devices("cpu")[0]), pytest.warns(jaxdnn.AccelerateWarning):
        np.testing.assert_array_equal(jaxdnn.accelerate(fn)(x, w), fn(x, w))
