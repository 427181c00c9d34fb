"""Whole networks with and without jaxdnn: `steps.py [pattern]`. `steps.py --list` names the cases.

Each variant has a process of its own. They compile side by side, with empty caches, and then take
turns. Plain JAX is the faster of its default and of itself with convolutions in CUDA graphs.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_CAPTURED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,CONVOLUTION"


@dataclass(frozen=True)
class Case:
    network: str
    batch: int
    size: int = 224
    dtype: str = "bfloat16"
    training: bool = True
    variants: tuple[str, ...] = ("plain", "accelerate")

    def __str__(self) -> str:
        mode = "training" if self.training else "inference"
        return f"{self.network} {self.batch} {self.dtype} {mode}"


_TRAINING = [
    Case("resnet50", 256, variants=("plain", "accelerate", "functions")),
    Case("resnet50", 32, variants=("plain", "accelerate", "functions", "float32")),
    Case("mobilenetv2", 256),
    Case("unet_bn", 32, 256),
    Case("unet_gn", 32, 256),
    Case("equinox_resnet18", 256, variants=("plain", "accelerate", "float32")),
]
GPU_CASES = [
    *_TRAINING,
    *(Case("resnet50", batch, training=False) for batch in (1, 256)),
    *(
        Case(c.network, c.batch // 4, c.size, "float32", False)
        for c in _TRAINING
        if c is not _TRAINING[1]
    ),
]
CPU_CASES = [Case(network, 8, dtype="float32") for network in ("resnet50", "mobilenetv2")]


class Step:
    """Inference, or SGD with momentum on float32 weights."""

    def __init__(self, case: Case, variant: str) -> None:
        import jax

        import jaxdnn
        import networks

        variables, apply = networks.NETWORKS[case.network](case.training)
        apply = {
            "accelerate": jaxdnn.accelerate(apply),
            "functions": networks.resnet50_on_functions,
        }.get(variant, apply)
        rng, self.case = np.random.default_rng(1), case
        images = jax.numpy.bfloat16(
            rng.standard_normal((case.batch, case.size, case.size, 3), np.float32)
        )
        images = images.transpose(0, 3, 1, 2) if "equinox" in case.network else images
        images = images.astype("float32" if variant == "float32" else case.dtype)
        shape = (case.batch, case.size, case.size) if "unet" in case.network else case.batch
        self.data = images, jax.device_put(rng.integers(0, 16, shape))
        self.start = jax.device_get((variables, jax.tree.map(np.zeros_like, variables["params"])))
        self.state = jax.device_put(self.start)

        if case.training:
            step = jax.jit(lambda *args: _train(apply, *args), donate_argnums=0)
        else:
            step = jax.jit(lambda state, images, _: ((), apply(state[0], images)[0]))
        start = time.perf_counter()
        lowered = step.lower(self.state, *self.data)
        self.programs = [lowered.compile()]
        self.compile_seconds = time.perf_counter() - start
        if variant == "plain" and jax.default_backend() == "gpu":
            self.programs.append(lowered.compile({"xla_gpu_enable_command_buffer": _CAPTURED}))

    def advance(self, program: int = 0) -> Any:
        state, result = self.programs[program](self.state, *self.data)
        self.state = state or self.state
        return result

    def first(self) -> dict[str, Any]:
        """jaxdnn tunes in the first step, so that counts as compile time."""
        import jax

        start = time.perf_counter()
        result = np.asarray(self.advance(), np.float32)
        seconds = self.compile_seconds + time.perf_counter() - start
        memory: Any = self.programs[0].memory_analysis()
        checked = jax.tree.leaves(self.state[1]) if self.case.training else [result]
        return dict(
            card=jax.devices()[0].device_kind,
            compile=seconds,
            gib=memory.temp_size_in_bytes / 2**30,
            loss=result.mean(),
            checked=np.concatenate([np.ravel(a) for a in checked]),
        )

    def seconds(self, steps: int) -> list[float]:
        times = []
        for program in range(len(self.programs)):
            self.advance(program).block_until_ready()
            start = time.perf_counter()
            for _ in range(steps):
                result = self.advance(program)
            result.block_until_ready()
            times.append((time.perf_counter() - start) / steps)
        return times

    def learn(self, steps: int) -> np.ndarray:
        """The losses of training on handwritten digits, from the first variables."""
        import jax
        from sklearn.datasets import load_digits

        digits, rng, like = load_digits(), np.random.default_rng(2), self.data[0]
        images = np.float32(digits.images[..., None] / 8 - 1)
        enlarge = jax.jit(lambda x: jax.image.resize(x, like.shape, "linear").astype(like.dtype))
        state, losses = jax.device_put(self.start), []
        for batch in rng.integers(0, len(images), (steps, len(like))):
            state, loss = self.programs[0](
                state, enlarge(images[batch]), jax.device_put(digits.target[batch])
            )
            losses.append(loss)
        return np.array(jax.device_get(losses))

    def profile(self) -> str:
        import device_time

        return device_time.summary(device_time.trace([self.advance], 3)[0], 3, most=24)


def _train(apply: Any, state: Any, images: Any, labels: Any) -> Any:
    import jax
    import optax

    variables, momentum = state

    def loss(params: Any) -> Any:
        logits, stats = apply(variables | {"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits.astype("float32"), labels
        ).mean(), stats

    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
    params = jax.tree.map(lambda p, m: p - 1e-3 * m, variables["params"], momentum)
    return ({"params": params, "batch_stats": stats}, momentum), value


_step: Step


def _build(*args: Any) -> None:
    global _step
    _step = Step(*args)


def _call(method: str, *args: Any) -> Any:
    return getattr(_step, method)(*args)


def report(case: Case, workers: dict[str, Any], steps: int, profile: bool) -> None:
    """The error is that of the gradient, or of the logits, against float32 or else plain JAX."""
    firsts = {name: worker.apply(_call, ["first"]) for name, worker in workers.items()}
    timed = {name: worker for name, worker in workers.items() if name != "float32"}
    rounds = [{n: w.apply(_call, ["seconds", steps]) for n, w in timed.items()} for _ in range(5)]
    ms = {n: [1e3 * statistics.median(t) for t in zip(*(r[n] for r in rounds))] for n in timed}
    exact = firsts.get("float32") or next(iter(firsts.values()))
    print(f"\n{case}, on {exact['card']}")
    print(f"{'':12}{'ms':>16}{'speed':>7}{'temp GiB':>10}{'compile s':>11}{'loss':>9}{'error':>8}")
    for name in timed:
        first, speed = firsts[name], min(ms.get("plain", [np.nan])) / min(ms[name])
        times = ", ".join(f"{t:.3f}" for t in ms[name])
        error = np.linalg.norm(first["checked"] - exact["checked"]) / np.linalg.norm(
            exact["checked"]
        )
        print(
            f"{name:12}{times:>16}{speed:7.2f}{first['gib']:10.2f}"
            f"{first['compile']:11.1f}{first['loss']:9.4f}{error:8.4f}",
            flush=True,
        )
    if case.network == "resnet50" and "float32" in workers:
        curves = {name: worker.apply(_call, ["learn", 300]) for name, worker in workers.items()}
        for name, curve in curves.items():
            gap = np.abs(curve - next(iter(curves.values()))).mean()
            losses = " ".join(f"{mean:.3f}" for mean in curve.reshape(6, -1).mean(1))
            print(f"{name:12}loss by 50 steps: {losses}; mean gap to the first: {gap:.4f}")
    for name in timed if profile else ():
        print(f"{name}, us (launches): {workers[name].apply(_call, ['profile'])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="training", help="that the names must match")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--cpu", action="store_true", help="the cases for a CPU")
    parser.add_argument("--without", nargs="*", default=[], help="variants to leave out")
    parser.add_argument("--profile", action="store_true", help="list where the time goes")
    args = parser.parse_args()
    cases = CPU_CASES if args.cpu else GPU_CASES
    if args.list:
        return print(*cases, sep="\n")
    cases = [
        replace(case, variants=tuple(v for v in case.variants if v not in args.without))
        for case in cases
        if re.search(args.pattern, str(case))
    ]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(JAXDNN_CACHE_DIR=cache, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        workers = {case: {name: context.Pool(1) for name in case.variants} for case in cases}
        builds = [w.apply_async(_build, [c, name]) for c in cases for name, w in workers[c].items()]
        for build in builds:
            build.get()
        for case, group in workers.items():
            report(case, group, 1 if args.cpu else max(6, 200 // case.batch), args.profile)
            for worker in group.values():
                worker.terminate()


if __name__ == "__main__":
    main()
