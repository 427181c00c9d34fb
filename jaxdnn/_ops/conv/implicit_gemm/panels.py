"""A matrix in shared memory: cc/cuda/arch/panels.cuh."""

import math
from typing import NamedTuple

from jaxdnn._ops.arguments import ceil_div, round_up

VECTOR_BYTES, SECTOR_BYTES = 16, 32
HEADER_BYTES = 1024  # As in cc/cuda/arch/ring.cuh. Each matrix is aligned to as many.
LONGEST_BOX = 256  # TMA copies at most this many elements along an axis, with those that it skips.


class Panels(NamedTuple):
    rows: int
    vectors: int  # In a row.
    width: int  # The vectors of one panel.

    @staticmethod
    def of(rows: int, vectors: int, dividing: int = 0) -> "Panels":
        """The widest panels that pad a row to no more than an even number of vectors."""
        return Panels(
            rows, vectors, 1 if vectors == 1 else math.gcd(round_up(vectors, 2), dividing, 8)
        )

    @property
    def panels(self) -> int:
        return ceil_div(self.vectors, self.width)

    @property
    def row_bytes(self) -> int:
        """Within a panel."""
        return VECTOR_BYTES * self.width

    @property
    def bytes(self) -> int:
        return round_up(self.panels * self.rows * self.row_bytes, HEADER_BYTES)
