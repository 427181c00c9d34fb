"""NVRTC, which comes with JAX's CUDA packages."""

import ctypes
import functools
import threading
from pathlib import Path
from typing import Any, NamedTuple

from jaxdnn._core import library
from jaxdnn._core.device import Device

OLDEST_DRIVER = 12040  # The first with `cuLibraryEnumerateKernels`, which the launcher needs.
_starting = threading.RLock()


class Missing(RuntimeError):
    """NVRTC, or the headers that it needs, cannot be found."""


class _Toolkit(NamedTuple):
    nvrtc: ctypes.CDLL
    headers: str


def _toolkit() -> _Toolkit:
    # A thread that finds NVRTC half loaded by another cannot open its second library.
    with _starting:
        return _load_toolkit()


@functools.cache
def _load_toolkit() -> _Toolkit:
    from cuda import pathfinder  # It is installed only on Linux.

    try:
        nvrtc = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise Missing("NVRTC was not found") from error
    headers = pathfinder.find_nvidia_header_directory("cudart")
    if not headers or not Path(headers, "cuda_bf16.h").is_file():
        raise Missing("the CUDA runtime's headers were not found")
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    return _Toolkit(nvrtc, headers)


def _call(function: str, *args: Any) -> None:
    nvrtc = _toolkit().nvrtc
    if status := getattr(nvrtc, function)(*args):
        raise RuntimeError(f"{function}: {nvrtc.nvrtcGetErrorString(status).decode()}")


@functools.cache
def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def refusal(device: Device) -> str:
    """Why nothing can be compiled for this card and loaded on it, or "" if it can."""
    if device.driver < OLDEST_DRIVER:
        return "NVIDIA's driver is older than 550"
    count, capability = ctypes.c_int(), device.capability
    try:
        _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    except Missing as error:
        return str(error)
    if int(version().partition(".")[0]) > (major := device.driver // 1000):
        return f"NVRTC {version()} is too new for a driver of CUDA {major}"
    known = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", known)
    return "" if capability in known else f"NVRTC {version()} does not know sm_{capability}"


def _output(program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{name}Size", program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{name}", program, data)
    return data.raw


def compile_cubin(source: str, headers: dict[str, str], capability: int) -> bytes:
    """It lets go of Python's lock, so threads compile side by side."""
    with _starting:
        _load_builtins(capability)
    return _compile(source, headers, capability)


@functools.cache
def _load_builtins(capability: int) -> None:
    """NVRTC opens a second library in its first compile, which fails if threads do so at once."""
    _compile("__global__ void Nothing() {}", {}, capability)


def _compile(source: str, headers: dict[str, str], capability: int) -> bytes:
    strings = lambda texts: (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
    options = [
        f"-arch=sm_{capability}{'a' * (capability == 90)}",
        *("-std=c++17", "-default-device", "--prec-div=false"),
        *(f"-I{folder}" for folder in (library.SOURCES, _toolkit().headers)),
    ]
    program = ctypes.c_void_p()
    included = len(headers), strings(headers.values()), strings(headers)
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"variant.cu", *included)
    try:
        _call("nvrtcCompileProgram", program, len(options), strings(options))
        return _output(program, "CUBIN")
    except RuntimeError as error:
        raise RuntimeError(f"{error}\n{_output(program, 'ProgramLog')[:-1].decode()}") from None
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
