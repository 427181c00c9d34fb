"""Runs kernels that are specialised at run time on the CPU, thread by thread.

It checks a kernel's indices, barriers and fragments, and says nothing of its speed or of the
hardware. It knows `mma.sync`, `ldmatrix`, `cp.async`, TMA's loads, `wgmma` from registers, and the
barrier of a cooperative launch. It has no clusters, and launches once for each problem of a vmap.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxdnn._core import choice, device, ffi, library
from jaxdnn._nvrtc import parameters, variants

_MARGIN = 4096  # Bytes of NaN on each side of a buffer.
_one_at_a_time = threading.Lock()  # XLA may run two launches of one variant at once.
_BINDING = 19  # The integers of one.
# Without the last, all variants would share the emulator's variables.
_FLAGS = [
    "-std=c++20",
    "-O1",
    "-w",
    "-Wno-psabi",
    "-shared",
    "-fPIC",
    "-fno-strict-aliasing",
    "-fno-gnu-unique",
]
_ENTRY = """
#include "threads.h"
#include "{template}"
extern "C" const char* launch(const void* p, const Dim3* grid, int shared_bytes) {{
  using namespace jaxdnn::cuda;
  Parameters aligned;
  std::memcpy(&aligned, p, sizeof(aligned));
  return emulator::Launch({kernel}, aligned, grid[0], grid[1], shared_bytes);
}}
"""


@functools.cache
def _compiled(variant):
    template = variants.template_path(variant)
    (kernel,) = re.findall(r"(\w+)\(const __grid", (library.SOURCES / template).read_text())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "variant.cuh").write_text(variant)
        Path(folder, "entry.cc").write_text(_ENTRY.format(template=template, kernel=kernel))
        includes = [f"-I{path}" for path in (folder, Path(__file__).parent, library.SOURCES)]
        element = re.search(r"using T = (\w+);", variant)[1]
        itemsize = f"-DJAXDNN_ITEMSIZE={dict(float=4, uint8_t=1).get(element, 2)}"
        subprocess.run(["g++", *_FLAGS, itemsize, *includes, "entry.cc"], cwd=folder, check=True)
        function = ctypes.CDLL(f"{folder}/a.out").launch
    function.restype = ctypes.c_char_p
    return function


def _launch(call, number, buffers):
    attributes = {name: values for name, values, _ in call.attributes}
    arguments = np.array(attributes[f"parameters{number}"], np.int64)
    for kind, offset, buffer, _, *axes in np.reshape(
        attributes[f"bindings{number}"], (-1, _BINDING)
    ):
        address = buffers[buffer].ctypes.data + _MARGIN
        words = {
            parameters._ADDRESS: [address],
            parameters._TENSOR_MAP: [address, *axes],
            parameters._INSTANCES: [1],
        }[kind]
        arguments[offset // 8 :][: len(words)] = words
    _, *grid, shared_bytes, _ = attributes[f"launch{number}"]
    function = _compiled(dict(call.texts)[f"source{number}"])
    with _one_at_a_time:
        fault = function(arguments.ctypes, np.array(grid, np.uint32).ctypes, shared_bytes)
    assert not fault, fault


def _run(call, *operands):
    sizes = [a.nbytes for a in operands]
    sizes += [np.prod(shape) * dtype.itemsize for _, shape, dtype in call.results]
    buffers = [np.full(size + 2 * _MARGIN, 255, np.uint8) for size in (*sizes, call.workspace)]
    insides = [buffer[_MARGIN:-_MARGIN] for buffer in buffers]
    for inside, operand in zip(insides, operands):
        inside[:] = np.ravel(operand).view(np.uint8)
    for number in range(len(call.texts) - 1):  # All but one are the launches' variants.
        _launch(call, number, buffers)
    for buffer in buffers:
        assert (buffer[:_MARGIN] == 255).all() and (buffer[-_MARGIN:] == 255).all()
    written = insides[len(operands) :]
    return [a.view(dtype).reshape(shape) for a, (_, shape, dtype) in zip(written, call.results)]


def _call_back(call, *operands):
    types = [jax.ShapeDtypeStruct(shape, dtype) for _, shape, dtype in call.results]
    run = lambda *arrays: _run(call, *map(np.asarray, arrays))
    results = jax.pure_callback(run, types, *operands, vmap_method="sequential")
    return dict(zip(call.result_names, results))


@contextmanager
def emulating(card):
    """Plans what is lowered inside for `card`, and runs its variants here."""
    lowering = choice._Lowering
    with (
        device.imagining(card),
        mock.patch.object(choice, "_Lowering", lambda op, _, *rest: lowering(op, "cuda", *rest)),
        mock.patch.object(ffi.CustomCall, "__call__", _call_back),
    ):
        yield


def unless_on_a_gpu(card):
    """For a test that runs on the real GPU where there is one."""
    return nullcontext() if jax.default_backend() == "gpu" else emulating(card)
