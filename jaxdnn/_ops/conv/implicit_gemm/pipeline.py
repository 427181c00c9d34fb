"""A block's warps and registers, and the grid: cc/cuda/conv/implicit_gemm/pipeline.cuh."""

import functools
from typing import NamedTuple

from jaxdnn._core.device import Device
from jaxdnn._fusion.program import Program
from jaxdnn._ops.conv.implicit_gemm.columns import Columns

PRODUCER_WARPS = 4
PRODUCERS = 32 * PRODUCER_WARPS
_REGISTERS, _MOST_REGISTERS = 2**16, 240
_REGISTERS_FOR_TMA, _REGISTERS_TO_GATHER, _REGISTERS_FOR_PROLOGUE = 32, 64, 64
_WELCOME_REGISTERS = 48  # Beyond those that it needs, a consumer has no use for more.
_RESERVED_SHARED_BYTES = 1024  # For each block, by the driver.
_MOST_RESIDENT = 3


class Block(NamedTuple):
    warps: int  # Those that multiply.
    resident: int  # On one multiprocessor.
    consumer_registers: int
    producer_registers: int  # Only on Hopper can these be fewer.

    @property
    def threads(self) -> int:
        return 32 * self.warps + PRODUCERS

    @property
    def constants(self) -> dict[str, int]:
        differ = self.consumer_registers != self.producer_registers
        return dict(
            kResidentBlocks=self.resident,
            kConsumerRegisters=self.consumer_registers * differ,
            kProducerRegisters=self.producer_registers * differ,
        )

    def shared_bytes(self, device: Device) -> int:
        """The most that it may have."""
        whole = device.shared_bytes + _RESERVED_SHARED_BYTES
        return whole // self.resident - _RESERVED_SHARED_BYTES


def producer_registers(gathers: bool, prologue: Program | None = None) -> int:
    if prologue:  # A thread holds its values for a vector of channels.
        return _REGISTERS_FOR_PROLOGUE + 8 * (len(prologue.prepared) + gathers)
    return _REGISTERS_TO_GATHER if gathers else _REGISTERS_FOR_TMA


def least_stages(prologue: Program | None) -> int:
    """The prologue has a slot of its own between the copies and the products."""
    return 3 if prologue else 2


@functools.lru_cache(2**12)
def blocks(
    device: Device, warps: int, columns: Columns, row_tiles: int, producers: int, sums: int = 0
) -> list[Block]:
    """Those in which each of `warps` consumers has the registers for its product and for the
    epilogue's `sums`, and each producer has `producers`."""
    registers = columns.registers(row_tiles) + sums * (8 + columns.period)
    threads, found = 32 * warps + PRODUCERS, []
    for resident in range(1, _MOST_RESIDENT + 1):
        even = min(_REGISTERS // (threads * resident) // 8 * 8, _MOST_REGISTERS)
        most = min(
            (even * threads - producers * PRODUCERS) // (32 * warps) // 8 * 8, _MOST_REGISTERS
        )
        block = Block(warps, resident, even, even)
        if device.has_wgmma and even < min(most, registers + _WELCOME_REGISTERS):
            block = Block(warps, resident, most, producers)
        # The assembler wants each instruction to fit in the registers from before the exchange.
        fits = even >= max(producers, columns.registers(1, batch=0))
        if fits and block.consumer_registers >= registers:
            found.append(block)
    return found


class Grid(NamedTuple):
    """A block has one part of the channels, one share of the tiles, and one split of the slabs.
    If its epilogue is by sample, its tiles are those of one sample, and the slabs are not split."""

    parts: int
    shares: int
    splits: int = 1
    samples: int = 1

    @property
    def blocks(self) -> list[int]:
        return [self.parts, self.shares, self.splits * self.samples]

    @staticmethod
    def filling(device: Device, block: Block, parts: int, most_shares: int) -> "Grid":
        shares = max(device.multiprocessors * block.resident // parts, 1)
        return Grid(parts, min(shares, most_shares))
