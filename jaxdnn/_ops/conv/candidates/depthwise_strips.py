"""A depthwise convolution with any window: cc/cuda/conv/depthwise.cuh."""

from collections.abc import Mapping
from typing import NamedTuple

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.launch import Launch
from jaxdnn._nvrtc.parameters import WORKSPACE, divisor, pointer
from jaxdnn._ops import window
from jaxdnn._ops.arguments import ceil_div, part_size, round_up, wide_type
from jaxdnn._ops.conv import depthwise, specialised
from jaxdnn._ops.conv.depthwise import QUAD
from jaxdnn._ops.conv.spec import Problem

_THREADS = 256
_STRIP = 8  # The positions that a strip spans.


class _Strip(NamedTuple):
    """cc/cuda/conv/depthwise.cuh explains these."""

    taps: int
    stride: int
    spacing: int

    @staticmethod
    def of(problem: Problem) -> "_Strip":
        axis = problem.spec.axes[-1]
        has_strips = axis.stride == 1 or (axis.stride, axis.dilation) == (2, 1)
        if problem.dtype.itemsize == 8 or not has_strips:
            return _Strip(4, 0, 1)
        return _Strip(axis.window if axis.window in (3, 5, 7) else 4, axis.stride, axis.dilation)

    @property
    def outputs(self) -> int:
        return _STRIP // self.stride if self.stride else 1

    @property
    def constants(self) -> dict[str, int]:
        strip = dict(kTaps=self.taps, kStride=self.stride, kOutputs=self.outputs)
        return dict(kQuad=QUAD, kThreads=_THREADS, **strip)

    def count(self, length: int) -> int:
        return self.spacing * ceil_div(length, self.outputs * self.spacing)


def _convolve(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    strip, transposed = _Strip.of(problem), problem.result == "x"
    _, height, width = axes = window.in_3d(problem.spec.axes)
    planes, rows, columns = (axis.size if transposed else axis.out for axis in axes)
    results, strips = strip.outputs, strip.count(columns)
    if transposed and strip.stride == 2:
        results, strips = _STRIP, ceil_div(columns + width.low, _STRIP)
    # A block holds a slab of channels of neighbouring rows, which share their sources in L1.
    quads = problem.spec.inputs // QUAD
    slab = part_size(quads, 40 if height.window > 1 else _THREADS)
    sizes = slab, rows, strips, planes, ceil_div(quads, slab)
    fields, blocks = depthwise.thread_for_each_point(site, problem, sizes, _THREADS)
    constants = strip.constants | dict(kResults=results, kTransposed=transposed)
    return depthwise.run_with_epilogue(
        site, problem, a, "conv/depthwise", constants, dict(fields, slab=slab), blocks, _THREADS
    )


def _weight_gradient(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    strip, (depth, height, width) = _Strip.of(problem), window.in_3d(problem.spec.axes)
    strips, quads = strip.count(width.out), problem.spec.inputs // QUAD
    if (all_strips := problem.batch * depth.out * height.out * strips) >= 2**31 - 1024:
        raise Unsupported("the problem is too large")
    chunks = ceil_div(width.window, strip.taps)
    all_pieces = depth.window * height.window * chunks
    pieces = part_size(all_pieces, 9)
    slab = part_size(quads, _THREADS // pieces // (2 if height.window > 1 else 1))
    lanes, w = _THREADS // (slab * pieces), specialised.result_of(problem)

    slabs, windows = ceil_div(quads, slab), ceil_div(all_pieces, pieces)
    wanted = min(6 * site.device.multiprocessors // (slabs * windows), all_strips // (4 * lanes))
    each = ceil_div(all_strips, min(max(wanted, 1), specialised.room_for_partials(site, w)))
    shares = parameters.record(
        "Shares",
        slab=divisor(slab),
        pieces=divisor(pieces),
        lanes=lanes,
        chunks=chunks,
        all_pieces=all_pieces,
        rows=divisor(height.out),
        strips=divisor(strips),
        planes=divisor(depth.out),
        all_strips=all_strips,
        strips_per_block=each,
    )
    count, threads = ceil_div(all_strips, each), round_up(slab * pieces * lanes, 32)
    launch = Launch(
        "conv/depthwise_dw",
        problem.dtype,
        strip.constants,
        dict(
            x=pointer("T", "x"),
            dy=pointer("T", "y"),
            window=specialised.window_parameter(problem.spec.axes),
            channels=problem.spec.inputs,
            shares=shares,
            partials=pointer("A", WORKSPACE),
        ),
        blocks=[slabs, windows, count],
        threads=[threads],
        shared_bytes=threads * QUAD * wide_type(problem.dtype).itemsize,
    )
    return specialised.run_split_k(site, depthwise.TARGETS["w"], launch, count, a, dict(w=w))


def _launch(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    return (_weight_gradient if problem.result == "w" else _convolve)(site, problem, a)


# It reads each row once for each row of the window, where the other depthwise kernels do not.
CANDIDATE = depthwise.kernel("the depthwise strip kernel", lambda _: 1.5, _launch).candidate
