import jax
import numpy as np

import jaxdnn
from reference import F, check, in_layout, through_first, torch
from support import DTYPES, LAYOUTS, assert_close, cases, each_implementation, normal

each = each_implementation("resize")
MODES = {("linear", 2): "bilinear", ("linear", 3): "trilinear", ("cubic", 2): "bicubic"}


def check_resize(
    implementation, shape, size, method, dtype="float32", layout=LAYOUTS[0], scale=None, **options
):
    ours = lambda x: jaxdnn.resize(
        x, size, scale=scale, method=method, layout=layout, implementation=implementation, **options
    )
    mode = MODES.get((method, len(shape) - 2), method)
    theirs = lambda x: F.interpolate(x.contiguous(), size, scale, mode, **options)
    check(ours, through_first(layout, theirs), in_layout(layout, normal(*shape, dtype=dtype)))


@each
@cases("dtype", DTYPES)
@cases("channels", [16, 19])
def test_types(implementation, dtype, channels):
    check_resize(implementation, (2, channels, 6, 5), (21, 16), "linear", dtype)


@each
@cases("method", ["nearest", "nearest-exact", "linear", "cubic", "area"])
@cases("size", [(16, 22), (3, 5), (13, 1)], ids=str)
def test_methods(implementation, method, size):
    check_resize(implementation, (2, 8, 8, 11), size, method)


@each
@cases("method", ["linear", "cubic"])
@cases(
    "options",
    [dict(align_corners=True), dict(antialias=True), dict(align_corners=True, antialias=True)],
    ids=str,
)
def test_corners_and_antialiasing(implementation, method, options):
    check_resize(implementation, (2, 3, 23, 7), (5, 12), method, layout=LAYOUTS[1], **options)


@each
@cases("method", ["nearest", "linear", "area"])
@cases(
    "shape, scale",
    [((2, 4, 9), (1.7,)), ((2, 5, 7, 9), (2.0, 0.6)), ((1, 4, 3, 5, 6), (2.0, 1.5, 0.5))],
    ids=str,
)
def test_scales_in_each_dimension(implementation, method, shape, scale):
    check_resize(implementation, shape, None, method, scale=scale)


@each
def test_the_two_corner_conventions(implementation):
    resized = lambda aligned: jaxdnn.resize(
        np.float32([[0], [3]]), (4,), align_corners=aligned, implementation=implementation
    )[:, 0]
    assert_close(resized(True), np.float32([0, 1, 2, 3]), 1e-7)
    assert_close(resized(False), np.float32([0, 0.75, 2.25, 3]), 0)


@each
def test_positions_are_not_worked_out_in_half_precision(implementation):
    check_resize(implementation, (1, 2, 3001), (7000,), "linear", "bfloat16")


@cases("method", ["nearest", "nearest-exact"])
@cases("size, out", [(2, 82), (14, 46), (26, 22), (2, 41), (7, 3)])
def test_nearest_picks_pytorchs_side_of_an_edge(method, size, out):
    x = np.arange(size, dtype="float32")
    # That for images: PyTorch's 1-d kernel for the CPU rounds some of these ties the other way.
    want = F.interpolate(torch.tensor(x)[None, None, None], (1, out), mode=method)[0, 0, 0]
    assert_close(jaxdnn.resize(x[:, None], (out,), method=method)[:, 0], want, 0)


@cases("theirs, ours", [("linear", "linear"), ("cubic", "cubic"), ("nearest", "nearest-exact")])
def test_what_jax_image_resize_corresponds_to(theirs, ours):
    x = normal(2, 12, 5, 3)
    got = jaxdnn.resize(x, (4, 10), method=ours, antialias=theirs != "nearest")
    assert_close(got, jax.image.resize(x, (2, 4, 10, 3), theirs))
