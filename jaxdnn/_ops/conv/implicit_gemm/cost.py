"""How long a plan takes. docs/internals.md says how the rates were fitted."""

import math
from typing import NamedTuple

from jaxdnn._core.device import CARDS, Device, overlapping
from jaxdnn._ops.arguments import ceil_div
from jaxdnn._ops.conv.implicit_gemm.columns import Columns
from jaxdnn._ops.conv.implicit_gemm.pipeline import Block, Grid
from jaxdnn._ops.conv.specialised import ADDING_MICROSECONDS, CHEAP_INSTRUCTIONS


class Copies(NamedTuple):
    """What a block's producers do."""

    bytes: float = 0
    box_rows: float = 0  # What TMA copies.
    # What each thread gathers: asynchronously, in unaligned words, or one element at a time.
    pieces: float = 0
    words: float = 0
    elements: float = 0
    strays: float = 0  # The gathered rows that do not adjoin the one before in memory.
    instructions: float = 0  # Those of each thread, in the prologue.

    def plus(self, other: "Copies", times: float = 1) -> "Copies":
        return Copies(*[own + times * more for own, more in zip(self, other)])


class Stores(NamedTuple):
    """What a block's consumers write."""

    rounds: int = 0  # For each warp.
    sectors: float = 0
    strays: float = 0


class Finishing(NamedTuple):
    """What a block's finishers do."""

    slots: int = 0
    steps: int = 0  # For each thread.
    bytes: int = 0  # Of the sums that the consumers hand over.


class Elementwise(NamedTuple):
    """The instructions for an element, and the arrays, of what runs beside the products."""

    prologue: int = 0  # If that runs on fragments.
    epilogue: int = 0
    tensors: int = 0
    results: int = 1


class Work(NamedTuple):
    """What a block does for one tile."""

    copies: Copies
    depth: int  # The products that each warp adds to each of its sums.
    passes: int  # Of the innermost loop.
    steps: int  # Of the ring.
    conflicts: float  # The extra turns that shared memory takes over a matrix of the patch.
    stores: Stores = Stores()
    finishing: Finishing = Finishing()
    elementwise: Elementwise = Elementwise()


class Schedule(NamedTuple):
    block: Block
    grid: Grid
    columns: Columns
    row_tiles: int
    stages: int
    tiles: int  # Those that the grid's shares divide.
    work: Work
    first_copies: Copies = Copies()  # Before a block's first tile.
    last_rounds: int = 0  # Of stores, after its last.
    partial_bytes: int = 0
    more_launches: int = 0


class Rates(NamedTuple):
    """Cycles for each thing that a schedule counts."""

    # Of the tensor cores, for a product of 16x8x16.
    wgmma: float = 0.914
    mma: float = 1.77
    # Of the unit that loads and stores.
    matrix: float = 1.07
    conflict: float = 0.44
    piece: float = 16
    word: float = 19
    gathered_stray: float = 1.1
    sector: float = 2.1
    stored_stray: float = 0.96
    # Of TMA.
    box_row: float = 1.2
    # Of the schedulers.
    issuing_piece: float = 63
    issuing_word: float = 17
    issuing_instruction: float = 2.4
    # How long one consumer waits.
    wgmma_fragment: float = 46
    mma_fragment: float = 2.5
    mma_product: float = 4.8
    loop_pass: float = 110
    round: float = 45
    last_round: float = 31
    prologue_instruction: float = 1.3
    epilogue_instruction: float = 3.1
    fetch: float = 740
    # How long one finisher waits.
    finishing_instruction: float = 0.66
    finishing_step: float = 285
    finishing_slot: float = 405
    tensor_latency: float = 1600
    # How long one producer waits.
    piece_latency: float = 13
    word_latency: float = 71
    element_latency: float = 99
    patch_instruction: float = 5.6
    step: float = 390
    copy_latency: float = 1000
    wave: float = 5300
    tabulating: float = 4100  # Before a block starts, for a prologue on fragments.


_FITTED = Rates()
_SCHEDULERS = 4
_VECTOR = 8  # The elements that a thread has in a fragment, a round or a step.


def _in_producer(copies: Copies, rates: Rates) -> float:
    gathering = rates.piece_latency * copies.pieces + rates.word_latency * copies.words
    computing = rates.patch_instruction * copies.instructions
    return gathering + rates.element_latency * copies.elements + computing


def _of_shared_units(device: Device, s: Schedule, rates: Rates) -> float:
    """The cycles for which a tile keeps its multiprocessor busy."""
    work, columns, copies, stores = s.work, s.columns, s.work.copies, s.work.stores
    steps, slowness = s.block.warps * work.depth, CARDS["H100"].tensor_rate / device.tensor_rate
    product = rates.wgmma if columns.wgmma else max(rates.mma, rates.wgmma * slowness)
    left = 4 * s.row_tiles * columns.warp_groups
    right = 2 * columns.of_warp * (s.row_tiles / 4 if columns.wgmma else 1)
    arrays = work.elementwise.tensors + work.elementwise.results
    accessing = (
        rates.matrix * (steps * (left + right) + copies.bytes / 128)
        + rates.conflict * work.conflicts * steps * left
        + rates.piece * copies.pieces
        + rates.word * (copies.words + copies.elements)
        + rates.gathered_stray * copies.strays
        + (rates.sector * stores.sectors + rates.stored_stray * stores.strays) * arrays
        + rates.matrix * work.finishing.bytes * (2 + arrays) / 128
    )
    issuing = rates.issuing_piece * copies.pieces + rates.issuing_word * copies.words
    fragments, rounds = steps * s.row_tiles, s.block.warps * stores.rounds
    rounds += s.block.finishers * work.finishing.steps
    of_warps = _VECTOR * (
        fragments * work.elementwise.prologue + rounds * work.elementwise.epilogue
    )
    issuing += rates.issuing_instruction * (copies.instructions + of_warps / _SCHEDULERS)
    multiplying = product * steps * s.row_tiles * columns.of_warp
    return overlapping(multiplying, accessing, issuing, rates.box_row * copies.box_rows)


def _in_consumer(s: Schedule, rates: Rates) -> float:
    work, columns = s.work, s.columns
    each = rates.mma_fragment * columns.warp_groups + rates.mma_product * columns.of_warp
    multiplying = work.depth * s.row_tiles * (rates.wgmma_fragment if columns.wgmma else each)
    fused = work.elementwise
    multiplying += work.depth * s.row_tiles * _VECTOR * rates.prologue_instruction * fused.prologue
    round = rates.round * fused.results + rates.fetch * fused.tensors
    round += _VECTOR * rates.epilogue_instruction * max(fused.epilogue - CHEAP_INSTRUCTIONS, 0)
    return multiplying + rates.loop_pass * work.passes + round * work.stores.rounds


def _in_finisher(work: Work, rates: Rates) -> float:
    (slots, steps, _), fused = work.finishing, work.elementwise
    step = rates.finishing_step + _VECTOR * rates.finishing_instruction * fused.epilogue
    waiting = slots * rates.tensor_latency * bool(fused.tensors)
    return overlapping(steps * step + slots * rates.finishing_slot, waiting)


def microseconds(device: Device, s: Schedule, traffic: int, rates: Rates = _FITTED) -> float:
    """`traffic` is the bytes that must cross the memory bus. As in other candidates' estimates,
    the few microseconds that any kernel takes to start and to end are left out."""
    work, grid = s.work, s.grid
    blocks = ceil_div(math.prod(grid), device.multiprocessors)
    together = min(blocks, s.block.resident)
    consuming, finishing = _in_consumer(s, rates), _in_finisher(work, rates)
    producing, copying = _in_producer(work.copies, rates), rates.box_row * work.copies.box_rows
    # A slot is filled and read in turn, so only the ring's other slots hide that.
    lap = (rates.copy_latency + rates.step) * work.steps + producing + copying + consuming
    tile = overlapping(
        together * _of_shared_units(device, s, rates),
        consuming,
        finishing,
        producing + rates.step * work.steps,
        lap / s.stages,
    )
    ends = (
        (producing + together * copying) / work.steps
        + finishing
        + rates.tabulating * bool(work.elementwise.prologue)
        + _in_producer(s.first_copies, rates)
        + together * rates.box_row * s.first_copies.box_rows
        + rates.last_round * s.last_rounds * s.block.warps
    )
    waves = blocks / together
    cycles = waves * (ceil_div(s.tiles, grid.shares) * tile + ends) + (waves - 1) * rates.wave
    working = overlapping(1e3 * cycles / device.kilohertz, device.copying(traffic), power=6)
    return working + device.copying(s.partial_bytes) + ADDING_MICROSECONDS * s.more_launches
