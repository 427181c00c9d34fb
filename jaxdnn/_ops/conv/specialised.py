"""What the convolution kernels that are specialised at run time share."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.device import Device
from jaxdnn._core.sections import type_in
from jaxdnn._core.site import Site
from jaxdnn._fusion import bit_mask
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.expression import Z
from jaxdnn._fusion.peeling import merged
from jaxdnn._fusion.program import Program, program_of
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.launch import Launch, Target
from jaxdnn._nvrtc.parameters import WORKSPACE, Value, divisor, pointer
from jaxdnn._ops import window
from jaxdnn._ops.arguments import ceil_div, like, wide_type
from jaxdnn._ops.conv.precompiled import SUFFIXES
from jaxdnn._ops.conv.spec import Problem

CHEAP_INSTRUCTIONS = 3  # Those of a scale, a bias and a ReLU, which any kernel hides.
ADDING_MICROSECONDS = 2  # What a kernel takes that only adds partial sums.
_IN_FLIGHT = 8  # Partial sums that a thread of split_k_sum loads at once.
_MOST_PARTIAL_BYTES = 20 * 2**20
_WINDOW_HEADER = '#include "common/window.h"'


def targets(family: str) -> dict[str, Target]:
    """One for each pass, by its result."""
    return {result: Target(family + suffix) for result, suffix in SUFFIXES.items()}


@functools.lru_cache(1024)
def program(epilogue: Chain, result: str) -> Program:
    return program_of(replace(merged(epilogue).whole.emitting(result), value=Z))


@functools.lru_cache(1024)
def prologue(chain: Chain) -> Program | None:
    return program_of(merged(chain).whole) if chain else None


def prologue_parameter(fused: Program | None) -> Value:
    return (fused or program_of(Step())).parameter("Prologue")


def refusal(
    epilogue: Chain,
    tensors: int = 2,
    results: int = 2,
    by_channel: int = 4,
    sums: int = 0,
    by_sample: bool = False,
    mask: bool = False,
    wide: bool = False,
) -> str:
    """For a kernel that has registers and shared memory for so many of each."""
    found = program(epilogue, "y")
    if len(found.sums) > sums:
        return f"it emits at most {sums} sums" if sums else "it sums nothing by channel"
    if found.reads_mask and not mask:
        return "it reads no bit mask"
    if found.wide and not wide:
        return "all its tensors have one type"
    if found.is_by_sample and not by_sample:
        return "it takes no values by sample"
    if len(found.tensors) > tensors or len(found.results) > results:
        return f"it reads at most {tensors} more tensors, and writes at most {results}"
    return f"it holds at most {by_channel} values by channel" * (len(found.prepared) > by_channel)


def finishing(device: Device, problem: Problem, slowness: float) -> float:
    """The microseconds that the epilogue adds to a kernel whose products wait for it."""
    fused = program(problem.spec.epilogue, problem.result)
    elements = math.prod(problem.shape(problem.result))
    issuing = device.issuing(elements * max(fused.instructions - CHEAP_INSTRUCTIONS, 0))
    return slowness * issuing + ADDING_MICROSECONDS * bool(fused.sums)


def sums_parameter(fused: Program, partials: int) -> Value:
    """Where a kernel writes `(partials, sums, samples, channels)`."""
    return pointer("A", (WORKSPACE if partials > 1 else "sums") if fused.sums else None)


def run_with_epilogue(
    site: Site,
    target: Target,
    launch: Launch,
    fused: Program,
    operands: Mapping[str, Array],
    a: Arrays,
    result: Any,
    partials: int = 1,
    samples: int = 1,
) -> dict[str, Array]:
    """`result` has the shape and the type of each tensor that the epilogue writes."""
    operands, results = {**operands, **fused.operands(a)}, fused.written(result)
    if fused.writes_mask:
        results["mask"] = like(bit_mask.shape(result.shape, result.dtype), "uint8")
    if not fused.sums:
        return fused.collect(target(site, [launch], operands, results))
    sums = like((len(fused.sums), samples, result.shape[-1]), wide_type(result.dtype))
    if partials == 1:
        out = target(site, [launch], operands, dict(sums=sums) | results)
    else:
        room_for_partials(site, sums, least=partials)
        out = run_split_k(site, target, launch, partials, operands, dict(sums=sums) | results)
    return fused.collect(out | fused.totals(dict(zip(fused.sums, out["sums"])), site.shards.sum))


def result_of(problem: Problem) -> Any:
    return type_in(
        like(problem.shape(problem.result), problem.dtype), problem.widths(problem.result)
    )


def room_for_partials(site: Site, total: Any, least: int = 1) -> int:
    """How many partial sums of `total` the workspace may hold."""
    size = math.prod(total.shape) * wide_type(total.dtype).itemsize
    return site.workspace(min(1024 * size, _MOST_PARTIAL_BYTES), needed=least * size) // size


def run_split_k(
    site: Site,
    target: Target,
    launch: Launch,
    count: int,
    operands: Mapping[str, Array],
    results: Mapping[str, Any],
) -> dict[str, Array]:
    """`launch` leaves `count` partial sums of the first result in the workspace. This adds them."""
    name, total = next(iter(results.items()))
    size, itemsize = math.prod(total.shape), wide_type(total.dtype).itemsize
    lanes = min(max(count // _IN_FLIGHT, 1), 32)
    width = 32 * max(16 // lanes, 1)
    adding = Launch(
        "conv/split_k_sum",
        total.dtype,
        dict(kInFlight=_IN_FLIGHT),
        dict(partials=pointer("A", WORKSPACE), total=pointer("T", name), count=count, size=size),
        blocks=[ceil_div(size, width)],
        threads=[width, lanes],
        shared_bytes=width * lanes * itemsize,
    )
    return target(site, [launch, adding], operands, results, workspace=count * size * itemsize)


def axis_parameter(axis: window.Axis) -> Value:
    sizes = dict(size=axis.size, out=axis.out, window=axis.window)
    steps = dict(stride=axis.stride, dilation=axis.dilation, low=axis.low)
    divisors = dict(by_stride=divisor(axis.stride), by_dilation=divisor(axis.dilation))
    return parameters.declared("Axis", _WINDOW_HEADER, {**sizes, **steps, **divisors})


def window_parameter(axes: window.Window) -> Value:
    window.check_extents(axes)
    fields = dict(zip("dhw", map(axis_parameter, window.in_3d(axes))))
    return parameters.declared("Window", _WINDOW_HEADER, fields)
