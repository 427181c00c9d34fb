"""What ran on the device and when, from JAX's profiler. The host's share is left out."""

import itertools
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Span(NamedTuple):
    start: float  # In seconds.
    end: float
    name: str  # On a GPU, the kernel's.
    instruction: str  # Of the compiled program. It is empty inside a CUDA graph.


def record(run: Callable[[], Any], on_gpu: bool) -> list[Span]:
    """The spans of `run()`, in order."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        return sorted(_kernels(planes) if on_gpu else _cpu_instructions(planes))


def _stats(event: Any) -> dict[str, Any]:
    # JAX warns in here on Python 3.12, and aborts the process if that warning is made an error.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return dict(event.stats)


def _kernels(planes: Any) -> Iterator[Span]:
    gpus = (plane for plane in planes if plane.name.startswith("/device:GPU"))
    for line in (line for plane in gpus for line in plane.lines if "Stream" in line.name):
        for event in line.events:
            instruction = _stats(event).get("hlo_op", "")
            yield Span(event.start_ns / 1e9, event.end_ns / 1e9, event.name, instruction)


def _cpu_instructions(planes: Any) -> Iterator[Span]:
    """One that is spread over threads returns at once, and a linked event marks its end."""
    events = [(e, _stats(e)) for plane in planes for line in plane.lines for e in line.events]
    ends = {stats["_c"]: event.end_ns for event, stats in events if "_c" in stats}
    for event, stats in events:
        if "hlo_op" in stats:
            end = max(event.end_ns, ends.get(stats.get("_p"), 0))
            yield Span(event.start_ns / 1e9, end / 1e9, event.name, stats["hlo_op"])


def seconds_by_instruction(spans: Sequence[Span]) -> dict[str, float]:
    """Time in which several run at once is split among them, so the values sum to the busy time."""
    edges = sorted(
        edge for s in spans for edge in [(s.start, 1, s.instruction), (s.end, -1, s.instruction)]
    )
    seconds = dict.fromkeys((span.instruction for span in spans), 0.0)
    running: Counter[str] = Counter()
    for (now, change, instruction), (then, *_) in itertools.pairwise(edges):
        running[instruction] += change
        if not running[instruction]:
            del running[instruction]
        for name, count in running.items() if then > now else ():
            seconds[name] += (then - now) * count / running.total()
    return seconds
