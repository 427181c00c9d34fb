"""A depthwise convolution with a square window at stride 1: cc/cuda/conv/depthwise_rolling.cuh."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.launch import Launch
from jaxdnn._nvrtc.parameters import WORKSPACE, Value, divisor, pointer
from jaxdnn._ops.arguments import ceil_div, like, part_size
from jaxdnn._ops.conv import depthwise, specialised
from jaxdnn._ops.conv.spec import Y_SUM, Problem
from jaxdnn._ops.window import Axis

_THREADS, _COLUMNS = 128, 4


class _Line(NamedTuple):
    """Along one axis, result r reads the sources `r - low + tap * dilation`. A thread has `length`
    results, which lie `dilation` apart."""

    sources: int
    results: int
    low: int
    dilation: int
    length: int = _COLUMNS

    @staticmethod
    def of(axis: Axis, transposed: bool) -> "_Line":
        if transposed:
            return _Line(axis.out, axis.size, axis.reach - axis.low, axis.dilation)
        return _Line(axis.size, axis.out, axis.low, axis.dilation)

    @property
    def pieces(self) -> int:
        return self.dilation * ceil_div(self.results, self.length * self.dilation)

    @property
    def parameter(self) -> Value:
        divisors = dict(by_dilation=divisor(self.dilation), pieces=divisor(self.pieces))
        return parameters.record("Line", **self._asdict(), **divisors)


class _Plan(NamedTuple):
    constants: dict[str, int]
    rolls: Value
    slabs: int
    sharers: int  # The blocks of each slab.


def _slab(vectors: int, vector: int, side: int, writes: bool) -> int:
    """How many vectors of channels a block has."""
    if side == 3 and 32 < vectors <= _THREADS // 3:
        return vectors  # Whole pixels are one stretch of memory, which is worth some idle threads.
    if not writes:
        return part_size(vectors, 32)
    # Blocks that split a sector between them would each write a part of it, which is slow.
    widest, sector = min(vectors, 32), 16 // vector
    options = [widest, *range(widest // sector * sector, 3 * sector - 1, -sector)]
    return max(options, key=lambda slab: _THREADS // slab / ceil_div(vectors, slab))


def _plan(site: Site, problem: Problem, room: int | None = None) -> _Plan:
    """Where blocks leave partial sums, `room` is the most that may share a slab."""
    side, channels = problem.spec.axes[-1].window, problem.spec.inputs
    vector, blocks_at_once = 4 if side == 3 else 2, 2 if side == 7 else 3  # As registers allow.
    down, across = (_Line.of(axis, problem.result == "x") for axis in problem.spec.axes[-2:])
    slab = _slab(channels // vector, vector, side, writes=problem.result != "w")
    slabs, lanes = ceil_div(channels // vector, slab), _THREADS // slab
    resident = site.device.multiprocessors * blocks_at_once

    def loads(line: _Line) -> int:
        """A block takes one or more of them in turn."""
        return ceil_div(problem.batch * across.pieces * line.pieces, lanes)

    def sharers(line: _Line) -> int:
        return loads(line) if room is None else part_size(loads(line), room)

    def cost(line: _Line) -> int:
        """Short rolls fill the GPU, but each spends rows on getting started."""
        blocks = slabs * sharers(line)
        if room is None:
            turns = max(blocks + resident * 3 // 4, resident)
        else:
            turns = ceil_div(blocks, resident) * ceil_div(loads(line), sharers(line))
        return turns * (line.length + side + 3)

    rows = ceil_div(down.results, down.dilation)
    down = min(
        (down._replace(length=ceil_div(rows, n + 1)) for n in range(min(rows, 32))), key=cost
    )
    if (count := problem.batch * across.pieces * down.pieces) * slabs >= 2**30:
        raise Unsupported("the problem is too large")
    rolls = parameters.record(
        "Rolls",
        down=down.parameter,
        across=across.parameter,
        slab=divisor(slab),
        lanes=lanes,
        count=count,
        channels=channels,
        rows_ahead=5 if side > 3 else 3 if problem.result == "w" else 2,  # Of the prefetch.
    )
    constants = dict(kSide=side, V=vector, kColumns=_COLUMNS, kThreads=_THREADS)
    return _Plan(
        dict(constants, kBlocksPerMultiprocessor=blocks_at_once), rolls, slabs, sharers(down)
    )


def _prologue(problem: Problem) -> Value:
    return specialised.prologue_parameter(specialised.prologue(problem.spec.prologue))


def _weight_gradient(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    rows = problem.spec.axes[-1].window ** 2 + problem.sums_y
    total = (
        like((rows, problem.spec.inputs), "float32")
        if problem.sums_y
        else specialised.result_of(problem)
    )
    constants, rolls, slabs, sharers = _plan(
        site, problem, specialised.room_for_partials(site, total)
    )
    launch = Launch(
        "conv/depthwise_rolling_dw",
        problem.dtype,
        dict(constants, kSumsDy=problem.sums_y),
        dict(
            x=pointer("T", "x"),
            dy=pointer("T", "y"),
            partials=pointer("float", WORKSPACE),
            rolls=rolls,
            prologue=_prologue(problem),
        ),
        blocks=[slabs * sharers],
        threads=[_THREADS],
        shared_bytes=4 * rows * _THREADS * constants["V"],
    )
    out = specialised.run_split_k(site, depthwise.TARGETS["w"], launch, sharers, a, dict(w=total))
    if not problem.sums_y:
        return out
    w = out["w"][:-1].reshape(problem.shape("w")).astype(problem.dtype)
    return {"w": w, Y_SUM: out["w"][-1]}


def _launch(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    if problem.result == "w":
        return _weight_gradient(site, problem, a)
    count, room = len(problem.spec.epilogue.whole.sums), None
    if count:
        row = like((count, problem.spec.inputs), problem.dtype)
        room = specialised.room_for_partials(site, row)
    constants, rolls, slabs, sharers = _plan(site, problem, room)
    constants["kTransposed"] = problem.result == "x"
    return depthwise.run_with_epilogue(
        site,
        problem,
        a,
        "conv/depthwise_rolling",
        constants,
        dict(rolls=rolls, prologue=_prologue(problem)),
        [slabs * sharers],
        _THREADS,
        partials=sharers,
    )


def _slowness(problem: Problem) -> float | None:
    windows = {(axis.window, axis.stride) for axis in depthwise.plane(problem) or ()}
    return 1 if len(windows) == 1 and windows <= {(3, 1), (5, 1), (7, 1)} else None


def _prologue_refusal(problem: Problem) -> str:
    fused = specialised.prologue(problem.spec.prologue)
    assert fused
    if fused.streams or fused.is_by_sample or len(fused.prepared) > 2:
        return "its prologue reads no more than two values by channel"
    if fused.instructions > specialised.CHEAP_INSTRUCTIONS + 1:
        return "the kernel has no time to spare for it"
    return "" if depthwise.needs_no_rewrite(problem) else "it would not commute with a rewrite"


CANDIDATE = replace(
    depthwise.kernel("the rolling depthwise kernel", _slowness, _launch, sums=2),
    prologue_refusal=_prologue_refusal,
    can_sum_y=depthwise.needs_no_rewrite,
).candidate
