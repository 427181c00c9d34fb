"""`jaxdnn.optim` against `torch.optim`."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdnn import optim
from reference import tensor, torch
from support import assert_close, cases, normal

each_implementation = cases("implementation", ["xla", "native"])
SHAPES = [(), (3,), (1025,), (7, 33), (4, 3, 3, 64), (0, 2)]
ADAM, SGD = (optim.adam_init, optim.adam_update), (optim.sgd_init, optim.sgd_update)
OPTIMIZERS = {
    "adam": (*ADAM, {}, torch.optim.Adam),
    "adam with decay": (
        *ADAM,
        dict(b1=0.5, b2=0.9, eps=0.1, weight_decay=0.3),
        partial(torch.optim.Adam, betas=(0.5, 0.9), eps=0.1, weight_decay=0.3),
    ),
    "adamw": (
        *ADAM,
        dict(weight_decay=0.3, decoupled=True),
        partial(torch.optim.AdamW, weight_decay=0.3),
    ),
    "sgd": (*SGD, {}, torch.optim.SGD),
    "momentum": (*SGD, o := dict(momentum=0.9, weight_decay=0.3), partial(torch.optim.SGD, **o)),
    "nesterov": (*SGD, o := dict(momentum=0.9, nesterov=True), partial(torch.optim.SGD, **o)),
}


def tree(seed=0, dtypes=("float32",)):
    return [normal(*shape, dtype=dtype, seed=seed) for dtype in dtypes for shape in SHAPES]


@each_implementation
@cases("name", OPTIMIZERS)
def test_ten_steps_are_pytorchs(name, implementation):
    init, update, options, theirs = OPTIMIZERS[name]
    params = tree(dtypes=("float32", "float64"))
    rates, tensors = [0.01 * (1 + i % 3) for i in range(len(params))], [*map(tensor, params)]
    reference = theirs([dict(params=[t], lr=rate) for t, rate in zip(tensors, rates)])
    step = jax.jit(partial(update, **options, implementation=implementation), donate_argnums=2)
    with jax.enable_x64():
        state = init(params)
        for seed in range(1, 11):
            grads = tree(seed, ("float32", "float64"))
            params, state = step(params, grads, state, learning_rate=rates)
            for t, g in zip(tensors, grads):
                t.grad = tensor(g)
            reference.step()
    for got, want in zip(params, tensors):
        assert_close(got, want.numpy(), 1e-6 if got.dtype == "float32" else 1e-13)


@each_implementation
@cases("gradient_type", [None, "float32"])
def test_half_precision_parameters_have_a_float32_state(gradient_type, implementation):
    params = tree(dtypes=("float16", "bfloat16", "float32"))
    grads = [g.astype(gradient_type or p.dtype) for p, g in zip(params, tree(1) * 3)]
    new, state = optim.adam_update(
        params, grads, optim.adam_init(params), learning_rate=0.5, implementation=implementation
    )
    assert [a.dtype for a in new] == [p.dtype for p in params]
    assert_close(
        new, [np.float64(p) - 0.5 * np.sign(np.float64(g)) for p, g in zip(params, grads)], 4e-3
    )
    assert_close(state.nu, [np.float64(g) ** 2 / 1000 for g in grads], 1e-6)


@each_implementation
def test_a_zero_gradient_in_float16_and_a_gradient_of_none(implementation):
    params = dict(a=jnp.ones(5, "float16"), frozen=dict(b=jnp.ones(2), steps=jnp.ones(3)))
    new, state = optim.adam_update(
        params,
        dict(a=jnp.zeros(5, "float16"), frozen=None),
        optim.adam_init(params),
        learning_rate=1.0,
        weight_decay=dict(a=0.0, frozen=1.0),
        implementation=implementation,
    )
    assert_close((new, state), (params, optim.adam_init(params)._replace(count=1)), 0)


def test_hundreds_of_leaves_are_one_call_in_place():
    params = [jnp.full(i % 7 + 1, float(i)) for i in range(250)]
    update = partial(optim.sgd_update, learning_rate=0.5, implementation="native")
    lowered = jax.jit(update, donate_argnums=(0, 2)).lower(params, params, optim.sgd_init(params))
    assert lowered.as_text().count("custom_call @jaxdnn_") == 1
    assert " copy(" not in lowered.compile().as_text()
    assert_close(
        update(params, params, optim.sgd_init(params))[0], [np.asarray(p) / 2 for p in params], 0
    )


def test_under_vmap_and_grad():
    def run(implementation, rates):
        def loss(rate):
            new, _ = optim.adam_update(
                tree(),
                tree(1),
                optim.adam_init(tree()),
                learning_rate=rate,
                implementation=implementation,
            )
            return sum(jnp.square(a).sum() for a in new)

        return jax.vmap(jax.value_and_grad(loss))(rates)

    assert_close(*(jax.jit(partial(run, i))(np.float32([0.1, 0.5])) for i in ("native", "xla")))


@cases("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_are_not_gathered(kind):
    mesh = jax.make_mesh((2,), ("n",), (kind,), devices=jax.devices("cpu")[:2])
    params = [normal(4, 6), normal(4, 6, seed=1), normal(3)]
    step = jax.jit(
        lambda p, **o: optim.adam_update(p, p, optim.adam_init(p), learning_rate=0.1, **o),
        static_argnames="implementation",
    )
    want = step(params)
    with jax.set_mesh(mesh):
        params = jax.device_put(
            params, [NamedSharding(mesh, s) for s in (P("n"), P(None, "n"), P())]
        )
        assert "all-gather" not in step.lower(params).compile().as_text()
        assert "jaxdnn_" not in step.trace(params).lower(lowering_platforms=("cuda",)).as_text()
        assert_close([step(params), step(params, implementation="native")], [want, want])


def test_the_state_pickles_and_saves_with_orbax(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    params = dict(w=normal(3, 4))
    _, state = optim.adam_update(params, params, optim.adam_init(params), learning_rate=0.1)
    assert b"jaxdnn.optim" in pickle.dumps(state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            tmp_path / "saved", pickle.loads(pickle.dumps(state))._replace(count=state.count)
        )
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", optim.adam_init(params))
    assert type(restored) is optim.AdamState
    assert_close(restored, state, 0)


@cases(
    "change, error, message",
    [
        (dict(grads=dict(w=np.ones(3))), ValueError, r"grads\['w'\] has shape \(3,\).*\(2,\)"),
        (dict(grads=dict(v=np.ones(2))), ValueError, "grads must be a pytree shaped like params"),
        (dict(state=optim.SgdState({})), TypeError, "state is .* AdamState"),
        (dict(learning_rate=np.ones(2)), ValueError, r"learning_rate has shape \(2,\)"),
        (dict(b2=1.0), ValueError, "b2 is 1.0; it must be at least 0 and less than 1"),
        (dict(params=dict(w=np.arange(2))), TypeError, r"params\['w'\] has type int"),
    ],
)
def test_errors(change, error, message):
    params = dict(w=np.ones(2))
    args = dict(params=params, grads=params, state=optim.adam_init(params), learning_rate=0.1)
    with pytest.raises(error, match=message):
        optim.adam_update(**args | change)
