"""A ResNet-50 training step on jaxdnn's functions against plain Flax: `train_step.py [batch ...]`.

Each variant has a process of its own. They compile side by side, with empty caches, and then take
turns on the GPU.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from typing import Any

import numpy as np

# Name: the function in networks.py, the type of the activations, and XLA's flags.
VARIANTS = {
    "jaxdnn": ("resnet50_on_functions", "bfloat16", ""),
    "flax": ("resnet50_on_flax", "bfloat16", ""),
    "flax, captured": (
        "resnet50_on_flax",
        "bfloat16",
        "--xla_gpu_enable_command_buffer=+CONVOLUTION",
    ),
    "flax, float32": ("resnet50_on_flax", "float32", ""),  # The judge of the others' gradients.
}


class Step:
    """SGD with momentum on float32 weights."""

    def __init__(self, variant: str, batch: int, size: int) -> None:
        network, dtype, flags = VARIANTS[variant]
        os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} {flags}".strip()
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        import optax

        import networks

        rng = np.random.default_rng(1)
        images = rng.standard_normal((batch, size, size, 3), np.float32)
        self.data = (
            jax.numpy.bfloat16(images).astype(dtype),
            jax.device_put(rng.integers(0, 1000, batch)),
        )
        optimizer, variables = optax.sgd(1e-3, 0.9), jax.device_put(networks.random_variables())
        self.state = variables, optimizer.init(variables["params"])

        def step(state: Any, images: Any, labels: Any) -> Any:
            variables, momentum = state

            def loss(params: Any) -> Any:
                logits, stats = getattr(networks, network)(variables | {"params": params}, images)
                losses = optax.softmax_cross_entropy_with_integer_labels(
                    logits.astype("float32"), labels
                )
                return losses.mean(), stats

            (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
            updates, momentum = optimizer.update(grads, momentum)
            params = optax.apply_updates(variables["params"], updates)
            return ({"params": params, "batch_stats": stats}, momentum), value

        start = time.perf_counter()
        self.compiled = jax.jit(step, donate_argnums=0).lower(self.state, *self.data).compile()
        self.compile_seconds = time.perf_counter() - start

    def advance(self) -> Any:
        self.state, loss = self.compiled(self.state, *self.data)
        return loss

    def first(self) -> dict[str, Any]:
        """jaxdnn tunes in the first step, so that counts as compile time."""
        import jax

        start = time.perf_counter()
        loss = float(self.advance())
        seconds = self.compile_seconds + time.perf_counter() - start
        memory: Any = self.compiled.memory_analysis()
        gradient = np.concatenate([np.ravel(a) for a in jax.tree.leaves(self.state[1])])
        return dict(
            card=jax.devices()[0].device_kind,
            compile=seconds,
            gib=memory.temp_size_in_bytes / 2**30,
            loss=loss,
            gradient=gradient,
        )

    def seconds(self, steps: int) -> float:
        self.advance().block_until_ready()
        start = time.perf_counter()
        for _ in range(steps):
            loss = self.advance()
        loss.block_until_ready()
        return (time.perf_counter() - start) / steps

    def profile(self) -> str:
        import device_time

        return device_time.summary(device_time.trace([self.advance], 3)[0], 3, most=20)


_step: Step


def _build(*args: Any) -> None:
    global _step
    _step = Step(*args)


def _call(method: str, *args: Any) -> Any:
    return getattr(_step, method)(*args)


def report(batch: int, workers: dict[str, Any], steps: int, profile: bool) -> None:
    firsts = {name: worker.apply(_call, ["first"]) for name, worker in workers.items()}
    timed = {name: worker for name, worker in workers.items() if "float32" not in name}
    rounds = [{n: w.apply(_call, ["seconds", steps]) for n, w in timed.items()} for _ in range(5)]
    ms = {name: 1e3 * statistics.median(r[name] for r in rounds) for name in timed}
    best_plain = min(value for name, value in ms.items() if name != "jaxdnn")
    print(f"\nResNet-50, batch {batch}, on {firsts['jaxdnn']['card']}")
    print(
        f"{'':16}{'ms':>7}{'speed':>7}{'temp GiB':>10}{'compile s':>11}{'loss':>8}  gradient error"
    )
    for name, first in firsts.items():
        exact = firsts.get("flax, float32", firsts["flax"])["gradient"]
        error = np.linalg.norm(first["gradient"] - exact) / np.linalg.norm(exact)
        speed = f"{ms[name]:7.2f}{best_plain / ms[name]:7.2f}" if name in ms else " " * 14
        print(
            f"{name:16}{speed}{first['gib']:10.2f}{first['compile']:11.1f}"
            f"{first['loss']:8.4f}  {error:.4f}"
        )
    for name in ("jaxdnn", "flax") if profile else ():
        print(f"{name}, us (launches): {workers[name].apply(_call, ['profile'])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", nargs="*", type=int, default=[256, 32])
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--steps", type=int, default=10, help="in each of the five rounds")
    parser.add_argument("--profile", action="store_true", help="list where the time goes")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXDNN_CACHE_DIR"] = cache
        workers = {
            batch: {
                n: context.Pool(1)
                for n in VARIANTS
                if "float32" not in n or batch == min(args.batches)
            }
            for batch in args.batches
        }
        builds = [
            worker.apply_async(_build, [name, batch, args.size])
            for batch, group in workers.items()
            for name, worker in group.items()
        ]
        for build in builds:
            build.get()
        for batch, group in workers.items():
            report(batch, group, args.steps, args.profile)
            for worker in group.values():
                worker.terminate()


if __name__ == "__main__":
    main()
