"""The plans of the forward pass and the data gradient: implicit_gemm/convolving.rtc.cu."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxdnn._core.device import Device
from jaxdnn._fusion.program import Program
from jaxdnn._nvrtc.launch import Launch
from jaxdnn._nvrtc.parameters import WORKSPACE, divisor, integers, pointer
from jaxdnn._ops.arguments import ceil_div, part_size
from jaxdnn._ops.conv import specialised
from jaxdnn._ops.conv.implicit_gemm import pipeline, reach
from jaxdnn._ops.conv.implicit_gemm.chunk import Weights
from jaxdnn._ops.conv.implicit_gemm.columns import TILE_COLUMNS, Columns, column_splits
from jaxdnn._ops.conv.implicit_gemm.cost import Copies, Schedule, Stores, Work
from jaxdnn._ops.conv.implicit_gemm.panels import HEADER_BYTES, SECTOR_BYTES
from jaxdnn._ops.conv.implicit_gemm.patch import Depth, Patch, Source, depths
from jaxdnn._ops.conv.implicit_gemm.pipeline import Block, Grid
from jaxdnn._ops.conv.implicit_gemm.search import Space
from jaxdnn._ops.conv.implicit_gemm.tiles import best_tile
from jaxdnn._ops.conv.spec import SOURCES, Problem
from jaxdnn._ops.window import in_3d

MOST_BY_CHANNEL = 4  # The epilogue's values that shared memory has room for.
_MOST_UNROLLED = 48  # The left fragments of one pass of the innermost loop.
# A block's warps, and each one's tiles of rows.
_SHAPES = (8, 2), (8, 1), (8, 4), (12, 1), (12, 2), (12, 3), (12, 4), (4, 1), (4, 2), (4, 4)


class Product(NamedTuple):
    """What a block multiplies for a tile."""

    problem: Problem
    patch: Patch
    weights: Weights
    columns: Columns
    row_tiles: int  # Of 16 rows, for each warp.
    warps: int
    epilogue: Program


class Plan(NamedTuple):
    product: Product
    block: Block
    grid: Grid
    stages: int
    chunk_taps: int
    keeps_weights: bool  # Whether all the block's weights stay in shared memory.

    @property
    def _slabs(self) -> int:
        """Those of one block."""
        return self.product.patch.slabs // self.grid.splits

    @property
    def _result(self) -> Source:
        """What the kernel writes: partial sums, if the slabs are split."""
        result = Source.of(self.product.problem, self.product.problem.result)
        return result._replace(itemsize=4) if self.grid.splits > 1 else result

    @property
    def _stores(self) -> Stores:
        _, patch, _, columns, row_tiles, *_ = self.product
        result, phases = self._result, len(patch.taps_of_phases)
        rows, stride = phases * math.prod(patch.tile), len(patch.reaches[-1].phases)
        size = columns.groups * min(TILE_COLUMNS * columns.tiles, result.channels) * result.itemsize
        is_whole = columns.blocks(result.groups) == columns.warps == 1
        # A store that fills only a part of a sector costs as much as one that fills it.
        filled = min(max(size / columns.warps, is_whole * SECTOR_BYTES / stride), SECTOR_BYTES)
        pieces = min(result.channels, result.vector) // result.piece
        adjoin = is_whole and (stride == 1 or size < SECTOR_BYTES)
        return Stores(
            rounds=phases * row_tiles * columns.of_warp * 4 // result.vector,
            sectors=rows * size / filled * pieces,
            strays=0 if adjoin else rows * columns.warps * pieces,
        )

    @property
    def _chunks(self) -> list[int]:
        """Of each phase. One without taps still takes a step."""
        taps = self.product.patch.taps_of_phases
        return [ceil_div(count, self.chunk_taps) or 1 for count in taps]

    @property
    def _patch_slots(self) -> int:
        steps = min(self._chunks) if self._slabs > 1 else sum(self._chunks)
        return 1 + ceil_div(self.stages - 1, steps)

    @property
    def _chunk_slots(self) -> int:
        return self._slabs if self.keeps_weights else self.stages

    @property
    def _chunk_lengths(self) -> set[int]:
        taps, most = self.product.patch.taps_of_phases, self.chunk_taps
        return {length for count in taps for length in (min(count, most), count % most)}

    @property
    def _taps_at_once(self) -> int:
        _, patch, _, columns, row_tiles, *_ = self.product
        vectors, longest = patch.depth.vectors, max(self._chunk_lengths)
        most = max(2 * _MOST_UNROLLED // (vectors * row_tiles * columns.warp_groups), 1)
        if longest <= most:
            return longest
        taps = part_size(longest, most)
        return taps + taps * vectors % 2  # A product takes two vectors.

    @property
    def shared_bytes(self) -> int:
        _, patch, weights, columns, _, warps, epilogue = self.product
        ring = self._patch_slots * patch.bytes + self._chunk_slots * weights.bytes(self.chunk_taps)
        by_channel = 4 * MOST_BY_CHANNEL * columns.groups * columns.tiles * TILE_COLUMNS
        adding_sums = 4 * 32 * warps * columns.period * len(epilogue.sums)
        return HEADER_BYTES + max(ring + patch.table_bytes + by_channel, adding_sums)

    @property
    def _tiles(self) -> int:
        return self.product.patch.tiles // self.grid.samples

    @property
    def schedule(self) -> Schedule:
        problem, patch, weights, columns, row_tiles, _, epilogue = self.product
        taps, chunks, slabs = patch.taps_of_phases, sum(self._chunks), self._slabs
        of_weights = Copies().plus(weights.copies(sum(taps)), slabs)
        first, each = (of_weights, Copies()) if self.keeps_weights else (Copies(), of_weights)
        at_once = self._taps_at_once
        work = Work(
            each.plus(patch.copies, slabs * len(taps) if slabs > 1 else 1),
            depth=slabs * sum(ceil_div(count * patch.depth.vectors, 2) for count in taps),
            passes=slabs * max(sum(ceil_div(count, at_once) for count in taps), chunks),
            steps=slabs * chunks,
            conflicts=patch.conflicts,
            stores=self._stores,
        )
        schedule = Schedule(
            self.block, self.grid, columns, row_tiles, self.stages, self._tiles, work, first
        )
        if self.grid.splits == 1:
            return schedule._replace(more_launches=bool(epilogue.sums) and self.grid.shares > 1)
        partial_bytes = 4 * self.grid.splits * math.prod(problem.shape(problem.result))
        launches = 1 + bool(problem.spec.epilogue)  # XLA is left to run the epilogue.
        return schedule._replace(partial_bytes=partial_bytes, more_launches=launches)

    def launch(self, fused: Program) -> Launch:
        """With one share it writes `sums`, and otherwise a part of each to the workspace."""
        problem, patch, weights, columns, row_tiles, warps, _ = self.product
        sums = WORKSPACE if self.grid.shares > 1 else "sums"
        result, axes = self._result, in_3d(problem.spec.axes)
        phases = patch.phases([1, *(axis.window for axis in axes)])
        weight_taps, places = zip(*itertools.chain(*phases))
        return Launch(
            "conv/implicit_gemm/convolving",
            problem.dtype,
            dict(
                kWarpsDown=warps // columns.warps,
                **columns.constants(row_tiles, self.block.consumer_registers),
                kColumns=TILE_COLUMNS * columns.tiles,
                **self.block.constants,
                **weights.constants(self.chunk_taps),
                kStages=self.stages,
                kTapsAtOnce=self._taps_at_once,
                kHasOddTaps=any(length % self._taps_at_once for length in self._chunk_lengths),
                kKeepsWeights=self.keeps_weights,
                kPatchSlots=self._patch_slots,
                kChunkSlots=self._chunk_slots,
                kSharedBytes=self.shared_bytes,
                kSplitsDepth=self.grid.splits > 1,
                kBySample=self.grid.samples > 1,
                kResultPiece=result.piece,
                kPhases=len(phases),
                kPhasesAlong=[len(along.phases) for along in patch.reaches],
                kPhaseStarts=[0, *itertools.accumulate(map(len, phases))],
                kWeightTaps=weight_taps,
                kTapPlaces=places,
            ),
            dict(
                source=patch.parameter("Source"),
                w_map=weights.tensor_map(self.chunk_taps),
                w=pointer("T", "w").needing(columns.macro(problem.dtype)),
                sizes=integers(
                    [problem.batch, *(a.out if result.name == "y" else a.size for a in axes)]
                ),
                channels=result.channels,
                tiles=self._tiles,
                slabs=self._slabs,
                column_tiles=divisor(columns.parts),
                epilogue=fused.parameter("Epilogue", "Result"),
                prologue=specialised.prologue_parameter(patch.prologue),
                sums=pointer("A", sums if fused.sums else None),
            ),
            blocks=self.grid.blocks,
            threads=[self.block.threads],
            shared_bytes=self.shared_bytes,
            other_types=dict(
                Result="float32" if self.grid.splits > 1 else problem.dtype,
                Rounded="float16",  # TF32 has no more digits than that.
            ),
        )


def _with_largest_chunks(product: Product, block: Block, grid: Grid, room: int) -> Plan | None:
    patch, weights = product.patch, product.weights
    taps, slabs = patch.taps_of_phases, patch.slabs // grid.splits
    fewest = pipeline.least_stages(patch.prologue)
    if sum(taps) <= weights.most_taps and slabs * weights.bytes(sum(taps)) + 2 * patch.bytes < room:
        for stages in range(4, fewest - 1, -1):
            if (kept := Plan(product, block, grid, stages, sum(taps), True)).shared_bytes <= room:
                return kept
    for stages in range(3, fewest - 1, -1):
        most = (room - 2 * patch.bytes) // (stages * weights.tap_bytes)
        while (most := min(most, max(taps), weights.most_taps)) > 0:
            streamed = Plan(product, block, grid, stages, part_size(max(taps), most), False)
            if streamed.shared_bytes <= room:
                return streamed
            most = streamed.chunk_taps - 1
    return None


def _grids(device: Device, product: Product, block: Block, most_partials: int) -> Iterator[Grid]:
    parts, slabs = product.columns.blocks(product.problem.spec.groups), product.patch.slabs
    grid, samples = Grid.filling(device, block, parts, product.patch.tiles), product.problem.batch
    if product.epilogue.is_by_sample:
        # The samples may not fill one wave of blocks evenly, and then more waves may.
        of_wave = device.multiprocessors * block.resident / (parts * samples)
        counts = {min(max(int(n * of_wave), 1), product.patch.tiles // samples) for n in (1, 2, 3)}
        yield from (Grid(parts, shares, 1, samples) for shares in sorted(counts))
    else:
        yield grid
    spare = min(device.multiprocessors * block.resident // (parts * grid.shares), most_partials)
    if splits := max((n for n in range(2, min(spare, slabs) + 1) if slabs % n == 0), default=0):
        yield grid._replace(splits=splits)


def space(device: Device, problem: Problem, most_partials: int) -> Space[Plan]:
    """The workspace has room for `most_partials` copies of the result in float32."""
    of_pass, has_tma = reach.of_pass(problem), device.has_wgmma
    source, result = (Source.of(problem, n) for n in (SOURCES[problem.result], problem.result))
    prologue = specialised.prologue(problem.spec.prologue)
    epilogue = specialised.program(problem.spec.epilogue, problem.result)
    by_sample = epilogue.is_by_sample or problem.spec.prologue.whole.is_by_sample

    def plans(shape: tuple[int, int], columns: Columns, depth: Depth) -> Iterator[Plan]:
        (warps, row_tiles), reaches = shape, depth.reaches(of_pass)
        if columns.groups > 1 and depth.channels < source.channels:
            return
        if (columns.wgmma and depth.vectors % 2) or 4 * row_tiles * columns.of_warp % result.vector:
            return

        def blocks(gathers: bool) -> list[Block]:
            producers = pipeline.producer_registers(gathers, prologue)
            return pipeline.blocks(device, warps, columns, row_tiles, producers, len(epilogue.sums))

        if not blocks(gathers=False):
            return
        tile = best_tile(reaches, 16 * row_tiles * warps // columns.warps, by_sample)
        patch = Patch(source, reaches, tile, depth, columns.groups, has_tma, prologue=prologue)
        weights = Weights(patch, columns, result, has_tma)
        # Only TMA rounds the weights to TF32 on their way to `wgmma`.
        if not patch.can_be_loaded or (
            columns.wgmma and source.itemsize == 4 and not weights.by_tma
        ):
            return
        product = Product(problem, patch, weights, columns, row_tiles, warps, epilogue)
        for block in blocks(gathers=not (patch.by_tma and weights.by_tma)):
            for grid in _grids(device, product, block, most_partials):
                if plan := _with_largest_chunks(product, block, grid, block.shared_bytes(device)):
                    yield plan

    columns = column_splits(result.groups, result.channels, device.has_wgmma)
    return Space([_SHAPES, columns, depths(source, of_pass[-1])], plans)
