import contextlib
import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdnn
from layers import EVERY, LAYERS, block, grad, inputs, jvp, loss, per_sample, plain_block, scan
from support import assert_close, cases, normal, targets

FORWARD = {"norm", "max_pool"}
BOTH = FORWARD | {"norm_grad", "max_pool_grad"}
TOLERANCE = 1e-4

TRANSFORMS = {
    "plain": lambda f: f,
    "grad": grad,
    "grad of one": lambda f: jax.grad(loss(f), 2),
    "jvp": jvp,
    "jvp of grad": lambda f: jvp(grad(f)),
    "grad of grad": lambda f: grad(lambda *a: 0.01 * grad(f)(*a)[0]),
    "grad of jvp": lambda f: grad(jvp(lambda *a: 0.01 * f(*a))),
    "hessian": lambda f: jax.hessian(loss(f), 3),
    "remat": lambda f: grad(jax.checkpoint(f)),
    "scan": lambda f: grad(scan(lambda *a: 0.1 * f(*a))),
    "cond": lambda f: grad(lambda x, *a: lax.cond(x.max() > 0, f, lambda x, *_: x, x, *a)),
}


def check(transform, layer, args):
    ours, plain = LAYERS[layer]
    assert_close(jax.jit(transform(ours))(*args), jax.jit(transform(plain))(*args), TOLERANCE)


@cases("layer", ["block", *(pytest.param(n, marks=pytest.mark.slow) for n in ("mixed", "others"))])
@cases("name", TRANSFORMS)
def test_transforms(layer, name):
    check(TRANSFORMS[name], layer, inputs())


@cases("name", ["grad", "grad of grad", "remat", "scan"])
def test_reverse_mode_runs_the_native_backward_kernels(name):
    assert targets(TRANSFORMS[name](block), *inputs()) >= BOTH


@cases("name", ["grad", "jvp of grad"])
def test_the_definitions_have_every_derivative_too(name):
    with jaxdnn.config(implementation="xla"):
        check(TRANSFORMS[name], "block", inputs())


@cases("context", [contextlib.nullcontext, jax.disable_jit])
def test_eager(context):
    with context():
        assert_close(grad(block)(*inputs()), grad(plain_block)(*inputs()), TOLERANCE)


def test_eager_calls_compile_once():
    events = []
    listener = lambda event, *_, **__: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        grad(block)(*inputs(batch=3))
        assert any("backend_compile" in event for event in events)
        events.clear()
        grad(block)(*inputs(batch=3))
        assert not any("backend_compile" in event for event in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@cases("layer", LAYERS)
def test_second_derivatives_match_finite_differences(layer):
    with jax.enable_x64():
        args = [a.astype("float64") for a in inputs(batch=2)]
        first = jax.jit(grad(LAYERS[layer][0]))
        moved = lambda step: first(*(a + step * np.cos(a) for a in args))
        want = jax.tree.map(lambda a, b: (a - b) / 2e-7, moved(1e-7), moved(-1e-7))
        assert_close(jax.jit(jvp(first))(*args), want, 1e-5)


SUBSETS = [m for m in itertools.product([1, None], *[[0, None]] * 3) if set(m) != {None}]


@cases(
    "layer, mapped",
    [("block", m) for m in SUBSETS]
    + list(itertools.product(["mixed", "others"], SUBSETS[::7] + SUBSETS[11:12])),
    ids=str,
)
@pytest.mark.slow
def test_vmap(layer, mapped):
    both = lambda f: lambda *a: (jax.vmap(grad(f), mapped)(*a), grad(jax.vmap(f, mapped))(*a))
    check(both, layer, inputs(mapped, size=3))


@cases("layer", LAYERS)
def test_nested_vmap(layer):
    x, w, *rest = inputs((0, 0, None, None), size=2)
    nested = lambda f: jax.vmap(jax.vmap(f, (0, None, None, None)), (None, 0, None, None))
    check(lambda f: grad(nested(f)), layer, (x, w, *rest))


@cases("transform", [grad, lambda f: jvp(grad(f))])
def test_statistics_pool_over_a_vmap_axis(transform):
    got = jax.jit(transform(per_sample(block)))(*inputs())
    assert_close(got, jax.jit(transform(plain_block))(*inputs()), TOLERANCE)


@cases("mapped", [(None, None, 0, None), (None,) * 4], ids=str)
def test_a_named_axis_that_x_lacks(mapped):
    over = partial(jax.vmap, in_axes=mapped, axis_name="i", axis_size=4)
    check(lambda f: grad(over(partial(f, axis_name="i"))), "block", inputs(mapped))


def test_pooled_statistics_are_unmapped():
    x = normal(3, 5, 8)
    norm = lambda x: jaxdnn.batch_norm(x, training=True, axis_name="i")[1]
    stats = jax.vmap(norm, out_axes=None, axis_name="i")(x)
    assert_close(stats, (x.mean((0, 1)), x.var((0, 1), ddof=1)))
    constant = jax.vmap(norm, out_axes=None, axis_name="i")(np.full((3, 5, 8), 1e15, "float32"))
    assert not constant.var.any()


def test_transposing_a_convolution_gives_conv_transpose():
    x, w, *_ = inputs()
    f = lambda x: jaxdnn.conv(x, w, stride=2, padding=1)
    (got,) = jax.linear_transpose(f, x)(f(x))
    assert_close(got, jaxdnn.conv_transpose(f(x), w, stride=2, padding=1, output_padding=1))


@cases("wrap", [lambda f: f, jax.checkpoint, scan])
def test_the_mask_is_written_only_for_a_backward_pass(wrap):
    writes_mask = lambda f: " mask " in jax.jit(f).lower(*inputs()).as_text()
    assert not writes_mask(wrap(block))
    assert writes_mask(grad(wrap(block)))


def test_convs_saveable_spares_the_second_convolution():
    def convolutions(policy):
        step = jax.value_and_grad(loss(jax.checkpoint(block, policy=policy)), EVERY)
        return [row.op for row in jaxdnn.explain(step, *inputs()).rows].count("conv")

    assert convolutions(jax.checkpoint_policies.dots_saveable) == 2
    assert convolutions(jaxdnn.convs_saveable) == 1
    assert jaxdnn.convs_saveable(lax.dot_general_p) and not jaxdnn.convs_saveable(lax.sin_p)


def symbolic():
    return jax.export.symbolic_args_specs(inputs(), ("n, ...", None, None, None))


@cases("layer", LAYERS)
def test_export_uses_the_definitions_and_takes_any_batch(layer):
    ours, plain = LAYERS[layer]
    with jaxdnn.config(implementation="native"):
        exported = jax.export.export(jax.jit(grad(ours)), platforms=["cpu", "cuda"])(*symbolic())
    assert "jaxdnn_" not in re.sub(r"loc\(.*", "", exported.mlir_module())
    for args in (inputs(batch=1), inputs(batch=5)):
        assert_close(exported.call(*args), jax.jit(grad(plain))(*args), TOLERANCE)


def test_export_of_a_named_implementation_never_falls_back():
    export = jax.export.export(jax.jit(partial(block, implementation="native")))
    with pytest.raises(jaxdnn.Unsupported, match="symbolic"):
        export(*symbolic())
    with pytest.raises(ValueError, match="jaxdnn_"):
        export(*inputs())


def test_a_donated_step_stays_right_over_many_runs():
    """On a GPU, the later runs replay a captured graph."""

    def train(f):
        def step(params, x):
            gradients = jax.grad(lambda p: jnp.square(f(x, *p)).mean())(params)
            return jax.tree.map(lambda p, g: p - 0.05 * g, params, gradients)

        step, params = jax.jit(step, donate_argnums=0), tuple(map(jnp.array, inputs()[1:]))
        for seed in range(12):
            params = step(params, normal(8, 6, 6, 16, seed=seed))
        return params

    assert_close(train(block), train(plain_block), 1e-3)
