from functools import partial

import jax
import numpy as np

import jaxdnn
from reference import F, check
from support import (
    DTYPES,
    assert_close,
    cases,
    each_implementation,
    normal,
    targets,
    wide,
    with_gradients,
)

each = each_implementation("layer_norm")


def check_norm(implementation, shape, dtype="float32", axes=(-1,), activation=None):
    options = dict(axis=axes, activation=activation, implementation=implementation)
    ours = lambda x, s, b, r: jaxdnn.layer_norm(x, s, b, residual=r, **options)
    last, features = tuple(range(-len(axes), 0)), [shape[a] for a in axes]
    theirs = lambda x, s, b, r: (
        F.layer_norm(x.movedim(axes, last), features, s, b).movedim(last, axes) + r
    )
    small = [normal(*features, dtype=wide(dtype), seed=seed) for seed in (1, 2)]
    x, r = (normal(*shape, dtype=dtype, seed=seed) for seed in (0, 3))
    check(ours, theirs, x, *small, r, activation=activation)


@each
@cases("dtype", DTYPES)
@cases("activation", [None, "gelu"])
def test_types(implementation, dtype, activation):
    check_norm(implementation, (3, 50, 96), dtype, activation=activation)


@each
@cases("shape", [(300, 3), (9, 35), (700, 768), (3, 5001), (2, 140_000)], ids=str)
def test_widths(implementation, shape):
    check_norm(implementation, shape, activation="relu")


@each
@cases("axes", [(1,), (1, 2), (0, 2)], ids=str)
def test_axes(implementation, axes):
    check_norm(implementation, (4, 6, 5), axes=axes)


@each
def test_large_means_and_constants(implementation):
    x = np.float32([np.tile([10000, 10000.5, 10001, 10001.5], 75), np.full(300, 1e15)])
    y = jaxdnn.layer_norm(x, eps=1e-5, implementation=implementation)
    assert_close(y[0], (x[0] - 10000.75) / (0.3125 + 1e-5) ** 0.5, 1e-3)
    assert not y[1].any()


@each
@cases(
    "shape, axes, dtype, activation",
    [
        *(((3, 50, 96), (-1,), dtype, None) for dtype in DTYPES),
        ((9, 35), (-1,), "float32", "silu"),
        ((3, 5001), (-1,), "float32", "mish"),
        ((5, 4096), (-1,), "bfloat16", "silu"),
        ((4, 6, 5), (0, 2), "float32", "relu"),
    ],
    ids=str,
)
def test_rms_norm(implementation, shape, axes, dtype, activation):
    options = dict(axis=axes, activation=activation, implementation=implementation)
    ours = lambda x, s, b, r: jaxdnn.rms_norm(x, s, b, residual=r, eps=0.1, **options)
    last, features = tuple(range(-len(axes), 0)), [shape[a] for a in axes]
    theirs = lambda x, s, b, r: (
        (F.rms_norm(x.movedim(axes, last), features, s, 0.1) + b).movedim(last, axes) + r
    )
    small = [normal(*features, dtype=wide(dtype), seed=seed) for seed in (1, 2)]
    x, r = (normal(*shape, dtype=dtype, seed=seed) for seed in (0, 3))
    check(ours, theirs, (x + 1).astype(x.dtype), *small, r, activation=activation)


def test_rms_norm_under_transforms():
    def derivatives(norm, x, scales):
        f = lambda x: jax.vmap(norm, (None, 0))(x, scales)
        penalty = lambda x: (with_gradients(f)(x)[1][0] ** 2).sum()
        return jax.jvp(f, [x], [x[::-1]]), jax.grad(penalty)(x)

    plain = lambda x, s: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * s[None]
    args = (normal(5, 40) + 1) * 1e-3, normal(3, 40)
    got, want = (jax.jit(partial(derivatives, f))(*args) for f in (jaxdnn.rms_norm, plain))
    assert_close(got, want, 1e-4)


@cases("platform", ["cpu", "cuda"])
def test_rms_norm_of_long_rows_has_a_kernel(platform):
    step = with_gradients(jaxdnn.rms_norm)
    assert targets(step, normal(8, 640), platform=platform) == {"layer_norm", "layer_norm_grad"}


@each_implementation("local_response_norm")
@cases("dtype", DTYPES)
@cases("axis", [1, -1])
def test_local_response_norm(implementation, dtype, axis):
    options = dict(alpha=0.3, beta=0.6, k=2.0)
    ours = lambda x: jaxdnn.local_response_norm(
        x, 5, axis=axis, **options, implementation=implementation
    )
    theirs = lambda x: F.local_response_norm(x.movedim(axis, 1), 5, **options).movedim(1, axis)
    check(ours, theirs, normal(2, 9, 4, 7, dtype=dtype, scale=2))


def test_local_response_norm_of_even_size():
    ours = lambda x: jaxdnn.local_response_norm(x, 4, alpha=0.5, axis=1)
    check(ours, lambda x: F.local_response_norm(x, 4, alpha=0.5), normal(2, 9, 4))
