"""The forms in which a convolution goes to cuDNN, and the choice between them."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

import jaxdnn
import mock_gpu
from jaxdnn._ops.conv import definition, forms, precompiled
from jaxdnn._ops.conv.candidates import cudnn
from jaxdnn._ops.conv.ops import CONV
from jaxdnn._ops.conv.spec import ConvSpec
from jaxdnn._ops.window import Axis
from reference import F, check
from support import cases, normal, only_candidates

# The shape of x and of w, channels first, and the options.
LAYERS = {
    "whole phases": ((2, 8, 36), (16, 8, 5), dict(dilation=3, padding=6)),
    "ragged phases": ((2, 6, 37), (10, 6, 4), dict(dilation=5, padding=3)),
    "more phases than outputs": ((2, 8, 21), (8, 8, 3), dict(dilation=9, padding=0)),
    "grouped and strided": ((3, 12, 40), (18, 4, 8), dict(stride=4, padding=2, groups=3)),
    "atrous": ((2, 8, 13, 11), (12, 4, 3, 2), dict(dilation=(4, 3), padding=(4, 1), groups=2)),
    "strided one way": (
        (2, 3, 12, 11),
        (8, 3, 4, 3),
        dict(stride=(2, 1), dilation=(1, 2), padding=1),
    ),
    "volume": ((1, 4, 7, 6, 5), (8, 4, 3, 1, 2), dict(dilation=(2, 3, 2), padding=(2, 0, 1))),
    "uneven padding": (
        (2, 6, 22, 8),
        (6, 3, 2, 1),
        dict(stride=(1, 2), dilation=(2, 3), padding=[(1, 6), (0, 1)], groups=2),
    ),
    "causal": ((2, 8, 24), (12, 4, 4), dict(dilation=2, padding=[(6, 0)], groups=2)),
    "windows that do not overlap": ((2, 16, 8, 9), (8, 16, 2, 2), dict(stride=2, padding=0)),
}
MOST_FORMS = 14


def by_definition(run, site, family, problem, a, **options):
    return definition.definition(problem.result, problem.spec, a)


@pytest.fixture(params=["definition", pytest.param("cudnn", marks=pytest.mark.gpu)])
def implementation(request, monkeypatch):
    """Without a GPU, the forms run all the same, down to the definition in cuDNN's place."""
    if request.param == "definition":
        platform = "cuda" if jax.default_backend() == "gpu" else "cpu"
        monkeypatch.setattr(precompiled, "launch", by_definition)
        for result, op in CONV.items():
            only = replace(cudnn.CANDIDATE(result), platform=platform)
            monkeypatch.setattr(op, "candidates", [only])
    yield "cudnn"
    jax.clear_caches()


@cases("name", LAYERS)
def test_every_form_gives_the_same_result(name, implementation):
    x_shape, w_shape, options = LAYERS[name]
    x, w, bias = normal(*x_shape), normal(*w_shape, scale=0.2), normal(w_shape[0])

    def theirs(x, w, bias):
        conv, padding = getattr(F, f"conv{x.ndim - 2}d"), options["padding"]
        if not isinstance(padding, list):
            return conv(x, w, bias, **options)
        x = F.pad(x, [side for pair in reversed(padding) for side in pair])
        return conv(x, w, bias, **options | dict(padding=0))

    ours = partial(jaxdnn.conv, layout="channels_first", implementation=implementation, **options)
    residual, distinct, tried = (
        normal(*jax.eval_shape(ours, x, w).shape),
        cudnn._distinct_forms,
        set(),
    )

    def only(number, *args):
        listed = list(distinct(*args))
        assert len(listed) <= MOST_FORMS
        tried.add(number < len(listed))
        yield listed[min(number, len(listed) - 1)]

    for number in range(MOST_FORMS):
        tried.clear()
        jax.clear_caches()
        with mock.patch.object(cudnn, "_distinct_forms", partial(only, number)):
            check(
                lambda x, w, b, r: ours(x, w, b, residual=r, activation="relu"),
                lambda x, w, b, r: theirs(x, w, b) + r,
                *(x, w, bias, residual),
                activation="relu",
            )
        if not any(tried):
            break
    assert number > 1


@pytest.fixture
def card():
    """Stands in for a GPU. `engines(call)` lists each engine's microseconds and workspace."""

    def fitting(target, buffers, attributes):
        options = {name: integers for name, integers, _ in attributes}
        engines = module.engines(SimpleNamespace(**options))
        return [engine for engine in engines if engine[1] <= options["workspace_bytes"][0]]

    def trial(_, *call):
        module.trials += 1
        return min(fitting(*call[:3])) if module.has_memory else None

    module = mock_gpu.h100(
        trials=0,
        has_memory=True,
        cudnn_refusal=lambda _, *call: "" if fitting(*call) else "no plan",
        cudnn_workspaces=lambda _, *call: [bytes for _, bytes in fitting(*call[:3])][: call[3]],
        cudnn_trial=trial,
    )
    with mock_gpu.installed(module), only_candidates(cudnn):
        yield module


DILATED = partial(jaxdnn.conv, dilation=3, padding="same", precision="default")
SHAPES = [jax.ShapeDtypeStruct(s, "float32") for s in [(32, 1024, 512), (5, 512, 512)]]
LARGE = 200 * 2**20


def chosen():
    """The reason that `explain` gives, and the workspace."""
    text = jax.jit(DILATED).trace(*SHAPES).lower(lowering_platforms=("cuda",)).as_text()
    (row,) = jaxdnn.explain(DILATED, *SHAPES, platform="cuda").rows
    return row.reason, int(re.search(r"tensor<(\d+)xui8>", text)[1])


def test_a_time_near_the_floor_ends_the_search(card):
    card.engines = lambda call: [(200, LARGE), (250, 0)]
    assert chosen()[1] < LARGE and card.trials == 1


@cases("how", ["trial", "no autotune", "deterministic", "no memory"])
def test_a_good_engine_gets_the_workspace_that_it_asks_for(card, how):
    card.engines, card.has_memory = lambda call: [(250, LARGE), (171_000, 0)], how != "no memory"
    with jaxdnn.config(autotune=how != "no autotune", deterministic=how == "deterministic"):
        assert chosen()[1] == LARGE
    assert bool(card.trials) == (how in ("trial", "no memory"))


@cases("limit", [None, 2**20])
def test_a_time_far_above_the_floor_leads_to_another_form(card, limit):
    slow = [(3000, LARGE), (171_000, 0)]
    card.engines = lambda call: [(250, 0)] if max(call.dilation) == 1 else slow
    with jaxdnn.config(workspace_limit=limit):
        reason, workspace = chosen()
    assert "dilation as a reshape" in reason and workspace < (limit or LARGE) + 1


def test_channels_first_never_falls_back_on_kernels_for_channels_last(card):
    calls = []

    def engines(call):
        calls.append(call)
        return [(250 if hasattr(call, "channels_first") else 171_000, 0)]

    card.engines = engines
    assert "channels first" in chosen()[0]
    assert all(hasattr(call, "channels_first") != call.may_fall_back[0] for call in calls)


def test_a_slight_gain_changes_nothing(card):
    card.engines = lambda call: [(990 if max(call.dilation) == 1 else 1000, 0)]
    assert "reshape" not in chosen()[0] and card.trials > 1


@cases("layout", ["channels_last", "channels_first"])
def test_no_form_gives_a_weight_gradient_uneven_padding(layout):
    """Some of cuDNN's engines then return another convolution's."""
    axes = Axis(size=10, out=5, window=3, stride=2), Axis(19, 19, 5, dilation=2, low=8)
    for spatial in (axes, axes[:1], axes[1:]):
        spec = ConvSpec(spatial, 8, 8, 1, None, channels_first=layout == "channels_first")
        problem = forms.Problem("w", spec, 2, np.dtype("float32"))
        restated = [form.restate(problem)[0] for form in forms.forms(problem)]
        assert not any(axis.is_evenly_padded for axis in spatial)
        assert restated and all(axis.is_evenly_padded for p in restated for axis in p.spec.axes)
