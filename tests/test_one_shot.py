"""The element-wise kernel without a loop, on a GPU or its emulator."""

import sys

import jax
import numpy as np
import pytest

import emulator
import jaxdnn
from jaxdnn._core import device
from support import both_ways, cases
from test_implicit_gemm import integers
from test_nvrtc import CARDS, assert_all_compile, collected

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux"),
    pytest.mark.slow,
]


def prelu(x, slope):
    return jaxdnn.prelu(x, slope, implementation="native")


@cases("shape, dtype", [((3, 67, 72), "bfloat16"), ((1031, 3), "float32"), ((2, 4100), "float16")])
def test_prelu_is_exact_across_blocks_and_at_the_end(shape, dtype):
    (x,) = integers(shape)
    slope = np.float32(np.arange(shape[-1]) % 7 - 3)
    with emulator.unless_on_a_gpu(device.CARDS["H100"]), collected() as found:
        y = jax.jit(prelu)(x.astype(jax.numpy.dtype(dtype)), slope)
    assert ["one_shot" in variant for variant in found] == [True]
    np.testing.assert_array_equal(np.float64(y), np.where(x > 0, x, x * slope))


@cases("card", CARDS)
def test_it_compiles_and_leaves_sums_to_the_other_kernel(card):
    x, slope = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 56, 56, 64), (64,)])
    with collected() as found:
        jaxdnn.explain(both_ways(prelu), x, x, slope, platform=card)
    assert sorted("one_shot" in variant for variant in found) == [False, True]
    assert_all_compile(found, card)
