"""Threads, and memory over many steps and shapes. Each runs in a fresh process."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import psutil
import pytest

import jaxdnn
from layers import LAYERS, block, grad, inputs
from support import assert_close, cases, normal, python

MIB = 2**20


def threads():
    def work(number):
        ours, plain = LAYERS[["block", "mixed"][number % 2]]
        args = inputs(batch=2 + number // 4)
        step = jax.jit(grad(ours))
        return [step(*args) for _ in range(50)], jax.jit(grad(plain))(*args)

    with ThreadPoolExecutor(8) as pool:
        for results, want in pool.map(work, range(8)):
            assert_close(results, [want] * 50, 1e-4)


@cases("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_eight_threads_compile_and_run_at_once(platform):
    code = "import test_long_runs; test_long_runs.threads()"
    python("-c", code, env=dict(JAX_PLATFORMS=platform, JAX_DEFAULT_MATMUL_PRECISION="highest"))


def steps(numbers, step=jax.jit(grad(block))):  # noqa: B008
    args = jax.device_put(inputs())
    for _ in numbers:
        jax.block_until_ready(step(*args))


def shapes(numbers):
    def layer(x, w):
        return jaxdnn.resize(jaxdnn.max_pool(jaxdnn.conv(x, w), (2, 2)), scale=(1.5, 1.5))

    for first in numbers[::25]:  # A program for each shape would take ten minutes on a GPU.
        xs = [normal(1, 4 + n // 50, 4 + n % 50, 8) for n in range(first, first + 25)]
        with jaxdnn.config(autotune=False):
            jax.jit(lambda xs, w: [layer(x, w) for x in xs])(xs, normal(3, 3, 8, 8))
        jax.clear_caches()  # JAX's own caches hold thousands of programs.


def memory():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps what each of XLA's threads has freed.
    device = jax.devices()[0].memory_stats() or {}
    return psutil.Process().memory_info().rss, device.get("bytes_in_use", 0)


@cases(
    "run, count, most",
    [
        pytest.param("steps", 10_000, 4 * MIB, marks=pytest.mark.slow),
        pytest.param("shapes", 2_000, 48 * MIB, marks=pytest.mark.exhaustive),
    ],
)
def test_memory_stays_flat(run, count, most):
    host, device = map(int, python(__file__, run, count).stdout.split())
    assert host < most and device <= 0


if __name__ == "__main__":
    run, count = globals()[sys.argv[1]], int(sys.argv[2])
    run(range(count // 4))
    before = memory()
    run(range(count // 4, count))
    print(*(after - first for first, after in zip(before, memory())))
