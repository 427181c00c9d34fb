import numpy as np

import jaxdnn
from reference import F, check, in_layout, through_first
from support import DTYPES, LAYOUTS, assert_close, cases, each_implementation, normal

each = each_implementation("avg_pool")
each_but_cudnn = each_implementation("avg_pool", without=["cudnn"])
each_adaptive = each_implementation("adaptive_avg_pool")


def check_pool(implementation, shape, window, dtype="float32", layout=LAYOUTS[0], **options):
    ours = lambda x: jaxdnn.avg_pool(
        x, window, layout=layout, implementation=implementation, **options
    )
    theirs = lambda x: getattr(F, f"avg_pool{len(window)}d")(x, window, **options)
    check(ours, through_first(layout, theirs), in_layout(layout, normal(*shape, dtype=dtype)))


@each
@cases("dtype", DTYPES)
@cases("counted", [True, False])
def test_types(implementation, dtype, counted):
    options = dict(stride=1, padding=1, count_include_pad=counted)
    check_pool(implementation, (3, 16, 13, 10), (3, 3), dtype, **options)


@each_but_cudnn
@cases("counted, layout", [(True, LAYOUTS[0]), (False, LAYOUTS[1])])
@cases(
    "shape, window, options",
    [
        ((2, 3, 20), (4,), dict(stride=3, padding=2, ceil_mode=True)),
        ((2, 35, 9, 10), (3, 3), dict(stride=2, padding=1, ceil_mode=True)),
        ((1, 4, 5, 5), (2, 2), dict(stride=2, padding=1, ceil_mode=True)),
        ((2, 8, 10, 9), (2, 2), dict(stride=3)),
        ((2, 8, 12, 8), (2, 2), {}),
        ((2, 8, 20, 21), (7, 9), dict(stride=2, padding=3)),
        ((2, 8, 5, 6, 7), (2, 3, 3), dict(stride=(1, 2, 2), padding=(0, 1, 1))),
    ],
    ids=str,
)
def test_geometry(implementation, counted, layout, shape, window, options):
    check_pool(implementation, shape, window, layout=layout, count_include_pad=counted, **options)


@each_but_cudnn
def test_short_last_windows(implementation):
    x = np.float32([1, 2, 3, 4, 5])[:, None]
    y = jaxdnn.avg_pool(x, (2,), ceil_mode=True, implementation=implementation)
    assert_close(y[:, 0], np.float32([1.5, 3.5, 5]), 0)
    y = jaxdnn.adaptive_avg_pool(x, (3,), implementation=implementation)
    assert_close(y[:, 0], np.float32([1.5, 3, 4.5]), 1e-7)


@each_but_cudnn
def test_infinity_stays_in_its_windows(implementation):
    x = normal(1, 9, 9, 8)
    x[0, 2, 2] = x[0, 6, 6] = np.inf
    options = dict(stride=2, padding=1)
    ours = lambda x: jaxdnn.avg_pool(x, (3, 3), **options, implementation=implementation)
    check(ours, through_first(LAYOUTS[0], lambda x: F.avg_pool2d(x, 3, **options)), x)


@each_adaptive
@cases("dtype", ["float32", "bfloat16"])
@cases(
    "shape, size",
    [
        ((2, 8, 10), (4,)),
        ((2, 3, 7, 8), (9, 2)),
        ((1, 8, 4, 6, 7), (2, 1, 3)),
        ((2, 16, 7, 7), (1, 1)),
    ],
    ids=str,
)
def test_adaptive(implementation, dtype, shape, size):
    ours = lambda x: jaxdnn.adaptive_avg_pool(
        x, size, layout=LAYOUTS[1], implementation=implementation
    )
    theirs = lambda x: getattr(F, f"adaptive_avg_pool{len(size)}d")(x, size)
    check(ours, theirs, normal(*shape, dtype=dtype))
