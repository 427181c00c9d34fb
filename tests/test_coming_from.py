"""Runs each row of docs/coming_from.md."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxdnn
from support import assert_close, cases, normal, targets

PAGE = (Path(__file__).parents[1] / "docs/coming_from.md").read_text()
ROWS = re.findall(r"^\| ([^|]+) \|[^|]+\| `([^`]+)`[^|]*\| `([^`]+)` \|$", PAGE, re.MULTILINE)
IMAGE = (2, 4, 6, 8)
SHAPES = dict(x=IMAGE, y=IMAGE, z=IMAGE, m=(6, 8), c=(8,), g=(8,), r=(6,), w=(1, 1, 8, 8))
ARRAYS = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(SHAPES.items())}
NAMES = dict(jax=jax, jnp=jnp, np=np, jaxdnn=jaxdnn, T=jaxdnn.tensor, optim=jaxdnn.optim, t=1)


def test_every_row_is_found():
    assert len(ROWS) == len(re.findall(r"^\| (?!operation)", PAGE, re.MULTILINE)) > 40


@cases("ours, theirs", [row[1:] for row in ROWS], ids=[row[0] for row in ROWS])
def test_row(ours, theirs):
    f = lambda arrays: eval(ours, NAMES | arrays)
    with jaxdnn.config(implementation="native"):
        assert targets(partial(f), ARRAYS, platform="cuda")
        got = jax.jit(f)(ARRAYS)
    assert_close(got, eval(theirs, NAMES | {name: np.float64(a) for name, a in ARRAYS.items()}))


def test_the_device_example():
    names = dict(NAMES)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert names["y"].devices() == {jax.devices()[-1]}
