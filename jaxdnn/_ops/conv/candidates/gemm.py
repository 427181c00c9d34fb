"""A 1x1 convolution that is bound by memory: cc/cuda/conv/gemm.rtc.cu and gemm_hopper.rtc.cu."""

import math
from collections.abc import Mapping

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.device import Device
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.program import Program
from jaxdnn._nvrtc.launch import Launch, Target
from jaxdnn._nvrtc.parameters import int64, pointer, tensor_map, tensor_maps
from jaxdnn._ops.arguments import ceil_div, like, part_size
from jaxdnn._ops.conv import specialised
from jaxdnn._ops.conv.kernel import ConvKernel
from jaxdnn._ops.conv.spec import SOURCES, VECTOR, Problem

TILE = 128
STEP = 64  # Of the depth.
MOST_COLUMNS = 2**15
_ROW_BYTES, _HEADER_BYTES = 2 * STEP, 1024
_STAGES = 3
_HOPPER_SLOTS, _MOST_KEPT_STEPS = 14, 6
_TARGET = Target("gemm")
# Measured on an H100, against the floor.
_SHARE_OF_ARITHMETIC, _SHARE_OF_BANDWIDTH, _START_MICROSECONDS = 0.5, 0.95, 1.3
_SLOWNESS_OF_EPILOGUE = 2  # Against the rate at which instructions can be issued.


def _general(device: Device, fused: Program, a: Arrays, rows: int) -> Launch:
    columns, depth = a.w.shape
    width = 16 * part_size(ceil_div(columns, 16), 8)
    tiles, spans = ceil_div(columns, width), 1 + (width > 64)
    return Launch(
        "conv/gemm",
        a.source.dtype,
        dict(kThreads=256, kTileRows=TILE, kStages=_STAGES, kSpans=spans),
        dict(
            x=pointer("T", "source"),
            extra=pointer("T", "extra" if "extra" in a else None),
            w=pointer("T", "w"),
            rows=int64(rows),
            columns=columns,
            x_vectors=a.source.shape[-1] // VECTOR,
            extra_vectors=(depth - a.source.shape[-1]) // 2 // VECTOR,
            vectors=depth // VECTOR,
            tile_columns=width,
            epilogue=fused.parameter("Epilogue"),
        ),
        blocks=[tiles, min(ceil_div(rows, TILE), max(2 * device.multiprocessors // tiles, 1))],
        threads=[256],
        shared_bytes=_STAGES * (TILE + 64 * spans) * _ROW_BYTES,
    )


def _on_hopper(device: Device, fused: Program, a: Arrays, rows: int) -> Launch:
    (columns, depth), x_depth = a.w.shape, a.source.shape[-1]
    extra_depth, tiles, box = (depth - x_depth) // 2, ceil_div(columns, TILE), (TILE, STEP)
    steps = ceil_div(x_depth, STEP) + 2 * ceil_div(extra_depth, STEP)
    table_width = 1 << (max(len(fused.prepared), 1) - 1).bit_length()
    return Launch(
        "conv/gemm_hopper",
        a.source.dtype,
        dict(
            kTileSide=TILE, kSlots=_HOPPER_SLOTS - 2 * len(fused.results), kTableWidth=table_width
        ),
        dict(
            x=tensor_map("source", (rows, x_depth), box),
            extra=tensor_map("extra" if extra_depth else None, (rows, extra_depth), box),
            w=tensor_map("w", a.w.shape, box),
            tensors=tensor_maps(fused.tensors, (rows, columns), box),
            results=tensor_maps(fused.results, (rows, columns), (16, STEP)),
            rows=rows,
            columns=columns,
            x_depth=x_depth,
            extra_depth=extra_depth,
            steps=steps,
            x_steps=ceil_div(x_depth, STEP),
            kept=steps if steps <= _MOST_KEPT_STEPS else 0,
            epilogue=fused.parameter("Epilogue"),
        ),
        blocks=[tiles, min(ceil_div(rows, TILE), max(device.multiprocessors // tiles, 1))],
        threads=[32 * 17],
        shared_bytes=_HEADER_BYTES + _HOPPER_SLOTS * TILE * _ROW_BYTES + 4 * TILE * table_width,
    )


def multiply(
    site: Site, factors: Arrays, epilogue: Chain, a: Arrays, result: str
) -> dict[str, Array]:
    """`epilogue([source, extra, extra] @ w.T)`, where `extra` may be absent."""
    rows, columns = math.prod(factors.source.shape[:-1]), len(factors.w)
    if factors.w.size >= 2**30:
        raise Unsupported("the weight is too large")
    fused = specialised.program(epilogue, result)
    plan = _on_hopper if site.device.has_wgmma and rows < 2**30 else _general
    y = like((*factors.source.shape[:-1], columns), factors.source.dtype)
    launch = plan(site.device, fused, factors, rows)
    return specialised.run_with_epilogue(site, _TARGET, launch, fused, factors, a, y)


def microseconds(device: Device, size: float, flops: float) -> float:
    """For a product that reads and writes `size` bytes."""
    multiplying = device.multiplying(flops) / _SHARE_OF_ARITHMETIC
    return max(device.copying(size) / _SHARE_OF_BANDWIDTH, multiplying) + _START_MICROSECONDS


def _estimate(site: Site, problem: Problem) -> float | None:
    spec = problem.spec
    if problem.result == "w" or not (spec.is_pointwise and problem.fills_vectors):
        return None
    if max(spec.inputs, spec.outputs) >= MOST_COLUMNS:
        raise Unsupported(f"it takes fewer than {MOST_COLUMNS} channels")
    size, source = problem.traffic, SOURCES[problem.result]
    if problem.shape(source)[-1] > _MOST_KEPT_STEPS * STEP:  # Then w streams past each tile too.
        size += problem.bytes_of(source)
    finishing = specialised.finishing(site.device, problem, _SLOWNESS_OF_EPILOGUE)
    return microseconds(site.device, size, problem.flops) + finishing


def _run(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    site.notes.append("a 1x1 convolution that is bound by memory")
    w = a.w.reshape(problem.spec.inputs, problem.spec.outputs)
    factors = Arrays(source=a[SOURCES[problem.result]], w=w.T if problem.result == "y" else w)
    return multiply(site, factors, problem.spec.epilogue, a, problem.result)


CANDIDATE = ConvKernel(
    "the GEMM kernel", _estimate, lambda _, epilogue: specialised.refusal(epilogue), _run
).candidate
