"""What guards a process with several GPUs, a shared GPU, or an old driver. All are stand-ins."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import pytest

import emulator
import jaxdnn
import mock_gpu
from jaxdnn._core import device, library
from jaxdnn._nvrtc import compiler
from jaxdnn._nvrtc.launch import Target
from jaxdnn._tools import doctor
from layers import block, grad, inputs
from support import assert_close, cases, in_float64, normal, targets, with_gradients

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")


@pytest.fixture
def registered(monkeypatch):
    """The stages that XLA is given for each target from here on."""
    found = {}
    monkeypatch.setattr(library, "register", lambda platform, targets: found.update(targets))
    monkeypatch.setattr(library, "_preloading", {})
    monkeypatch.setattr(Target, "names", set())
    return found


@cases("gpus, platform, preloads", [(1, "cuda", False), (8, "cuda", True), (8, "cpu", False)])
def test_beside_other_gpus_a_target_loads_its_kernels_first(registered, gpus, platform, preloads):
    library.register_cuda("jaxdnn_max_pool", {"execute": "run"}, "load")
    with mock_gpu.installed(mock_gpu.h100(), gpus):
        traced = jax.jit(partial(jaxdnn.max_pool, window=(2, 2))).trace(normal(2, 8, 8, 8))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    (name,) = re.findall(r"custom_call @(jaxdnn_\w+)", text)
    assert registered[name] == {"execute": "run"} | ({"initialize": "load"} if preloads else {})


@cases("loads_late", [False, True])
def test_beside_other_gpus_no_variant_loads_late(registered, loads_late):
    stages = dict(initialize="load", execute="run")
    with mock_gpu.installed(mock_gpu.h100(launcher=stages), 2):
        Target("example", loads_late)
        assert registered[library.cuda_target("jaxdnn_example")] == stages
    assert ("initialize" in registered["jaxdnn_example"]) != loads_late


@pytest.mark.skipif(not library.cuda, reason="jaxdnn was built without CUDA")
def test_no_target_of_the_cuda_module_is_left_out():
    others = library.cuda.targets.keys() - library.cuda.preloads.keys()
    assert all(name.startswith("jaxdnn_cudnn_") and "conv" not in name for name in others)
    assert all("initialize" in library.cuda.targets[name] for name in others)


RACE = """
#include <atomic>
#include <cstdio>
#include <future>
#include <thread>
#include <vector>
#include "common/once_per_key.h"

int main() {
  jaxdnn::OncePerKey<int> table;
  std::atomic<int> tries = 0;
  std::vector<std::future<int>> results;
  for (int card = 0; card < 8; ++card) {
    results.push_back(std::async(std::launch::async, [&] {
      try {
        return table.Get("one problem", [&] {
          const int number = ++tries;
          std::this_thread::sleep_for(std::chrono::milliseconds(50));
          if (number == 1) throw number;
          return number + table.Get("another problem", [] { return 40; });
        });
      } catch (int) {
        return 0;
      }
    }));
  }
  for (auto& result : results) std::printf("%d ", result.get());
}
"""


def test_one_thread_tunes_for_all_and_the_next_takes_over_from_a_failure(tmp_path):
    (tmp_path / "race.cc").write_text(RACE)
    sources = Path(__file__).parents[1] / "cc"
    build = ["g++", "-std=c++17", "-pthread", f"-I{sources}", "race.cc"]
    subprocess.run(build, cwd=tmp_path, check=True)
    results = subprocess.check_output(tmp_path / "a.out", timeout=60, text=True).split()
    assert sorted(results) == ["0"] + ["42"] * 7


def batch_norm(x, implementation=None):
    return jaxdnn.batch_norm(x, training=True, activation="silu", implementation=implementation)[0]


def launches(f, *args, **traits):
    """Whether each is cooperative, and the blocks of its clusters."""
    found, run = [], Target.__call__

    def record(target, site, launches, *rest, **options):
        found.extend((launch.cooperative, max(launch.cluster or [1])) for launch in launches)
        return run(target, site, launches, *rest, **options)

    with mock_gpu.installed(mock_gpu.h100(traits)), mock.patch.object(Target, "__call__", record):
        jaxdnn.explain(f, *args, platform="cuda")
    return set(found)


@cases("has_grid_barrier", [True, False])
def test_a_launch_is_cooperative_only_where_that_is_allowed(has_grid_barrier):
    step = with_gradients(partial(batch_norm, implementation="native"))
    x = jax.ShapeDtypeStruct((64, 56, 56, 64), "bfloat16")
    assert launches(step, x, has_grid_barrier=has_grid_barrier) == {(has_grid_barrier, 1)}


@cases("most", [1, 2, 8])
@pytest.mark.usefixtures("at_default_precision")
def test_a_cluster_is_no_larger_than_the_device_allows(most):
    def frozen(x, w, var):
        return jaxdnn.conv(x, w, padding=1) * jax.lax.rsqrt(var).astype(x.dtype)[None, None, None]

    shapes = (1, 7, 7, 512), (3, 3, 512, 512), (512,)
    args = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    ((_, blocks),) = launches(jaxdnn.accelerate(frozen), *args, cluster_blocks=most)
    assert min(most, 2) <= blocks <= most


def test_without_a_barrier_xla_takes_the_norms_that_few_blocks_would_run():
    def chosen(f, *shape):
        x = jax.ShapeDtypeStruct(shape, "bfloat16")
        with mock_gpu.installed(mock_gpu.h100(dict(has_grid_barrier=False))):
            return jaxdnn.explain(f, x, platform="cuda").rows[0]

    row = chosen(batch_norm, 64, 56, 56, 64)
    assert row.implementation == "xla" and "may not meet at a barrier" in row.reason
    assert chosen(partial(jaxdnn.group_norm, groups=32), 64, 32, 32, 256).implementation == "native"


@pytest.mark.slow
def test_without_a_barrier_a_norm_is_right():
    x, card = normal(6, 20, 21, 16) + 1, replace(device.CARDS["H100"], has_grid_barrier=False)
    with emulator.emulating(card):
        got = jax.jit(with_gradients(partial(batch_norm, implementation="native")))(x)
    plain = lambda x: jax.nn.silu(jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5))
    assert_close(got, in_float64(with_gradients(plain), x), 1e-4)


@cases(
    "driver, cause, cure",
    [(12020, "older than 550", "Update it"), (12080, "too new for a driver", "jax.cuda12.")],
)
def test_no_variant_is_compiled_that_the_driver_cannot_load(driver, cause, cure, monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: "13.0")
    with mock_gpu.installed(mock_gpu.h100(dict(driver=driver))):
        found = targets(grad(block), *inputs(), platform="cuda")
        assert "cudnn_conv" in found and not {"norm", "norm_grad"} & found
        with pytest.raises(RuntimeError, match=f"{cause}.*{cure}"):
            doctor._nvrtc()
