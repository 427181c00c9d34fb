"""Single ops on the CPU against XLA and PyTorch: float32, forward plus backward, in milliseconds.

The cases are the GPU's, at 1/32 of the batch. `cpu_ops.py [pattern]` picks some.
"""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")

import jax

import jaxdnn
import ops
import peers_torch
from cases import SUITES, Case


def milliseconds(steps: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Medians of interleaved rounds. A slow peer gets fewer runs."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(3):
        for name, step in steps.items():
            time.sleep(0.02)  # The last peer's threads stop spinning.
            for _ in range(5):
                if sum(times[name]) < 1000:
                    start = time.perf_counter()
                    jax.block_until_ready(step())
                    times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def has_a_target(case: Case) -> bool:
    """Whether it is among those that must be level with PyTorch."""
    return case.kind != "prelu" and (not case.kind.startswith("conv") or case.options["groups"] > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--suites", nargs="+", default=["memory", "conv"], choices=SUITES)
    args, ratios = parser.parse_args(), []
    print(f"{os.cpu_count()} cores, {jaxdnn.info()['cpu']}, jax {jax.__version__}")
    for case in (c for s in args.suites for c in SUITES[s] if re.search(args.pattern, c.name)):
        case = replace(case, shape=(max(2, case.shape[0] // 32), *case.shape[1:]), dtype="float32")
        in_jax = ops.InJax(case, with_xla=True)
        steps: dict[str, Any] = dict(in_jax.steps)
        if "layout" not in case.options and not (case.kind == "layer_norm" and len(case.shape) < 3):
            steps["torch"] = peers_torch.both_ways(case, compiled=False)
        ms = milliseconds(steps)
        ratios += [ms["torch"] / ms["jaxdnn"]] if has_a_target(case) and "torch" in ms else []
        peers = (
            f"{name} {t:.1f} ({t / ms['jaxdnn']:.2f}x)"
            for name, t in ms.items()
            if name != "jaxdnn"
        )
        print(f"{case.name:32} jaxdnn {ms['jaxdnn']:6.1f}  {'  '.join(peers)}", flush=True)
    if ratios:
        print(
            f"To PyTorch: {statistics.geometric_mean(ratios):.2f}x in the geometric mean, {min(ratios):.2f}x at least"
        )


if __name__ == "__main__":
    main()
