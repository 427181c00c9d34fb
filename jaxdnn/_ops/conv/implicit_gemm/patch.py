"""The layout of a patch in shared memory: cc/cuda/conv/implicit_gemm/patch.cuh."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxdnn._core.call import Widths
from jaxdnn._fusion.program import Program
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.parameters import Value, divisor, integers, pointer, tensor_map
from jaxdnn._ops.arguments import ceil_div, part_size, round_up
from jaxdnn._ops.conv.implicit_gemm.cost import Copies
from jaxdnn._ops.conv.implicit_gemm.panels import LONGEST_BOX, SECTOR_BYTES, VECTOR_BYTES, Panels
from jaxdnn._ops.conv.implicit_gemm.pipeline import PRODUCERS
from jaxdnn._ops.conv.implicit_gemm.reach import Reach, pointwise
from jaxdnn._ops.conv.implicit_gemm.tiles import PatchAxis, conflicts, tiles_along
from jaxdnn._ops.conv.spec import Problem

_MOST_UNCUT_VECTORS = 8
_LONGEST_STEP = 8  # That TMA takes.
_HEADER = '#include "cuda/conv/implicit_gemm/patch.cuh"'


@dataclass(frozen=True)
class Source:
    """The array that a patch is a part of."""

    name: str
    groups: int
    channels: int  # Of one group.
    itemsize: int
    sections: Widths = ()

    @staticmethod
    def of(problem: Problem, name: str) -> "Source":
        spec = problem.spec
        channels = spec.inputs if name == "x" else spec.outputs
        dtype = problem.dtype if name == problem.result else problem.factor_type
        return Source(
            name, spec.groups, channels // spec.groups, dtype.itemsize, problem.widths(name)
        )

    @functools.cached_property
    def vector(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @functools.cached_property
    def piece(self) -> int:
        """The elements of one copy."""
        return math.gcd(self.channels, self.vector)

    @property
    def is_unaligned(self) -> bool:
        """Whether a piece is too short for an asynchronous copy."""
        return self.piece * self.itemsize < 4


class Depth(NamedTuple):
    """What a pixel of a patch holds of one group: `channels` of each of `run` taps."""

    channels: int
    run: int
    vectors: int

    def reaches(self, of_pass: tuple[Reach, ...]) -> tuple[Reach, ...]:
        """A run takes the place of the last axis's window."""
        return of_pass if self.run == 1 else (*of_pass[:-1], of_pass[-1].first_tap_alone())


def _promise(vectors: int) -> float:
    """The lower the better. A slab of half a panel's row suits most problems."""
    return abs(math.log2(vectors / 4.5)) + vectors % 2


def depths(source: Source, last: Reach) -> list[Depth]:
    """The ways to cut a group's channels into slabs, or to pack its taps."""
    channels, vector = source.channels, source.vector
    vectors = ceil_div(channels, vector)
    if channels % vector == 0 or vectors > _MOST_UNCUT_VECTORS:
        widths = {n for most in (1, 2, 4, 8, 16) for n in (part_size(vectors, most), most)}
        # A slab may end past the last channel, but TMA must not read on into the next group.
        widths = {n for n in widths if vectors % n == 0 or (source.groups == 1 and n < vectors)}
        return [Depth(vector * width, 1, width) for width in sorted(widths, key=_promise)]
    found = [Depth(channels, 1, vectors), *[Depth(vector, 1, 1)] * (vectors > 1)]
    packed = Depth(channels, last.window, ceil_div(last.window * channels, vector))
    is_contiguous = source.groups == last.spacing == 1
    can_pack = len(last.phases) == 1 and (is_contiguous or not source.is_unaligned)
    return [packed] * (can_pack and packed.vectors < last.window * vectors) + found


def _in_boxes(axes: Sequence[PatchAxis]) -> tuple[list[PatchAxis], list[int]]:
    """Cuts a segment into TMA's boxes. Each must start at a multiple of eight pixels."""
    padded, box, is_cut = list(axes), [1] * len(axes), False
    for i in reversed(range(len(axes))):
        length, longest = axes[i].length, LONGEST_BOX // axes[i].step
        if length <= longest and not is_cut:
            box[i] = length
        elif not is_cut:
            unit, is_cut = 8 // math.gcd(8, math.prod(box)), True
            box[i] = unit * part_size(ceil_div(length, unit), longest // unit)
            padded[i] = axes[i]._replace(length=round_up(length, box[i]))
    return padded, box


class Patch:
    def __init__(
        self,
        source: Source,
        reaches: tuple[Reach, ...],
        tile: tuple[int, ...],
        depth: Depth,
        groups: int,
        has_tma: bool,
        is_depth: bool = False,
        prologue: Program | None = None,
    ) -> None:
        """If its pixels are a product's depth, they lie in their order, with zeros up to 16."""
        self.source, self.reaches, self.tile, self.depth = source, reaches, tile, depth
        self.groups = groups  # Those in the patch.
        self.prologue = prologue
        self.axes = axes = [*map(PatchAxis.of, reaches, tile)]
        self.box = [axis.length for axis in axes]
        # TMA takes twice as long over rows that start within a sector.
        starts = math.gcd(groups, source.groups) * source.channels
        starts = math.gcd(starts, *source.sections) * source.itemsize
        self.by_tma = has_tma and source.piece == source.vector and starts % SECTOR_BYTES == 0
        self.by_tma &= groups == 1 or depth.channels == source.channels  # It pads no groups.
        self.by_tma &= all(axis.step <= _LONGEST_STEP for axis in axes)
        self.by_tma &= not source.sections or depth.vectors % 2 == 0
        if self.by_tma:
            padded, box = _in_boxes(axes)
            self.by_tma = not is_depth or padded == axes
            if self.by_tma:
                self.axes, self.box = padded, box
        self.segments = math.prod(axis.segments for axis in axes)
        self.segment_pixels = math.prod(axis.length for axis in self.axes)
        self.pixels = self.segments * self.segment_pixels
        if self.by_tma:
            self.segment_pixels = round_up(self.segment_pixels, 8)
        self.rounded_pixels = self.segments * self.segment_pixels
        grain = math.gcd(*source.sections[:-1]) // source.vector * self.by_tma
        self.rows = Panels.of(round_up(self.rounded_pixels, 16), groups * depth.vectors, grain)
        self.has_gaps = depth.run * depth.channels < depth.vectors * source.vector
        self.has_gaps &= not source.is_unaligned
        self.has_gaps |= is_depth and self.pixels < self.rows.rows
        self.bytes = self.rows.bytes
        # The table tells which pixels lie inside the array. TMA alone needs none.
        self.has_table = not self.by_tma or prologue is not None
        self.table_bytes = 16 * ceil_div(self.rounded_pixels, 2) * self.has_table
        self.tiles = math.prod(tiles_along(reaches, tile))
        self.slabs = ceil_div(source.channels, depth.channels)
        self.taps_of_phases = _taps_of_phases(reaches)

    @property
    def _shape(self) -> list[int]:
        """That of the array."""
        return [*(reach.size for reach in self.reaches), self.source.groups * self.source.channels]

    @property
    def _field_bits(self) -> list[int]:
        """For each axis, those of a pixel's distance from the first, and a guard."""
        farthest = [(a.length - 1) * a.step + (a.segments - 1) * a.segment_step for a in self.axes]
        farthest[-1] += (self.depth.run - 1) * self.reaches[-1].spacing
        kept = [reach != pointwise(1) for reach in self.reaches[:-1]] + [True]
        bits = [distance.bit_length() * self.has_table + 1 for distance in farthest]
        return [n * keep for n, keep in zip(bits, kept)]

    @property
    def _pieces_of_pixel(self) -> int:
        if self.source.is_unaligned:
            return self.rows.vectors
        return self.groups * self.depth.run * self.depth.channels // self.source.piece

    @property
    def _boxes(self) -> int:
        return self.rows.panels * self.pixels // math.prod(self.box)

    @functools.cached_property
    def can_be_loaded(self) -> bool:
        if not self.has_table:
            return True
        return self._pieces_of_pixel <= PRODUCERS and sum(self._field_bits) < 32

    @functools.cached_property
    def conflicts(self) -> float:
        return conflicts(self.tile, tuple(axis.length for axis in self.axes))

    @functools.cached_property
    def copies(self) -> Copies:
        if not self.prologue:
            return self._loads
        turns = ceil_div(self.rounded_pixels, PRODUCERS // self._pieces_of_pixel)
        # Each element is also widened and rounded again, and each vector located.
        instructions = turns * (self.source.vector * (self.prologue.instructions + 2) + 12)
        return self._loads.plus(Copies(2 * self.bytes, instructions=instructions))

    @property
    def _loads(self) -> Copies:
        source, depth, panels = self.source, self.depth, self.rows.panels
        if self.by_tma:
            return Copies(panels * self.pixels * self.rows.row_bytes, panels * self.pixels)
        are_whole = self.slabs == 1 and self.groups >= source.groups
        strays = 0 if are_whole else self.pixels * depth.run
        # Whole pixels are shared out, so some threads may have nothing to copy.
        turns = ceil_div(self.pixels, PRODUCERS // self._pieces_of_pixel)
        size = self.pixels * self.groups * depth.run * depth.channels * source.itemsize
        if source.is_unaligned:
            words = min(depth.run * depth.channels, source.vector) // 2 + 2
            return Copies(size, words=turns * words, strays=strays)
        return Copies(size, pieces=turns, strays=strays)

    def phases(self, window: Sequence[int]) -> list[list[tuple[int, int]]]:
        """For each tap of each phase, its index in the weights and its place in the patch."""

        def locate(taps: Sequence[tuple[int, int]]) -> tuple[int, int]:
            index = segment = pixel = 0
            for (weight, offset), axis, length in zip(taps, self.axes, window):
                own_segment, start = axis.locate(offset)
                index = index * length + weight
                segment, pixel = segment * axis.segments + own_segment, pixel * axis.length + start
            return index, (segment * self.segment_pixels + pixel) * self.rows.row_bytes

        each = itertools.product(*(reach.phases for reach in self.reaches))
        return [sorted(map(locate, itertools.product(*phase))) for phase in each]

    def _declaration(self, name: str) -> str:
        depth, bits = self.depth, self._field_bits
        constants = dict(
            kByTma=self.by_tma,
            kSections=parameters.room_for(self.source.sections),
            kGroups=self.groups,
            kChannels=depth.channels,
            kRun=depth.run,
            kRunStep=self.reaches[-1].spacing if depth.run > 1 else 0,
            kVectors=depth.vectors,
            kPiece=self.source.piece,
            kPositions=math.prod(self.tile),
            kPixels=self.rounded_pixels,
            kSegmentPixels=self.segment_pixels,
            kBoxes=self._boxes,
            kRows=self.rows.rows,
            kPanelVectors=self.rows.width,
            kBytes=self.bytes,
            kHasGaps=self.has_gaps,
            kHasTable=self.has_table,
            kEndsOdd=all(n % 2 for n in self._shape),
        )
        guards = sum({1 << end >> 1 for end in itertools.accumulate(bits[::-1])})
        axes = (
            ", ".join(map(str, (*axis, *more))) for axis, *more in zip(self.axes, self.box, bits)
        )
        lines = [
            f"struct {name}Layout {{",
            *(f"  static constexpr int {key} = {int(n)};" for key, n in constants.items()),
            f"  static constexpr uint32_t kGuards = {guards};",
            f"  static constexpr PatchAxis kAlong[] = {{{{{'}, {'.join(axes)}}}}};",
            "};",
            f"using {name} = Patch<T, {name}Layout>;",
        ]
        return "\n".join(lines)

    def parameter(self, name: str) -> Value:
        """The kernel's `Patch`, whose type gets this name."""
        source = self.source
        *sizes, channels = self._shape

        def stored(section: str, width: int) -> Value:
            if not self.by_tma:
                return pointer("T", source.name + section)
            box, steps = [*self.box, self.rows.width * source.vector], [a.step for a in self.axes]
            return tensor_map(source.name + section, [*sizes, width], box, [*steps, 1])

        fields: dict[str, parameters.Field] = dict(
            array=parameters.in_sections(source.sections, channels, stored).needing(_HEADER),
            sizes=integers(sizes),
            lows=integers([reach.low for reach in self.reaches]),
            groups=source.groups,
            channels=source.channels,
            tiles_along=parameters.array([*map(divisor, tiles_along(self.reaches, self.tile))]),
        )
        return parameters.declared(name, self._declaration(name), fields)


@functools.lru_cache(256)
def _taps_of_phases(reaches: tuple[Reach, ...]) -> list[int]:
    lengths = ([len(phase) for phase in reach.phases] for reach in reaches)
    return [*map(math.prod, itertools.product(*lengths))]
