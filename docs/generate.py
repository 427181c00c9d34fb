"""Writes support.md from the code, and speed.svg from the first table of speed.md."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax

import jaxdnn
from jaxdnn import optim, tensor
from jaxdnn._tools import charts

DOCS = Path(__file__).parent
TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "f64": "float64"}
IMAGES, WEIGHT = (8, 32, 32, 64), (3, 3, 64, 64)


def _update(init: Any, update: Any) -> Callable[..., Any]:
    return lambda x, **options: update(x, x, init(x), learning_rate=0.1, **options)[0]


def calls() -> dict[str, tuple[Any, ...]]:
    """A typical call of each op: a function, and the shapes of its arrays after the images."""
    same: Any = dict(size=(32, 32))
    corner: Any = dict(dest_start=(0,) * 4, src_start=(1,) * 4, size=(4, 16, 16, 32))
    plain = "softmax log_softmax layer_norm rms_norm relu relu6 leaky_relu sigmoid tanh"
    unary = "exp log log10 inverse_norm l2_normalize to_channels_first to_channels_last"
    binary = "affine dot add_padded multiply_padded shortcut"
    return {
        "conv": (jaxdnn.conv, WEIGHT),
        "conv, depthwise": (partial(jaxdnn.conv, groups=64), (3, 3, 1, 64)),
        "conv_transpose": (jaxdnn.conv_transpose, WEIGHT),
        "dense": (jaxdnn.dense, WEIGHT[2:]),
        "batch_norm": (lambda x, **o: jaxdnn.batch_norm(x, training=True, **o)[0],),
        "group_norm": (partial(jaxdnn.group_norm, groups=8),),
        "local_response_norm": (partial(jaxdnn.local_response_norm, size=5),),
        "max_pool": (partial(jaxdnn.max_pool, window=(2, 2)),),
        "avg_pool": (partial(jaxdnn.avg_pool, window=(2, 2)),),
        "adaptive_max_pool": (partial(jaxdnn.adaptive_max_pool, size=(8, 8)),),
        "adaptive_avg_pool": (partial(jaxdnn.adaptive_avg_pool, size=(8, 8)),),
        "max_unpool": (lambda x, **o: jaxdnn.max_unpool(x, x.astype("int32"), **same, **o),),
        "resize": (partial(jaxdnn.resize, size=(64, 64)),),
        "grid_sample": (jaxdnn.grid_sample, (*IMAGES[:3], 2)),
        "softmax_cross_entropy": (
            lambda x, **o: jaxdnn.softmax_cross_entropy(x, x.argmax(-1), **o),
        ),
        **{name: (getattr(jaxdnn, name),) for name in plain.split()},
        "clipped_relu": (partial(jaxdnn.clipped_relu, ceiling=2),),
        "prelu": (jaxdnn.prelu, IMAGES[3:]),
        **{f"tensor.{name}": (getattr(tensor, name), IMAGES) for name in binary.split()},
        **{f"tensor.{name}": (getattr(tensor, name),) for name in unary.split()},
        "tensor.weighted_sum": (lambda x, **o: tensor.weighted_sum([x, x], [2, 3], **o),),
        "tensor.sum_to": (partial(tensor.sum_to, shape=IMAGES[3:]),),
        "tensor.threshold": (partial(tensor.threshold, value=0),),
        "tensor.copy_region": (partial(tensor.copy_region, **corner), IMAGES),
        "optim.adam_update": (_update(optim.adam_init, optim.adam_update),),
        "optim.sgd_update": (_update(optim.sgd_init, optim.sgd_update),),
    }


def _runs_on(call: tuple[Any, ...], platform: str, implementation: str | None, dtype: str) -> str:
    """Empty if it is refused."""
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in (IMAGES, *call[1:])]
    with jax.enable_x64(dtype == "float64"):
        try:
            f = partial(call[0], implementation=implementation)
            return jaxdnn.explain(f, *arrays, platform=platform).rows[0].implementation
        except jaxdnn.Unsupported:
            return ""


def support() -> str:
    def types(call: tuple[Any, ...], platform: str, implementation: str) -> str:
        taken = [name for name, t in TYPES.items() if _runs_on(call, platform, implementation, t)]
        return "all" if len(taken) == len(TYPES) else " ".join(taken)

    lines = [
        "# What runs where\n",
        "The types that each implementation takes, and what `None` picks, for a typical call on",
        'channels-last images. "all" is float32, bfloat16, float16 and float64, which `"xla"`',
        "always takes. cuDNN may lack a plan for some shapes.",
        "`docs/generate.py` writes this page.\n",
        "| op | CPU native | CUDA native | cuDNN | `None`, CPU f32 | `None`, GPU bf16 |",
        "|---|---|---|---|---|---|",
    ]
    for name, call in calls().items():
        cells = [
            types(call, "cpu", "native"),
            *(types(call, "cuda", i) for i in ("native", "cudnn")),
        ]
        cells += [_runs_on(call, "cpu", None, "float32"), _runs_on(call, "cuda", None, "bfloat16")]
        lines.append(
            f"| {re.sub(r'^[^,]*', lambda op: f'`{op[0]}`', name)} | {' | '.join(cells)} |"
        )
    return "\n".join(lines) + "\n"


def speed_chart() -> Any:
    table = (DOCS / "speed.md").read_text().split("\n\n|")[1].partition("\n\n")[0]
    speedups = {}
    for row in table.splitlines()[2:]:
        name, plain, ours, _, _, compiled = (cell.strip() for cell in row.split("|")[1:-1])
        peers = {"plain JAX": plain, "torch.compile": compiled}
        speedups[name] = {peer: float(ms) / float(ours) for peer, ms in peers.items() if ms}
    return charts.of_speedups(speedups, "Training steps in bfloat16, on an H200")


if __name__ == "__main__":
    (DOCS / "support.md").write_text(support())
    with charts.pyplot().rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        speed_chart().savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
