import numpy as np

import jaxdnn
from reference import F, check, through_first
from support import DTYPES, assert_close, cases, each_implementation, normal, wide

each = each_implementation("group_norm")


def check_norm(implementation, shape, groups, dtype="float32", activation="silu", axis=-1):
    options = dict(activation=activation, axis=axis, implementation=implementation)
    ours = lambda x, s, b, r: jaxdnn.group_norm(x, groups, s, b, residual=r, **options)
    layout = "channels_last" if axis == -1 else "channels_first"
    norm = through_first(layout, lambda x, s, b: F.group_norm(x.contiguous(), groups, s, b))
    small = [normal(shape[axis], dtype=wide(dtype), seed=seed) for seed in (1, 2)]
    x, r = (normal(*shape, dtype=dtype, seed=seed) for seed in (0, 3))
    check(ours, lambda x, s, b, r: norm(x, s, b) + r, x, *small, r, activation=activation)


@each
@cases("dtype", DTYPES)
@cases("activation", ["silu", "relu"])
def test_types(implementation, dtype, activation):
    check_norm(implementation, (3, 9, 10, 160), 16, dtype, activation)


@each
@cases(
    "shape, groups",
    [
        ((2, 3000, 32), 32),
        ((2, 50, 50, 64), 1),
        ((300, 3, 35), 5),
        ((2, 3, 4, 5, 6), 2),
        ((4, 2048), 2),
    ],
    ids=str,
)
def test_shapes(implementation, shape, groups):
    check_norm(implementation, shape, groups)


@each
def test_channels_first(implementation):
    check_norm(implementation, (3, 24, 5, 7), 4, axis=1)


@each
@cases("batch", [(), (2, 3)])
def test_a_scale_for_each_sample(implementation, batch):
    options = dict(batch_ndim=len(batch), implementation=implementation)
    ours = lambda x, s, b: jaxdnn.group_norm(x, 2, s, b, **options)

    def theirs(x, s, b):
        n = F.group_norm(x.reshape(-1, 7, 8).mT.contiguous(), 2).mT.reshape(x.shape)
        return n * s[..., None, :] + b

    check(ours, theirs, normal(*batch, 7, 8), normal(*batch, 8, seed=1), normal(8, seed=2))


@each
def test_large_means_and_constants(implementation):
    x = normal(2, 30, 30, 12) + np.float32(10000)
    x[1, ..., :4] = 1e15
    y = jaxdnn.group_norm(x, 3, None, np.full(12, 0.5), implementation=implementation)
    split = x.astype("float64").reshape(2, 900, 3, 4)
    want = (split - split.mean((1, 3), keepdims=True)) / (
        split.var((1, 3), keepdims=True) + 1e-5
    ) ** 0.5
    assert (y[1, ..., :4] == 0.5).all()
    assert_close(y, want.reshape(x.shape) + 0.5, 1e-3)  # x itself is spaced 1e-3 apart.


def test_where_counts_only_true_elements():
    x = normal(2, 10, 8)
    y = jaxdnn.group_norm(x, 2, where=(np.arange(10) < 6)[:, None])
    assert_close(y[:, :6], jaxdnn.group_norm(x[:, :6], 2))
    assert np.isfinite(jaxdnn.group_norm(x, 2, where=False)).all()
