"""A 3x3 convolution at stride 1 on Hopper: cc/cuda/conv/conv3x3.rtc.cu and conv3x3_dw.rtc.cu."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.device import Device, overlapping
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._fusion.chain import Chain
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.launch import Launch
from jaxdnn._nvrtc.parameters import WORKSPACE, Value, divisor, pointer, tensor_map, tensor_maps
from jaxdnn._ops.arguments import ceil_div, round_up
from jaxdnn._ops.conv import rewrites, specialised
from jaxdnn._ops.conv.kernel import ConvKernel
from jaxdnn._ops.conv.solver import Solver
from jaxdnn._ops.conv.spec import SOURCES, Problem

_PANEL, _ROW_BYTES, _HEADER_BYTES = 64, 128, 1024  # As in cc/cuda/arch/tma.cuh.
_TILE_WIDTH = 8
_WARPS, _TILE_SLOTS, _TAP_SLOTS = 8, 2, 6
_DW_WARPS, _DW_SLOTS, _DW_TALLEST = 12, 5, 16
_MOST_SUMS = 4
_SLOWNESS_OF_EPILOGUE = 1.5  # Against the rate at which instructions can be issued.
_TARGETS = specialised.targets("conv3x3")


class _Tiling(NamedTuple):
    """A block has one part of the channels, and one share of the tiles."""

    height: int
    down: int
    across: int
    tiles: int
    at_once: int  # The tiles that a block works on together.
    parts: int
    shares: int

    @property
    def parameter(self) -> Value:
        digits = dict(across=divisor(self.across), down=divisor(self.down))
        return parameters.record("Tiling", height=self.height, count=self.tiles, **digits)

    def box(self, halo: int = 0) -> tuple[int, ...]:
        return 1, self.height + 2 * halo, _TILE_WIDTH + 2 * halo, _PANEL


def _panel_pairs(problem: Problem) -> int:
    return ceil_div(problem.spec.inputs, _PANEL) * ceil_div(problem.spec.outputs, _PANEL)


def _tiling(device: Device, problem: Problem) -> _Tiling:
    batch, rows, columns, channels = problem.shape("x" if problem.result == "x" else "y")
    if problem.result == "w":
        height = 2 * ceil_div(rows, 2 * ceil_div(rows, _DW_TALLEST))
        at_once, parts = 1, _panel_pairs(problem)
    else:  # The registers hold 32 rows at most, and 28 waste less where they need no more tiles.
        height = 28 if ceil_div(rows, 28) == ceil_div(rows, 32) else 32
        at_once, parts = 2, ceil_div(channels, _PANEL)
    down, across = ceil_div(rows, height), ceil_div(columns, _TILE_WIDTH)
    if (count := batch * down * across) >= 2**30:
        raise Unsupported("the array is too large")
    shares = min(ceil_div(count, at_once), max(device.multiprocessors // parts, 1))
    return _Tiling(height, down, across, count, at_once, parts, shares)


def _estimate(site: Site, problem: Problem) -> float | None:
    spec, device = problem.spec, site.device
    is_3x3 = [(axis.window, axis.stride, axis.dilation) for axis in spec.axes] == [(3, 1, 1)] * 2
    if not (is_3x3 and spec.groups == 1 and problem.fills_vectors and device.has_wgmma):
        return None
    if max(spec.inputs, spec.outputs) >= 2**13:
        raise Unsupported("it takes fewer than 8192 channels")
    tiling, pairs = _tiling(device, problem), _panel_pairs(problem)
    # With less than two tiles for each multiprocessor, filling the pipeline takes most of the time.
    if problem.positions * pairs < 2 * 28 * _TILE_WIDTH * device.multiprocessors:
        site.yield_to_next("there is too little work to fill its pipeline")
    # Every multiprocessor takes as long as the busiest, and a part of a tile as long as a whole.
    waves = ceil_div(tiling.parts * tiling.shares, device.multiprocessors)
    tiles = waves * ceil_div(tiling.tiles, tiling.at_once * tiling.shares) * tiling.at_once
    flops = 2 * 9 * tiles * tiling.height * _TILE_WIDTH * _PANEL**2 * pairs / tiling.parts
    working = overlapping(
        device.multiplying(flops * device.multiprocessors), problem.copying(device)
    )
    partial_bytes = 2 * tiling.shares * problem.bytes_of("w") * (problem.result == "w")
    finishing = specialised.finishing(device, problem, _SLOWNESS_OF_EPILOGUE)
    return working + device.copying(partial_bytes) + finishing


def _tile_bytes(height: int) -> int:
    """With the halo. What follows is aligned as a panel."""
    return round_up((height + 2) * (_TILE_WIDTH + 2) * _ROW_BYTES, 1024)


def _patches(problem: Problem, name: str, tiling: _Tiling) -> Value:
    *sizes, channels = problem.shape(name)
    each = lambda section, width: tensor_map(name + section, (*sizes, width), tiling.box(halo=1))
    return parameters.in_sections(problem.widths(name), channels, each)


def _convolve(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    spec, result, source = problem.spec, problem.result, SOURCES[problem.result]
    tiling, fused = _tiling(site.device, problem), specialised.program(spec.epilogue, result)
    up, left = (axis.low if result == "y" else 2 - axis.low for axis in spec.axes)
    tile_bytes, shape = _tile_bytes(tiling.height), problem.shape(result)
    # Sums by sample have a part for each tile, and the others one for each warpgroup.
    samples = problem.batch if fused.is_by_sample else 1
    partials = tiling.down * tiling.across if fused.is_by_sample else 2 * tiling.shares

    def written(section: str, width: int) -> Value:
        own = partial(tensor_maps, shape=(*shape[:3], width), box=tiling.box())
        tensors, results = (
            own([n + section for n in names]) for names in (fused.tensors, fused.results)
        )
        return parameters.record("Written", tensors=tensors, results=results)

    launch = Launch(
        "conv/conv3x3",
        problem.dtype,
        dict(
            kTileWidth=_TILE_WIDTH,
            kHeight=tiling.height,
            kForward=result == "y",
            kBySample=fused.is_by_sample,
            kWarps=_WARPS,
            kTileSlots=_TILE_SLOTS,
            kTapSlots=_TAP_SLOTS,
            kTileBytes=tile_bytes,
        ),
        dict(
            source=_patches(problem, source, tiling),
            w=tensor_map("w", (1, 9, spec.inputs, spec.outputs), (1, 1, _PANEL, _PANEL)),
            written=parameters.in_sections(problem.widths(result), shape[3], written),
            tiling=tiling.parameter,
            panels=ceil_div(problem.shape(source)[-1], _PANEL),
            samples=samples,
            height=shape[1],
            width=shape[2],
            channels=shape[3],
            up=up,
            left=left,
            epilogue=fused.parameter("Epilogue", section="#0" * bool(problem.widths(result))),
            sums=specialised.sums_parameter(fused, partials),
        ),
        blocks=[tiling.parts, tiling.shares],
        threads=[32 * (_WARPS + 2)],
        shared_bytes=_HEADER_BYTES
        + _TAP_SLOTS * _PANEL * _ROW_BYTES
        + 2 * _TILE_SLOTS * tile_bytes,
    )
    operands, like = {source: a[source], "w": a.w}, specialised.result_of(problem)
    return specialised.run_with_epilogue(
        site, _TARGETS[result], launch, fused, operands, a, like, partials, samples
    )


def _weight_gradient(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    spec, tiling, w = problem.spec, _tiling(site.device, problem), specialised.result_of(problem)
    shares = min(tiling.shares, specialised.room_for_partials(site, w))
    dy_bytes, tile_bytes = _DW_TALLEST * _TILE_WIDTH * _ROW_BYTES, _tile_bytes(_DW_TALLEST)
    launch = Launch(
        "conv/conv3x3_dw",
        problem.dtype,
        dict(
            kTileWidth=_TILE_WIDTH,
            kWarps=_DW_WARPS,
            kSlots=_DW_SLOTS,
            kDyBytes=dy_bytes,
            kTileBytes=tile_bytes,
        ),
        dict(
            x=_patches(problem, "x", tiling),
            dy=tensor_map("y", problem.shape("y"), tiling.box()),
            tiling=tiling.parameter,
            inputs=spec.inputs,
            outputs=spec.outputs,
            up=spec.axes[0].low,
            left=spec.axes[1].low,
            partials=pointer("float", WORKSPACE),
        ),
        blocks=[tiling.parts, shares],
        threads=[32 * (_DW_WARPS + 1)],
        shared_bytes=_HEADER_BYTES + _DW_SLOTS * (dy_bytes + tile_bytes),
    )
    return specialised.run_split_k(site, _TARGETS["w"], launch, shares, a, dict(w=w))


def _run(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    site.notes.append("3x3, with each tile loaded once")
    launch = partial(_weight_gradient if problem.result == "w" else _convolve, site)
    return Solver(site, launch, takes_groups=False).rewritten(problem, a, [rewrites.pad_explicitly])


def _refusal(_: Problem, epilogue: Chain) -> str:
    return specialised.refusal(epilogue, tensors=1, sums=_MOST_SUMS, by_sample=True)


def _takes_sections(problem: Problem) -> bool:
    """A panel must lie within one."""
    widths = (*problem.x_sections[:-1], *problem.y_sections[:-1])
    return all(n % _PANEL == 0 for n in widths) and not rewrites.pad_explicitly(problem.spec)


CANDIDATE = ConvKernel(
    "the 3x3 kernel", _estimate, _refusal, _run, takes_sections=_takes_sections
).candidate
