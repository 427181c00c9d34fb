"""A step as a GPU kernel of its own: cc/cuda/fusion/elementwise.rtc.cu or one_shot.rtc.cu."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxdnn._core.site import Site
from jaxdnn._fusion.chain import Step
from jaxdnn._fusion.expression import Z
from jaxdnn._fusion.program import Program, program_of
from jaxdnn._nvrtc.launch import Launch, Target
from jaxdnn._nvrtc.parameters import divisor, int64, pointer, pointers
from jaxdnn._ops import columns
from jaxdnn._ops.arguments import ceil_div, like, wide_type

_TARGET = Target("elementwise")
_WIDE_ROW = 4096
_THREADS, _AT_ONCE = 256, 2  # Of the one-shot kernel.


def _work(program: Program, z: Array) -> columns.Work:
    # Where channels play no part, any rows will do, so they are chosen to fill the vectors.
    channels = z.shape[-1] if program.prepared or program.sums else math.gcd(z.size, _WIDE_ROW)
    samples = len(z) if program.is_by_sample else 1
    passes = 1 + len(program.tensors + program.results + 2 * program.wide)
    rows = z.size // (samples * channels)
    return columns.Work(
        samples, rows, channels, z.dtype, passes, bool(program.sums), 1, program.streams
    )


def _one_shot(work: columns.Work, program: Program) -> Launch:
    size = work.rows * work.channels
    return Launch(
        "fusion/one_shot",
        work.dtype,
        dict(V=work.vector, kThreads=_THREADS, kAtOnce=_AT_ONCE),
        dict(
            x=pointer("T", "source"),
            size=int64(size),
            channels=divisor(work.channels),
            epilogue=program.parameter("Epilogue"),
        ),
        blocks=[ceil_div(size, _THREADS * _AT_ONCE * work.vector)],
        threads=[_THREADS],
    )


def run(
    site: Site, step: Step, z: Array, arrays: Mapping[str, Array], in_place: bool = False
) -> dict[str, Array]:
    """The step's results that the call wants. Channels are the last axis of `z`."""
    step = step.only(site.call.results)
    unchanged = dict.fromkeys(step.copies, z)
    step = replace(step.only(step.results.keys() - unchanged), value=Z)
    if not step.results:
        return unchanged
    program = program_of(step)
    work = _work(program, z)
    operands = {"source": z, **program.operands(arrays)}
    results, aliases = program.written(z), {"source": "y"} if in_place else None
    is_flat = not work.sums and work.samples == site.instances == 1 and work.channels < 2**30
    if is_flat:
        out = _TARGET(site, [_one_shot(work, program)], operands, results, aliases=aliases)
        return unchanged | program.collect(out)

    by_sample = like([work.samples, work.channels], wide_type(z.dtype))
    for name in program.by_channel * program.is_by_sample:  # To this kernel, each has its own.
        operands[name] = jnp.broadcast_to(operands[name], by_sample.shape)
    out = columns.run(
        site,
        _TARGET,
        "fusion/elementwise",
        work,
        operands,
        results | dict.fromkeys(program.sums, by_sample),
        {},
        dict(
            x=pointer("T", "source"),
            epilogue=program.parameter("Epilogue"),
            sums=pointers("A", program.sums),
        ),
        aliases=aliases,
    )
    out |= program.totals({name: out[name] for name in program.sums}, site.shards.sum)
    return unchanged | program.collect(out)
