"""The depthwise kernels take a prologue, a bit mask and a bias's gradient, exactly."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emulator
import jaxdnn
from jaxdnn._core import device
from jaxdnn._core.call import Call
from jaxdnn._core.settings import current
from jaxdnn._fusion import bit_mask
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.expression import BIT, Z, select
from jaxdnn._ops.conv.ops import CONV
from jaxdnn._ops.conv.spec import ConvSpec
from jaxdnn._ops.window import Axis
from support import both_ways, cases
from test_nvrtc import collected

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux"),
    pytest.mark.slow,
    pytest.mark.usefixtures("as_users_write"),
]
SIZES = [(2, 7, 10), pytest.param((64, 57, 55), marks=pytest.mark.gpu)]


def integers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype("float32") for shape in shapes]


def depthwise(x, w, stride=1):
    options = dict(dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=x.shape[-1])
    return lax.conv_general_dilated(x, w, (stride,) * 2, [(len(w) // 2,) * 2] * 2, **options)


def assert_equal(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(a, np.asarray(b).astype(a.dtype))


@cases("size", SIZES)
@cases("window", [3, 7])
def test_a_prologue_and_a_bias(size, window):
    """The prologue makes zero positive, and padding must stay zero."""

    def layer(x, w, bias):
        return depthwise(jax.nn.relu(2 * x + 1), w) + bias.astype(x.dtype)

    dy, x, w, bias = integers((*size, 24), (*size, 24), (window, window, 1, 24), (24,))
    want = jax.jit(both_ways(layer))(dy, x, w, bias)
    with emulator.unless_on_a_gpu(device.CARDS["H100"]), collected() as found:
        got = jax.jit(both_ways(jaxdnn.accelerate(layer)))(*map(jnp.bfloat16, (dy, x, w)), bias)
    (of_weights,) = (variant for variant in found if "rolling_dw" in variant)
    assert "kSumsDy = 1" in of_weights and "Maximum" in of_weights
    assert_equal((got[0], got[1][:2]), (want[0], want[1][:2]))
    np.testing.assert_allclose(got[1][2], want[1][2], rtol=2**-8)  # The model rounds its bias.


@cases("size", SIZES)
@cases("window, stride", [(3, 1), *(pytest.param(n, 2, marks=pytest.mark.gpu) for n in (3, 5))])
def test_a_data_gradient_reads_a_mask(size, window, stride):
    x, w = integers((*size, 24), (window, window, 1, 24))
    y, pull_back = jax.vjp(partial(depthwise, w=w, stride=stride), x)
    (dy,) = integers(y.shape)
    axes = tuple(
        Axis(n, out, window, stride, low=window // 2) for n, out in zip(size[1:], y.shape[1:])
    )
    spec = ConvSpec(axes, 24, 24, 24, None, epilogue=Chain.of(select(BIT, Z, 0)))
    call = Call(spec, current(), None, (), ("x",), 1)
    operands = dict(
        y=jnp.bfloat16(dy), w=jnp.bfloat16(w), mask=bit_mask.pack(jnp.array(x > 0), jnp.bfloat16)
    )
    with emulator.unless_on_a_gpu(device.CARDS["H100"]), collected() as found:
        got = jax.jit(lambda operands: CONV["x"].bind(call, operands).x)(operands)
    assert any("kReadsMask = 1" in variant for variant in found)
    assert_equal(got, pull_back(dy)[0] * (x > 0))
