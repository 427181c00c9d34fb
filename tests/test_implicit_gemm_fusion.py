"""The implicit GEMM's prologue, sums and values by sample, exactly, as in test_implicit_gemm.py."""

import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxdnn
from jaxdnn._core import device
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.expression import Z, apply, channel, sample
from jaxdnn._ops.conv import kernel
from jaxdnn._ops.conv.candidates import implicit_gemm
from jaxdnn._ops.conv.ops import CONV
from support import both_ways, cases, only_candidates
from test_implicit_gemm import KINDS, Case, assert_exact, integers, random_case, running, spec_of
from test_nvrtc import CARDS, assert_all_compile, collected

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux"),
]

FUSED = {
    "padded": Case((3, 13, 21, 16), (3, 3), 24),
    "1x1": Case((5, 7, 9, 72), (1, 1), 40),
    "a wide 1x1": Case((3, 11, 19, 304), (1, 1), 144, dtype="float16"),
    "strided groups": Case((2, 11, 13, 72), (3, 3), 48, stride=2, groups=3),
    **{kind: KINDS[kind] for kind in ("3-d", "wide", "a line longer than a box")},
    **{kind: KINDS[kind] for kind in ("a long strided window", "a dilation beyond the tile")},
}


@pytest.fixture
def wherever_it_can(monkeypatch):
    monkeypatch.setattr(kernel, "_pass_in_xla", lambda *_: 1e9)


def layer(case, by_sample):
    """Ours, PyTorch's, and the shapes of the arguments: x, w, a gain, a shift and a bias."""
    leaf, batch = (sample, case.shape[:1]) if by_sample else (channel, ())
    stored = apply("round", Z)
    sums = ("total", stored), ("positive", apply("relu", stored))
    summing = Step(stored, sample_sums=sums) if by_sample else Step(stored, sums=sums)
    spec = replace(
        spec_of(case),
        prologue=Chain.of(Z * leaf("gain"), Z + channel("shift"), apply("relu", Z)),
        epilogue=Chain.of(Z + leaf("bias")) + Chain((summing,)),
    )

    def ours(x, w, gain, shift, bias):
        operands = dict(x=x, w=w, gain=gain, shift=shift, bias=bias)
        return [*CONV["y"](spec, "native", operands, results="y total positive").values()]

    def theirs(x, w, gain, shift, bias):
        spread = lambda v: v.reshape(-1, *[1] * len(case.window), v.shape[-1])
        z = case.in_torch(torch.relu(x * spread(gain) + shift), w) + spread(bias)
        y = z + (z.to(getattr(torch, case.dtype)) - z).detach()
        axes = [*range(by_sample, y.ndim - 1)]
        return [y, y.sum(axes), y.relu().sum(axes)]

    inputs = case.shape[-1]
    return (
        ours,
        theirs,
        [case.shape, case.weights, (*batch, inputs), (inputs,), (*batch, case.outputs)],
    )


def typed(case, arrays, count):
    """The first `count` are tensors."""
    return [jnp.asarray(a, case.dtype if i < count else "float32") for i, a in enumerate(arrays)]


def assert_layer_is_exact(case, by_sample, runs=1):
    """Returns the variants."""
    ours, theirs, shapes = layer(case, by_sample)
    arrays = integers(*shapes)
    tensors = [torch.tensor(a, requires_grad=True) for a in arrays]
    outs = theirs(*tensors)
    seeds = integers(*(out.shape for out in outs))
    gradients = torch.autograd.grad(outs, tensors, [*map(torch.tensor, seeds)])
    step = jax.jit(both_ways(ours))
    with collected() as found:
        for _ in range(runs):
            got = jax.tree.leaves(step(typed(case, seeds, 1), *typed(case, arrays, 2)))
            for i, (a, b) in enumerate(zip(got, (*outs, *gradients), strict=True)):
                rounded = b.detach().numpy().astype(a.dtype)
                np.testing.assert_array_equal(np.float64(a), np.float64(rounded), f"result {i}")
    return found


def check(case, by_sample, seed=None, runs=1, **traits):
    with running(seed, **traits):
        return assert_layer_is_exact(case, by_sample, runs)


def counts(variants):
    """How many of the implicit GEMM's have a prologue, and how many emit sums."""
    parts = [v.split("struct PrologueCode") for v in variants if "implicit_gemm" in v.split()[1]]
    return sum("kIsIdentity = 0" in b for _, b in parts), sum("kSums = 2" in a for a, _ in parts)


@pytest.mark.slow
@pytest.mark.usefixtures("wherever_it_can")
@cases("kind, by_sample", [("padded", False), ("strided groups", True)])
def test_all_passes_are_exact(kind, by_sample):
    """The forward pass and the weight gradient take the prologue. The data gradient sums."""
    assert counts(check(FUSED[kind], by_sample)) == (2, 2)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("wherever_it_can")
@cases("by_sample", [False, True])
@cases("seed", [None, 0])
@cases("kind", FUSED)
def test_each_kind_is_exact_under_any_plan(kind, seed, by_sample):
    assert counts(check(FUSED[kind], by_sample, seed)) == (2, 2)


def has_finishers(plan):
    return plan.block.finishers


@pytest.mark.usefixtures("wherever_it_can")
@cases(
    "kind, by_sample, seed",
    [
        pytest.param(kind, by_sample, seed, marks=mark)
        for kind in ("1x1", "a wide 1x1", "padded", "strided groups")
        for by_sample in (False, True)
        for seed in range(3)
        for mark in [pytest.mark.exhaustive if seed or "1x1" not in kind else pytest.mark.slow]
    ],
)
def test_finishers_are_exact(kind, by_sample, seed):
    found = check(
        FUSED[kind], by_sample, seed, among=has_finishers, capability=80 if seed > 1 else 90
    )
    assert sum("kFinisherWarps = 0" not in v and "convolving" in v for v in found) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("wherever_it_can")
@cases("kind", ["1x1", "padded"])
def test_a_prologue_that_is_infinite_at_zero_does_not_see_the_edges(kind):
    case = FUSED[kind]
    x, w = integers(case.shape, case.weights)
    x = np.where(x == 0, 1, x)

    def ours(x, w):
        spec = replace(spec_of(case), prologue=Chain.of(2 / Z))
        return CONV["y"](spec, "native", dict(x=x, w=w)).y

    with running(), collected() as found:
        assert_exact(ours, lambda x, w: case.in_torch(2 / x, w), [x, w], "float16")
    assert counts(found)[0] == 2


@pytest.mark.exhaustive
@pytest.mark.usefixtures("wherever_it_can")
@cases("seed", range(300, 348))
def test_random_layers_are_exact_under_any_plan(seed):
    """Where blocks share out the depth, a sum is rounded twice, which float16 does not show."""
    case = random_case(seed)._replace(dtype="float16")
    if seed % 8:  # The others mostly leave their prologue to XLA.
        width = 8 * -(-case.shape[-1] // case.groups // 8)
        case = case._replace(shape=(*case.shape[:-1], case.groups * width))
    card = dict(multiprocessors=2 if seed % 5 else 40, capability=90 if seed % 7 > 1 else 80)
    check(case, bool(seed // 3 % 2), seed, **card)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.usefixtures("wherever_it_can")
@cases("by_sample", [False, True])
@cases(
    "case",
    [
        Case((32, 20, 20, 256), (1, 1), 128, dtype="float16"),
        Case((16, 28, 28, 128), (3, 3), 128, dtype="float16"),
        Case((64, 42, 42, 16), (3, 3), 32, dtype="float16"),
    ],
    ids=str,
)
def test_the_plans_for_a_whole_card_are_exact_time_after_time(case, by_sample):
    whole = device.current().multiprocessors
    assert counts(check(case, by_sample, runs=50, multiprocessors=whole)) == (2, 2)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_tma_does_not_write_over_what_is_still_to_be_read():
    """Many finishers with short rows keep the consumers' loads waiting in their queue."""
    case = Case((64, 56, 56, 64), (1, 1), 256)

    def is_crowded(plan):
        _, patch, _, columns, row_tiles, *_ = plan.product
        sizes = plan.block.warps, plan.block.finishers, row_tiles, columns.of_warp
        return sizes == (12, 12, 2, 2) and patch.depth.vectors == 2 and not columns.wgmma

    x, w, residual = integers(case.shape, case.weights, (*case.shape[:-1], case.outputs))
    want, *args = (jnp.asarray(a, case.dtype) for a in (x @ w[0, 0] + residual, x, w, residual))
    whole = device.current().multiprocessors
    with running(0, is_crowded, multiprocessors=whole), collected() as found:
        step = jax.jit(lambda x, w, residual: case.conv(x, w, residual=residual))
        assert all(jnp.array_equal(step(*args), want) for _ in range(1000))
    assert all("kFinisherWarps = 12" in variant for variant in found)


def step_and_types(case, by_sample):
    ours, _, shapes = layer(case, by_sample)
    args = jax.eval_shape(lambda: typed(case, [*map(jnp.zeros, shapes)], 2))
    return both_ways(ours), jax.eval_shape(ours, *args), *args


@pytest.mark.slow
@pytest.mark.usefixtures("wherever_it_can")
@cases("card, kind", [*zip(CARDS, ["strided groups", "wide", "1x1"])])
def test_its_variants_compile(card, kind):
    case = FUSED[kind]._replace(shape=(200, *FUSED[kind].shape[1:]))
    with only_candidates(implicit_gemm), collected() as found:
        jaxdnn.explain(*step_and_types(case, by_sample=card == "H100"), platform=card)
    assert counts(found) == (2, 2)
    assert_all_compile(found, card)


def forward_reason(case):
    with only_candidates(implicit_gemm):
        return jaxdnn.explain(*step_and_types(case, False), platform="H100").rows[0].reason


@cases(
    "case, reason",
    [
        (Case((64, 56, 56, 12), (3, 3), 16), "prologue, since a group's channels do not fill"),
        (Case((64, 56, 56, 16), (3, 3), 16, dtype="float32"), "prologue, since TMA would round"),
        (Case((64, 56, 56, 16), (3, 3), 16, dtype="float32"), "sums only in half precision"),
        (Case((64, 28, 28, 64), (1, 1), 4096), "prologue, since writing its result once is"),
    ],
)
def test_what_it_leaves_to_xla_has_a_reason(case, reason):
    assert reason in forward_reason(case)
