"""Loads the native modules and registers their targets with XLA."""

import functools
import importlib.util
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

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
SOURCES = Path(str(_cpu.__file__)).with_name("_sources")  # Of the kernels compiled at run time.

_allow_partitioning = functools.cache(jax.ffi.register_ffi_target_as_batch_partitionable)
_preloading: dict[str, str] = {}  # The twins of some CUDA targets.


def register(platform: str, targets: dict[str, Any]) -> None:
    """Makes targets known to XLA. Each has a name, and a handler for each stage."""
    for name, stages in targets.items():
        jax.ffi.register_ffi_target(name, stages, platform)
        _allow_partitioning(name)


def register_cuda(name: str, stages: dict[str, Any], preload: Any = None) -> None:
    """`preload` is the initialize stage for a process with several GPUs, if that needs its own."""
    register("CUDA", {name: stages})
    if preload:
        _preloading[name] = f"{name}_preloaded"
        register("CUDA", {_preloading[name]: stages | {"initialize": preload}})


register("cpu", _cpu_kernels.targets)
if cuda:
    for _name, _stages in cuda.targets.items():
        register_cuda(_name, _stages, cuda.preloads.get(_name))


@functools.cache
def local_gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def cuda_target(name: str) -> str:
    """Loading a kernel beside a collective that waits for this process's other GPUs can deadlock.

    With one GPU, a target is spared the initialize stage that prevents that.
    """
    return _preloading.get(name, name) if len(local_gpus()) > 1 else name


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}. Until then, its ops run as plain JAX.", stacklevel=1)


@functools.cache
def _cuda_refusal() -> str:
    if cuda is None:
        return f"{_cuda_failure}. Reinstall it with JAXDNN_CUDA=ON"
    refusal = cuda.refusal(local_gpus()[0].local_hardware_id)
    return refusal and f"jaxdnn's kernels cannot run on this GPU: {refusal}"


def require_cuda() -> None:
    if refusal := _cuda_refusal():
        _warn_once(refusal)
        raise Unsupported(refusal)


def ask_the_gpu(question: str, *args: Any) -> Any:
    """Calls a function of the CUDA module on the first local GPU, which stands for them all."""
    return getattr(cuda, question)(local_gpus()[0].local_hardware_id, *args)
