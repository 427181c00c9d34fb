"""`python -m jaxdnn doctor` and `python -m jaxdnn bench`."""

import json
import re
import sys

import jax
import pytest

import jaxdnn
from jaxdnn import __main__ as command
from jaxdnn._tools import doctor
from support import cases, python

ON_GPU = jax.default_backend() == "gpu"


def test_the_doctor_finds_a_sound_install():
    output = python("-m", "jaxdnn", "doctor").stdout
    assert jaxdnn.__version__ in output and "ok      native on the CPU" in output
    assert bool(re.search(r"ok +cuDNN: 9\.\d+\.\d+, loaded from /", output)) == ON_GPU
    assert ("ok      cudnn on GPU 0" in output) == ON_GPU


@cases(
    "script, advice",
    [
        ("echo 'NVIDIA A100, 535.1.2'", "driver is 535.1.2, too old"),
        ("echo 'NVIDIA A100, 580.1'", 'does not see the NVIDIA A100.*"jax.cuda13."'),
        ("echo 'Driver/library version mismatch'; exit 18", "version mismatch.*reboot"),
    ],
)
def test_the_doctor_explains_a_gpu_that_jax_cannot_use(
    script, advice, tmp_path, monkeypatch, capsys
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(doctor.library, "local_gpus", list)
    assert doctor.main() == 1
    assert re.search(f"FAILED  GPUs: .*{advice}", capsys.readouterr().out)


def test_the_doctor_sees_a_wrong_number(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "conv", lambda *a, **options: jaxdnn.conv(*a, **options) * 1.001)
    assert doctor.main() == 1 and "a convolution is wrong" in capsys.readouterr().out


def test_bench_prints_writes_and_draws(tmp_path):
    options = "--filter", "bn_relu 14|softmax 65", "--json", "out.json", "--chart", "out.png"
    done = python("-m", "jaxdnn", "bench", *options, cwd=tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [r["case"] for r in results] == ["bn_relu 14x14x256", "softmax 65536x1000"]
    for result in results:
        seconds = result["seconds"]
        assert result["speedups"]["xla"] == seconds["xla"] / seconds["jaxdnn"]
        assert seconds["eager"] > 0 and max(result["details"]["difference"].values()) < 0.05
    assert "Against xla" in done.stdout and "2/2" in done.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the GPU's cases take minutes to compile")
def test_bench_times_a_whole_network(tmp_path):
    options = "--filter", "mobilenet", "--json", tmp_path / "out.json"
    python("-m", "jaxdnn", "bench", "inference", *options)
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["speedups"]["xla"] > 0 and 0 < result["details"]["error"]["jaxdnn"] < 1e-4


@cases(
    "args, message",
    [
        ("fast", "no suite 'fast'"),
        ("--filter nothing", "no case matches 'nothing'"),
        ("--filter (", "no regular expression"),
        ("--jobs 0", "1 or more"),
        ("--json absent/out.json", "cannot be written"),
        ("--chart out.doc", "must end in"),
    ],
)
def test_bench_refuses_before_it_runs(args, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["jaxdnn", "bench", *args.split()])
    with pytest.raises(SystemExit, match=message):
        command._main()
