"""Stands in for a GPU, and for what the CUDA module finds out about it."""

from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import jax

from jaxdnn._core import device, library
from jaxdnn._ops import cudnn
from jaxdnn._ops.conv.candidates import cudnn as cudnn_conv


def h100(traits=(), **functions):
    """A CUDA module that finds an H100, on which cuDNN has a plan for everything."""
    hardware = {k: v for k, v in asdict(device.CARDS["H100"]).items() if k != "is_local"}
    usual = dict(
        refusal=lambda _: "",
        hardware=lambda _: hardware | dict(traits),
        cudnn_refusal=lambda *_: "",
        cudnn_workspaces=lambda *_: [0],
        cudnn_trial=lambda *_: None,
    )
    return SimpleNamespace(**usual | functions)


def _forget():
    of_the_gpu = library._cuda_refusal, library._warn_once, device._local
    for function in (*of_the_gpu, cudnn._refusal, cudnn_conv._asked_for, cudnn_conv._trial):
        function.cache_clear()
    jax.clear_caches()


@contextmanager
def installed(module, count=1):
    gpus = [SimpleNamespace(local_hardware_id=number) for number in range(count)]
    with mock.patch.multiple(library, local_gpus=lambda: gpus, cuda=module):
        _forget()
        try:
            yield module
        finally:
            _forget()
