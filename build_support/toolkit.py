"""Finds the `nvcc` that builds the CUDA module: the machine's own, or else that of NVIDIA's wheels.

As a script, it prints the path for CMake, or fails with the reason why there is none.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_OLDEST = (12, 8)  # The first with `cudaLibraryLoadData`.
_TOOLKIT_WHEELS = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"
_CUDNN_WHEEL = "nvidia-cudnn-cu13==9.19.*"


def _mode() -> str:
    return os.environ.get("JAXDNN_CUDA", "AUTO").upper()


def _own_nvcc() -> str:
    """Raises `LookupError` where it is missing, broken or too old."""
    if not (nvcc := shutil.which(os.environ.get("CUDACXX") or "nvcc")):
        raise LookupError("nvcc was not found: put it on PATH or set CUDACXX")
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if not (release := re.search(r"release (\d+)\.(\d+)", banner)):
        raise LookupError(f"{nvcc} --version names no release")
    if (int(release[1]), int(release[2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise LookupError(f"{nvcc} is of {release[0]}, and {oldest} or newer is needed")
    return nvcc


def _may_download() -> bool:
    """Only for a GPU that is present, or on request."""
    if _mode() == "ON":
        return True
    smi = shutil.which("nvidia-smi")
    return bool(smi and b"GPU" in subprocess.run([smi, "-L"], capture_output=True).stdout)


def requirements() -> list[str]:
    """NVIDIA's wheels that the build needs."""
    if sys.platform != "linux" or _mode() == "OFF":
        return []
    headers = [] if os.environ.get("CUDNN_INCLUDE_DIR") else [_CUDNN_WHEEL]
    try:
        _own_nvcc()
    except LookupError:
        return [_TOOLKIT_WHEELS, *headers] if _may_download() else []
    return headers


def find_nvcc() -> str:
    try:
        return _own_nvcc()
    except LookupError as error:
        installed = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in sys.path)
        if not _may_download() or not (nvcc := next(filter(Path.exists, installed), None)):
            raise
        print(f"jaxdnn: taking nvcc from NVIDIA's wheels, since {error}", file=sys.stderr)
        return str(nvcc)


if __name__ == "__main__":
    try:
        print(find_nvcc())
    except LookupError as error:
        sys.exit(str(error))
