"""How blocks and their warps share out the groups and the columns of a product."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from jaxdnn._ops.arguments import ceil_div, part_size

TILE_COLUMNS = 8  # Those of one product.
_MOST_OF_WARP, _MOST_OF_BLOCK = 8, 16  # In tiles.
_WGMMA_TYPES = dict(
    bfloat16="k16.f32.bf16.bf16",
    float16="k16.f32.f16.f16",
    float32="k8.f32.tf32.tf32",
    uint8="k32.f32.e4m3.e4m3",
)


@dataclass(frozen=True, order=True)
class Columns:
    """A block has `tiles` of each of `groups` groups, and `warps` warps lie side by side."""

    groups: int
    tiles: int
    warps: int
    parts: int  # The blocks that one group's columns take.
    wgmma: bool = False  # Whether four warps multiply together, and so read the columns once.

    @functools.cached_property
    def of_warp(self) -> int:
        return self.groups * self.tiles // self.warps

    @functools.cached_property
    def warp_groups(self) -> int:
        return max(self.groups // self.warps, 1)

    @functools.cached_property
    def period(self) -> int:
        """The epilogue takes four tiles in a round, and after so many has the same ones again."""
        return self.of_warp // math.gcd(self.of_warp, 4)

    def constants(self, row_tiles: int, registers: int) -> dict[str, int]:
        return dict(
            kRowTiles=row_tiles,
            kWarpsAcross=self.warps,
            kWarpGroups=self.warp_groups,
            kColumnTiles=self.of_warp // self.warp_groups,
            kWgmma=self.wgmma,
            kBatch=4 if registers >= self.registers(row_tiles, batch=4) else 2,
        )

    def macro(self, dtype: Any) -> str:
        """What cc/cuda/arch/wgmma_registers.cuh needs for this width."""
        count = 4 * self.of_warp
        names = [f"%{i}" for i in range(count + 6)]
        sums, left = (f"{{{','.join(part)}}}" for part in (names[:count], names[count:-2]))
        transposed = f", {names[-1]}" * (dtype.itemsize == 2)  # No other type can be.
        name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}{_WGMMA_TYPES[dtype.name]}"
        outputs = ", ".join(f'"+f"(sums[{i // 4}][{i % 4}])' for i in range(count))
        inputs = ", ".join([*(f'"r"(a[{i}])' for i in range(4)), '"l"(b)', '"n"(transposed)'])
        text = f'"{name} {sums}, {left}, {names[-2]}, 1, 1, 1{transposed};" : {outputs} : {inputs}'
        return (
            f"#define JAXDNN_WGMMA_INTO(sums, a, b, transposed) asm volatile({text})" * self.wgmma
        )

    def blocks(self, groups: int) -> int:
        """Those that share out the columns of all `groups`."""
        return self.parts * ceil_div(groups, self.groups)

    def registers(self, row_tiles: int, batch: int = 2) -> int:
        """A consumer's: its sums, its factors, and some for addresses and counters."""
        factors = 8 * batch if self.wgmma else 8 + 2 * self.of_warp
        return 4 * row_tiles * self.of_warp + factors + row_tiles * self.warp_groups + 30


@functools.lru_cache(1024)
def column_splits(groups: int, channels: int, wgmma: bool) -> list[Columns]:
    """For groups of so many channels. Narrow ones share a block, which then reads whole lines."""
    tiles, found = ceil_div(channels, TILE_COLUMNS), set()
    for warps, most in (1, 2), (1, 4), (1, _MOST_OF_WARP), (2, 4), (2, _MOST_OF_WARP):
        if tiles >= warps:
            own = warps * part_size(ceil_div(tiles, warps), most)
            found.add(Columns(1, own, warps, ceil_div(tiles, own)))
    for most in (2, 4, 8, 12, _MOST_OF_BLOCK) if wgmma and tiles > 1 else ():
        own = 2 * part_size(ceil_div(tiles, 2), most // 2)
        found.add(Columns(1, own, 1, ceil_div(tiles, own), wgmma=True))
    for together in 2, 4, 8:
        for warps in 1, 2, 4:
            columns = Columns(together, tiles, warps, 1)
            fits = columns.of_warp <= _MOST_OF_WARP and together * tiles <= _MOST_OF_BLOCK
            if fits and warps <= together <= groups:
                found.add(columns)
    return sorted(found, key=lambda c: (c.wgmma, c.groups * c.tiles, c), reverse=True)
