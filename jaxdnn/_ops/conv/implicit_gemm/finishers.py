"""The warps that run a costly epilogue: cc/cuda/conv/implicit_gemm/finishers.cuh."""

from typing import NamedTuple

from jaxdnn._fusion.program import Program
from jaxdnn._ops.arguments import ceil_div, round_up
from jaxdnn._ops.conv.implicit_gemm.columns import TILE_COLUMNS
from jaxdnn._ops.conv.implicit_gemm.cost import Finishing
from jaxdnn._ops.conv.implicit_gemm.panels import VECTOR_BYTES
from jaxdnn._ops.conv.specialised import CHEAP_INSTRUCTIONS

WARPS = 4, 8, 12
MOST_STEPS = 8  # They are unrolled.


def are_needed(epilogue: Program) -> bool:
    return epilogue.reads_mask or bool(epilogue.wide)


def may_pay(epilogue: Program) -> bool:
    return (
        bool(epilogue.streams or epilogue.sums or epilogue.wide)
        or epilogue.instructions > CHEAP_INSTRUCTIONS
    )


class Finishers(NamedTuple):
    epilogue: Program
    warps: int
    slot_tiles: int  # Of each consumer's row tiles.
    slot_rows: int
    row_vectors: int

    @property
    def steps(self) -> int:
        """The rows that a thread has in a slot."""
        return ceil_div(self.slot_rows, 32 * self.warps // self.row_vectors)

    @property
    def registers(self) -> int:
        """For its values by channel, its sums, one vector of each array, and its addresses."""
        fused = self.epilogue
        vectors = len(fused.prepared) + len(fused.sums) + len(fused.tensors + fused.wide)
        return round_up(TILE_COLUMNS * vectors + self.steps + 44, 8)

    @property
    def shared_bytes(self) -> int:
        slot = 2 * self.slot_rows * (self.row_vectors | 1)
        fused = self.epilogue
        fetched = VECTOR_BYTES * (fused.streams - fused.reads_mask) + 4 * fused.reads_mask
        return VECTOR_BYTES * 2 * slot + fetched * self.steps * 32 * self.warps

    def finishing(self, slots: int) -> Finishing:
        """For a tile that fills so many slots."""
        vectors = slots * self.slot_rows * self.row_vectors
        return Finishing(slots, slots * self.steps, vectors * 2 * VECTOR_BYTES)
