"""`compare`, and what it shares with `explain` and `profile`: models, layer names and summaries."""

import os
from functools import partial

os.environ["KERAS_BACKEND"] = "jax"

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdnn
from jaxdnn import accelerate
from jaxdnn._tools.in_float32 import in_float32
from support import assert_close, cases, normal

pytestmark = pytest.mark.usefixtures("as_users_write")

KEY = jax.random.key(0)
X = normal(4, 6, 6, 8)


class Linen(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), use_bias=False, dtype=self.dtype, name="stem")(x)
        x = nn.relu(nn.BatchNorm(False, dtype=self.dtype, name="norm")(x))
        return nn.RMSNorm(reduction_axes=1, dtype=self.dtype, name="last")(x)


class Nnx(nnx.Module):
    def __init__(self):
        self.stem = nnx.Conv(8, 8, (3, 3), use_bias=False, rngs=nnx.Rngs(0))
        self.body = nnx.Sequential(nnx.BatchNorm(8, rngs=nnx.Rngs(0)), nnx.relu)
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.dropout(nnx.remat(lambda body, x: body(x))(self.body, self.stem(x)))


def linen(dtype="float32"):
    model = Linen(dtype)
    return partial(model.apply, mutable="batch_stats"), model.init(KEY, X), X


def equinox():
    layers = [eqx.nn.Conv2d(6, 4, 3, key=KEY), eqx.nn.GroupNorm(2, 4)]
    return lambda model, x: jax.vmap(model)(x), eqx.nn.Sequential(layers), X


def keras():
    keras = pytest.importorskip("keras")
    layers = [
        keras.layers.Conv2D(8, 3, name="stem"),
        keras.layers.GroupNormalization(2, name="norm"),
    ]
    return keras.Sequential([keras.Input(X.shape[1:]), *layers], name="net"), X


def haiku():
    hk = pytest.importorskip("haiku")
    net = hk.transform(lambda x: hk.GroupNorm(2, name="norm")(hk.Conv2D(8, 3, name="stem")(x)))
    return net.apply, net.init(KEY, X), None, X


def by_hand():
    def net(params, x):
        x = jax.lax.conv(x, params["stem"]["w"].astype(x.dtype), (1, 1), "SAME")
        mean, var = (f(x, (0, 2, 3), keepdims=True) for f in (jnp.mean, jnp.var))
        return (x - mean) * jax.lax.rsqrt(var + 1e-5) * params["norm"]["scale"]

    return net, {"stem": {"w": normal(4, 6, 3, 3)}, "norm": {"scale": normal(4, 1, 1)}}, X


@cases(
    "make, conv, norm",
    [
        (linen, "Linen/stem", "Linen/norm"),
        (lambda: (Nnx(), X), "stem", "body/layers/0"),
        (equinox, "layers/0", "layers/1"),
        (keras, "stem", "norm"),
        (haiku, "stem", "norm"),
        (by_hand, "stem", "norm"),
    ],
)
def test_each_framework_compares_and_names_its_layers(make, conv, norm, monkeypatch):
    monkeypatch.setattr("jaxdnn._tools.compare._SECONDS_A_ROUND", 1e-3)
    report = jaxdnn.compare(*make())
    layers = {row.op.replace("batch_", "").replace("group_", ""): row.layer for row in report.rows}
    assert layers["conv"] == layers["conv_weight_grad"] == conv
    assert layers["norm"] == layers["norm_grad"] == norm
    assert 0 < report.error < 1e-4 and report.plain_error < 1e-4


def test_the_figures_and_how_they_show(tmp_path):
    apply, variables, x = linen("bfloat16")
    report = jaxdnn.compare(accelerate(apply), variables, x, grad=False)
    exact = np.asarray(linen()[0](variables, x)[0], "float64")
    for error, fn in ((report.error, accelerate(apply)), (report.plain_error, apply)):
        gap = np.asarray(jax.jit(fn)(variables, x)[0], "float64") - exact
        assert error == pytest.approx(np.linalg.norm(gap) / np.linalg.norm(exact), 0.02)
    if jax.default_backend() == "cpu":  # On a GPU, both sides may round alike.
        assert report.error != report.plain_error  # Though `fn` came accelerated.
    assert report.speedup == report.plain_seconds / report.seconds
    assert (
        0 < report.seconds < report.compile_seconds
        and 0 < report.plain_seconds < report.plain_compile_seconds
    )
    assert min(report.memory, report.plain_memory) > 1.5 * x.nbytes
    assert {row.layer: row.op for row in report.unfused}["Linen/last"] == "rsqrt"
    assert not any("grad" in row.op for row in report.rows)

    opening = str(report).partition("\nop ")[0].splitlines()
    assert opening[0].startswith(f"{report.speedup:.2f}x") and "Linen/last" in "".join(opening)
    assert len(opening) <= 24 and max(map(len, opening)) <= 100
    assert f"{report.speedup:.2f}x" in report._repr_html_()
    for by_kind in (report.seconds_by_kind, report.plain_seconds_by_kind):
        assert by_kind["convolutions"] > 0 == by_kind["pools and resizes"]
    (axes,) = (figure := report.plot()).axes
    drawn = sum(bar.get_width() for bar in axes.patches if bar.get_y() < 0)
    assert drawn == pytest.approx(1e3 * sum(report.plain_seconds_by_kind.values()))
    figure.savefig(tmp_path / "compare.png")


@cases(
    "args, options, error, cause",
    [
        ((None, X), {}, TypeError, "must be a function or a model"),
        ((jnp.sin, np.arange(3)), {}, ValueError, "first argument has no float.*grad=False"),
        ((jnp.argmax, X), {}, ValueError, "result has no float.*grad=False"),
        ((jnp.sin, jax.ShapeDtypeStruct((3,), "float32")), {}, TypeError, "give arrays"),
        ((jnp.sin, X), dict(grad="no"), TypeError, "grad is"),
        ((jnp.sin, X), dict(dtype=jnp.int8), ValueError, "dtype is"),
    ],
)
def test_bad_input(args, options, error, cause):
    with pytest.raises(error, match=f"compare: .*{cause}"):
        jaxdnn.compare(*args, **options)


def test_the_reference_is_float32_throughout():
    def f(dtype, x, w):
        x, w = x.astype(dtype), w.astype(dtype)
        body = lambda x, _: (jax.nn.relu(jaxdnn.conv(x, w, padding="same")) * 0.25, x.sum())
        x, sums = jax.lax.scan(jax.checkpoint(body), x, length=2)
        x = jax.lax.cond(sums[0] > 0, jnp.sin, jnp.cos, x[np.array([0, 0, 1])])
        return jnp.square(nn.max_pool(x, (2, 2))).sum().astype("float32")

    args = X, normal(3, 3, 8, 8)
    narrow = jax.make_jaxpr(jax.value_and_grad(partial(f, "bfloat16"), (0, 1)))(*args)
    want = jax.jit(jax.value_and_grad(partial(f, "float32"), (0, 1)))(*args)
    assert_close(jax.jit(partial(in_float32, narrow))(*args), jax.tree.leaves(want), 1e-4)


@cases("tool", [jaxdnn.explain, jaxdnn.profile])
def test_an_nnx_model_in_training_is_left_as_it_was(tool):
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    model = accelerate(Nnx())
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before = jax.tree.leaves((model, optimizer))
    assert [row.op for row in tool(model, X).rows] == ["conv", "batch_norm"]
    assert "conv_weight_grad" in [row.op for row in tool(step, model, optimizer, X).rows]
    assert all(a is b for a, b in zip(before, jax.tree.leaves((model, optimizer)), strict=True))


def test_a_long_report_is_summarised_with_the_passes_that_are_left():
    class Dense(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(45):
                x = jnp.concatenate([x, nn.relu(nn.Conv(2, (1, 1))(x))], -1)
            return x

    report = jaxdnn.explain(accelerate(Dense()).apply, jax.eval_shape(Dense().init, KEY, X), X)
    assert [row.layer for row in report.rows] == [f"Dense/Conv_{i}" for i in range(45)]
    assert {each.ops for each in report.passes} == {("concatenate",)}
    text = str(report)
    assert text.startswith("45 calls") and len(text.splitlines()) < 15
    assert "45 x concatenate (Dense)" in text and "Dense/Conv_0 and " in text


def test_weight_normalisation_is_no_missed_norm():
    model = accelerate(nn.WeightNorm(nn.Conv(8, (3, 3))))
    report = jaxdnn.explain(model.apply, model.init(KEY, X), X, platform="gpu")
    assert [row.op for row in report.rows] == ["conv"]
