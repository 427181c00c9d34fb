"""scikit-build-core, plus a build requirement on cuDNN's headers only where CUDA is built."""

import os
import shutil
import sys
from typing import Any

from scikit_build_core import build as _base
from scikit_build_core.build import *  # noqa: F403


def _cudnn_headers() -> list[str]:
    mode = os.environ.get("JAXDNN_CUDA", "AUTO").upper()
    nvcc = shutil.which(os.environ.get("CUDACXX") or "nvcc")
    builds_cuda = sys.platform == "linux" and (mode == "ON" or (mode == "AUTO" and nvcc))
    if builds_cuda and not os.environ.get("CUDNN_INCLUDE_DIR"):
        return ["nvidia-cudnn-cu13==9.19.*"]
    return []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return _base.get_requires_for_build_wheel(config_settings) + _cudnn_headers()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return _base.get_requires_for_build_editable(config_settings) + _cudnn_headers()
