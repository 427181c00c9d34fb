import os
import tempfile
from importlib.metadata import version

# Test processes share the GPU, and must not touch the user's tuning cache.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The speed of XLA's own kernels is of no account here, and compiling them is most of a test's time.
_xla_flags = "--xla_gpu_autotune_level=0"
if version("jaxlib").startswith("0.10."):  # Later ones lack the plainer code generator.
    _xla_flags += " --xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"
os.environ.setdefault("XLA_FLAGS", _xla_flags)
_cache = tempfile.TemporaryDirectory(prefix="jaxdnn-tests-")
os.environ["JAXDNN_CACHE_DIR"] = _cache.name

import jax  # noqa: E402
import pytest  # noqa: E402

pytest.register_assert_rewrite("accelerated", "blocks", "reference", "support")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def as_users_write():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def at_default_precision():
    with jax.default_matmul_precision("default"):
        yield


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--every-sample", action="store_true", help="of PyTorch's, not a seeded few")


def pytest_collection_modifyitems(config, items):
    if jax.default_backend() == "gpu":
        return
    if config.getoption("--require-gpu"):
        raise pytest.UsageError("JAX sees no GPU")
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="JAX sees no NVIDIA GPU"))


def pytest_unconfigure():
    _cache.cleanup()
