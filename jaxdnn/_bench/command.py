"""The command's options, and its printed, JSON and pictured output."""

import argparse
import functools
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax

from jaxdnn._bench import cases, ops, steps, sweep, tensor_kernels
from jaxdnn._bench.result import Result
from jaxdnn._bench.transforms import cases as transformed
from jaxdnn._bench.transforms import timing
from jaxdnn._tools import charts, machine

SUITES = {
    "memory": "norms, pools, resizes and softmax",
    "conv": "common convolutions",
    "slow": "convolutions that plain JAX is slow at",
    "real": "convolutions of audio, medical, video and control networks",
    "others": "other sizes, types and layouts",
    "warp": "grid_sample, on images and volumes in both layouts",
    "vision": "100 convolutions of well-known classifiers and U-Nets",
    "sweep": "200 convolutions of audio, video, medical, detection and control networks",
    "training": "whole steps, with `accelerate`",
    "inference": "whole networks, with `accelerate`",
    "transforms": "ensembles, per-example gradients and gradient penalties, on a GPU only",
    "tensor": "jaxdnn.tensor and Adam, on a GPU only",
}
_SINGLE_OPS: dict[str, Sequence[Any]] = {
    "memory": cases.MEMORY_BOUND,
    "conv": cases.CONVOLUTIONS,
    "slow": cases.SLOW_IN_XLA,
    "real": cases.OF_REAL_NETWORKS,
    "others": cases.OTHERS,
    "warp": cases.WARPS,
    "vision": sweep.vision(),
    "sweep": sweep.across_fields(),
    "tensor": tensor_kernels.CASES,
}
_NETWORK_SUITES = ("training", "inference")
_ONLY_ON_A_GPU = ("transforms", "tensor")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    listed = "; ".join(f"{name}: {text}" for name, text in SUITES.items())
    add("suites", nargs="*", metavar="suite", help=f"by default memory and conv. {listed}")
    add("--filter", default="", metavar="PATTERN", help="run the cases whose name has a match")
    add("--list", action="store_true", help="name the cases, and run none")
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--chart", type=Path, metavar="FILE", help="draw them, in a .png, .svg or .pdf")
    add(
        "--peers",
        nargs="*",
        choices=["xla", "eager", "compiled"],
        help="of single ops. By default plain JAX, and PyTorch's eager mode if it is installed. "
        "A training step on a GPU takes `compiled` too, if timm has its network",
    )
    add(
        "--against",
        type=Path,
        metavar="FILE",
        help="take the peers' times of single ops from an earlier --json, and run no peer",
    )
    add("--jobs", type=int, default=1, help="cases to compile at once, if the GPU holds them all")
    add("--kernels", action="store_true", help="list where each case's time goes, on a GPU")


def _lacks(*packages: str) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


@functools.cache
def _has_torch(on_gpu: bool) -> bool:
    if _lacks("torch"):
        return False
    check = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return not on_gpu or subprocess.run(check, capture_output=True).returncode == 0


def _with_timm(args: argparse.Namespace, on_gpu: bool) -> bool:
    return on_gpu and "training" in args.suites and "compiled" in (args.peers or ())


def _check(args: argparse.Namespace, on_gpu: bool) -> None:
    """Before anything runs, so that no result is lost."""
    if unknown := [suite for suite in args.suites if suite not in SUITES]:
        sys.exit(f"bench: there is no suite {unknown[0]!r}; there are {', '.join(SUITES)}")
    if args.jobs < 1:
        sys.exit(f"bench: --jobs is {args.jobs}; it must be 1 or more")
    for suite in _ONLY_ON_A_GPU:
        if suite in args.suites and not on_gpu:
            sys.exit(f"bench: the {suite} suite needs a GPU")
    try:
        re.compile(args.filter)
    except re.error as error:
        sys.exit(f"bench: --filter is no regular expression: {error}")
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            sys.exit(f"bench: {path} cannot be written")
    if args.chart and args.chart.suffix not in (".png", ".svg", ".pdf"):
        sys.exit(f"bench: --chart is {args.chart}; it must end in .png, .svg or .pdf")
    needs = ["matplotlib"] * bool(args.chart)
    if {*_NETWORK_SUITES, *_ONLY_ON_A_GPU} & {*args.suites}:
        needs += ["equinox", "flax", "optax"]
    if missing := _lacks(*needs):
        sys.exit(f"bench: this needs {', '.join(missing)}; install jaxdnn's `bench` extra")
    if _with_timm(args, on_gpu) and _lacks("timm"):
        sys.exit("bench: the peer `compiled` of a training step needs timm")
    if {"eager", "compiled"} & {*(args.peers or ())} and not _has_torch(on_gpu):
        sys.exit("bench: these peers need a PyTorch that runs on the same device")


def _cases(suite: str, on_gpu: bool) -> list[Any]:
    if suite in _NETWORK_SUITES:
        networks = steps.GPU_CASES if on_gpu else steps.CPU_CASES
        return [case for case in networks if case.training == (suite == "training")]
    return list(transformed.CASES if suite == "transforms" else _SINGLE_OPS[suite])


def _run(suite: str, chosen: list[Any], args: argparse.Namespace, on_gpu: bool) -> Iterator[Result]:
    if suite in _NETWORK_SUITES:
        return steps.run(chosen, args.jobs, args.kernels and on_gpu, _with_timm(args, on_gpu))
    if suite == "tensor":
        return tensor_kernels.run(chosen, _has_torch(on_gpu))
    peers = ["xla"] + ["eager"] * _has_torch(on_gpu) if args.peers is None else args.peers
    if suite == "transforms":
        return timing.run(chosen, "eager" in peers, args.kernels)
    peers = [] if args.against else peers
    jobs = [(case, [p for p in peers if p == "xla" or case.has_torch_peer]) for case in chosen]
    return ops.on_a_gpu(jobs, args.jobs, args.kernels) if on_gpu else ops.on_the_cpu(jobs)


def _kept_times(path: Path, device: str, names: list[str]) -> dict[str, dict[str, float]]:
    """The seconds of each case in a file that `--json` wrote."""
    try:
        stored = json.loads(path.read_text())
        kept, their_device = {r["case"]: r["seconds"] for r in stored["results"]}, stored["device"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"bench: {path} is not a file that --json wrote: {error!r}")
    if their_device != device:
        sys.exit(f"bench: {path} has the times of {their_device}, and this is {device}")
    if missing := [name for name in names if name not in kept]:
        sys.exit(f"bench: {path} has no times for {missing[0]!r}")
    return kept


def _summarise(results: list[Result]) -> None:
    for peer in dict.fromkeys(peer for result in results for peer in result.speedups):
        ratios = [result.speedups[peer] for result in results if peer in result.speedups]
        mean = statistics.geometric_mean(ratios)
        print(f"Against {peer}: {mean:.2f}x in the geometric mean, {min(ratios):.2f}x at least")


def main(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Peers share the GPU.
    on_gpu = jax.default_backend() == "gpu"
    _check(args, on_gpu)
    chosen = {
        suite: matching
        for suite in args.suites or ["memory", "conv"]
        if (matching := [c for c in _cases(suite, on_gpu) if re.search(args.filter, str(c))])
    }
    names = [str(case) for matching in chosen.values() for case in matching]
    if not names:
        sys.exit(f"bench: no case matches {args.filter!r}; --list without --filter names them")
    if args.list:
        print(*names, sep="\n")
        return 0

    device = jax.devices()[0].device_kind if on_gpu else f"{os.cpu_count()} CPU cores"
    print(f"{device}, jax {jax.__version__}")
    kept = _kept_times(args.against, device, names) if args.against else {}
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as cache, tqdm(total=len(names), leave=False) as progress:
        os.environ.setdefault("JAXDNN_CACHE_DIR", cache)  # Compile times include the tuning.
        for result in (r for s, some in chosen.items() for r in _run(s, some, args, on_gpu)):
            result = replace(result, seconds=kept.get(result.case, {}) | result.seconds)
            results.append(result)
            progress.write(str(result))
            progress.update()
            if args.json:
                rows = [asdict(r) | {"speedups": r.speedups} for r in results]
                stored = dict(format=1, device=device, versions=machine.info(), results=rows)
                args.json.write_text(json.dumps(stored, indent=1))
    _summarise(results)
    if args.chart:
        charts.of_speedups({r.case: r.speedups for r in results}, device).savefig(args.chart)
    return 0
