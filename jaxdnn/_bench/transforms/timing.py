"""Times each case by the wall clock. A peer gets the fastest of its ways to write it."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdnn
from jaxdnn._bench import device_time
from jaxdnn._bench.cases import random_array
from jaxdnn._bench.result import Result
from jaxdnn._bench.steps import CAPTURED
from jaxdnn._bench.transforms.cases import Case
from jaxdnn._bench.wall_clock import seconds


def _in_torch(case: Case) -> float:
    import torch

    from jaxdnn._bench.transforms import in_torch

    return min(
        seconds(step, lambda _: torch.cuda.synchronize()) for step in in_torch.steps(case, "cuda")
    )


def _compare(case: Case, with_torch: bool, kernels: bool) -> Result:
    from jaxdnn._bench.transforms import in_flax  # It needs the optional frameworks.

    args = jax.device_put((in_flax.variables_of(case), random_array(case.shape, case.dtype, 0)))
    lowered = lambda *how: jax.jit(in_flax.gradients(case, *how)).lower(*args)
    ours, plain = partial(lowered(jaxdnn.accelerate).compile(), *args), []
    for in_a_loop in [False] + [True] * (case.kind == "ensemble"):
        program = lowered(lambda f: f, in_a_loop)
        plain.append(partial(program.compile(), *args))
        plain.append(partial(program.compile({"xla_gpu_enable_command_buffer": CAPTURED}), *args))

    timed = partial(seconds, wait=jax.block_until_ready)
    times = dict(jaxdnn=timed(ours), xla=min(map(timed, plain)))
    if with_torch:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
            times["eager"] = peer.submit(_in_torch, case).result()
    got, wanted = (np.concatenate([*map(np.ravel, jax.tree.leaves(f()))]) for f in (ours, plain[0]))
    details: dict[str, Any] = dict(
        error=float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
    )
    if kernels:
        details["kernels, us"] = device_time.summary(device_time.trace([ours], 3)[0], 3, most=24)
    return Result(str(case), times, details)


def run(cases: Sequence[Case], with_torch: bool, kernels: bool) -> Iterator[Result]:
    return (_compare(case, with_torch, kernels) for case in cases)
