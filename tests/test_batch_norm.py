from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdnn
from reference import ACTIVATIONS, F, check, tensor
from support import DTYPES, assert_close, cases, each_implementation, normal, wide, with_gradients

each = each_implementation("batch_norm")
each_but_cudnn = each_implementation("batch_norm", without=["cudnn"])


def normalised(x, axes, mean=None, var=None):
    """In float64, over all axes but `axes`."""
    others = [a for a in range(x.ndim) if a not in [a % x.ndim for a in axes]]
    spread = lambda v: v.reshape([1 if a in others else n for a, n in enumerate(x.shape)])
    mean = x.mean(others) if mean is None else mean
    var = x.var(others, correction=0) if var is None else var
    return (x - spread(mean)) / (spread(var) + 1e-5).sqrt(), spread


def check_norm(implementation, shape, dtype="float32", axes=(-1,), training=True, **options):
    activation, with_residual = options.get("activation"), options.pop("residual", False)
    features = [shape[a] for a in axes]
    small = lambda seed: normal(*features, dtype=wide(dtype), seed=seed)
    stats = [] if training else [small(3), small(4) ** 2 + 0.5]
    residual = [normal(*shape, dtype=dtype, seed=5)] * with_residual

    def ours(x, scale, bias, *rest):
        return jaxdnn.batch_norm(
            *(x, scale, bias, rest[:2] if stats else None),
            residual=rest[-1] if residual else None,
            **dict(options, axis=axes, training=training, implementation=implementation),
        )[0]

    def theirs(x, scale, bias, *rest):
        n, spread = normalised(x, axes, *rest[: len(stats)])
        return n * spread(scale) + spread(bias) + (rest[-1] if residual else 0)

    x = (normal(*shape, dtype="float64") * 2 + 1).astype(jnp.dtype(dtype))
    y = check(ours, theirs, x, small(1), small(2), *stats, *residual, activation=activation)
    assert y.dtype == dtype


@each
@cases("dtype", DTYPES)
@cases("training", [True, False])
@cases("fused", [{}, dict(activation="relu"), dict(activation="relu", residual=True)], ids=str)
def test_types(implementation, dtype, training, fused):
    refused = pytest.raises(jaxdnn.Unsupported, match="no batch norm in float64")
    with refused if (implementation, dtype) == ("cudnn", "float64") else nullcontext():
        check_norm(implementation, (5, 7, 9, 64), dtype, training=training, **fused)


@each_but_cudnn
@cases("activation", ACTIVATIONS, ids=str)
@cases("residual", [False, True])
def test_activations(implementation, activation, residual):
    check_norm(implementation, (6, 11, 24), activation=activation, residual=residual)


@each_but_cudnn
@cases("dtype", ["float32", "bfloat16"])
@cases(
    "shape",
    [(9, 5, 1), (4, 6, 6, 3), (7, 3, 35), (70_000, 8), (3, 2, 4, 5, 144), (9, 4104), (8, 700, 96)],
    ids=str,
)
def test_shapes(implementation, dtype, shape):
    check_norm(implementation, shape, dtype, activation="relu", residual=True)


@each
@cases("axes", [(1,), (1, 2, 3), (0,), (0, 2)], ids=str)
@cases("training", [True, False])
def test_feature_axes(implementation, axes, training):
    check_norm(implementation, (8, 16, 4, 5), axes=axes, training=training, residual=True)


@each
def test_running_statistics_are_pytorchs(implementation):
    x, mean, var = normal(4, 8, 5, 5) + 2, normal(8, seed=1), normal(8, seed=2) ** 2
    want = tensor(mean), tensor(var)
    y = F.batch_norm(tensor(x), *want, training=True, momentum=0.25)
    options = dict(training=True, axis=1, implementation=implementation)
    step = jax.jit(
        lambda rate: jaxdnn.batch_norm(x, stats=[mean, var], update_rate=rate, **options)
    )
    got, stats = step(0.25)
    assert type(stats) is list
    assert_close((got, stats), (y, list(want)))
    own = jaxdnn.batch_norm(x, unbiased=False, **options)[1]
    assert_close(own, jaxdnn.RunningStats(x.mean((0, 2, 3)), x.var((0, 2, 3))))


def test_statistics_are_wide_and_pass_no_gradient():
    x = normal(6, 8, dtype="bfloat16")
    old = jaxdnn.RunningStats(*normal(2, 8, dtype="bfloat16") ** 2)
    for training in (True, False):
        stats = jaxdnn.batch_norm(x, stats=old, training=training)[1]
        assert (
            type(stats) is jaxdnn.RunningStats and stats.mean.dtype == stats.var.dtype == "float32"
        )
    assert_close(stats, old, 0)
    total = lambda x, old: sum(jaxdnn.batch_norm(x, stats=old, training=True)[1]).sum()
    assert not any(g.any() for g in jax.tree.leaves(jax.grad(total, (0, 1))(x, old)))


@each_but_cudnn
def test_a_mean_that_dwarfs_the_spread(implementation):
    x = np.float32([10000, 10000.5, 10001, 10001.5])[:, None]
    options = dict(training=True, unbiased=False, implementation=implementation)
    assert jaxdnn.batch_norm(x, **options)[1].var[0] == 0.3125
    x = normal(16, 50, 50, 8) + np.float32(10000)
    x[0, 0, 0] = 0  # The first element is no guide to the rest.
    assert_close(jaxdnn.batch_norm(x, **options)[1].var, x.astype("float64").var((0, 1, 2)), 1e-4)


@each_but_cudnn
@cases("shape", [(7, 4), (3, 37, 41, 4)], ids=str)
def test_a_constant_channel_gives_the_bias(implementation, shape):
    x, bias = np.full(shape, [1e15, -3.3, 7e30, 0], "float32"), normal(4)
    y, stats = jaxdnn.batch_norm(x, None, bias, training=True, implementation=implementation)
    assert (y == bias.reshape([1] * (x.ndim - 1) + [4])).all() and not stats.var.any()


@each_but_cudnn
@cases("dtype", ["bfloat16", "float16"])
def test_millions_of_half_precision_values_keep_float32_accuracy(implementation, dtype):
    x = (normal(8, 512, 512, 8) + 3).astype(jnp.dtype(dtype))
    stats = jaxdnn.batch_norm(x, training=True, unbiased=False, implementation=implementation)[1]
    exact = x.astype("float64")
    assert_close(stats, (exact.mean((0, 1, 2)), exact.var((0, 1, 2))))


@each
def test_an_empty_batch_leaves_the_statistics(implementation):
    old = normal(8), normal(8) ** 2
    options = dict(stats=old, training=True, implementation=implementation)
    f = lambda x, scale: jaxdnn.batch_norm(x, scale, **options)
    y, stats = f(normal(0, 3, 8), normal(8))
    assert y.shape == (0, 3, 8)
    assert_close(stats, old, 0)
    assert not jax.grad(lambda s: f(normal(0, 3, 8), s)[0].sum())(normal(8)).any()


@each
def test_nan_stays_in_its_channel(implementation):
    x = normal(4, 5, 32)
    x[1, 2, 3] = np.nan
    options = dict(training=True, activation="relu", implementation=implementation)
    y = jaxdnn.batch_norm(x, **options)[0]
    assert np.isnan(y[..., 3]).all() and np.isnan(y).sum() == 20


@each
def test_the_residual_may_be_x_itself(implementation):
    options = dict(training=True, activation="relu", implementation=implementation)
    ours = lambda x: jaxdnn.batch_norm(x, residual=x, **options)[0]
    check(ours, lambda x: normalised(x, [-1])[0] + x, normal(4, 9, 32), activation="relu")


def test_where_counts_only_true_elements():
    x, where = normal(6, 5, 8), normal(6, 5, 1, seed=1) > 0
    picked = lambda x: x[where[..., 0]]
    ours = lambda x: jaxdnn.batch_norm(x, training=True, where=where)
    theirs = lambda x: normalised(x, [-1], picked(x).mean(0), picked(x).var(0, correction=0))[0]
    check(lambda x: ours(x)[0], theirs, x)
    x[~where[..., 0]] = np.nan
    assert_close(ours(x)[1], (picked(x).mean(0), picked(x).var(0, ddof=1)))


@each_but_cudnn
def test_results_repeat_bit_for_bit(implementation):
    options = dict(training=True, activation="silu", implementation=implementation)
    step = jax.jit(with_gradients(lambda x, s: jaxdnn.batch_norm(x, s, **options)[0]))
    args = normal(16, 28, 28, 64), normal(64)
    assert_close(step(*args), step(*args), 0)


def test_the_backward_pass_keeps_x_and_one_bit():
    x = jnp.asarray(normal(8, 16, 16, 64, dtype="bfloat16"))
    f = lambda x, r: jaxdnn.batch_norm(x, training=True, residual=r, activation="relu")[0]
    kept = sum(a.nbytes for a in jax.tree.leaves(jax.vjp(f, x, x + 1)[1]))
    assert kept == x.nbytes + x.size // 8 + 2 * 64 * 4
