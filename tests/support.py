"""What the tests share: the implementations of this machine, and comparison with a reference."""

import cProfile
import os
import pstats
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdnn._core import device
from jaxdnn._ops.conv import candidates
from jaxdnn._ops.conv.candidates import implicit_gemm
from jaxdnn._ops.conv.ops import CONV

cases = pytest.mark.parametrize
DTYPES = ["float32", "bfloat16", "float16", "float64"]
LAYOUTS = ["channels_last", "channels_first"]
# Of the error's norm relative to the reference's: a few roundings of each type.
TOLERANCES = {"float32": 2e-5, "bfloat16": 8e-3, "float16": 1e-3, "float64": 1e-12}

# XLA would otherwise skip roundings, and not the same ones in every program or on every platform.
strictly = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})

_ON_CUDNN = {
    *("conv", "batch_norm", "local_response_norm", "max_pool", "avg_pool"),
    *("softmax", "activation"),
}
_NOT_NATIVE = {"local_response_norm"}


def implementations(op):
    """Those that need a GPU skip without one."""
    gpu = lambda name: pytest.param(name, marks=pytest.mark.gpu)
    native = [] if op in _NOT_NATIVE else ["native"]
    return ["xla", *native, *[gpu("cudnn")] * (op in _ON_CUDNN)]


def each_implementation(op, without=()):
    named = lambda i: i if isinstance(i, str) else i.values[0]
    return cases("implementation", [i for i in implementations(op) if named(i) not in without])


@contextmanager
def only_candidates(*modules):
    """What is lowered inside has just these ways to run a convolution."""
    with ExitStack() as stack:
        for result, op in CONV.items():
            offered = [module.CANDIDATE(result) for module in modules]
            stack.enter_context(mock.patch.object(op, "candidates", offered))
        yield


def taking(target):
    """The implicit GEMM takes any convolution, so it is either alone or out of the way."""
    if target == "implicit_gemm":
        return only_candidates(implicit_gemm)
    others = (module for module in candidates.modules() if module is not implicit_gemm)
    return only_candidates(*others)


def has_wgmma():
    return device.current().has_wgmma


def normal(*shape, dtype="float32", seed=0, scale=1.0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return np.asarray(values).astype(jnp.dtype(dtype))


def wide(dtype):
    return "float64" if dtype == "float64" else "float32"


def assert_close(got, want, tolerance=TOLERANCES["float32"]):
    """Compares pytrees, in norm and element by element. NaN and infinities must match."""
    for i, (a, b) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        a, b = np.asarray(a).astype("float64"), np.asarray(b).astype("float64")
        assert a.shape == b.shape, f"leaf {i}"
        finite = np.isfinite(b)
        np.testing.assert_array_equal(a[~finite], b[~finite], f"leaf {i}")
        a, b = a[finite], b[finite]
        error, size = np.linalg.norm(a - b), np.linalg.norm(b)
        assert error <= tolerance * size, f"leaf {i}: error {error:.3g}, size {size:.3g}"
        assert np.abs(a - b).max(initial=0) <= 2 * tolerance * np.abs(b).max(initial=0), f"leaf {i}"


def in_float64(f, *args):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(f)(*jax.tree.map(lambda a: np.asarray(a, "float64"), args)))


def errors(got, want):
    pairs = zip(*(map(np.float64, jax.tree.leaves(side)) for side in (got, want)))
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


def targets(f, *args, platform=None):
    """The names of the FFI targets in f's program, without `jaxdnn_`."""
    platforms = (platform,) if platform else None
    text = jax.jit(f).trace(*args).lower(lowering_platforms=platforms).as_text()
    return set(re.findall(r"custom_call @jaxdnn_(\w+?)(?:_preloaded)?\b", text))


def both_ways(f):
    """f's value, and the gradients that a cotangent gives."""

    def run(cotangent, *args):
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back(cotangent)

    return run


def with_gradients(f):
    def run(*args):
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back(jnp.cos(3 * y))

    return run


def python_calls(run):
    """A measure of time that other processes and the garbage collector do not disturb."""
    with cProfile.Profile() as profile:
        run()
    return pstats.Stats(profile).total_calls


def python(*args, env=(), status=0, under=(), **options):
    """Runs a fresh Python in this folder: the sources in the root would shadow the package."""
    done = subprocess.run(
        [*under, sys.executable, *map(str, args)],
        env=os.environ | dict(env),
        **{"cwd": Path(__file__).parent} | options,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
