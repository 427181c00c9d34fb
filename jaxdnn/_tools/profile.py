"""`jaxdnn.profile`."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdnn._core import sections
from jaxdnn._core.op import OPS
from jaxdnn._ops.conv.ops import CONV, DENSE
from jaxdnn._ops.conv_norm.ops import CONV_NORM
from jaxdnn._tools import charts, peaks
from jaxdnn._tools.explain import inspect, traced_whole
from jaxdnn._tools.pure_call import PureCall
from jaxdnn._tools.report import Cells, Report, Row, first_of, grouped
from jaxdnn._tools.running import WITHOUT_CUDA_GRAPHS, Running, require_values

_NEVER_STORED = ("shortcut result", "z", "z result")
_SCOPE = re.compile(r"jaxdnn\.\w+\.\d+")


@dataclass(frozen=True)
class TimedRow(Row):
    """A call and its time. A rate is 0 where XLA merged the call into something else."""

    seconds: float = 0.0
    bytes: int = 0  # Of its operands and results.
    flops: int = 0  # Two for each multiply-add of a product. Other ops count one for an element.

    @property
    def bandwidth(self) -> float:
        """In bytes a second."""
        return self.seconds and self.bytes / self.seconds

    @property
    def flop_rate(self) -> float:
        return self.seconds and self.flops / self.seconds


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """The rows of `explain`, timed. Its table has the longest first."""

    rows: tuple[TimedRow, ...]
    outside_seconds: float  # In everything that is no jaxdnn op.
    device: str
    peak_bandwidth: float
    peak_flop_rate: float

    @property
    def seconds(self) -> float:
        """The device's time for one run."""
        return self.outside_seconds + sum(row.seconds for row in self.rows)

    def plot(self) -> Any:
        """A Matplotlib figure: the time by op, and a roofline."""
        return charts.of_profile(self)

    def _summary(self) -> list[str]:
        by_op = [(sum(r.seconds for r in g), g[0].op) for g in grouped(self.rows, lambda r: r.op)]
        longest = sorted([*by_op, (self.outside_seconds, "outside jaxdnn")], reverse=True)
        shares = (f"{op} {seconds / (self.seconds or 1):.0%}" for seconds, op in longest[:6])
        total = f"{self.seconds * 1e3:.3f} ms on {self.device}: {', '.join(shares)}"
        return [total, *super()._summary()]

    def _cells(self) -> Cells:
        def time(seconds: float) -> tuple[str, str]:
            return f"{seconds * 1e3:.3f}", f"{seconds / (self.seconds or 1):.1%}"

        def rate(work: float, seconds: float, peak: float) -> str:
            return f"{work / seconds / 1e9:,.1f} ({work / seconds / peak:.0%})" if seconds else ""

        def line(rows: Sequence[Any]) -> tuple[str, ...]:
            seconds = sum(row.seconds for row in rows)
            return (
                *(rows[0].op, str(len(rows)), first_of(row.layer for row in rows)),
                *(first_of(row.shapes for row in rows), rows[0].implementation, *time(seconds)),
                rate(sum(row.bytes for row in rows), seconds, self.peak_bandwidth),
                rate(sum(row.flops for row in rows), seconds, self.peak_flop_rate),
            )

        # Shapes are never merged here, since the slow one is what a reader is looking for.
        merged = grouped(self.rows, lambda row: row)
        peak = (f"peak {p / 1e9:,.0f}" for p in (self.peak_bandwidth, self.peak_flop_rate))
        return [
            ("op", "calls", "layer", "shapes", "runs on", "ms", "share", "GB/s", "GFLOP/s"),
            *map(line, sorted(merged, key=lambda rows: -len(rows) * rows[0].seconds)),
            ("outside jaxdnn", "", "", "", "xla", *time(self.outside_seconds), "", ""),
            ("total", "", "", self.device, "", *time(self.seconds), *peak),
        ]


def _work(eqn: Any) -> tuple[int, int]:
    """The bytes and the FLOPs of one call."""
    op, call = OPS[eqn.primitive], eqn.params["call"]
    arrays = dict(sections.grouped(zip(call.operands, (v.aval for v in eqn.invars))))
    results = sections.grouped(zip(call.results, (v.aval for v in eqn.outvars)))
    arrays |= {f"{name} result": aval for name, aval in results.items()}
    arrays = {name: a for name, a in arrays.items() if name not in _NEVER_STORED}
    flops = max(a.size for a in arrays.values())
    if op in (*CONV.values(), *DENSE.values()):
        y = arrays["y" if "y" in arrays else "y result"]
        flops = 2 * y.size * math.prod(call.spec.core_shape("w")[:-1])
    elif op.name.startswith(CONV_NORM.name):
        conv, x = call.spec.conv.spec, arrays["x"]
        positions = x.size // math.prod(conv.core_shape("x")) * math.prod(conv.core_shape("y")[:-1])
        flops = (2 if op is CONV_NORM else 4) * positions * math.prod(conv.core_shape("w"))
    return sum(a.size * a.dtype.itemsize for a in arrays.values()), flops


def _seconds_by_scope(program: Running) -> dict[str | None, float]:
    totals: dict[str | None, float] = defaultdict(float)
    for text, seconds in program.seconds_by_instruction():
        totals[next(iter(_SCOPE.findall(text)), None)] += seconds
    return totals


def profile(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Profile:
    """Runs `fn(*args, **kwargs)`, and times each of its jaxdnn ops on the device.

    `fn` is compiled whole, so the times are those of the real program, without CUDA graphs. To time
    the backward pass too, profile `jax.grad(fn)`. Equal calls get their mean, a call inside a loop
    gets the sum of its rounds, and what XLA fuses into one kernel counts towards its last op.

    Returns:
        A report whose `rows` are `explain`'s with `seconds`, `bandwidth` and `flop_rate`. It also
        has `seconds`, `outside_seconds`, `peak_bandwidth`, `peak_flop_rate` and `plot()`.

    Examples:
        >>> pool = lambda x: jaxdnn.max_pool(x, (2, 2)).sum()
        >>> report = jaxdnn.profile(jax.grad(pool), jnp.ones((8, 32, 32, 16)))
        >>> [(row.op, row.seconds > 0) for row in report.rows]
        [('max_pool', True), ('max_pool_grad', True)]
    """
    call = PureCall("profile", fn, args, kwargs)
    require_values("profile", call.arrays)
    lowered, entries, passes = inspect(traced_whole(call))
    program = Running(lowered.compile(WITHOUT_CUDA_GRAPHS), call.arrays)
    seconds, device, used = _seconds_by_scope(program), program.devices[0], program.devices

    # Several devices work at once, so their peaks add up. The CPU's devices share its cores.
    count = 1 if device.platform == "cpu" else len(used)
    calls, rows, products = Counter(e.scope for e in entries), [], [(0, np.dtype("float32"))]
    for row, eqn, scope in entries:
        rows.append(TimedRow(**vars(row)))
        if scope:
            size, flops = _work(eqn)
            mean = seconds.get(scope, 0) / calls[scope]
            rows[-1] = replace(rows[-1], seconds=mean, bytes=size, flops=flops)
            if jnp.issubdtype(dtype := eqn.outvars[0].aval.dtype, jnp.floating):
                products.append((flops, dtype))
    return Profile(
        tuple(rows),
        sum(time for scope, time in seconds.items() if not (scope and scope in calls)),
        device.device_kind,
        count * peaks.bandwidth(device),
        count * peaks.flop_rate(device, max(products, key=lambda pair: pair[0])[1]),
        passes=passes,
    )
