"""`jaxdnn.linen` and `jaxdnn.nnx` against Flax's own layers, on the same variables."""

import pickle
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdnn.linen
import jaxdnn.nnx
from accelerated import assert_alike, jitter, recognised, results
from support import assert_close, cases, normal

X = normal(4, 6, 6, 8) * 2 + 1
KEY = jax.random.key(0)
TRAINING = dict(use_running_average=False)

# The layer, its options, and whether a kernel serves it.
LAYERS = [
    ("Conv", {}, True),
    ("Conv", dict(strides=2, padding="VALID", use_bias=False, kernel_dilation=1), True),
    ("Conv", dict(padding="CIRCULAR", kernel_dilation=2, feature_group_count=2), True),
    ("Conv", dict(padding="REFLECT", mask=np.tril(np.ones((3, 3, 8, 8), "float32"))), True),
    ("Conv", dict(kernel_size=3, padding="CAUSAL"), True),
    ("Conv", dict(padding=[(1, 2), (0, 1)], input_dilation=2), True),
    ("Conv", dict(padding=1, input_dilation=2, strides=2), False),
    ("Conv", dict(dtype=jnp.bfloat16, param_dtype=jnp.float16, precision="default"), True),
    ("ConvTranspose", dict(strides=(2, 2)), True),
    ("ConvTranspose", dict(strides=(2, 3), padding="VALID", transpose_kernel=True), True),
    ("ConvTranspose", dict(strides=(2, 2), padding="CIRCULAR", kernel_dilation=(2, 1)), True),
    ("BatchNorm", dict(TRAINING, momentum=0.5), True),
    ("BatchNorm", dict(TRAINING, use_bias=False, use_scale=False, use_fast_variance=False), True),
    ("BatchNorm", dict(TRAINING, dtype=jnp.bfloat16, epsilon=0.1), True),
    ("BatchNorm", dict(use_running_average=True), False),
    ("GroupNorm", dict(num_groups=4), True),
    ("GroupNorm", dict(num_groups=None, group_size=8, use_bias=False, dtype=jnp.bfloat16), True),
    ("InstanceNorm", {}, True),
    ("InstanceNorm", dict(use_scale=False, use_fast_variance=False, dtype=jnp.bfloat16), True),
    ("LayerNorm", {}, True),
    ("LayerNorm", dict(reduction_axes=(1, 3), use_fast_variance=False, epsilon=0.5), False),
    ("LayerNorm", dict(reduction_axes=(2, 3), use_fast_variance=False, epsilon=0.5), True),
    ("LayerNorm", dict(use_bias=False, dtype=jnp.bfloat16), True),
    ("LayerNorm", dict(reduction_axes=1), False),
    ("RMSNorm", {}, True),
    ("RMSNorm", dict(reduction_axes=(2, 3), epsilon=0.5, dtype=jnp.bfloat16), True),
    ("RMSNorm", dict(reduction_axes=1), False),
]
each_layer = cases("name, options, native", LAYERS)


pytestmark = pytest.mark.usefixtures("as_users_write")


def tolerance(options):
    return 0.05 if "dtype" in options else 2e-4


def linen_pair(name, options):
    options = (dict(features=8, kernel_size=(3, 3)) if "Conv" in name else {}) | options
    return getattr(jaxdnn.linen, name)(**options), getattr(nn, name)(**options)


def nnx_pair(name, options):
    sizes = (
        dict(in_features=8, out_features=8, kernel_size=(3, 3))
        if "Conv" in name
        else dict(num_features=8)
    )
    ours, theirs = (
        getattr(m, name)(**sizes | options, rngs=nnx.Rngs(0)) for m in (jaxdnn.nnx, nnx)
    )
    nnx.update(theirs, jitter(nnx.state(theirs)))
    nnx.update(ours, nnx.state(theirs))
    return ours, theirs


@each_layer
def test_linen(name, options, native):
    ours, theirs = linen_pair(name, options)
    assert_alike(ours.init(KEY, X), theirs.init(KEY, X), 0)
    args = jitter(theirs.init(KEY, X)), X
    fast, plain = (partial(layer.apply, mutable=["batch_stats"]) for layer in (ours, theirs))
    assert_alike(results(fast, args), results(plain, args), tolerance(options))
    assert bool(recognised(fast, *args)) == native


@each_layer
def test_nnx(name, options, native):
    ours, theirs = nnx_pair(name, options)
    step = nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(layer(X).astype("float32")).sum()))
    assert_alike(
        (step(ours), nnx.state(ours)), (step(theirs), nnx.state(theirs)), tolerance(options)
    )
    assert bool(recognised(lambda x: nnx.clone(ours)(x), X)) == native


def network(module, fused):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, mask=None):
            h, norm = module.Conv(8, (3, 3))(x), module.BatchNorm()
            if fused:
                return norm(h, False, mask=mask, residual=x, activation="relu")
            return nn.relu(norm(h, False, mask=mask) + x)

    return Network()


@cases("mask", [None, X > 0])
def test_a_flax_checkpoint_loads_and_the_epilogue_is_fused(mask):
    ours, theirs = network(jaxdnn.linen, True), network(nn, False)
    args = jitter(theirs.init(KEY, X)), X
    fast, plain = (partial(m.apply, mask=mask, mutable=["batch_stats"]) for m in (ours, theirs))
    assert_alike(results(fast, args), results(plain, args))
    assert recognised(fast, *args)["batch_norm+residual+relu"] == (mask is None)


@cases(
    "name, op",
    [("LayerNorm", "layer_norm"), ("RMSNorm", "rms_norm"), ("InstanceNorm", "group_norm")],
)
@cases(
    "dtype, mask",
    [("float32", None), ("bfloat16", None), ("float32", X > 0)],
    ids=["f32", "bf16", "mask"],
)
def test_norms_fuse_their_epilogue_unless_masked(name, op, dtype, mask):
    x, (ours, theirs) = X.astype(jnp.dtype(dtype)), linen_pair(name, {})
    variables = jitter(theirs.init(KEY, x))
    for layers in ([partial(m.apply, variables) for m in (ours, theirs)], nnx_pair(name, {})):
        fused = partial(layers[0], mask=mask, residual=X, activation="silu")
        got, want = fused(x), nn.silu(layers[1](x, mask=mask) + X)
        assert got.dtype == want.dtype
        assert_close(got, want)
        assert recognised(fused, x)[f"{op}+residual+silu"] == (mask is None)


@cases("name", ["LayerNorm", "RMSNorm"])
def test_statistics_over_a_named_axis_are_flaxs(name):
    ours, theirs = linen_pair(name, dict(axis_name="shards", use_scale=False))
    variables = jitter(theirs.clone(axis_name=None).init(KEY, X))
    mapped = lambda layer: jax.vmap(partial(layer.apply, variables), axis_name="shards")(X)
    assert_close(mapped(ours), mapped(theirs))


def test_immutable_statistics_raise_as_in_flax():
    layer = jaxdnn.linen.BatchNorm(False)
    with pytest.raises(Exception, match="immutable"):
        layer.apply(layer.init(KEY, X), X)


def test_nnx_fuses_its_epilogue():
    ours, theirs = nnx_pair("Conv", {})
    fused = lambda x: ours(x, residual=x, activation=jax.nn.silu)
    assert recognised(fused, X) == {"conv+bias+residual+silu": 1}
    assert_alike(fused(X), jax.nn.silu(theirs(X) + X))


def test_layers_pickle_and_save_with_orbax(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    layer = pickle.loads(pickle.dumps(jaxdnn.linen.GroupNorm(2)))
    assert type(layer) is jaxdnn.linen.GroupNorm and layer.num_groups == 2
    ours, theirs = nnx_pair("BatchNorm", TRAINING)
    ours(X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(pickle.loads(pickle.dumps(ours))))
        checkpointer.wait_until_finished()
        nnx.update(theirs, checkpointer.restore(tmp_path / "saved", nnx.state(theirs)))
    assert_alike(nnx.state(theirs), nnx.state(ours), 0)
