"""Keeps the outcome of each search in the kernel cache, since those take a tenth of a start."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from jaxdnn._core import library
from jaxdnn._core.device import Device
from jaxdnn._nvrtc import disk_cache, variants
from jaxdnn._ops.conv import specialised
from jaxdnn._ops.conv.implicit_gemm.search import Picks
from jaxdnn._ops.conv.spec import Problem


@functools.cache
def _digest_of_planner() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _name(device: Device, problem: Problem, most_partials: int) -> str:
    """A chain's own `repr` is too short to tell it from others."""
    spec = problem.spec
    programs = specialised.prologue(spec.prologue), specialised.program(spec.epilogue, "y")
    code = [program and program.code("") for program in programs]
    build = library.BUILD_ID, _digest_of_planner()
    key = build, device, device.has_wgmma, problem, code, most_partials
    return hashlib.sha256(repr(key).encode()).hexdigest()


def picks(
    device: Device, problem: Problem, most_partials: int, search: Callable[[], Picks]
) -> Picks:
    if not device.is_local:
        return search()
    name = _name(device, problem, most_partials)
    if (stored := disk_cache.load(name)) is not None:
        return tuple(json.loads(stored))
    found = search()
    variants.pool.submit(disk_cache.store, name, json.dumps(found).encode())
    return found
