import jax
import numpy as np

import jaxdnn
from reference import F, check, torch
from support import DTYPES, assert_close, cases, each_implementation, normal

each = each_implementation("max_unpool")


@each
@cases("dtype, size", list(zip(DTYPES, [(8, 7), (9,), (4, 4, 5), (6, 6)])), ids=str)
def test_it_is_pytorchs(implementation, dtype, size):
    pool, unpool = (getattr(F, f"max_{name}{len(size)}d") for name in ("pool", "unpool"))
    indices = pool(torch.tensor(normal(2, 5, *size)), 2, return_indices=True)[1]
    options = dict(layout="channels_first", implementation=implementation)
    ours = lambda x: jaxdnn.max_unpool(x, indices.numpy(), size, **options)
    check(
        ours, lambda x: unpool(x, indices, 2, output_size=size), normal(*indices.shape, dtype=dtype)
    )


@each
def test_repeated_and_bad_indices(implementation):
    x, indices = np.float32([1, 2, 3, 4, np.inf])[:, None], np.int32([2, 0, 2, -1, 4])[:, None]
    y, pull_back = jax.vjp(
        lambda x: jaxdnn.max_unpool(x, indices, (4,), implementation=implementation), x
    )
    assert_close(y[:, 0], np.float32([2, 0, 3, 0]), 0)
    assert_close(
        pull_back(np.float32([[5], [6], [7], [8]]))[0][:, 0], np.float32([0, 5, 7, 0, 0]), 0
    )
