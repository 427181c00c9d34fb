"""A GPU as plain data, so that a call can be planned for a card that is not there."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from jaxdnn._core import library

# Half-precision FLOPs of one multiprocessor's tensor cores in a cycle, by compute capability.
# Consumer cards have fewer than all of these.
_FLOPS_PER_CYCLE = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
_FLOPS_PER_CYCLE_OF_OTHERS = 1024
# The shares of the data sheet's rates that a large product and a large copy reach on an H100.
_SHARE_OF_ARITHMETIC, _SHARE_OF_BANDWIDTH = 0.75, 0.9
_LANES = 128  # Of a multiprocessor.
_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Device:
    capability: int  # Such as 90 for compute capability 9.0.
    multiprocessors: int
    shared_bytes: int  # The most that one block can have.
    l2_bytes: int
    cluster_blocks: int
    kilohertz: int
    memory_kilohertz: int
    memory_bits: int
    driver: int = 13000  # The newest CUDA that it can run, such as 12040 for 12.4.
    has_grid_barrier: bool = True  # Whether a launch may be cooperative.
    is_local: bool = False  # Whether code can be compiled for it, and timed on it.

    @property
    def has_wgmma(self) -> bool:
        """Whether to use Hopper's asynchronous tensor cores, with its TMA."""
        return self.capability == 90 and "JAXDNN_GENERAL_KERNELS" not in os.environ

    @property
    def has_fp8(self) -> bool:
        """Whether our kernels multiply in FP8 on it."""
        return self.has_wgmma

    @functools.cached_property
    def tensor_rate(self) -> int:
        """The half-precision FLOPs of one multiprocessor in a cycle."""
        return _FLOPS_PER_CYCLE.get(self.capability, _FLOPS_PER_CYCLE_OF_OTHERS)

    def copying(self, size: float) -> float:
        """The least microseconds in which `size` bytes can be read or written."""
        bytes_per_microsecond = 2 * self.memory_bits / 8 * self.memory_kilohertz / 1e3
        return size / (_SHARE_OF_BANDWIDTH * bytes_per_microsecond)

    def multiplying(self, flops: float, itemsize: int = 2) -> float:
        """The least microseconds on tensor cores, which are slower for wider elements."""
        flops_per_microsecond = self.tensor_rate * self.multiprocessors * self.kilohertz / 1e3
        return flops * itemsize / 2 / (_SHARE_OF_ARITHMETIC * flops_per_microsecond)

    def issuing(self, instructions: float) -> float:
        """The least microseconds for so many, counted over all threads."""
        return instructions / (_LANES * self.multiprocessors * self.kilohertz / 1e3)


def overlapping(*times: float, power: int = 3) -> float:
    """The time of units that work at once. The lower the power, the worse they overlap."""
    return sum([time**power for time in times]) ** (1 / power)


# The SXM models.
CARDS = {
    "A100": Device(80, 108, 163 * _KIB, 40 * _MIB, 1, 1_410_000, 1_593_000, 5120),
    "H100": Device(90, 132, 227 * _KIB, 50 * _MIB, 8, 1_980_000, 2_619_000, 5120),
    "H200": Device(90, 132, 227 * _KIB, 60 * _MIB, 8, 1_980_000, 3_201_000, 6016),
    "B200": Device(100, 148, 227 * _KIB, 126 * _MIB, 8, 1_965_000, 3_996_000, 7680),
}

_imagined: ContextVar[Device | None] = ContextVar("imagined", default=None)


@contextmanager
def imagining(card: Device | None) -> Iterator[None]:
    """Plans what is lowered inside for `card`, whatever this machine has."""
    token = _imagined.set(card)
    try:
        yield
    finally:
        _imagined.reset(token)


@functools.cache
def _local() -> Device:
    return Device(**library.ask_the_gpu("hardware"), is_local=True)


def current() -> Device:
    """The GPU to plan for. Without a local one, a program is only being lowered, for an H100."""
    if card := _imagined.get():
        return card
    if not library.local_gpus():
        return CARDS["H100"]
    library.require_cuda()
    return _local()
