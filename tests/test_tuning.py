"""How cuDNN's algorithm is chosen, and the cache of those choices. Each run is a fresh process."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest

import jaxdnn
from jaxdnn._core.op import Op
from support import assert_close, cases, normal, python, with_gradients

pytestmark = pytest.mark.gpu


def step(**options):
    f = lambda x, w: jaxdnn.conv(x, w, padding=1, precision="highest", **options)
    return jax.jit(with_gradients(f))


def arrays():
    return normal(16, 20, 20, 32), normal(3, 3, 32, 48, scale=0.02)


def in_a_fresh_process(cache, **env):
    """The number of problems that it tuned, and a digest of its results."""
    done = python(__file__, env=dict(env, JAXDNN_CACHE_DIR=str(cache), JAXDNN_LOG_TUNING="1"))
    return done.stderr.count("jaxdnn: tuned"), done.stdout


def test_results_persist_and_damage_costs_only_a_retune(tmp_path):
    with ThreadPoolExecutor() as pool:  # Two processes fill one cache at once.
        assert max(tuned for tuned, _ in pool.map(in_a_fresh_process, [tmp_path] * 2)) > 0
    files = sorted((tmp_path / "tuning-1").iterdir())
    assert len(files) == 3
    header, key, _ = files[0].read_text().splitlines()
    assert header == "jaxdnn tuning 1" and re.match(r"NVIDIA .* cudnn=9\d+ conv", key)
    files[0].write_text(f"{header}\n{key}\n7 3 999 123456\n")
    files[1].write_bytes(b"\xff\x00 not ours")
    assert in_a_fresh_process(tmp_path)[0] == 2


def test_an_entry_without_a_time_is_still_used(tmp_path):
    """The first release wrote only the plan's four numbers."""
    in_a_fresh_process(tmp_path)
    for file in (tmp_path / "tuning-1").iterdir():
        header, key, numbers = file.read_text().splitlines()
        file.write_text(f"{header}\n{key}\n{' '.join(numbers.split()[:4])}\n")
    assert in_a_fresh_process(tmp_path)[0] == 0


def tuning_log(code, **env):
    code = f"import time, jax, jax.numpy as jnp, jaxdnn, support\n{code}"
    done = python("-c", code, env=dict(env, JAXDNN_LOG_TUNING="1"))
    return [line for line in done.stderr.splitlines() if "jaxdnn: tuned" in line], done.stdout


def test_winners_are_checked_and_faulty_engines_are_skipped(tmp_path):
    code = """
x, w = jnp.ones((2, 16, 16, 16, 32), "bfloat16"), jnp.ones((3, 3, 3, 32, 32), "bfloat16")
conv = lambda x, w: jaxdnn.conv(x, w, implementation="cudnn")
jax.block_until_ready(jax.jit(support.with_gradients(conv))(x, w))
"""
    lines, _ = tuning_log(code, JAXDNN_CACHE_DIR=str(tmp_path))
    assert len(lines) >= 3 and all("agrees with" in line for line in lines)
    assert not any("/e23=" in line for line in lines if "tuned conv_dx" in line)


@cases("autotune", [True, False])
def test_a_dilated_convolution_is_not_left_to_the_slowest_engine(autotune):
    x, w = jax.device_put((normal(32, 1024, 512), normal(5, 512, 512, scale=0.02)))
    conv = partial(
        jaxdnn.conv, dilation=8, padding="same", precision="default", implementation="cudnn"
    )
    with jaxdnn.config(autotune=autotune):
        dilated, dense = (
            jaxdnn.profile(with_gradients(f), x, w) for f in (conv, partial(conv, dilation=1))
        )
    total = lambda report: sum(row.seconds for row in report.rows)
    assert total(dilated) < 20 * total(dense)


@pytest.mark.exhaustive
def test_a_batch_that_fills_the_card_starts_at_once(tmp_path):
    code = """
spare = jax.devices()[0].memory_stats()["bytes_limit"] - 9 * 2**30
ballast, x = jnp.zeros(spare // 4), jnp.ones((2**11, 64, 64, 256), "bfloat16")
w = jnp.ones((2, 2, 256, 256))
f = jax.jit(lambda x: jaxdnn.conv(x, w, padding="same", implementation="cudnn"))
jax.block_until_ready((ballast, x, f(x[:1])))
start = time.time()
print(float(f(x).block_until_ready()[-1, 0, 0, 0]), time.time() - start)
"""
    env = dict(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.95")
    value, seconds = map(float, tuning_log(code, JAXDNN_CACHE_DIR=str(tmp_path), **env)[1].split())
    assert value == 1024 and seconds < 5


@pytest.mark.exhaustive
def test_a_search_without_room_for_the_first_suggestion_is_not_kept(tmp_path):
    """Only the slowest engines need no workspace, and the cache would keep one for good."""
    code = """
import ctypes
x, w = jnp.ones((4096, 42, 42, 16)), jnp.ones((3, 3, 16, 16))
options = dict(padding=1, precision="default", implementation="cudnn")
f = jax.jit(lambda x, w: jaxdnn.conv(x, w, **options)).lower(x, w).compile()
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
free, total, ballast = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p()
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
# This leaves room for x, y and a witness, but not for an engine's copy of x.
left = 256 * 2**20 + 7 * x.nbytes // 2
assert not cuda.cuMemAlloc_v2(ctypes.byref(ballast), ctypes.c_size_t(free.value - left))
print(float(f(x, w)[-1, 1, 1, 0]))
"""
    env = dict(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.3")
    lines, value = tuning_log(code, JAXDNN_CACHE_DIR=str(tmp_path), **env)
    assert float(value) == 144 and all("in us: 0/0/" in line for line in lines)


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert in_a_fresh_process(tmp_path / "file")[0] == 3


@cases(
    "env",
    [{"JAXDNN_DETERMINISTIC": "1"}, {"XLA_FLAGS": "--xla_gpu_deterministic_ops=true"}],
    ids=str,
)
def test_determinism_never_chooses_by_timing(tmp_path, env):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda name: in_a_fresh_process(tmp_path / name, **env), "ab")
    assert first == second and first[0] == 0 and not list(tmp_path.iterdir())


def test_without_autotune_nothing_is_timed(tmp_path):
    assert in_a_fresh_process(tmp_path, JAXDNN_AUTOTUNE="0")[0] == 0


@cases("limit", [0, 100_000])
def test_the_workspace_limit_is_honoured(limit):
    with jaxdnn.config(workspace_limit=limit):
        lowered = step().lower(*arrays())
    sizes = re.findall(r"tensor<(\d+)xui8>", lowered.as_text())
    assert "jaxdnn_cudnn_conv" in lowered.as_text() and all(int(size) <= limit for size in sizes)
    assert_close(lowered.compile()(*arrays()), step(implementation="xla")(*arrays()), 1e-4)


def test_where_cudnn_has_no_plan_none_still_answers():
    x = normal(4, 5, 5, 3, dtype="bfloat16")
    f = lambda name: jaxdnn.batch_norm(x, training=True, implementation=name)[0]
    with pytest.raises(jaxdnn.Unsupported, match="cuDNN has no plan"):
        f("cudnn")
    with jaxdnn.config(implementation="cudnn"):
        assert_close(f(None), f("xla"), 1e-2)


def test_a_cudnn_failure_is_an_exception_with_the_call_and_its_status():
    def native(site, spec, a):
        return site.run("cudnn_lrn", a, dict(y=a.x), size=99, alpha=1.0, beta=1.0, k=1.0)

    kernel = Op("broken", lambda _, a: dict(y=a.x), {("cuda", "cudnn"): native}, batched="x y")
    with pytest.raises(Exception, match="cudnnSetLRNDescriptor failed with CUDNN_STATUS_BAD_PARAM"):
        np.asarray(kernel(None, "cudnn", dict(x=normal(2, 3, 4))).y)
    assert np.isfinite(step()(*arrays())[0]).all()


if __name__ == "__main__":
    results = jax.tree.leaves(step(implementation="cudnn")(*arrays()))
    print(hashlib.sha256(b"".join(np.asarray(r).tobytes() for r in results)).hexdigest())
