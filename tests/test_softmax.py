import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdnn
from reference import F, check, torch
from support import DTYPES, TOLERANCES, assert_close, cases, each_implementation, normal, targets

each = each_implementation("softmax")
each_but_cudnn = each_implementation("softmax", without=["cudnn"])
each_loss = each_implementation("softmax_cross_entropy")
both = cases("name", ["softmax", "log_softmax"])


def check_softmax(implementation, name, shape, dtype="float32", axis=-1):
    ours = lambda x: getattr(jaxdnn, name)(x, axis, implementation=implementation)
    log = lambda x: x - x.logsumexp(axis, keepdim=True)
    theirs = log if name == "log_softmax" else lambda x: log(x).exp()
    # The gradient comes from the rounded result, as PyTorch's does.
    return check(ours, theirs, normal(*shape, dtype=dtype), slack=2)


@each
@both
@cases("dtype", DTYPES)
def test_types(implementation, name, dtype):
    check_softmax(implementation, name, (5, 3, 1000), dtype)


@each_but_cudnn
@both
@cases("width", [2, 8, 37, 256, 4104, 9001, 40_000, 1_100_000])
def test_widths(implementation, name, width):
    check_softmax(implementation, name, (3 if width > 5000 else 70, width))


@cases(
    "dtype, width",
    [*itertools.product(DTYPES, [129, 1023, 20_011, 50_257]), ("bfloat16", 140_001)],
)
def test_ragged_rows_keep_to_themselves(dtype, width):
    """Their first and last vectors reach into their neighbours, here into every possible lane."""
    x, shown = normal(9, width, dtype=dtype), normal(9, width, seed=1) > -1
    labels = np.arange(9) * (width - 1) // 8
    spoilt = lambda x: jnp.where(np.arange(9)[:, None] % 2, jnp.nan, x)
    for rows, change in ((slice(None), lambda x: x), (slice(None, None, 2), spoilt)):
        check(
            lambda x, r=rows, f=change: jaxdnn.softmax(f(x))[r],
            lambda x, r=rows: x[r].softmax(-1),
            x,
            slack=2,
        )
    check(
        lambda x: jaxdnn.softmax(x, where=shown),
        lambda x: x.masked_fill(~torch.tensor(shown), -np.inf).softmax(-1),
        x,
        slack=2,
    )
    check(
        lambda x: jaxdnn.softmax_cross_entropy(x, labels, label_smoothing=0.25),
        lambda x: F.cross_entropy(x, torch.tensor(labels), label_smoothing=0.25, reduction="none"),
        x,
    )
    with jax.enable_x64(dtype == "float64"):
        assert targets(jaxdnn.softmax, x, platform="cuda") == {"softmax"}


@each
@both
@cases("axis", [0, 1, (1, 2), (0, 2)], ids=str)
def test_axes(implementation, name, axis):
    check_softmax(implementation, name, (4, 6, 5), axis=axis)


@each
@cases("dtype", DTYPES[:3])
def test_odd_widths_sum_to_one(implementation, dtype):
    y = jaxdnn.softmax(normal(7, 1001, dtype=dtype, scale=3), implementation=implementation)
    assert_close(np.asarray(y, "float64").sum(-1), np.ones(7), TOLERANCES[dtype] / 2)


@each
@both
def test_extreme_values(implementation, name):
    x = np.float32([[1e4, 1e4 - 1, -1e4, 0], [-np.inf, 1, 2, -np.inf], [1, np.nan, 2, 3]])
    got = getattr(jaxdnn, name)(x, implementation=implementation)
    assert_close(got, getattr(F, name)(torch.tensor(x).double(), -1))


@each_but_cudnn
@both
@cases("width", [7, 64])
def test_masks(implementation, name, width):
    x, where = normal(5, width), normal(5, width, seed=1) > -0.5
    where[2] = False
    x[~where] = np.nan
    f = lambda x: getattr(jaxdnn, name)(x, where=where, implementation=implementation)
    y, pull_back = jax.vjp(f, x)
    (dx,) = pull_back(np.ones_like(x) + np.arange(width, dtype="float32"))
    assert (y[~where] == (0 if name == "softmax" else -np.inf)).all() and not dx[~where].any()
    for row in (0, 4):
        want, pull_back = jax.vjp(getattr(jax.nn, name), x[row, where[row]])
        cotangent = 1 + np.arange(width, dtype="float32")[where[row]]
        assert_close((y[row, where[row]], dx[row, where[row]]), (want, *pull_back(cotangent)))


@each_loss
@cases("dtype", DTYPES)
@cases("shape, smoothing", [((9, 1000), 0.0), ((4, 19, 5, 3), 0.1), ((3, 20_001), 0.2)], ids=str)
def test_cross_entropy(implementation, dtype, shape, smoothing):
    labels = np.random.default_rng(0).integers(0, shape[1], shape[:1] + shape[2:])
    labels[1] = -100
    options = dict(label_smoothing=smoothing, ignore_index=-100)
    ours = lambda x: jaxdnn.softmax_cross_entropy(
        x, labels, axis=1, **options, implementation=implementation
    )
    theirs = lambda x: F.cross_entropy(x, torch.tensor(labels), reduction="none", **options)
    y = check(ours, theirs, normal(*shape, dtype=dtype, scale=3))
    assert y.dtype == ("float64" if dtype == "float64" else "float32")


@each_loss
def test_cross_entropy_of_odd_labels_and_logits(implementation):
    x = np.float32([[1, 2, 3]] * 3 + [[1e6, 1e6, -np.inf]])
    f = lambda x, labels: jaxdnn.softmax_cross_entropy(
        x, labels, ignore_index=255, implementation=implementation
    )
    want = np.array([np.nan, np.nan, 0, np.log(2)])
    assert_close(f(x, np.int32([3, -1, 255, 0])), want)
    assert_close(f(x, np.uint8([3, 254, 255, 0])), want)
    x[2] = np.nan
    assert not jax.grad(lambda x: f(x, np.int32([0, 0, 255, 0])).sum())(x)[2].any()


def test_cross_entropy_keeps_no_probabilities():
    x = normal(16, 100, dtype="bfloat16")
    pull_back = jax.vjp(lambda x: jaxdnn.softmax_cross_entropy(x, np.zeros(16, int)), x)[1]
    assert sum(a.nbytes for a in jax.tree.leaves(pull_back)) == x.nbytes + 3 * 16 * 4
