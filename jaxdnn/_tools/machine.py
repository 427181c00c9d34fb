"""`jaxdnn.devices` and `jaxdnn.info`."""

import importlib.metadata
import platform
from dataclasses import dataclass
from typing import Any

import jax

from jaxdnn._core import library


@dataclass(frozen=True)
class Device:
    """One of this process's GPUs."""

    id: int  # As in `jax.Device`.
    name: str
    compute_capability: tuple[int, int]
    memory: int | None  # In bytes. This and `peers` are `None` without jaxdnn's CUDA module.
    peers: tuple[int, ...] | None  # The ids of those whose memory it can access directly.


def devices() -> list[Device]:
    """The NVIDIA GPUs that JAX sees in this process. Without one, the list is empty."""
    gpus, cuda = library.local_gpus(), library.cuda

    def describe(gpu: Any) -> Device:
        major, minor = map(int, gpu.compute_capability.split("."))
        if cuda is None:
            return Device(gpu.id, gpu.device_kind, (major, minor), None, None)
        own = gpu.local_hardware_id
        peers = (g.id for g in gpus if g is not gpu and cuda.reaches(own, g.local_hardware_id))
        return Device(gpu.id, gpu.device_kind, (major, minor), cuda.memory(own), tuple(peers))

    return list(map(describe, gpus))


def info() -> dict[str, str | None]:
    """The versions of this build and of what it runs on. What is absent is `None`.

    `cuda` is the toolkit that built jaxdnn, `driver` the newest CUDA that the driver can run, and
    `cudnn` the copy that is loaded.
    """
    from jaxdnn import __version__

    library.local_gpus()  # Starts JAX's back end, which loads its cuDNN.
    versions = library.cuda.versions() if library.cuda else {}
    return {
        "jaxdnn": __version__,
        "build": f"{library.BUILD_ID:015x}",
        "cpu": library.INSTRUCTION_SET,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jaxlib": importlib.metadata.version("jaxlib"),
        **{name: versions.get(name) or None for name in ("cuda", "driver", "cudnn")},
    }
