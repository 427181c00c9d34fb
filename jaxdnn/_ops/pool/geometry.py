"""The windows of the pools. An axis whose `window` is 0 is adaptive, as in cc/common/window.h."""

from typing import Any

import numpy as np

from jaxdnn._ops.arguments import Checker
from jaxdnn._ops.window import Axis, Window, slide


def sliding(
    check: Checker,
    sizes: tuple[int, ...],
    window: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    ceil_mode: Any,
) -> tuple[Window, list[tuple[int, int]]]:
    taps = check.integers("window", window, len(sizes), 1)
    stride = taps if stride is None else stride
    ceil_mode = check.flag("ceil_mode", ceil_mode)
    axes, pads = slide(check, sizes, taps, stride, dilation, padding, ceil_mode)
    if min(map(min, pads)) < 0 or any(a.out < 1 or (counts(a) < 1).any() for a in axes):
        fits = f"at least 0, and leave an element of x in every window of {taps}"
        check.fail("padding", padding, fits)
    return axes, pads


def adaptive(check: Checker, sizes: tuple[int, ...], size: Any) -> Window:
    outs = check.integers("size", size, len(sizes), 1)
    if 0 in sizes:
        raise ValueError(f"{check.op}: x has spatial shape {sizes}; no axis of it may be empty")
    # Where the windows are all alike, the faster kernels for sliding ones serve.
    return tuple(
        Axis(n, out, n // out, n // out) if n % out == 0 else Axis(n, out, 0)
        for n, out in zip(sizes, outs)
    )


def firsts(axis: Axis) -> np.ndarray:
    """The first input of each window."""
    outs = np.arange(axis.out, dtype=np.int64)
    if not axis.window:
        return outs * axis.size // axis.out
    starts = outs * axis.stride - axis.low
    return np.where(starts < 0, starts % axis.dilation, starts)


def counts(axis: Axis) -> np.ndarray:
    """The number of inputs in each window."""
    outs = np.arange(axis.out, dtype=np.int64)
    if not axis.window:
        return -(-(outs + 1) * axis.size // axis.out) - firsts(axis)
    lasts = np.minimum(outs * axis.stride - axis.low + axis.reach, axis.size - 1)
    return (lasts - firsts(axis)) // axis.dilation + 1
