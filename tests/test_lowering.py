"""What each benchmark network lowers to for an H100, so that no fusion is lost unnoticed.

It needs no GPU, and so sees each convolution in its usual form. After a change that is meant,
`python test_lowering.py`, in this folder, writes the record again.
"""

import json
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxdnn
from jaxdnn._bench import steps
from jaxdnn._core import library
from support import cases

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_users_write")]

RECORD = Path(__file__).with_name("lowering.json")
CASES = {str(case): case for case in steps.GPU_CASES if case.dtype == "bfloat16"}


def calls(case):
    """How often each op runs, with what is fused into it, and on which implementation."""
    variables, apply = steps.network_of(case)
    images = jax.ShapeDtypeStruct(case.shape, case.dtype)
    forward = lambda params, x: jaxdnn.accelerate(apply)(variables | {"params": params}, x)[0]
    step = jax.grad(lambda *args: forward(*args).sum()) if case.training else forward
    on_an_h100 = dict(local_gpus=list, hopper_multiprocessors=lambda: 132)
    with mock.patch.multiple(library, **on_an_h100), jax.default_matmul_precision("default"):
        rows = jaxdnn.explain(step, variables["params"], images, platform="cuda").rows
    found = Counter(f"{'+'.join([row.op, *row.fused])} on {row.implementation}" for row in rows)
    return dict(sorted(found.items()))


@cases("name", CASES)
def test_it_lowers_as_recorded(name):
    assert calls(CASES[name]) == json.loads(RECORD.read_text())[name]


if __name__ == "__main__":
    RECORD.write_text(json.dumps({name: calls(c) for name, c in CASES.items()}, indent=1) + "\n")
