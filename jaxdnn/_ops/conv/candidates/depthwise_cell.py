"""The data gradient of a 3x3 depthwise convolution at stride 2: depthwise_cell.rtc.cu."""

import math
from collections.abc import Mapping

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.site import Site
from jaxdnn._nvrtc.parameters import int64
from jaxdnn._ops.arguments import ceil_div
from jaxdnn._ops.conv import depthwise
from jaxdnn._ops.conv.spec import Problem

_THREADS, _BLOCKS_AT_ONCE = 256, 3


def _slowness(problem: Problem) -> float | None:
    axes = depthwise.plane(problem) or ()
    fits = [(axis.window, axis.stride, axis.dilation) for axis in axes] == [(3, 2, 1)] * 2
    in_vectors = problem.spec.outputs * problem.dtype.itemsize % 16 == 0
    return 1 if problem.result == "x" and fits and in_vectors else None


def _launch(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    vector = 16 // problem.dtype.itemsize
    down, across = (ceil_div(axis.size + axis.low, 2) for axis in problem.spec.axes[-2:])
    sizes = problem.spec.inputs // vector, across, down
    fields, blocks = depthwise.thread_for_each_point(site, problem, sizes, _THREADS)
    resident = _BLOCKS_AT_ONCE * site.device.multiprocessors * _THREADS
    fields |= dict(ahead=int64(resident * 4 * vector), size=int64(math.prod(problem.shape("x"))))
    constants = dict(V=vector, kThreads=_THREADS, kBlocksAtOnce=_BLOCKS_AT_ONCE)
    return depthwise.run_with_epilogue(
        site, problem, a, "conv/depthwise_cell", constants, fields, blocks, _THREADS
    )


CANDIDATE = depthwise.kernel("the depthwise cell kernel", _slowness, _launch).candidate
