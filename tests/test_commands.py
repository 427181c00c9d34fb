"""`python -m jaxdnn doctor` and `python -m jaxdnn bench`."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import jax
import pytest

import jaxdnn
from jaxdnn import __main__ as command
from jaxdnn._bench import command as bench
from jaxdnn._bench import sweep
from jaxdnn._core import device
from jaxdnn._nvrtc.launch import Target
from jaxdnn._tools import doctor, kernel_checks
from support import cases, python, targets

ROOT = Path(__file__).parent.parent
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
        ("echo 'NVIDIA A100, 550.54'", 'does not see the NVIDIA A100.*"jax.cuda12."'),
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
    monkeypatch.setattr(kernel_checks, "FAMILIES", {})
    assert doctor.main() == 1
    assert re.search(f"FAILED  GPUs: .*{advice}", capsys.readouterr().out)


def test_the_doctor_sees_a_wrong_number(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "conv", lambda *a, **options: jaxdnn.conv(*a, **options) * 1.001)
    assert doctor.main() == 1 and "a convolution is wrong" in capsys.readouterr().out


def test_the_doctor_names_a_family_of_kernels_that_is_wrong(monkeypatch, capsys):
    def softmax(x, implementation):
        return jaxdnn.softmax(x) * (1.17 if implementation == "native" else 1)

    wrong = kernel_checks.FAMILIES["softmax"]._replace(call=softmax)
    monkeypatch.setattr(kernel_checks, "FAMILIES", {"softmax": wrong})
    assert doctor.main() == 1 and "give wrong results: softmax" in capsys.readouterr().out


@device.imagining(device.CARDS["H100"])
def test_the_doctor_reaches_every_family_of_kernels():
    reached, family_of = set(), lambda target: re.sub("^jaxdnn_|_(grad|dx|dw)$", "", target)
    for family in kernel_checks.FAMILIES.values():
        arrays = [jax.ShapeDtypeStruct(shape, family.dtype) for shape in family.shapes]
        for name in family.implementations:
            reached |= targets(
                partial(kernel_checks.results, family, name), *arrays, platform="cuda"
            )
    listed = re.findall(r'"(jaxdnn_\w+)"\);\n', (ROOT / "cc/cuda/runtime/module.cc").read_text())
    listed += Target.names
    assert len(listed) > 40 and set(map(family_of, listed)) <= set(map(family_of, reached))


def test_bench_takes_kept_times_only_from_the_same_device(tmp_path):
    kept = ROOT / "docs/sweep-h100.json"
    stored, names = json.loads(kept.read_text()), [str(case) for case in sweep.across_fields()]
    assert [row["case"] for row in stored["results"]] == names and len(set(names)) == 200
    times = bench._kept_times(kept, stored["device"], names)
    assert all({"xla", "eager"} <= times[name].keys() for name in names)
    for path, card, name, message in [
        (kept, "another card", names[0], "and this is another card"),
        (kept, stored["device"], "absent", "no times for 'absent'"),
        (tmp_path / "absent", "", "", "not a file that --json wrote"),
    ]:
        with pytest.raises(SystemExit, match=message):
            bench._kept_times(path, card, [name])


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

    options = "--filter", "softmax 65", "--against", "out.json", "--json", "again.json"
    python("-m", "jaxdnn", "bench", *options, cwd=tmp_path)
    (again,) = json.loads((tmp_path / "again.json").read_text())["results"]
    assert again["seconds"]["xla"] == seconds["xla"] and not again["details"]["difference"]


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
