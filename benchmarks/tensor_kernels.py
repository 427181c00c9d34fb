"""`jaxdnn.tensor`'s kernels on 256 MB as a share of copy bandwidth, and Adam against its peers."""

import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import device_time

REPEATS = 9


def _calls(x: Any, y: Any) -> dict[str, tuple[float, Callable[..., Any], list[Any]]]:
    """Each with the bytes that it must move, in multiples of x's."""
    import jax.numpy as jnp

    from jaxdnn import tensor as T

    channels, half = jnp.ones(x.shape[-1]), (*x.shape[:3], x.shape[3] // 2)
    region = dict(dest_start=(0,) * 4, src_start=(0, 0, 0, half[3]), size=half)
    calls: dict[str, Any] = {
        "affine": (2, partial(T.affine, scale=2.0, shift=1.0), [x]),
        "affine by channel": (2, T.affine, [x, channels, channels]),
        "affine by element": (4, T.affine, [x, y, -y]),
        "weighted_sum": (3, lambda *a, **o: T.weighted_sum(a, [2, 3], **o), [x, y]),
        "threshold": (2, partial(T.threshold, value=0.5), [x]),
        "add_padded": (2.5, T.add_padded, [x, y[..., : half[3]]]),
        "multiply_padded": (3 - 1 / x.shape[1], T.multiply_padded, [x, y[:, 1:]]),
        "shortcut": (2.5, T.shortcut, [x, jnp.tile(y[..., : half[3]], (1, 2, 2, 1))]),
        # `dest` is not donated here, so it is copied first.
        "copy_region": (3, partial(T.copy_region, **region), [x, y]),
        "to_channels_first": (2, T.to_channels_first, [x]),
        "to_channels_last": (2, T.to_channels_last, [x.transpose(0, 3, 1, 2)]),
        "to_channels_last, 4 channels": (2, T.to_channels_last, [x.reshape(len(x), 4, -1)]),
        "dot": (2, T.dot, [x, y]),
        "sum_to a bias": (1, partial(T.sum_to, shape=x.shape[-1:]), [x]),
    }
    calls |= {name: (2, getattr(T, name), [abs(x)]) for name in ("exp", "log", "log10")}
    for axis in range(4):
        small = 1 / x.shape[axis]
        calls[f"dot, axis {axis}"] = 2 + small, partial(T.dot, axis=axis), [x, y]
        calls[f"inverse_norm, axis {axis}"] = 1 + small, partial(T.inverse_norm, axis=axis), [x]
        calls[f"l2_normalize, axis {axis}"] = 2, partial(T.l2_normalize, axis=axis), [x]
    return calls


def _microseconds(runs: list[Callable[[], Any]]) -> list[float]:
    for run in runs:
        run()
    return [device_time.median(kernels, REPEATS) for kernels in device_time.trace(runs, REPEATS)]


def tensor_functions(dtype: str) -> None:
    import jax

    shape = (128, 64, 64, 512 // jax.numpy.dtype(dtype).itemsize)
    x, y = (jax.random.normal(jax.random.key(seed), shape, dtype) for seed in range(2))
    calls = _calls(x, y)
    runs = [partial(jax.jit(partial(f, implementation="native")), *a) for _, f, a in calls.values()]
    *times, copy, negate = _microseconds(
        [*runs, *(partial(jax.jit(f), x) for f in (jax.numpy.copy, jax.lax.neg))]
    )
    copy = min(copy, negate)
    print(
        f"{jax.devices()[0].device_kind}, {dtype}: a copy runs at {2e-3 * x.nbytes / copy:.0f} GB/s"
    )
    for (name, (passes, f, args)), run, us in zip(calls.items(), runs, times):
        want = jax.jit(f)(*args).astype("float32")
        error = float(
            jax.numpy.linalg.norm((run() - want).ravel()) / jax.numpy.linalg.norm(want.ravel())
        )
        print(
            f"{name:30}{us:6.0f} us{passes / 2 * copy / us:6.0%}   differs {error:.0e}", flush=True
        )


def _adam_in_torch(shapes: list[tuple[int, ...]]) -> float:
    import torch

    import peers_torch

    params = [torch.randn(shape, device="cuda") for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)
    return peers_torch.microseconds(torch.optim.Adam(params, fused=True).step)


def adam() -> None:
    """Over ResNet-50's arrays, in place."""
    import jax
    import optax

    import networks
    from jaxdnn import optim

    weights, peer = networks.resnet50(True).variables["params"], optax.adam(1e-3)

    def in_optax(params: Any, grads: Any, state: Any) -> Any:
        updates, state = peer.update(grads, state)
        return optax.apply_updates(params, updates), state

    def stepper(init: Any, update: Any) -> Callable[[], Any]:
        grads, step = jax.device_put(weights), jax.jit(update, donate_argnums=(0, 2))
        held = [jax.device_put(weights), jax.jit(init)(grads)]

        def run() -> Any:
            held[:] = step(held[0], grads, held[1])
            return held[0]

        return run

    runs = [
        stepper(optim.adam_init, partial(optim.adam_update, learning_rate=1e-3)),
        stepper(peer.init, in_optax),
    ]
    ours, theirs = _microseconds(runs)
    error = max(
        float(np.abs(a - b).max())
        for a, b in zip(*(jax.tree.leaves(jax.device_get(r())) for r in runs))
    )
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        fused = pool.apply(_adam_in_torch, [[a.shape for a in jax.tree.leaves(weights)]])
    print(
        f"Adam: {ours:.0f} us, Optax {theirs:.0f}, PyTorch fused {fused:.0f}; differs {error:.0e}"
    )


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    tensor_functions("bfloat16")
    tensor_functions("float32")
    adam()
