"""Tensors of more than 2^31 elements, which need 60 GB on the GPU.

Each is a small batch, repeated. So every repeat of a result is the small batch's result, which
other tests compare with PyTorch, and a parameter's gradient is a multiple of the small one.
"""

import jax
import jax.numpy as jnp
import pytest

import every_kernel
from support import cases

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]
CALLS = every_kernel.calls("native", "bfloat16")
# Its native kernel is not for this size.
CALLS["small layer"] = every_kernel.calls(None, "bfloat16")["small layer"]
del CALLS["first layer"]  # Its result is 21 times its input.
del CALLS["weight casts"]  # It has no batch, and leaves so large a weight to XLA.


@jax.jit
def worst_repeat(large, small):
    """The largest relative error of any one repeat."""
    small = small.astype("float32").reshape(1, -1)
    errors = jnp.linalg.norm(large.reshape(-1, small.size).astype("float32") - small, axis=1)
    return errors.max() / jnp.linalg.norm(small)


@cases("name", CALLS)
def test_right_to_the_last_element(name):
    f, args = CALLS[name]
    x = jax.tree.leaves(args)[0]
    repeats = 2**31 // x.size + 99
    tile = lambda a: jnp.tile(a, (repeats, *[1] * (a.ndim - 1))) if len(a) == len(x) else a
    results = jax.tree.leaves(f(*jax.tree.map(tile, args)))
    for large, small in zip(results, jax.tree.leaves(f(*args)), strict=True):
        want = small if large.size > small.size else small.astype("float32") * repeats
        assert worst_repeat(large, want) < 0.05
