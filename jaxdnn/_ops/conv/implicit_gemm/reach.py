"""Which elements of its source each position of a pass reads, along one axis."""

import math
from dataclasses import replace
from typing import NamedTuple

from jaxdnn._ops.arguments import ceil_div
from jaxdnn._ops.conv.spec import Problem
from jaxdnn._ops.window import Axis, in_3d


class Tap(NamedTuple):
    weight: int  # Its place in the window.
    offset: int


class Reach(NamedTuple):
    """Position `p` reads the source at `p * step + tap.offset * spacing - low`, for each tap of a
    phase. Phase `r` of it is the result at `p * len(phases) + r`.

    The data gradient of a window of 3, a stride of 2 and a padding of 1 has two phases:
    `dx[2p] = dy[p] w[1]` and `dx[2p + 1] = dy[p] w[2] + dy[p + 1] w[0]`.
    """

    size: int  # Of the source.
    positions: int
    step: int
    spacing: int
    low: int
    phases: tuple[tuple[Tap, ...], ...]

    @property
    def window(self) -> int:
        return sum(map(len, self.phases))

    @property
    def span(self) -> int:
        """How many offsets there are, from the first to the last."""
        return 1 + max(tap.offset for phase in self.phases for tap in phase)

    def first_tap_alone(self) -> "Reach":
        return self._replace(phases=(self.phases[0][:1],))


def forward(axis: Axis) -> Reach:
    taps = tuple(Tap(k, k) for k in range(axis.window))
    return Reach(axis.size, axis.out, axis.stride, axis.dilation, axis.low, (taps,))


def backward(axis: Axis) -> Reach:
    # Each tap serves just the phase for which its distance is a whole number of strides.
    distances = [axis.low - k * axis.dilation for k in range(axis.window)]
    shifts = [ceil_div(distance, axis.stride) for distance in distances]
    first = min(shifts)
    spacing = math.gcd(*(shift - first for shift in shifts)) or 1
    phases: list[list[Tap]] = [[] for _ in range(axis.stride)]
    for k in reversed(range(axis.window)):
        phases[-distances[k] % axis.stride].append(Tap(k, (shifts[k] - first) // spacing))
    positions = ceil_div(axis.size, axis.stride)
    return Reach(axis.out, positions, 1, spacing, -first, tuple(map(tuple, phases)))


def pointwise(size: int) -> Reach:
    return forward(Axis(size, size, 1))


def as_one_line(problem: Problem, by_sample: bool) -> Problem:
    """The pixels of a 1x1 convolution have no neighbours, so any run of them is a tile."""
    if not problem.spec.is_pointwise:
        return problem
    batch = problem.batch if by_sample else 1
    line = Axis(problem.positions // batch, problem.positions // batch, 1)
    return problem._replace(spec=replace(problem.spec, axes=(line,)), batch=batch)


def of_pass(problem: Problem) -> tuple[Reach, ...]:
    """Along the batch and three axes in space. A weight gradient reads x as a forward pass does."""
    along = backward if problem.result == "x" else forward
    return pointwise(problem.batch), *map(along, in_3d(problem.spec.axes))
