"""The sums of the 3x3 and depthwise kernels, exactly, in the forward pass and the data gradient."""

import sys
from dataclasses import replace

import pytest

import emulator
from jaxdnn._core import device
from jaxdnn._ops.conv.candidates import conv3x3, depthwise_rolling
from support import cases, has_wgmma, only_candidates
from test_implicit_gemm import Case
from test_implicit_gemm_fusion import assert_layer_is_exact

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")


def assert_both_passes_sum(candidate, case, by_sample):
    with only_candidates(candidate):
        found = assert_layer_is_exact(case, by_sample)
    assert sum("kSums = 2" in variant for variant in found) == 2


@pytest.mark.gpu
@cases("by_sample", [False, True])
@cases("shape, outputs", [((3, 35, 21, 72), 40), ((5, 9, 7, 16), 136), ((41, 56, 56, 16), 16)])
def test_the_3x3_kernel(shape, outputs, by_sample):
    if not has_wgmma():
        pytest.skip("it is for Hopper")
    assert_both_passes_sum(conv3x3, Case(shape, (3, 3), outputs, dtype="float16"), by_sample)


@pytest.mark.slow
@cases("shape, side, dilation", [((9, 13, 18, 144), 3, 1), ((2, 11, 9, 20), 5, 2)])
def test_the_rolling_depthwise_kernel(shape, side, dilation):
    case = Case(shape, (side, side), shape[-1], 1, dilation, shape[-1], dtype="float16")
    with emulator.unless_on_a_gpu(replace(device.CARDS["H100"], multiprocessors=1)):
        assert_both_passes_sum(depthwise_rolling, case, by_sample=False)
