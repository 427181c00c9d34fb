"""Which `nvcc` a build takes, and what it downloads. The tools are stand-ins."""

import runpy
from pathlib import Path

import pytest

from support import cases

toolkit = runpy.run_path(str(Path(__file__).parents[1] / "build_support/toolkit.py"))


def program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_tools(release, gpu=False, mode="AUTO"):
        monkeypatch.setattr("sys.platform", "linux")
        monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setenv("JAXDNN_CUDA", mode)
        for name in ("CUDACXX", "CUDNN_INCLUDE_DIR"):
            monkeypatch.delenv(name, raising=False)
        if gpu:
            program(tmp_path / "bin/nvidia-smi", "GPU 0: NVIDIA H100")
        own = release and program(tmp_path / "bin/nvcc", f"Cuda compilation tools, {release}, V")
        return own, program(tmp_path / "site/nvidia/cu13/bin/nvcc", "")

    return with_tools


def downloads():
    return [requirement.partition("-")[0] for requirement in toolkit["requirements"]()]


@cases("release", ["release 12.8", "release 12.10", "release 13.0"])
def test_a_toolkit_that_is_new_enough_is_taken(machine, release):
    own, _ = machine(release, gpu=True)
    assert toolkit["find_nvcc"]() == own and downloads() == ["nvidia"]


UNUSABLE = [(None, "not found"), ("release 12.6", "12.8 or newer"), ("junk", "names no release")]


@cases("release, reason", UNUSABLE)
@cases("gpu, mode", [(True, "AUTO"), (False, "on")])
def test_any_other_gives_way_to_the_wheels(machine, capsys, release, reason, gpu, mode):
    _, of_wheels = machine(release, gpu, mode)
    assert toolkit["find_nvcc"]() == of_wheels and downloads() == ["cuda", "nvidia"]
    assert reason in capsys.readouterr().err


@cases("release, reason", UNUSABLE)
def test_without_a_gpu_nothing_is_downloaded(machine, release, reason):
    machine(release)
    assert downloads() == []
    with pytest.raises(LookupError, match=reason):
        toolkit["find_nvcc"]()


def test_a_build_for_the_cpu_downloads_nothing(machine):
    machine("release 13.0", gpu=True, mode="OFF")
    assert downloads() == []
