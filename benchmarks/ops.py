"""Single ops, forward plus backward, against their peers: `ops.py memory conv slow others sweep`.

It prints device microseconds, the ratio to the fastest peer, the largest relative difference from
each peer's results, and the seconds that jaxdnn took to compile and tune with an empty cache.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import device_time
from cases import SUITES, Case, random_array

REPEATS = 9
PEERS = {
    "memory": "xla eager compiled",
    "conv": "xla eager",
    "slow": "eager",
    "others": "xla",
    "sweep": "xla",
}


class InJax:
    """A case's arrays on the GPU, and its compiled steps."""

    def __init__(self, case: Case, with_xla: bool) -> None:
        import jax

        import peers_jax

        def array(shape: tuple[int, ...], dtype: str, seed: int) -> Any:
            if peers_jax.channels_first(case) and len(shape) == 4:
                shape = (shape[0], shape[3], *shape[1:3])
            return jax.device_put(random_array(shape, dtype, seed))

        functions = {"jaxdnn": peers_jax.on_jaxdnn(case)}
        functions |= {"xla": peers_jax.in_plain_jax(case)} if with_xla else {}
        args = [array(shape, dtype, seed) for seed, (shape, dtype) in enumerate(case.operands())]
        shape = jax.eval_shape(functions["jaxdnn"], *args).shape
        args.insert(0, jax.device_put(random_array(shape, case.dtype, 9)))
        self.steps = {}
        for name, f in functions.items():
            start = time.perf_counter()
            self.steps[name] = partial(peers_jax.both_ways(f).lower(*args).compile(), *args)
            if name == "jaxdnn":
                self.seconds = time.perf_counter() - start
        sample = lambda results: [device_time.sample(r.ravel()).astype("float32") for r in results]
        self.sample = jax.jit(sample).lower(args).compile()

    def first_results(self) -> dict[str, list[np.ndarray]]:
        """jaxdnn tunes in its first run, which so counts as compile time."""
        start = time.perf_counter()
        self.steps["jaxdnn"]()[0].block_until_ready()
        self.seconds += time.perf_counter() - start
        return {name: [*map(np.asarray, self.sample(step()))] for name, step in self.steps.items()}


def _difference(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(ours, theirs))


def _in_torch(function: str, *args: Any) -> Any:
    import peers_torch

    return getattr(peers_torch, function)(*args)


def run(cases: list[tuple[Case, list[str]]], threads: int, kernels: bool) -> None:
    import jax

    context = multiprocessing.get_context("spawn")
    jobs = [(case, peer) for case, peers in cases for peer in peers if peer != "xla"]
    workers = [context.Pool(1) for _ in jobs[: 6 if any(p == "compiled" for _, p in jobs) else 1]]
    owner = {case.name: workers[i % len(workers)] for i, (case, _) in enumerate(cases) if workers}
    waits = [owner[c.name].apply_async(_in_torch, ["warm_up", c, p == "compiled"]) for c, p in jobs]
    with ThreadPoolExecutor(threads) as pool:
        built = list(pool.map(lambda pair: InJax(pair[0], "xla" in pair[1]), cases))
    for wait in waits:
        wait.get()

    # From here on, one program at a time has the GPU.
    results = [each.first_results() for each in built]
    traces = iter(device_time.trace([s for each in built for s in each.steps.values()], REPEATS))
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    for (case, peers), each, samples in zip(cases, built, results):
        profiles = {name: next(traces) for name in each.steps}
        times = {name: device_time.median(profile, REPEATS) for name, profile in profiles.items()}
        for peer in (p for p in peers if p != "xla"):
            job = ["measure", case, peer == "compiled"]
            times[peer], samples[peer] = owner[case.name].apply(_in_torch, job)
        ratio = min((times[peer] for peer in peers), default=np.nan) / times["jaxdnn"]
        differences = " ".join(f"{_difference(samples['jaxdnn'], samples[p]):.0e}" for p in peers)
        print(
            f"{case.name:32} {' '.join(f'{name} {us:.0f}' for name, us in times.items())}"
            f" | {ratio:.2f}x{f' MISSES {case.must:.2f}' * bool(ratio < case.must)}"
            f" | differs {differences} | {each.seconds:.1f} s",
            flush=True,
        )
        for name, profile in profiles.items() if kernels or ratio < case.must else ():
            print(f"    {name}: {device_time.summary(profile, REPEATS, most=7)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--only", default="", help="a pattern that the names must match")
    parser.add_argument("--peers", nargs="*", choices=["xla", "eager", "compiled"])
    parser.add_argument("--threads", type=int, default=8, help="1 gives true compile times")
    parser.add_argument("--kernels", action="store_true", help="list each case's kernels")
    args = parser.parse_args()
    cases = [
        (case, PEERS[suite].split() if args.peers is None else args.peers)
        for suite in args.suites
        for case in SUITES[suite]
        if re.search(args.only, case.name)
    ]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("JAXDNN_CACHE_DIR", cache)
        run(cases, args.threads, args.kernels)


if __name__ == "__main__":
    main()
