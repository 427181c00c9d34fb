"""Many small weights are cast in one launch, and get the values and gradients that they had."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulator
import jaxdnn
from jaxdnn._core import device, settings
from jaxdnn._ops import cast_weights
from support import cases, normal, strictly, targets, with_gradients

X = normal(2, 3, 3, 4, dtype="bfloat16")


def weights(count):
    return [normal(1, 1, 4, 4, seed=i, scale=0.5) for i in range(count + 1)]


def network(ws, x):
    """It is linear in its first weight, which the last layer has."""
    for w in ws[1:]:
        x = jaxdnn.conv(x, w.astype(x.dtype), activation=("leaky_relu", 0.5))
    return jaxdnn.conv(x, ws[0].astype(x.dtype))


@cases("count, launches", [(7, 0), (8, 1), (39, 1), (40, 2)])
def test_neighbours_share_a_launch(count, launches):
    traced = jax.jit(with_gradients(jaxdnn.accelerate(network))).trace(weights(count), X)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@jaxdnn_cast_w") == launches


def test_constants_are_left_to_the_compiler():
    closed = partial(jaxdnn.accelerate(network), weights(8))
    assert "cast_weights" not in targets(closed, X, platform="cuda")


@cases("size, has_kernel", [(2**31 - 4, True), (2**31, False)])
def test_more_than_the_kernel_can_index_is_left_to_the_compiler(size, has_kernel):
    cast = partial(cast_weights.cast_weights, jnp.dtype("bfloat16"))
    weight = jax.ShapeDtypeStruct((4, size // 4), "float32")
    assert ("cast_weights" in targets(cast, weight, platform="cuda")) == has_kernel


TRANSFORMS = {
    "grad": with_gradients,
    "vmap": lambda f: lambda ws, x: jax.vmap(lambda w: f([*ws[:-1], w], x))(jnp.stack(ws[:2])),
    "jvp": lambda f: lambda ws, x: jax.jvp(lambda w: f([*ws[:-1], w], x), ws[:1], ws[1:2]),
    "transpose": lambda f: (
        lambda ws, x: jax.linear_transpose(lambda w: f([w, *ws[1:]], x), ws[0])(x)
    ),
}


@cases("name", TRANSFORMS)
def test_the_transforms(name):
    got, want = (
        strictly(TRANSFORMS[name](f))(weights(8), X) for f in (jaxdnn.accelerate(network), network)
    )
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
@pytest.mark.slow
@cases("dtype", ["bfloat16", "float16"])
def test_the_kernel_rounds_each_element(dtype):
    arrays = [
        normal(*shape, scale=1e4) for shape in ((3, 3, 20, 12), (4,), (1028,), (5, 8), (2, 2))
    ]
    kernel = partial(
        cast_weights._in_one_launch, dtype=jnp.dtype(dtype), options=settings.current()
    )
    with emulator.unless_on_a_gpu(device.CARDS["H100"]):
        got = jax.jit(kernel)(*arrays)
    for rounded, array in zip(got, arrays, strict=True):
        np.testing.assert_array_equal(rounded, jnp.asarray(array).astype(dtype))
