"""Kernel times from JAX's profiler, which leaves out the host's share."""

import collections
import glob
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

Kernels = Sequence[tuple[str, float]]  # Names and microseconds, in order of launch.


def trace(runs: Sequence[Callable[[], Any]], repeats: int) -> list[Kernels]:
    """The kernels of each function's repeats. They share a profile, since one is slow to start."""
    import jax  # Not at the top, so that a worker can set XLA's flags first.

    mark, one = jax.jit(jax.numpy.cos), jax.numpy.ones(())
    mark(one)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        jax.profiler.start_trace(folder, profiler_options=options)
        for run in runs:
            for _ in range(repeats):
                result = run()
            jax.block_until_ready(result)
            mark(one).block_until_ready()
        jax.profiler.stop_trace()
        (path,) = glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)
        events = [
            (event.start_ns, event.name, event.duration_ns / 1e3)
            for plane in jax.profiler.ProfileData.from_file(path).planes
            if "GPU" in plane.name
            for line in plane.lines
            if "Stream" in line.name
            for event in line.events
        ]
    parts: list[list[tuple[str, float]]] = [[]]
    for _, name, time in sorted(events):
        if "cosine" in name:
            parts.append([])
        else:
            parts[-1].append((name, time))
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


def short_name(name: str) -> str:
    if own := re.search(r"jaxdnn.*?(\w+Kernel)", name):
        return f"jaxdnn {own[1]}"
    kinds = ("wgrad", "dgrad", "fprop", "nvjet", "cutlass")
    return next((kind for kind in kinds if kind in name), re.sub(r"[_.]?\d+$", "", name)[:40])


def summary(kernels: Kernels, repeats: int, most: int = 14) -> str:
    """Microseconds and launches for each kind of kernel, in one run."""
    times: dict[str, float] = collections.defaultdict(float)
    launches: collections.Counter[str] = collections.Counter()
    for name, time in kernels:
        times[short_name(name)] += time / repeats
        launches[short_name(name)] += 1
    ranked = sorted(times, key=times.__getitem__, reverse=True)[:most]
    return ", ".join(f"{name} {times[name]:.0f} ({launches[name] // repeats})" for name in ranked)
