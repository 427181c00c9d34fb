"""`jaxdnn.tensor`'s kernels on 256 MB beside a copy of as many bytes, and Adam beside its peers."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdnn import optim
from jaxdnn import tensor as T
from jaxdnn._bench import device_time
from jaxdnn._bench.result import Result

REPEATS = 9
_CHANNELS = {"bfloat16": 256, "float32": 128}
Call = tuple[float, Callable[..., Any], Callable[[Any, Any], list[Any]]]


def _calls(shape: tuple[int, ...]) -> dict[str, Call]:
    """Each with the bytes that it must move, in multiples of x's, and its operands from x and y."""
    half = shape[3] // 2
    region: Any = dict(dest_start=(0,) * 4, src_start=(0, 0, 0, half), size=(*shape[:3], half))
    one, two = lambda x, y: [x], lambda x, y: [x, y]
    calls: dict[str, Call] = {
        "affine": (2, partial(T.affine, scale=2.0, shift=1.0), one),
        "affine by channel": (2, T.affine, lambda x, y: [x, *[jnp.ones(shape[3])] * 2]),
        "affine by element": (4, T.affine, lambda x, y: [x, y, -y]),
        "weighted_sum": (3, lambda *a, **o: T.weighted_sum(a, [2, 3], **o), two),
        "threshold": (2, partial(T.threshold, value=0.5), one),
        "add_padded": (2.5, T.add_padded, lambda x, y: [x, y[..., :half]]),
        "multiply_padded": (3 - 1 / shape[1], T.multiply_padded, lambda x, y: [x, y[:, 1:]]),
        "shortcut": (2.5, T.shortcut, lambda x, y: [x, jnp.tile(y[..., :half], (1, 2, 2, 1))]),
        # `dest` is not donated here, so it is copied first.
        "copy_region": (3, partial(T.copy_region, **region), two),
        "to_channels_first": (2, T.to_channels_first, one),
        "to_channels_last": (2, T.to_channels_last, lambda x, y: [x.transpose(0, 3, 1, 2)]),
        "to_channels_last of 4": (2, T.to_channels_last, lambda x, y: [x.reshape(len(x), 4, -1)]),
        "dot": (2, T.dot, two),
        "sum_to a bias": (1, partial(T.sum_to, shape=shape[3:]), one),
    }
    calls |= {n: (2, getattr(T, n), lambda x, y: [abs(x)]) for n in ("exp", "log", "log10")}
    for axis in range(4):
        small = 1 / shape[axis]
        calls[f"dot, axis {axis}"] = 2 + small, partial(T.dot, axis=axis), two
        calls[f"inverse_norm, axis {axis}"] = 1 + small, partial(T.inverse_norm, axis=axis), one
        calls[f"l2_normalize, axis {axis}"] = 2, partial(T.l2_normalize, axis=axis), one
    return calls


def _shape(dtype: str) -> tuple[int, ...]:
    return 128, 64, 64, _CHANNELS[dtype]


CASES = [f"{name} {dtype}" for dtype in _CHANNELS for name in _calls(_shape(dtype))] + ["adam"]


def _seconds(runs: list[Callable[[], Any]]) -> list[float]:
    for run in runs:
        run()
    return [device_time.median(kernels, REPEATS) for kernels in device_time.trace(runs, REPEATS)]


def _tensor_functions(dtype: str, chosen: Sequence[str]) -> Iterator[Result]:
    calls = {f"{name} {dtype}": call for name, call in _calls(_shape(dtype)).items()}
    if not (calls := {name: call for name, call in calls.items() if name in chosen}):
        return
    x, y = (jax.random.normal(jax.random.key(seed), _shape(dtype), dtype) for seed in range(2))
    runs = [
        partial(jax.jit(partial(f, implementation="native")), *operands(x, y))
        for _, f, operands in calls.values()
    ]
    *times, copy, negate = _seconds(
        [*runs, *(partial(jax.jit(f), x) for f in (jnp.copy, jnp.negative))]
    )
    for (name, (passes, f, _)), run, seconds in zip(calls.items(), runs, times):
        want = jax.jit(f)(*run.args).astype("float32")
        error = float(jnp.linalg.norm((run() - want).ravel()) / jnp.linalg.norm(want.ravel()))
        both = {"jaxdnn": seconds, "copy": passes / 2 * min(copy, negate)}
        yield Result(name, both, {"difference": error, "GB/s": passes * x.nbytes / seconds / 1e9})


def _adam_in_torch(shapes: list[tuple[int, ...]]) -> float:
    import torch

    from jaxdnn._bench import peers_torch

    params = [torch.randn(shape, device="cuda") for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)
    return peers_torch.device_seconds(torch.optim.Adam(params, fused=True).step)


def _adam(with_torch: bool) -> Result:
    """Over ResNet-50's arrays, in place."""
    import optax

    from jaxdnn._bench import networks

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
    seconds = dict(zip(("jaxdnn", "optax"), _seconds(runs)))
    ours, theirs = (jax.tree.leaves(jax.device_get(run())) for run in runs)
    error = max(float(np.abs(a - b).max()) for a, b in zip(ours, theirs))
    if with_torch:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds["fused torch"] = pool.apply(_adam_in_torch, [[a.shape for a in ours]])
    return Result("adam", seconds, {"difference": error})


def run(chosen: Sequence[str], with_torch: bool) -> Iterator[Result]:
    for dtype in _CHANNELS:
        yield from _tensor_functions(dtype, chosen)
    if "adam" in chosen:
        yield _adam(with_torch)
