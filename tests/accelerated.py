"""Checks that `accelerate` keeps a function's meaning, and counts what it recognised."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import jaxdnn
from jaxdnn._accelerate.graph.nodes import equations


def jitter(tree):
    """Moves variables off their initial zeros and ones, which would hide a missing term."""
    rng = np.random.default_rng(1)
    floats = lambda a: jnp.issubdtype(a.dtype, jnp.floating)
    move = lambda a: a + rng.uniform(0, 0.1, a.shape).astype(a.dtype) if floats(a) else a
    return jax.tree.map(move, tree)


def recognised(fn, *args, **options):
    """Such as {"conv": 1, "batch_norm+residual+relu": 1}. A norm's own bias is left out."""

    def name(row):
        return "+".join([row.op, *(f for f in row.fused if f != "bias" or "norm" not in row.op)])

    rows = jaxdnn.explain(fn, *args, **options).rows
    assert not [row for row in rows if "a rule failed" in row.reason]
    return Counter(name(row) for row in rows if not row.reason.startswith("left"))


def product_types(fn, *args):
    """Those of the tensors that convolutions and matrix products multiply."""
    products = ("conv_general_dilated", "dot_general", "jaxdnn_conv", "jaxdnn_dense")
    eqns = (
        e for e in equations(jax.make_jaxpr(fn)(*args)) if e.primitive.name.startswith(products)
    )
    names = lambda eqn: eqn.params["call"].operands if "call" in eqn.params else "xw"
    factors = (v for e in eqns for name, v in zip(names(e), e.invars) if name[0] in "xwy")
    return {v.aval.dtype.name for v in factors if v.aval.ndim > 1}


def results(fn, args, jit=jax.jit):
    """The outputs, and the gradients of a loss in which all count, running statistics too."""

    def loss(*args):
        out = fn(*args)
        return sum(jnp.sin(jnp.float32(v)).sum() for v in jax.tree.leaves(out)), out

    step = jax.grad(loss, range(len(args)), has_aux=True, allow_int=True)
    grads, out = jit(step)(*args)
    return [v for v in jax.tree.leaves((out, grads)) if v.dtype != jax.dtypes.float0]


def assert_alike(got, want, tolerance=2e-4):
    """Some gradients are zero but for rounding, so each is also measured against the largest."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert [(a.shape, a.dtype) for a in got] == [(b.shape, b.dtype) for b in want]
    got, want = ([np.asarray(a, "float64") for a in side] for side in (got, want))
    floor = 0.02 * max(map(np.linalg.norm, want))
    for i, (a, b) in enumerate(zip(got, want)):
        assert np.linalg.norm(a - b) <= tolerance * (np.linalg.norm(b) + floor), f"leaf {i}"


def check(fn, args, expected=None, wrap=lambda f: f, tolerance=2e-4, jit=jax.jit):
    fast = wrap(jaxdnn.accelerate(fn))
    if expected is not None:
        assert recognised(fast, *args) == expected
    assert_alike(results(fast, args, jit), results(wrap(fn), args, jit), tolerance)
