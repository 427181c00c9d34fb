import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxdnn
from drawing import drawn
from jaxdnn._core import device
from jaxdnn._ops.conv.candidates import conv3x3, direct, gemm
from reference import ACTIVATIONS, F, check, in_layout, through_first, torch
from support import (
    DTYPES,
    LAYOUTS,
    assert_close,
    cases,
    each_implementation,
    normal,
    only_candidates,
    targets,
    wide,
    with_gradients,
)

each = each_implementation("conv")


def torch_conv(x, w, stride=1, padding=None, dilation=1, groups=1):
    sides = [side for pair in (padding or [])[::-1] for side in pair]
    x = F.pad(F.pad(x, [max(s, 0) for s in sides]), [min(s, 0) for s in sides]) if sides else x
    return getattr(F, f"conv{w.ndim - 2}d")(x, w, None, stride, 0, dilation, groups)


def torch_transposed(x, w, stride, padding, output_padding, dilation, groups):
    full = getattr(F, f"conv_transpose{w.ndim - 2}d")(x, w, None, stride, 0, 0, groups, dilation)
    pairs = [(-low, extra - high) for (low, high), extra in zip(padding, output_padding)]
    sides = [side for pair in pairs[::-1] for side in pair]
    return F.pad(F.pad(full, [max(s, 0) for s in sides]), [min(s, 0) for s in sides])


def check_conv(op, x_shape, w_shape, implementation, dtype="float32", layout=LAYOUTS[0], **options):
    """Shapes are PyTorch's. `fused` names the extra operands."""
    fused, activation = options.pop("fused", ""), options.pop("activation", None)
    theirs = torch_conv if op is jaxdnn.conv else torch_transposed
    x = in_layout(layout, normal(*x_shape, dtype=dtype))
    w = normal(*w_shape, dtype=dtype, seed=1, scale=2 / np.prod(w_shape[1:]) ** 0.5)
    order = (*range(2, w.ndim), 1, 0) if layout == "channels_last" else tuple(range(w.ndim))
    y_shape = theirs(torch.zeros(x_shape), torch.zeros(w_shape), **options).shape
    extras = dict(
        bias=normal(y_shape[1], dtype=wide(dtype), seed=2),
        residual=in_layout(layout, normal(*y_shape, dtype=dtype, seed=3)),
    )
    names = fused.split()

    def ours(x, w, *rest):
        given = dict(zip(names, rest), activation=activation, layout=layout)
        return op(x, w, **given, **options, implementation=implementation)

    def reference(x, w, *rest):
        given = dict(zip(names, rest))

        def biased(x):
            y = theirs(x, w.permute(*np.argsort(order)), **options)
            return y + given["bias"].reshape(-1, *[1] * (y.ndim - 2)) if "bias" in given else y

        return through_first(layout, biased)(x) + given.get("residual", 0)

    arrays = x, w.transpose(order), *(extras[name] for name in names)
    assert check(ours, reference, *arrays, activation=activation).dtype == dtype


@st.composite
def geometries(draw, transposed=False, depthwise=False):
    count = draw(st.sampled_from([1, 2, 2, 3]))
    per_axis = lambda values: tuple(draw(st.sampled_from(values)) for _ in range(count))
    window = per_axis([1, 2, 3, 3, 4, 5, 7, 9] if count < 3 else [1, 2, 3])
    stride, dilation = per_axis([1, 1, 2, 2, 3, 4]), per_axis([1, 1, 1, 2, 3])
    padding = list(zip(per_axis([0, 1, 1, 2, 3, 6, -1]), per_axis([0, 1, 1, 2, 3, 6, -2])))
    if depthwise:
        groups = draw(st.sampled_from([3, 4, 8, 20, 168]))
        inputs, outputs = 1, draw(st.sampled_from([1, 1, 1, 2]))
    else:
        groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
        inputs, outputs = (draw(st.sampled_from([1, 3, 8, 16])) for _ in "io")
    sizes = per_axis([1, 2, 5, 8, 13, 22] if count < 3 else [1, 4, 7])
    options = dict(stride=stride, dilation=dilation, padding=padding, groups=groups)
    reaches = [d * (k - 1) for d, k in zip(dilation, window)]
    if transposed:
        extras = [draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation)]
        options["output_padding"] = extras
        assume(
            all((n - 1) * s + r >= sum(p) for n, s, r, p in zip(sizes, stride, reaches, padding))
        )
    else:
        sizes = [max(n, r + 1 - sum(p)) for n, r, p in zip(sizes, reaches, padding)]
    channels = groups * (outputs if transposed else inputs)
    options |= dict(
        layout=draw(st.sampled_from(LAYOUTS)),
        fused=draw(st.sampled_from(["", "", "bias", "bias residual"])),
    )
    batch = draw(st.integers(1, 3))
    return (batch, channels, *sizes), (groups * outputs, inputs, *window), options


def check_drawn(op, geometry, implementation):
    x_shape, w_shape, options = geometry
    try:
        check_conv(op, x_shape, w_shape, implementation, **options)
    except jaxdnn.Unsupported as refusal:
        assert implementation == "cudnn" and "no plan" in str(refusal)
        check_conv(op, x_shape, w_shape, None, **options)


@each
@drawn(30, phases=["generate"])
@given(geometries())
def test_drawn_convolutions(implementation, geometry):
    check_drawn(jaxdnn.conv, geometry, implementation)


@each
@drawn(30, phases=["generate"])
@given(geometries(transposed=True))
def test_drawn_transposed_convolutions(implementation, geometry):
    check_drawn(jaxdnn.conv_transpose, geometry, implementation)


@each_implementation("conv", without=["cudnn", "xla"])
@cases("transposed", [False, True])
@drawn(40, phases=["generate"])
@given(data=st.data())
def test_drawn_depthwise_convolutions(implementation, transposed, data):
    op = jaxdnn.conv_transpose if transposed else jaxdnn.conv
    check_drawn(op, data.draw(geometries(transposed, depthwise=True)), implementation)


same = lambda k, n=2: [(k // 2, k // 2)] * n
FAMILIES = {
    "3x3": ((3, 16, 9, 10), (24, 16, 3, 3), dict(padding=same(3))),
    "stem": ((2, 3, 17, 20), (16, 3, 7, 7), dict(stride=2, padding=same(7))),
    "uneven padding": ((2, 8, 10, 10), (8, 8, 3, 3), dict(stride=2, padding=[(0, 1)] * 2)),
    "patches": ((2, 3, 16, 24), (16, 3, 8, 8), dict(stride=8)),
    "grouped 1-d": ((2, 16, 19), (32, 8, 5), dict(groups=2, padding=[(4, 0)])),
    "3-d, one output": ((2, 8, 5, 6, 7), (1, 8, 3, 3, 3), dict(padding=same(3, 3))),
    "odd groups": ((2, 48, 9, 10), (48, 12, 3, 3), dict(groups=4, padding=same(3))),
    "depthwise": ((2, 24, 11, 19), (24, 1, 3, 3), dict(groups=24, padding=same(3))),
}


@each
@cases("dtype", DTYPES)
@cases("family", FAMILIES)
def test_types(implementation, dtype, family):
    x_shape, w_shape, options = FAMILIES[family]
    check_conv(jaxdnn.conv, x_shape, w_shape, implementation, dtype, **options)


@each_implementation("conv", without=["cudnn", "xla"])
@cases("window", [3, 5, 7, 10])
@cases("stride", [1, 2])
def test_each_depthwise_kernel(implementation, window, stride):
    options = dict(groups=12, padding=same(window), stride=stride, fused="bias residual")
    shapes = (5, 12, 13, 37), (12, 1, window, window)
    check_conv(jaxdnn.conv, *shapes, implementation, "bfloat16", activation="relu6", **options)


@each_implementation("conv", without=["cudnn", "xla"])
@cases("dtype", ["bfloat16", "float32"])
@cases("padding", [[(1, 1), (0, 1)], [(0, 0), (3, 2)]], ids=str)
def test_strided_square_depthwise(implementation, dtype, padding):
    options = dict(groups=24, padding=padding, stride=2)
    check_conv(jaxdnn.conv, (3, 24, 12, 17), (24, 1, 3, 3), implementation, dtype, **options)


@each_implementation("conv", without=["cudnn", "xla"])
@cases(
    "window, dilation, padding",
    [(3, (2, 3), [(2, 0), (1, 5)]), (5, 1, [(0, 0)] * 2), (7, (3, 1), [(20, 9), (3, 3)])],
    ids=str,
)
def test_dilated_and_unevenly_padded_square_depthwise(implementation, window, dilation, padding):
    options = dict(groups=136, padding=padding, dilation=dilation)
    check_conv(jaxdnn.conv, (2, 136, 45, 11), (136, 1, window, window), implementation, **options)


@each
@cases("activation", ACTIVATIONS, ids=str)
def test_fused_activations(implementation, activation):
    x_shape, w_shape, options = FAMILIES["3x3"]
    options = dict(options, fused="bias residual", activation=activation)
    check_conv(jaxdnn.conv, x_shape, w_shape, implementation, **options)


@each
@cases("dtype", DTYPES[1:])
@cases("fused", ["bias", "residual", "bias residual"])
@cases("transposed", [False, True])
def test_fused_operands(implementation, dtype, fused, transposed):
    options = dict(stride=2, padding=same(3), dilation=1, groups=1, fused=fused, activation="relu")
    op = jaxdnn.conv_transpose if transposed else jaxdnn.conv
    options |= dict(output_padding=(1, 0)) if transposed else {}
    check_conv(op, (2, 16, 9, 8), (16, 16, 3, 3), implementation, dtype, **options)


@each
@cases("dtype", DTYPES[:3])
@cases("activation", ["relu", "relu6", "silu"])
def test_nan_passes_the_epilogue(implementation, dtype, activation):
    x, w = normal(2, 8, 8, 32, dtype=dtype), normal(1, 1, 32, 32, dtype=dtype)
    x[1, 2, 3, 4] = np.nan
    options = dict(activation=activation, precision="default", implementation=implementation)
    with jaxdnn.config(autotune=False):  # Takes the fused engine, whichever is the faster.
        y = jaxdnn.conv(x, w, normal(32), **options)
    assert np.isnan(y[1, 2, 3]).all() and np.isnan(y).sum() == 32


@pytest.mark.gpu
@cases("dtype", ["bfloat16", "float16"])
@cases(
    "rows, inputs, outputs, activation",
    [
        (700, 8, 24, None),
        (40_000, 64, 256, "relu"),
        (999, 456, 136, "gelu"),
        (20_000, 96, 200, "relu6"),
    ],
)
def test_pointwise_on_tensor_cores(dtype, rows, inputs, outputs, activation):
    def ours(x, w, b, r):
        return jaxdnn.conv(x, w, b, residual=r, activation=activation, implementation="native")

    x, w = (
        normal(rows, inputs, dtype=dtype),
        normal(1, inputs, outputs, dtype=dtype, scale=inputs**-0.5),
    )
    args = x, w, normal(outputs), normal(rows, outputs, dtype=dtype)
    with only_candidates(gemm, direct):
        assert "gemm" in targets(ours, *args)
        check(ours, lambda x, w, b, r: x @ w[0] + b + r, *args, activation=activation, slack=2)


@pytest.mark.gpu
@cases("dtype", ["bfloat16", "float16"])
@cases(
    "x_shape, outputs, padding, fused, activation",
    [
        ((1, 8, 3, 3), 8, [(0, 0)] * 2, "", None),
        ((3, 64, 32, 8), 64, same(3), "", None),
        ((3, 72, 57, 21), 136, [(2, 0), (0, 3)], "bias", "relu"),
        ((9, 200, 61, 70), 40, [(-1, 1), (4, 1)], "bias", None),
        ((37, 64, 56, 56), 64, same(3), "", "relu"),  # Each block goes round its rings.
    ],
    ids=str,
)
def test_3x3_on_hopper(dtype, x_shape, outputs, padding, fused, activation):
    if not device.current().has_wgmma:
        pytest.skip("it needs a Hopper card")
    options = dict(padding=padding, fused=fused, activation=activation)
    with only_candidates(conv3x3):
        check_conv(jaxdnn.conv, x_shape, (outputs, x_shape[1], 3, 3), "native", dtype, **options)


@cases(
    "card, x_shape, outputs, passes",
    [
        ("H100", (32, 64, 64, 64), 64, {"conv3x3", "conv3x3_dx", "conv3x3_dw"}),
        ("H100", (32, 64, 64, 16), 16, {"implicit_gemm", "implicit_gemm_dx", "implicit_gemm_dw"}),
        ("H100", (256, 7, 7, 512), 512, {"cudnn_conv", "cudnn_conv_dx", "cudnn_conv_dw"}),
        ("A100", (32, 64, 64, 16), 16, {"implicit_gemm", "implicit_gemm_dx", "implicit_gemm_dw"}),
        ("A100", (32, 64, 64, 64), 64, {"cudnn_conv", "cudnn_conv_dx", "cudnn_conv_dw"}),
    ],
)
def test_which_3x3_convolutions_leave_cudnn(card, x_shape, outputs, passes):
    x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in (x_shape, (3, 3, x_shape[-1], outputs)))
    step = with_gradients(lambda x, w: jaxdnn.conv(x, w, padding=1))
    with device.imagining(device.CARDS[card]):
        assert targets(step, x, w, platform="cuda") == passes


@each
@cases("dtype", DTYPES)
def test_dense(implementation, dtype):
    def ours(x, w, b, r):
        return jaxdnn.dense(x, w, b, residual=r, activation="gelu", implementation=implementation)

    args = [normal(*s, dtype=dtype, scale=0.5) for s in [(3, 5, 20), (20, 13), (13,), (5, 13)]]
    check(ours, lambda x, w, b, r: x @ w + b + r, *args, activation="gelu")


@cases(
    "name, pads",
    [
        ("valid", [(0, 0), (0, 0)]),
        ("SAME", [(1, 2), (2, 2)]),
        ("same_lower", [(2, 1), (2, 2)]),
        ("Causal", [(3, 0), (4, 0)]),
    ],
)
def test_named_padding(name, pads):
    options = dict(stride=(2, 1), dilation=(1, 2))
    ours = lambda x, w: jaxdnn.conv(x, w, padding=name, layout="channels_first", **options)
    theirs = lambda x, w: torch_conv(x, w, padding=pads, **options)
    check(ours, theirs, normal(2, 3, 9, 8), normal(4, 3, 4, 3))


@cases("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    options = dict(padding=[(2, 1), (0, 3)], padding_mode=mode, layout="channels_first")
    ours = lambda x, w: jaxdnn.conv(x, w, **options)
    theirs = lambda x, w: F.conv2d(F.pad(x, (0, 3, 2, 1), mode), w)
    check(ours, theirs, normal(2, 3, 6, 5), normal(4, 3, 3, 3))


def test_flip_kernel_makes_a_true_convolution():
    x, w = normal(9), normal(4)
    y = jaxdnn.conv(x[:, None], w[:, None, None], padding=3, flip_kernel=True)
    assert_close(y[:, 0], np.convolve(x, w))


@cases("window, stride", [(3, 2), (4, 2), (2, 3), (5, 1)])
def test_transposed_same_padding_is_flaxs(window, stride):
    x, w = normal(2, 5, 6, 4), normal(window, window, 3, 4)
    want = jax.lax.conv_transpose(x, w, (stride, stride), "SAME", transpose_kernel=True)
    assert_close(jaxdnn.conv_transpose(x, w, stride=stride, padding="same"), want)
    assert want.shape == (2, 5 * stride, 6 * stride, 3)


@each
@cases("batch", [(), (2, 3), (0,)])
def test_any_number_of_batch_axes(implementation, batch):
    ours = lambda x, w: jaxdnn.conv(x, w, layout="channels_first", implementation=implementation)
    theirs = lambda x, w: F.conv1d(x.reshape(-1, 8, 7), w).reshape(*batch, 8, 5)
    check(ours, theirs, normal(*batch, 8, 7), normal(8, 8, 3))


def test_x_decides_the_type_and_each_gradient_has_its_inputs():
    x, w, b = normal(2, 5, 4, dtype="bfloat16"), normal(3, 4, 6), normal(6, 1, dtype="float16")
    f = lambda x, w, b: jaxdnn.conv(x.mT, w.T, b, layout="channels_first")
    assert f(x, w, b).dtype == "bfloat16"
    gradients = jax.grad(lambda *a: f(*a).sum(), (0, 1, 2))(x, w, b)
    assert [g.dtype for g in gradients] == [x.dtype, w.dtype, b.dtype]


@each
def test_half_precision_sums_in_float32(implementation):
    x, w = np.ones((1, 1, 8192), "float16"), np.ones((1, 8192, 8), "float16")
    assert (jaxdnn.conv(x, w, implementation=implementation) == 8192).all()


def test_activations_given_as_functions():
    x, w = normal(2, 5, 4), normal(3, 4, 6)
    for function, fused in [
        (jax.nn.gelu, ("gelu_tanh",)),
        (jnp.tanh, ("tanh",)),
        (jnp.sin, ("function",)),
        (jnp.flip, ()),
    ]:
        f = lambda x, function=function: jaxdnn.conv(x, w, activation=function)
        assert_close(f(x), function(jaxdnn.conv(x, w)))
        assert jaxdnn.explain(f, x).rows[0].fused == fused


@pytest.mark.gpu
def test_tf32_only_where_jax_allows_it():
    x, w = normal(8, 16, 16, 64), normal(3, 3, 64, 64)
    want = through_first(LAYOUTS[0], torch_conv)(
        torch.tensor(x).double(), torch.tensor(w).double().permute(3, 2, 0, 1)
    )
    error = lambda y: np.linalg.norm(y - want.numpy()) / np.linalg.norm(want)
    assert error(np.asarray(jaxdnn.conv(x, w, implementation="cudnn"))) < 1e-5
    with jax.default_matmul_precision("default"), jaxdnn.config(autotune=False):
        assert 1e-5 < error(np.asarray(jaxdnn.conv(x, w, implementation="cudnn"))) < 1e-3
        assert error(np.asarray(jaxdnn.conv(x, w, precision="highest"))) < 1e-5
