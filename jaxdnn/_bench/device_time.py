"""Kernel times on a GPU."""

import collections
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxdnn._tools import timeline

Kernels = Sequence[tuple[str, float]]  # Names and seconds, in order of launch.


def trace(runs: Sequence[Callable[[], Any]], repeats: int) -> list[Kernels]:
    """The kernels of each function's repeats. They share a profile, since one is slow to start."""
    mark, one = jax.jit(jax.numpy.cos), jax.numpy.ones(())
    mark(one).block_until_ready()

    def run_all() -> None:
        for run in runs:
            for _ in range(repeats):
                result = run()
            jax.block_until_ready(result)
            mark(one).block_until_ready()

    parts: list[list[tuple[str, float]]] = [[]]
    for span in timeline.record(run_all, on_gpu=True):
        if "cosine" in span.name:
            parts.append([])
        else:
            parts[-1].append((span.name, span.end - span.start))
    if len(parts) != len(runs) + 1:
        raise RuntimeError(f"the profile has {len(parts) - 1} marks for {len(runs)} functions")
    return list(parts[:-1])


def sample(flat: Any) -> Any:
    """Enough of a result to check it by."""
    return flat[:: flat.shape[0] // 50_000 | 1]


def median(kernels: Kernels, repeats: int) -> float:
    """Of the runs' summed kernel times."""
    each, extra = divmod(len(kernels), repeats)
    if extra or not each:
        raise RuntimeError(f"the profile has {len(kernels)} kernels for {repeats} equal runs")
    runs = (kernels[i * each : (i + 1) * each] for i in range(repeats))
    return statistics.median(sum(time for _, time in run) for run in runs)


def _kind(name: str) -> str:
    if own := re.search(r"jaxdnn.*?(\w+Kernel)", name):
        return f"jaxdnn {own[1]}"
    kinds = ("wgrad", "dgrad", "fprop", "nvjet", "cutlass")
    return next((kind for kind in kinds if kind in name), re.sub(r"[_.]?\d+$", "", name)[:40])


def summary(kernels: Kernels, repeats: int, most: int) -> str:
    """Microseconds and launches for each kind of kernel, in one run."""
    times: dict[str, float] = collections.defaultdict(float)
    launches: collections.Counter[str] = collections.Counter()
    for name, time in kernels:
        times[_kind(name)] += 1e6 * time / repeats
        launches[_kind(name)] += 1
    ranked = sorted(times, key=times.__getitem__, reverse=True)[:most]
    return ", ".join(f"{name} {times[name]:.0f} ({launches[name] // repeats})" for name in ranked)
