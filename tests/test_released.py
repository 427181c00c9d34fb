"""What commit 6052826 offered, and what users stored with it."""

import importlib
import inspect
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdnn.linen
from jaxdnn import optim
from support import assert_close, cases

RELEASED = Path(__file__).parent / "released"
SIGNATURES = json.loads((RELEASED / "signatures.json").read_text())


@cases("path", SIGNATURES)
def test_old_calls_still_fit(path):
    module, name = path.rsplit(".", 1)
    public, old = getattr(importlib.import_module(module), name), SIGNATURES[path]
    if old is None:  # It has no signature, and need only exist.
        return
    now = inspect.signature(public).parameters
    for name, kind, default in old:
        assert now[name].kind.name == kind and default in (None, repr(now[name].default)), name
    positional = [name for name, kind, _ in old if kind == "POSITIONAL_OR_KEYWORD"]
    assert list(now)[: len(positional)] == positional


@pytest.fixture
def stored():
    """A pickle names the private modules of its classes."""
    return pickle.loads((RELEASED / "6052826.pickle").read_bytes())


def test_pickled_state_opens(stored):
    p = np.arange(4, dtype="float32")
    assert optim.adam_update(p, p, stored["adam"], learning_rate=0.1)[1].count == 2
    state = optim.sgd_update(p, p, stored["sgd"], learning_rate=0.1, momentum=0.9)[1]
    assert_close(state.trace, 1.9 * p, 1e-6)
    assert isinstance(stored["stats"], jaxdnn.RunningStats) and stored["layer"] is jaxdnn.linen.Conv


def test_an_exported_program_opens(stored):
    program = jax.export.deserialize(bytearray((RELEASED / "6052826.exported").read_bytes()))
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_allclose(program.call(stored["x"], stored["w"]), stored["y"], atol=1e-5)
