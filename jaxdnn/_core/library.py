"""Loads the native modules and registers their targets with XLA."""

import functools
import importlib.util
import os
import warnings
from types import ModuleType
from typing import Any, NamedTuple

import jax

from jaxdnn._core.errors import Unsupported

try:
    _cpu = importlib.import_module("jaxdnn._cpu")
except ImportError as error:
    raise ImportError(
        f"jaxdnn's native module did not load ({error}). Install the package with `pip install .`,"
        " and run Python outside the source folder, or install it with `pip install -e .`."
    ) from error


def instruction_sets() -> list[str]:
    """Those that this machine has and this build has a module for, the widest first."""
    built = lambda name: importlib.util.find_spec(f"jaxdnn._cpu_{name}")
    return [*filter(built, _cpu.instruction_sets), "portable"]


def _widest_cpu_module() -> tuple[str, ModuleType]:
    """`JAXDNN_CPU` names a narrower one."""
    usable = instruction_sets()
    if (name := os.getenv("JAXDNN_CPU") or usable[0]) not in usable:
        raise ValueError(f"JAXDNN_CPU is {name!r}; on this machine it must be one of {usable}")
    return name, _cpu if name == "portable" else importlib.import_module(f"jaxdnn._cpu_{name}")


INSTRUCTION_SET, _cpu_kernels = _widest_cpu_module()

cuda: ModuleType | None
try:
    cuda, _cuda_failure = importlib.import_module("jaxdnn._cuda"), ""
except ModuleNotFoundError:
    cuda, _cuda_failure = None, "jaxdnn was built without CUDA"
except ImportError as error:
    cuda, _cuda_failure = None, f"jaxdnn's CUDA module did not load ({error})"

BUILD_ID: int = _cpu.build_id


def _register() -> None:
    tables = {"cpu": _cpu_kernels.targets, "CUDA": cuda.targets if cuda else {}}
    for platform, table in tables.items():
        for name, stages in table.items():
            jax.ffi.register_ffi_target(name, stages, platform)
    for name in set().union(*tables.values()):
        jax.ffi.register_ffi_target_as_batch_partitionable(name)


_register()


@functools.cache
def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}. Until then, its ops run as plain JAX.", stacklevel=1)


@functools.cache
def _cuda_refusal() -> str:
    """Without a GPU, a program is only being lowered for one, which needs no CUDA module."""
    if not local_gpus():
        return ""
    if cuda is None:
        return f"{_cuda_failure}. Reinstall it with nvcc on PATH and JAXDNN_CUDA=ON"
    refusal = cuda.refusal(local_gpus()[0].local_hardware_id)
    return refusal and f"jaxdnn's kernels cannot run on this GPU: {refusal}"


def require_cuda() -> None:
    if refusal := _cuda_refusal():
        _warn_once(refusal)
        raise Unsupported(refusal)


def hopper_multiprocessors() -> int:
    """0 unless the GPU is a Hopper, and this build has the code that only those can run."""
    return ask_the_gpu("hopper_multiprocessors") if can_ask_a_gpu() and not _cuda_refusal() else 0


class CudnnCall(NamedTuple):
    """A call of a cuDNN target without its data: names, types and shapes, and attributes."""

    target: str
    buffers: tuple[tuple[str, str, tuple[int, ...]], ...]
    attributes: tuple[tuple[str, tuple[int, ...], float], ...]


def can_ask_a_gpu() -> bool:
    return cuda is not None and bool(local_gpus())


def ask_the_gpu(question: str, *args: Any) -> Any:
    """Calls a function of the CUDA module on the first local GPU, which stands for them all."""
    return getattr(cuda, question)(local_gpus()[0].local_hardware_id, *args)


@functools.lru_cache(4096)
def cudnn_refusal(call: CudnnCall) -> str:
    """Why cuDNN cannot run this call. It is empty if it can, or if there is no GPU to ask."""
    return ask_the_gpu("cudnn_refusal", *call) if can_ask_a_gpu() else ""
