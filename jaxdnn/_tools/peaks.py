"""The most that a device was seen to do, which is what an op's rates are a share of."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax


def _seconds(step: Callable[..., Array], steps: int, x: Array, *fixed: Array) -> float:
    """Of one step. They run as one program, so that the host's share does not count."""

    @functools.partial(jax.jit, donate_argnums=0)
    def loop(x: Array, *fixed: Array) -> Array:
        return lax.fori_loop(0, steps, lambda _, x: step(x, *fixed), x)

    times = []
    for _ in range(4):
        start = time.perf_counter()
        x = loop(x, *fixed).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times) / steps


@functools.cache
def bandwidth(device: Any) -> float:
    """Bytes a second, read and written, of a pass over an array that no cache holds."""
    x = jax.numpy.ones(2**26, "float32", device=device)
    return 2 * x.nbytes / _seconds(lambda x: x + 1, 2 if device.platform == "cpu" else 64, x)


@functools.cache
def flop_rate(device: Any, dtype: np.dtype) -> float:
    """Of a large matrix product. The data is random, since zeros draw less power and run faster."""
    size, steps = (1024, 2) if device.platform == "cpu" else (4096, 32)
    noise = np.random.default_rng(0).standard_normal((size, size), np.float32)
    x, w = (jax.device_put(a.astype(dtype), device) for a in (noise, noise / size**0.5))
    with jax.default_matmul_precision("default"):
        return 2 * size**3 / _seconds(lax.dot, steps, x, w)
