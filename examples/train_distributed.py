"""Data-parallel training across processes, on JAX's own distributed runtime.

Start it once for each process. Under Slurm or Open MPI it needs no arguments. By hand:

    python train_distributed.py --coordinator localhost:7777 --processes 2 --process 0 &
    python train_distributed.py --coordinator localhost:7777 --processes 2 --process 1

Each process loads its share of every batch. Batch norm uses the statistics of the whole batch, so
the losses are those of one process.
"""

import argparse
from typing import Any

import jax
import numpy as np
from jax import Array
from sklearn.datasets import load_digits

import jaxdnn
from jaxdnn import optim

BATCH = 64


def loss(params: Any, x: Array, labels: Array) -> Array:
    for w in params["convs"]:
        x, _ = jaxdnn.batch_norm(jaxdnn.conv(x, w, padding=1), training=True, activation="relu")
        x = jaxdnn.max_pool(x, (2, 2))
    logits = jaxdnn.dense(x.reshape(len(x), -1), params["head"])
    return jaxdnn.softmax_cross_entropy(logits, labels).mean()


@jax.jit
def step(params: Any, state: Any, x: Array, labels: Array) -> tuple[Any, Any, Array]:
    value, grads = jax.value_and_grad(loss)(params, x, labels)
    return *optim.sgd_update(params, grads, state, learning_rate=0.02, momentum=0.9), value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", help="the host and port of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int, help="the number of this one")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator, args.processes, args.process, coordinator_bind_address=args.coordinator
    )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))

    digits, rng = load_digits(), np.random.default_rng(0)  # The same draws in every process.
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    draw = lambda *shape: jax.device_put(0.1 * rng.standard_normal(shape, np.float32), whole)
    params = dict(convs=[draw(3, 3, 1, 16), draw(3, 3, 16, 32)], head=draw(128, 10))
    with jax.set_mesh(mesh):
        state = jax.jit(optim.sgd_init)(params)
        for number in range(args.steps):
            batch = rng.choice(len(images), BATCH, replace=False)
            own = np.split(batch, jax.process_count())[jax.process_index()]
            data = jax.make_array_from_process_local_data(split, (images[own], digits.target[own]))
            params, state, value = step(params, state, *data)
            if number % 10 == 0 and jax.process_index() == 0:
                print(f"step {number}: loss {float(value):.5f}")


if __name__ == "__main__":
    main()
