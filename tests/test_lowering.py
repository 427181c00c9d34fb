"""What each benchmark network lowers to for an H100, so that no fusion is lost unnoticed.

It needs no GPU, and so sees each convolution in its usual form. After a change that is meant,
`python test_lowering.py`, in this folder, writes the record again.
"""

import functools
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import jaxdnn
from jaxdnn._bench import steps
from support import cases

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_users_write")]

RECORD = Path(__file__).with_name("lowering.json")
CASES = {
    str(case): case
    for case in steps.GPU_CASES
    if case.dtype == "bfloat16" and (case.training or case.network == "resnet50")
}


@functools.cache
def step_of(case, dtype=None):
    variables, apply = steps.network_of(case)
    images = jax.ShapeDtypeStruct(case.shape, case.dtype)
    fast = jaxdnn.accelerate(apply, dtype=dtype)
    forward = lambda params, x: fast(variables | {"params": params}, x)[0]
    step = jax.grad(lambda *args: forward(*args).sum()) if case.training else forward
    return jax.jit(step), jax.eval_shape(lambda: variables["params"]), images


def rows_for(case, card, dtype=None):
    with jax.default_matmul_precision("default"):
        return jaxdnn.explain(*step_of(case, dtype), platform=card).rows


def calls(case):
    """How often each op runs, with what is fused into it, and on which implementation."""
    rows = rows_for(case, "H100")
    found = Counter(f"{'+'.join([row.op, *row.fused])} on {row.implementation}" for row in rows)
    return dict(sorted(found.items()))


@cases("name", CASES)
def test_it_lowers_as_recorded(name):
    assert calls(CASES[name]) == json.loads(RECORD.read_text())[name]


@pytest.mark.exhaustive
@cases("name", CASES)
def test_float32_under_a_dtype_runs_its_twins_norms_and_pools_and_nothing_wider(name):
    rows = rows_for(replace(CASES[name], dtype="float32"), "H100", "bfloat16")
    assert not [row for row in rows if row.shapes.startswith("f32") and row.implementation != "xla"]

    def kernels(rows):
        """A convolution's epilogue may be left to XLA, where float32 arithmetic follows it."""
        ours = (row for row in rows if row.implementation != "xla" and row.op != "epilogue_grad")
        fused = lambda row: len(row.fused) if "norm" in row.op else "prologue" in row.fused
        return Counter((row.op, fused(row)) for row in ours)

    assert kernels(rows) == kernels(rows_for(CASES[name], "H100"))


if __name__ == "__main__":
    RECORD.write_text(json.dumps({name: calls(c) for name, c in CASES.items()}, indent=1) + "\n")
