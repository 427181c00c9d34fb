"""Whole networks with and without jaxdnn.

Each variant has a process of its own. They compile side by side, and then take turns. Plain JAX is
the faster of its default and of itself with convolutions in CUDA graphs.
"""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

import jaxdnn
from jaxdnn._bench import device_time, timm_steps, wall_clock
from jaxdnn._bench.result import Result

_TIMED_RATE = 1e-9  # The random networks diverge at usual rates, without a warm-up.
# XLA tunes on the GPU while it compiles, so more only get in each other's way.
_COMPILING_AT_ONCE = 5
# These variants write the network in float32, and give `accelerate` this `dtype`.
_NARROWED = {"narrowed": "bfloat16", "fp8": "float8_e4m3fn"}
CAPTURED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,CONVOLUTION"


@dataclass(frozen=True)
class Case:
    network: str
    batch: int
    sample: tuple[int, ...] = (224, 224, 3)
    dtype: str = "bfloat16"
    training: bool = True
    # "jaxdnn" is the unchanged model under `accelerate`, and "float32" judges the others' errors.
    variants: tuple[str, ...] = ("xla", "jaxdnn")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the input. Equinox has its channels first."""
        *size, channels = self.sample
        return (
            (self.batch, channels, *size)
            if "equinox" in self.network
            else (self.batch, *self.sample)
        )

    @property
    def has_labels(self) -> bool:
        return all(self.network != case.network for case in _FAMILIES)

    def __str__(self) -> str:
        mode = "training" if self.training else "inference"
        return f"{self.network} {self.batch} {self.dtype} {mode}"


_TRAINING = [
    Case("resnet50", 256, variants=("xla", "jaxdnn", "functions")),
    Case("resnet50", 32, variants=("xla", "jaxdnn", "functions", "float32")),
    Case("mobilenetv2", 256),
    Case("unet_bn", 32, (256, 256, 3)),
    Case("unet_gn", 32, (256, 256, 3)),
    Case("equinox_resnet18", 256, variants=("xla", "jaxdnn", "float32")),
]
# Those of families.py, at sizes that fill an H100. They have a squared error for a loss.
_FAMILIES = [
    Case("autoencoder", 4, (256, 256, 3)),
    Case("diffusion_unet", 64, (64, 64, 3)),
    Case("convnext", 128),
    Case("efficientnet", 128),
    Case("densenet", 128),
    Case("regnet", 128),
    Case("detector", 32, (640, 640, 3)),
    Case("video_decoder", 1, (9, 48, 48, 16)),
    Case("impala", 4096, (84, 84, 4)),
    Case("codec", 16, (16384, 1)),
    Case("unet3d", 2, (128, 128, 128, 1)),
]


def _with_narrowed(case: Case) -> Case:
    """Of these networks, only the autoencoder has many layers that take FP8."""
    added = ("narrowed",) * case.training + ("fp8",) * (case.network == "autoencoder")
    return replace(case, variants=case.variants + added)


GPU_CASES = [
    *map(_with_narrowed, (*_TRAINING, *_FAMILIES)),
    *(Case("resnet50", batch, training=False) for batch in (1, 256)),
    *(
        Case(c.network, c.batch // 4, c.sample, "float32", False)
        for c in _TRAINING
        if c is not _TRAINING[1]
    ),
    *(
        _with_narrowed(replace(c, training=False, variants=Case.variants))
        for c in (*_TRAINING[2:], *_FAMILIES)
    ),
    *(replace(case, dtype="float32", training=False) for case in _FAMILIES),
]
CPU_CASES = [
    Case(network, 8, dtype="float32", training=training)
    for training in (True, False)
    for network in ("resnet50", "mobilenetv2")
]


def network_of(case: Case) -> Any:
    from jaxdnn._bench import families, networks  # They need the optional frameworks.

    if case.has_labels:
        return networks.NETWORKS[case.network](case.training)
    return families.network(case.network, case.sample, case.dtype, case.training)


class Step:
    """Inference, or SGD with momentum on float32 weights."""

    def __init__(self, case: Case, variant: str, turn: Any = None) -> None:
        from jaxdnn._bench import networks

        if variant == "float32" or variant in _NARROWED:
            case = replace(case, dtype="float32")
        variables, apply = network_of(case)
        if variant == "functions":
            apply = networks.resnet50_on_functions
        elif variant == "jaxdnn" or variant in _NARROWED:
            apply = jaxdnn.accelerate(apply, dtype=_NARROWED.get(variant))
        rng, self.case = np.random.default_rng(1), case
        images = jax.numpy.bfloat16(rng.standard_normal(case.shape, np.float32)).astype(case.dtype)
        shape = (case.batch, *case.sample[:-1]) if "unet" in case.network else case.batch
        labels = rng.integers(0, 16, shape) if case.has_labels else None
        labels_and_rate = jax.device_put((labels, np.float32(_TIMED_RATE)))
        self.data = (images, *labels_and_rate) if case.training else (images,)
        momentum = jax.tree.map(np.zeros_like, variables["params"]) if case.training else ()
        self.state = jax.device_put(jax.device_get((variables, momentum)))

        if case.training:
            step = jax.jit(lambda *args: _train(apply, *args), donate_argnums=0)
        else:
            step = jax.jit(lambda state, images: ((), apply(state[0], images)[0]))
        start = time.perf_counter()
        lowered = step.lower(self.state, *self.data)
        self.compile_seconds = time.perf_counter() - start
        with turn or contextlib.nullcontext():
            start = time.perf_counter()
            self.programs = [lowered.compile()]
            self.compile_seconds += time.perf_counter() - start
        if variant == "xla" and jax.default_backend() == "gpu":
            self.programs.append(lowered.compile({"xla_gpu_enable_command_buffer": CAPTURED}))

    def advance(self, program: int = 0) -> Any:
        state, result = self.programs[program](self.state, *self.data)
        self.state = state or self.state
        return result

    def first(self) -> dict[str, Any]:
        """jaxdnn tunes in the first step, so that counts as compile time."""
        start = time.perf_counter()
        result = np.asarray(self.advance(), np.float32)
        seconds = self.compile_seconds + time.perf_counter() - start
        memory: Any = self.programs[0].memory_analysis()
        checked = jax.tree.leaves(self.state[1]) if self.case.training else [result]
        return dict(
            compile=seconds,
            gib=memory.temp_size_in_bytes / 2**30,
            loss=float(result.mean()),
            checked=np.concatenate([np.ravel(a) for a in checked]),
        )

    @cached_property
    def _timers(self) -> list[Callable[[], float]]:
        steps = (partial(self.advance, program) for program in range(len(self.programs)))
        return [wall_clock.timer(step, jax.block_until_ready) for step in steps]

    def seconds(self) -> list[float]:
        """One round of each program."""
        return [one_round() for one_round in self._timers]

    def profile(self) -> str:
        return device_time.summary(device_time.trace([self.advance], 3)[0], 3, most=24)


def _train(apply: Any, state: Any, images: Any, labels: Any, rate: Any) -> Any:
    import optax

    variables, momentum = state

    def loss(params: Any) -> Any:
        logits, stats = apply(variables | {"params": params}, images)
        logits = logits.astype("float32")
        if labels is None:
            targets = jax.numpy.arange(logits.shape[-1], dtype="float32") % 3
            return jax.numpy.square(
                logits - jax.lax.broadcast_to_rank(targets, logits.ndim)
            ).mean(), stats
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
    params = jax.tree.map(lambda p, m: p - rate * m, variables["params"], momentum)
    return ({"params": params, "batch_stats": stats}, momentum), value


_step: Step


def _build(*args: Any) -> None:
    global _step
    _step = Step(*args)


def _call(method: str) -> Any:
    return getattr(_step, method)()


def _compare(case: Case, workers: dict[str, Any], kernels: bool) -> Result:
    """The error is that of the gradient, or of the logits, against float32 or else plain JAX."""
    firsts = {name: worker.apply(_call, ["first"]) for name, worker in workers.items()}
    timed = {name: worker for name, worker in workers.items() if name != "float32"}
    # At batch 1 the host sets the pace, and that is uneven.
    count = wall_clock.ROUNDS * (5 if case.batch == 1 else 1)
    rounds = [{n: w.apply(_call, ["seconds"]) for n, w in timed.items()} for _ in range(count)]
    seconds = {n: min(map(statistics.median, zip(*(r[n] for r in rounds)))) for n in timed}
    exact = firsts.get("float32", firsts["xla"])["checked"]
    error = lambda checked: float(np.linalg.norm(checked - exact) / np.linalg.norm(exact))
    details: dict[str, Any] = {
        "temporary GiB": {name: firsts[name]["gib"] for name in timed},
        "seconds to compile": {name: firsts[name]["compile"] for name in timed},
        "loss": {name: first["loss"] for name, first in firsts.items()},
        "error": {name: error(firsts[name]["checked"]) for name in timed},
    }
    for name in timed if kernels else ():
        details[f"{name}'s kernels, us"] = workers[name].apply(_call, ["profile"])
    return Result(str(case), seconds, details)


def run(
    cases: Sequence[Case], together: int, kernels: bool, with_timm: bool = False
) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    pool = context.Pool
    for first in range(0, len(cases), together):
        with contextlib.ExitStack() as stack:
            turn = stack.enter_context(context.Manager()).Semaphore(_COMPILING_AT_ONCE)
            workers = {
                case: {name: stack.enter_context(pool(1)) for name in case.variants}
                for case in cases[first : first + together]
            }
            jobs = [
                (w, (case, name, turn)) for case in workers for name, w in workers[case].items()
            ]
            for build in [worker.apply_async(_build, args) for worker, args in jobs]:
                build.get()
            for case, group in workers.items():
                result = _compare(case, group, kernels)
                for worker in group.values():
                    worker.terminate()  # The next case may need its memory.
                if with_timm and case.training and case.network in timm_steps.MODELS:
                    # Unlike a pool's, this process may start those of PyTorch's compiler.
                    with ProcessPoolExecutor(1, context) as peer:
                        timing = peer.submit(timm_steps.seconds, case.network, case.batch)
                    result.seconds["compiled"] = timing.result()
                yield result
