"""Kernels that are compiled at run time, and their cache. NVRTC needs no GPU."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import pytest

import every_kernel
import jaxdnn
import mock_gpu
from jaxdnn._core import device
from jaxdnn._nvrtc import compiler, disk_cache, variants
from jaxdnn._tools import doctor
from layers import block, grad, inputs, plain_block
from support import assert_close, cases, normal, python, targets
from test_lowering import CASES, rows_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")

CARDS = ["A100", "H100", "B200"]
ELF = b"\x7fELF"


@contextmanager
def collected():
    """The variants of what is lowered inside."""
    found, text = set(), variants.text

    def record(*args):
        found.add(variant := text(*args))
        return variant

    with mock.patch.object(variants, "text", record):
        yield found


def assert_all_compile(found, card):
    started = [variants.start(variant, device.CARDS[card].capability) for variant in found]
    assert started and all(future.result().startswith(ELF) for future in started)


@pytest.mark.slow
@pytest.mark.usefixtures("as_users_write")
def test_the_benchmark_networks_variants_compile_for_each_card():
    for card in CARDS:
        with collected() as found:
            for case in CASES.values():
                rows_for(case, card)
        assert_all_compile(found, card)


@pytest.mark.slow
@cases(
    "card, dtype, channels",
    [("A100", "bfloat16", 32), ("H100", "float32", 5), ("B200", "float16", 13)],
)
def test_every_kernel_compiles(card, dtype, channels):
    with collected() as found, device.imagining(device.CARDS[card]):
        every_kernel.custom_calls("gpu", ("native", dtype, channels))
    assert_all_compile(found, card)


def test_a_fresh_process_compiles_in_many_threads_at_once():
    code = """
from concurrent.futures import ThreadPoolExecutor
from jaxdnn._nvrtc.compiler import compile_cubin, version
build = lambda n: (version(), compile_cubin(f"__global__ void Kernel{n}() {{}}", {}, 90))
print(len(set(ThreadPoolExecutor(16).map(build, range(16)))))
"""
    for _ in range(3):  # A race is not lost every time.
        assert python("-c", code).stdout == "16\n"


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Gets one real variant's cubin as a fresh process would, and counts the compiles."""
    monkeypatch.setenv("JAXDNN_CACHE_DIR", str(tmp_path / "cache"))
    with collected() as found:
        jaxdnn.explain(partial(jaxdnn.tanh, implementation="native"), normal(8), platform="H100")
    compiles = mock.Mock(wraps=compiler.compile_cubin)
    monkeypatch.setattr(compiler, "compile_cubin", compiles)

    def build(capability=90):
        assert variants._load_or_compile(*found, capability).startswith(ELF)
        return compiles.call_count

    return build


def test_a_variant_is_compiled_once_for_each_kind_of_card(build):
    assert [build(), build(), build(80), build(80)] == [1, 1, 2, 2]
    assert disk_cache.folder().name == "kernels-1"


@cases("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"?!" + b[101:]])
def test_a_damaged_file_costs_one_compile(build, damage):
    build()
    (path,) = disk_cache.folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [build(), build()] == [2, 2]


def test_a_cache_that_cannot_be_written_costs_a_compile(build, tmp_path):
    (tmp_path / "cache").write_text("A file is in the folder's place.")
    assert [build(), build()] == [1, 2]


def test_the_least_recently_used_files_make_room(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3500)
    for age, name in enumerate("abc"):
        disk_cache.store(name, bytes(1000))
        os.utime(disk_cache.folder() / name, (age, age))
    assert disk_cache.load("a") == bytes(1000)
    disk_cache.store("d", bytes(1000))
    assert sorted(path.name for path in disk_cache.folder().iterdir()) == ["a", "c", "d"]


def test_writers_of_one_file_leave_it_whole(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXDNN_CACHE_DIR", str(tmp_path))
    cubins = [bytes([n]) * 2**20 for n in range(8)]

    def store_and_load(cubin):
        disk_cache.store("shared", cubin)
        return disk_cache.load("shared")

    with ThreadPoolExecutor(8) as pool:
        assert all(cubin in cubins for cubin in pool.map(store_and_load, cubins * 4))
    assert len(list(disk_cache.folder().iterdir())) == 1


@pytest.fixture
def without_nvrtc(monkeypatch):
    monkeypatch.setattr(compiler, "_toolkit", mock.Mock(side_effect=compiler.Missing("no NVRTC")))
    compiler.refusal.cache_clear()
    jax.clear_caches()
    yield
    compiler.refusal.cache_clear()
    jax.clear_caches()


def test_without_nvrtc_the_others_take_over_and_the_doctor_says_so(without_nvrtc):
    with mock_gpu.installed(mock_gpu.h100()):
        found = targets(grad(block), *inputs(), platform="cuda")
        assert "cudnn_conv" in found and not {"norm", "norm_grad"} & found
        assert "no NVRTC" in jaxdnn.explain(block, *inputs(), platform="cuda").rows[1].reason
        with pytest.raises(jaxdnn.Unsupported, match="no NVRTC"):
            targets(lambda *a: block(*a, "native"), *inputs(), platform="cuda")
        with pytest.raises(RuntimeError, match=r"no NVRTC.*cuDNN and XLA run in their place"):
            doctor._nvrtc()


@pytest.mark.gpu
def test_without_nvrtc_the_answer_is_right(without_nvrtc):
    assert_close(jax.jit(grad(block))(*inputs()), grad(plain_block)(*inputs()), 1e-4)
