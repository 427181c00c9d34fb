"""Concatenations and splits along the channels copy nothing where kernels take their sections."""

import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulator
import jaxdnn
from accelerated import check, recognised, results
from blocks import SHARDINGS, TRANSFORMS, Block
from jaxdnn._accelerate.graph.nodes import equations
from jaxdnn._accelerate.rules import sections
from jaxdnn._core import device
from jaxdnn._ops.conv.candidates import conv3x3, implicit_gemm
from support import assert_close, both_ways, cases, has_wgmma, normal, only_candidates, strictly

pytestmark = pytest.mark.usefixtures("as_users_write")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")


def join(*arrays):
    return jnp.concatenate(arrays, -1)


def dense_block(m, x):
    layer = lambda x, width: m.conv(nn.silu(m.batch_norm(x)), width, 1, use_bias=False)
    for width in (16, 32, 16):
        x = join(x, layer(x, width))
    return layer(x, 16)


def decoder(m, x):
    """Its groups of ten channels lie across the sections."""
    both = join(m.conv(x, 24), x)
    return m.conv(nn.silu(m.group_norm(both))) + m.conv(both, window=1)


def split_stage(m, x):
    parts = jnp.split(nn.silu(m.batch_norm(m.conv(x, 24, use_bias=False))), [8], -1)
    return m.conv(join(*parts, m.conv(parts[-1], 8)), 24, strides=2)


def sliced(m, x):
    y = nn.silu(m.conv(x, 48))
    return m.conv(y[..., 16:]) * y[..., :16]


BLOCKS = {
    "a dense block": Block(
        dense_block,
        {
            "moments": 1,
            "batch_norm+silu": 1,
            "conv+sums": 1,
            "conv+prologue+sums+sections": 2,
            "conv+prologue+sections": 1,
        },
    ),
    "a decoder": Block(
        decoder,
        {"conv+bias": 2, "group_norm+silu+sections": 1, "conv+bias+residual+sections": 1},
    ),
    "a split stage": Block(
        split_stage,
        {"conv": 1, "batch_norm+silu+sections": 1, "conv+bias": 1, "conv+bias+sections": 1},
    ),
    "slices": Block(sliced, {"conv+bias+silu+sections": 1, "conv+bias": 1}),
}


@pytest.mark.slow
@cases("name", BLOCKS)
@cases("measure", [results, *TRANSFORMS])
def test_it_keeps_its_meaning(name, measure):
    BLOCKS[name].check(measure)


@pytest.mark.slow
@cases("name", BLOCKS)
@cases("how", SHARDINGS)
def test_sharded(name, how):
    BLOCKS[name].check_sharded(how)


@on_linux
@pytest.mark.slow
@cases("name", BLOCKS)
@cases("card", ["H100", pytest.param("A100", marks=pytest.mark.exhaustive)])
def test_on_the_gpus_kernels(name, card):
    found = BLOCKS[name].check_on_the_gpus_kernels(card=card)
    has_sections = any(", 2>" in variant or ", 4>" in variant for variant in found)
    assert has_sections == (name != "slices")


@pytest.mark.gpu
@pytest.mark.exhaustive
@cases("name", BLOCKS)
def test_at_a_size_where_it_is_chosen(name):
    BLOCKS[name].check_large()


def copies(f, *args):
    """The concatenations and slices of images in a program for an H100."""
    with only_candidates(implicit_gemm):
        lowered = jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",))
    lines = lowered.as_text().splitlines()
    return [x for x in lines if ("concatenate" in x or ".slice" in x) and "x9x10x" in x]


@cases("name", ["a dense block", "a decoder", "a split stage"])
def test_a_step_copies_nothing(name, monkeypatch):
    monkeypatch.setattr("jaxdnn._ops.conv.kernel._pass_in_xla", lambda *_: 1e9)
    block = BLOCKS[name]
    step = lambda f: partial(results, f, jit=lambda f: f)
    assert copies(step(block.applied()), block.arguments())
    assert not copies(step(block.fast()), block.arguments())


def exact_case(widths, window, dtype, size):
    """Small integers, whose sums every kernel gets exactly."""
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.integers(-1, 2, shape).astype(jnp.dtype(dtype))
    xs = [draw(*size, width) for width in widths]
    return xs, draw(window, window, sum(widths), 64), draw(*size, 64)


def assert_exact(candidate, widths, window, dtype, size):
    def layer(xs, w):
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(join(*xs), w, (1, 1), "SAME", dimension_numbers=numbers)

    xs, w, dy = exact_case(widths, window, dtype, size)
    want = jax.jit(both_ways(layer))(*jax.tree.map(np.float32, (dy, xs, w)))
    with (
        only_candidates(candidate),
        emulator.unless_on_a_gpu(device.CARDS["H100"]),
        jax.default_matmul_precision("default"),
    ):
        fast = both_ways(jaxdnn.accelerate(layer))
        rows, got = jaxdnn.explain(fast, dy, xs, w).rows, jax.jit(fast)(dy, xs, w)
    assert sum("no concatenation" in row.reason for row in rows) == 3
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(a, np.asarray(b).astype(a.dtype))


WIDTHS = [(8, 24, 16), (64, *[32] * 9), (128, 64, 48)]


@on_linux
@pytest.mark.slow
@cases("widths, window, dtype", [*zip(WIDTHS, (3, 1, 1), ("float16", "bfloat16", "float32"))])
def test_the_implicit_gemm_is_exact(widths, window, dtype):
    assert_exact(implicit_gemm, widths, window, dtype, (2, 5, 7))


@pytest.mark.gpu
@cases("widths", [*WIDTHS, (256, *[32] * 24)])
@cases("window", [1, 3])
def test_the_implicit_gemm_is_exact_on_a_full_card(widths, window):
    assert_exact(implicit_gemm, widths, window, "bfloat16", (16, 45, 51))


@pytest.mark.gpu
def test_the_3x3_kernel_is_exact():
    if not has_wgmma():
        pytest.skip("it is for Hopper")
    assert_exact(conv3x3, WIDTHS[-1], 3, "bfloat16", (16, 45, 51))


def conv(x, w):
    return jaxdnn.conv(x, w[:, :, : x.shape[-1]], padding=1)


LEFT_WHOLE = {
    "another reader": lambda x, w: conv(both := join(x, x * x), w) + both.sum(-1, keepdims=True),
    "a result": lambda x, w: (both := join(x, x * x), conv(both, w)),
    "odd widths": lambda x, w: conv(join(x[..., :5], x * x), w),
    "along the rows": lambda x, w: conv(jnp.concatenate([x, x * x], 1), w),
    "overlapping slices": lambda x, w: conv((y := conv(x, w))[..., :16], w)[..., :16] * y[..., 8:],
    "slices for XLA": lambda x, w: jnp.minimum(*jnp.split(conv(x, w), 3, -1)[1:]),
}


@cases("name", LEFT_WHOLE)
def test_others_stay_whole(name):
    args = normal(2, 5, 6, 8), normal(3, 3, 16, 24, scale=0.1)
    assert "sections" not in " ".join(recognised(jaxdnn.accelerate(LEFT_WHOLE[name]), *args))
    check(LEFT_WHOLE[name], args)


def test_one_section_alone_may_move_or_be_unknown():
    x, fixed, w = normal(2, 5, 6, 8), normal(2, 5, 6, 8, seed=1), normal(3, 3, 16, 24, scale=0.1)
    layer = lambda x: conv(join(fixed, x), w)
    check(layer, [x], {"conv+sections": 1})
    twice = lambda x: conv(join(x, 2 * x), w)
    transposed = lambda f: strictly(jax.linear_transpose(f, x))(normal(2, 5, 6, 24))
    assert_close(transposed(jaxdnn.accelerate(twice)), transposed(twice))


def test_too_many_sections_are_written_once(monkeypatch):
    monkeypatch.setattr(sections, "_MOST_SECTIONS", 2)
    block = BLOCKS["a dense block"]
    eqns = equations(jax.make_jaxpr(block.fast())(*block.arguments()))
    images = [e for e in eqns if e.primitive.name == "concatenate" and e.outvars[0].aval.ndim > 2]
    assert len(images) == 1
    args = block.arguments()
    block.assert_as_good_as_plain(results(block.fast(), args, strictly), args)


def test_an_accelerated_part_of_a_narrowed_model():
    args = normal(2, 5, 6, 8), normal(3, 3, 16, 24, scale=0.1)
    layer = lambda x, w: nn.relu(conv(join(x, x * x), w))
    with jax.default_matmul_precision("default"):
        nested = jaxdnn.accelerate(jaxdnn.accelerate(layer), dtype=jnp.bfloat16)
        assert "bf16" in jaxdnn.explain(nested, *args).rows[0].shapes
        assert_close(jax.jit(nested)(*args), layer(*args), 1e-2)
