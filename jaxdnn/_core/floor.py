"""The least time that some work can take on the local GPU, by its data sheet."""

import functools

from jaxdnn._core import library

# Half-precision FLOPs of one multiprocessor's tensor cores in a cycle, by compute capability.
# Consumer cards have fewer than all of these.
_FLOPS_PER_CYCLE = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
_FLOPS_PER_CYCLE_OF_OTHERS = 1024
# The shares of the data sheet's rates that a large product and a large copy reach on an H100.
_SHARE_OF_ARITHMETIC, _SHARE_OF_BANDWIDTH = 0.75, 0.9


@functools.cache
def _rates() -> tuple[float, float]:
    """FLOPs and bytes in a microsecond."""
    card = library.ask_the_gpu("hardware")
    per_cycle = _FLOPS_PER_CYCLE.get(card["capability"], _FLOPS_PER_CYCLE_OF_OTHERS)
    flops = per_cycle * card["multiprocessors"] * card["kilohertz"] / 1e3
    bandwidth = 2 * card["memory_bits"] / 8 * card["memory_kilohertz"] / 1e3
    return _SHARE_OF_ARITHMETIC * flops, _SHARE_OF_BANDWIDTH * bandwidth


def microseconds(moved_bytes: float, flops: float = 0, itemsize: int = 2) -> float:
    """Tensor cores are slower in proportion to the size of an element."""
    flop_rate, byte_rate = _rates()
    return max(moved_bytes / byte_rate, flops * itemsize / 2 / flop_rate)
