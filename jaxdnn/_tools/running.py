"""Runs a compiled program, and times it."""

import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jaxdnn._tools import timeline

# A kernel inside a CUDA graph does not say which instruction launched it.
WITHOUT_CUDA_GRAPHS: Any = {"xla_gpu_enable_command_buffer": ""}
_PROFILED_RUNS = 5
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*)", re.MULTILINE)
_CONTROL_FLOW = re.compile(r"[)}\]] (while|conditional|call)\(")


def require_values(caller: str, arrays: Sequence[Any]) -> None:
    if any(isinstance(a, jax.ShapeDtypeStruct) for a in arrays):
        raise TypeError(f"{caller}: an argument is a ShapeDtypeStruct; it runs fn, so give arrays")


def mean_seconds(step: Callable[[], Any], wait: Callable[[Any], Any], runs: int) -> float:
    """By the clock, for each of several runs that are queued one behind the other."""
    start = time.perf_counter()
    for _ in range(runs):
        result = step()
    wait(result)
    return (time.perf_counter() - start) / runs


class Running:
    """A program, with its arguments on its devices."""

    def __init__(self, compiled: Any, arrays: Sequence[Any]) -> None:
        inputs, outputs = compiled.input_shardings[0], compiled.output_shardings
        used = {d for s in jax.tree.leaves((inputs, outputs)) for d in s.addressable_devices}
        self.compiled = compiled
        self.devices = sorted(used or jax.local_devices()[:1], key=lambda d: d.id)
        self.arrays = [a if s is None else jax.device_put(a, s) for a, s in zip(arrays, inputs)]

    def __call__(self) -> Any:
        return jax.block_until_ready(self.compiled(*self.arrays))

    def seconds(self, runs: int) -> float:
        return mean_seconds(partial(self.compiled, *self.arrays), jax.block_until_ready, runs)

    def seconds_by_instruction(self) -> list[tuple[str, float]]:
        """The text of each instruction, and its time on the device in one run."""

        def run() -> None:
            for _ in range(_PROFILED_RUNS):
                self()

        self()  # The first run tunes.
        on_gpu = self.devices[0].platform != "cpu"
        text = dict(_INSTRUCTION.findall(self.compiled.as_text()))
        is_leaf = lambda span: on_gpu or not _CONTROL_FLOW.search(text.get(span.instruction, ""))
        times = timeline.seconds_by_instruction([*filter(is_leaf, timeline.record(run, on_gpu))])
        return [(text.get(name, ""), seconds / _PROFILED_RUNS) for name, seconds in times.items()]
