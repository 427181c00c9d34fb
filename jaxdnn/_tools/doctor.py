"""`python -m jaxdnn doctor`. A check returns what it found, or raises the cause and the cure."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdnn._core import library
from jaxdnn._core.device import current
from jaxdnn._nvrtc import compiler, disk_cache
from jaxdnn._ops.conv.api import conv
from jaxdnn._tools import kernel_checks, machine

_OLDEST_DRIVERS = {"cuda13": 580, "cuda12": 550}  # For jaxdnn's kernels, by JAX's extra.
_REPORT = "Reinstall jaxdnn on this machine, and report it if that stays"


def _reinstalling(extra: str) -> str:
    return f'Run pip install --force-reinstall "jax[{extra}]"'


def _reinstalling_jax() -> str:
    return _reinstalling("cuda13" if current().driver >= 13000 else "cuda12")


def _cards() -> list[str]:
    """Those that the driver knows, whether or not JAX can use them."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=60)
    if done.returncode and "No devices" not in done.stdout:
        cause = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise RuntimeError(f"nvidia-smi fails ({cause}). Reinstall NVIDIA's driver, and reboot")
    return [] if done.returncode else done.stdout.splitlines()


def _gpus() -> str:
    if found := machine.devices():
        return "; ".join(
            f"{d.name} (compute {'.'.join(map(str, d.compute_capability))})" for d in found
        )
    if os.getenv("JAX_PLATFORMS") == "cpu" or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "hidden by JAX_PLATFORMS or CUDA_VISIBLE_DEVICES, so ops run on the CPU"
    if not (cards := _cards()):
        return "none, so ops run on the CPU"
    name, _, driver = cards[0].rpartition(", ")
    for extra, oldest in _OLDEST_DRIVERS.items():
        if int(driver.partition(".")[0]) >= oldest:
            raise RuntimeError(f"JAX does not see the {name}. {_reinstalling(extra)}")
    raise RuntimeError(f"the driver is {driver}, too old. Update it to {oldest} or newer")


def _cudnn() -> str:
    """Its parts are loaded as they are needed, so this comes after the convolutions."""
    maps = Path("/proc/self/maps").read_text()
    folders = sorted(set(re.findall(r"(/.*)/libcudnn[^/\s]*$", maps, re.MULTILINE)))
    if not folders:
        raise RuntimeError(f"it is not loaded. {_reinstalling_jax()}")
    if len(folders) > 1:
        raise RuntimeError(
            f"parts of two copies are loaded, from {' and '.join(folders)}. "
            "Take the one that JAX did not install off LD_LIBRARY_PATH"
        )
    return f"{machine.info()['cudnn']}, loaded from {folders[0]}"


def _nvrtc() -> str:
    if refusal := compiler.refusal(current()):
        cure = "Update it" if current().driver < compiler.OLDEST_DRIVER else _reinstalling_jax()
        raise RuntimeError(
            f"{refusal}. jaxdnn's own convolutions, norms and fused activations cannot be compiled,"
            f" so cuDNN and XLA run in their place, more slowly. {cure}"
        )
    return f"{compiler.version()}, which keeps its kernels in {disk_cache.folder()}"


def _convolve(device: Any, implementation: str) -> str:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(2, 9, 8), (3, 8, 8)])
    want = sum(x[:, k : k + 7].astype("float64") @ w[k] for k in range(3))
    got = conv(*jax.device_put((x, w), device), precision="highest", implementation=implementation)
    if not np.abs(np.asarray(got) - want).max() < 1e-4:
        raise RuntimeError(f"a convolution is wrong. {_REPORT}")
    return "a convolution is right"


def _compute(device: Any, implementation: str) -> str:
    """The other checks rest on plain JAX, so every implementation first answers to NumPy."""
    found = _convolve(device, implementation)
    families = kernel_checks.families(implementation, device.platform)
    right = lambda name: kernel_checks.is_right(families[name], implementation, device)
    if wrong := [name for name in families if not right(name)]:
        raise RuntimeError(f"these kernels give wrong results: {', '.join(wrong)}. {_REPORT}")
    return f"{found}, as are {len(families)} families of kernels" if families else found


def _on_the_cpu(implementation: str) -> str:
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        if not library.local_gpus():
            raise
        return "switched off by JAX_PLATFORMS"
    return _compute(device, implementation)


def _checks() -> dict[str, Callable[[], str]]:
    checks: dict[str, Callable[[], str]] = {"GPUs": _gpus}
    checks |= {f"{name} on the CPU": partial(_on_the_cpu, name) for name in ("xla", "native")}
    checks |= {"NVRTC": _nvrtc} if library.local_gpus() else {}
    for gpu in library.local_gpus():
        for name in ("xla", "native", "cudnn"):
            checks[f"{name} on GPU {gpu.id}"] = partial(_compute, gpu, name)
    return checks | ({"cuDNN": _cudnn} if library.local_gpus() else {})


def main() -> int:
    """Returns the exit status: 1 if a check fails."""
    for name, version in machine.info().items():
        print(f"{name:8}{version or '-'}")
    print()
    failures = 0
    for name, check in _checks().items():
        try:
            print(f"ok      {name}: {check()}")
        except Exception as error:  # Whatever breaks, the other checks still run.
            failures += 1
            print(f"FAILED  {name}: {str(error) or repr(error)}")
    print(f"\n{failures} of the checks failed." if failures else "\nAll is well.")
    return int(failures > 0)
