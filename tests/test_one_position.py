"""The kernel for layers of one position, exactly, on the GPU or else on the emulator."""

import sys

import pytest
import torch

import emulator
import jaxdnn
from jaxdnn._core import device
from jaxdnn._ops.conv.candidates import one_position
from support import both_ways, cases, normal, only_candidates, targets
from test_implicit_gemm import Case, assert_exact, integers
from test_nvrtc import collected

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
H100 = device.CARDS["H100"]


@pytest.mark.slow
@cases(
    "case",
    [
        Case((19, 1, 1, 30), (1, 1), 7),
        Case((3, 1, 601), (1,), 33, dtype="float16"),
        Case((530, 1, 1, 1, 1), (1, 1, 1), 150),
    ],
    ids=str,
)
def test_all_passes_are_exact(case):
    with only_candidates(one_position), emulator.unless_on_a_gpu(H100), collected() as found:
        assert_exact(case.conv, case.in_torch, integers(case.shape, case.weights), case.dtype)
    assert any("one_position" in variant for variant in found)


@pytest.mark.slow
def test_it_takes_an_epilogue():
    case = Case((21, 1, 1, 222), (1, 1), 37)
    ours = lambda x, w, bias, r: case.conv(x, w, bias, residual=r, activation="relu")
    theirs = lambda x, w, bias, r: torch.relu(case.in_torch(x, w) + bias + r)
    arrays = integers(case.shape, case.weights, (37,), (21, 1, 1, 37))
    with only_candidates(one_position), emulator.unless_on_a_gpu(H100), collected() as found:
        assert_exact(ours, theirs, arrays, case.dtype)
    assert any("one_position" in variant and "kTensors = 1" in variant for variant in found)


@cases(
    "shape, outputs, is_chosen",
    [((128, 1, 1, 336), 84, True), ((64, 1, 1, 20), 480, True), ((256, 1, 1, 1024), 256, False)],
)
def test_it_is_chosen_only_for_a_small_product(shape, outputs, is_chosen):
    x, w, dy = (
        normal(*s, dtype="bfloat16")
        for s in (shape, (1, 1, shape[-1], outputs), (*shape[:-1], outputs))
    )
    with device.imagining(H100):
        found = targets(both_ways(jaxdnn.conv), dy, x, w, platform="cuda")
    assert found == {"conv_one_position"} if is_chosen else "conv_one_position" not in found
