"""Unchanged models of each framework. The counts catch an upgrade that switches recognition off."""

import os
from functools import partial

os.environ["KERAS_BACKEND"] = "jax"

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdnn
from accelerated import assert_alike, check, jitter, recognised
from support import cases, normal

KEY = jax.random.key(0)
X = normal(4, 6, 6, 8) * 2 + 1
BLOCK = {"conv": 1, "batch_norm+residual+relu": 1}


pytestmark = pytest.mark.usefixtures("as_users_write")


def linen(body, x=X):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(x)

    return partial(Model().apply, mutable=["batch_stats"]), (jitter(Model().init(KEY, x)), x)


def block(x, train=True, **options):
    y = nn.Conv(8, (3, 3), use_bias=False, dtype=x.dtype)(x)
    return nn.relu(nn.BatchNorm(not train, momentum=0.5, dtype=x.dtype, **options)(y) + x)


LINEN = {
    "block": (block, BLOCK),
    "two-pass variance": (partial(block, use_fast_variance=False, use_scale=False), BLOCK),
    "inference": (partial(block, train=False), {"conv+bias+residual+relu": 1}),
    "group norm": (
        lambda x: nn.gelu(nn.GroupNorm(4, dtype=x.dtype)(x)),
        {"group_norm+gelu_tanh": 1},
    ),
    "depthwise": (
        lambda x: nn.relu6(nn.Conv(8, (3, 3), 2, feature_group_count=8, dtype=x.dtype)(x)),
        {"conv+bias+clipped_relu(6)": 1},
    ),
    "transposed": (
        lambda x: nn.hard_swish(nn.ConvTranspose(3, (3, 3), (2, 2), dtype=x.dtype)(x)),
        {"conv_transpose+bias+hard_swish": 1},
    ),
    "pools": (
        lambda x: nn.avg_pool(nn.max_pool(x, (3, 3), (2, 2), "SAME"), (2, 2)),
        {"max_pool": 1, "avg_pool": 1},
    ),
    "resize": (lambda x: jax.image.resize(x, (4, 12, 9, 8), "bilinear"), {"resize": 1}),
}


@cases("dtype, tolerance", [("float32", 2e-4), ("bfloat16", 0.08)])
@cases("name", LINEN)
def test_linen(name, dtype, tolerance):
    body, expected = LINEN[name]
    check(*linen(body, jnp.asarray(X, dtype)), expected, tolerance=tolerance)


@cases("fast", [True, False])
@cases("inside", [True, False])
def test_linen_under_shard_map(inside, fast):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    spread = lambda f: jax.shard_map(
        lambda *a: f(*a), mesh=mesh, in_specs=(P(), P("d")), out_specs=(P("d"), P())
    )
    with jax.default_device(jax.devices("cpu")[0]):
        fn, args = linen(partial(block, axis_name="d", use_fast_variance=fast))
        check(spread(fn), args, BLOCK) if inside else check(fn, args, BLOCK, spread)


@cases("kind", [AxisType.Auto, AxisType.Explicit])
def test_linen_on_a_sharded_batch(kind):
    fn, (variables, x) = linen(lambda x: nn.GroupNorm(2)(nn.relu(nn.BatchNorm(False)(x))))
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])):
        args = (
            jax.device_put(variables, NamedSharding(mesh, P())),
            jax.device_put(x, NamedSharding(mesh, P("d"))),
        )
        check(fn, args, {"batch_norm+relu": 1, "group_norm": 1})


@cases("dtype, tolerance", [("float32", 2e-4), ("bfloat16", 0.08)])
def test_nnx_updates_its_statistics_and_random_state(dtype, tolerance):
    def make():
        options = dict(dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0))
        return nnx.Sequential(
            nnx.Conv(8, 8, (3, 3), use_bias=False, **options),
            nnx.BatchNorm(8, **options),
            nnx.relu,
            nnx.Dropout(0.5, rngs=options["rngs"]),
            nnx.GroupNorm(8, 2, **options),
        )

    def train(wrap):
        model, step = make(), nnx.jit(nnx.grad(lambda m: jnp.sin(wrap(m)(X)).sum()))
        return [step(model), step(model), nnx.state(model, (nnx.BatchStat, nnx.RngCount))]

    assert_alike(train(jaxdnn.accelerate), train(lambda m: m), tolerance)
    expected = {"conv": 1, "batch_norm+relu": 1, "group_norm": 1}
    assert recognised(lambda x: jaxdnn.accelerate(make())(x), X) == expected


@cases("mode, norm", [("batch", {"batch_norm+residual+relu": 1}), ("ema", {})])
def test_equinox(mode, norm):
    eqx = pytest.importorskip("equinox")
    layers, state = eqx.nn.make_with_state(
        lambda: [
            eqx.nn.Conv2d(6, 6, 3, padding=1, key=KEY),
            eqx.nn.BatchNorm(6, "b", mode=mode),
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.ConvTranspose2d(6, 4, 3, 2, key=KEY),
            eqx.nn.GroupNorm(2, 4),
        ]
    )()
    params, static = eqx.partition(layers, eqx.is_inexact_array)

    def model(params, x, state):
        conv, norm, pool, up, group = eqx.combine(params, static)
        y, state = norm(conv(x), state)
        y = jax.image.resize(up(pool(jax.nn.relu(y + x))), (4, 9, 11), "linear")
        return jax.nn.silu(group(y)), state

    others = {
        "conv+bias": 1,
        "max_pool": 1,
        "conv_transpose+bias": 1,
        "resize": 1,
        "group_norm+silu": 1,
    }
    mapped = jax.vmap(model, (None, 0, None), (0, None), axis_name="b")
    check(mapped, (jitter(params), X, state), others | norm)


def keras_call(model, x, training):
    variables = [
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    return partial(model.stateless_call, training=training), (*jitter(variables), x)


@cases("policy, tolerance", [("float32", 2e-4), ("mixed_bfloat16", 0.08)])
def test_keras(policy, tolerance):
    keras = pytest.importorskip("keras")
    L, x, o = keras.layers, keras.Input(X.shape[1:]), dict(dtype=policy)
    y = L.BatchNormalization(**o)(L.Conv2D(8, 3, padding="same", use_bias=False, **o)(x))
    y = L.AveragePooling2D(2, **o)(L.ReLU(**o)(L.Add(**o)([y, x])))
    y = L.Activation("gelu", **o)(L.GroupNormalization(2, **o)(L.Conv2DTranspose(4, 3, 2, **o)(y)))
    expected = BLOCK | {"avg_pool": 1, "conv_transpose+bias": 1, "group_norm+gelu": 1}
    check(*keras_call(keras.Model(x, y), X, True), expected, tolerance=tolerance)


def test_keras_fit_uses_the_accelerated_call():
    keras = pytest.importorskip("keras")

    def weights_after_fit(wrap):
        keras.utils.set_random_seed(0)
        L = keras.layers
        model = keras.Sequential(
            [keras.Input(X.shape[1:]), L.Conv2D(8, 3, padding="same"), L.BatchNormalization()]
        )
        model.stateless_call = wrap(model.stateless_call)
        model.compile("sgd", "mse")
        model.fit(X, X, epochs=2, verbose=0, shuffle=False)
        return model.get_weights()

    assert_alike(weights_after_fit(jaxdnn.accelerate), weights_after_fit(lambda f: f))
