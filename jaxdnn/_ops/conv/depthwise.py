"""What the depthwise kernels share."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._fusion.chain import Chain
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.launch import Launch
from jaxdnn._nvrtc.parameters import Field, divisor, int64, pointer
from jaxdnn._ops import window
from jaxdnn._ops.arguments import ceil_div
from jaxdnn._ops.conv import rewrites, specialised
from jaxdnn._ops.conv.kernel import ConvKernel
from jaxdnn._ops.conv.solver import Solver
from jaxdnn._ops.conv.spec import SOURCES, Problem

QUAD = 4  # The channels come in multiples of this.
TARGETS = specialised.targets("depthwise")
_STEPS = (
    rewrites.pad_explicitly,
    rewrites.repeat_channels,
    partial(rewrites.round_channels, multiple=QUAD),
)
_MOST_THREADS = 2**31 - 1024  # kMostThreads in cc/cuda/arch/indexer.cuh.


def plane(problem: Problem) -> window.Window | None:
    """The last two axes, if there is no depth besides them, and the type is not float64."""
    depth, *rest = window.in_3d(problem.spec.axes)
    is_flat = (depth.size, depth.out, depth.window, depth.low) == (1, 1, 1, 0)
    return tuple(rest) if is_flat and problem.dtype.itemsize < 8 else None


def needs_no_rewrite(problem: Problem) -> bool:
    return not any(step(problem.spec) for step in _STEPS)


def kernel(
    name: str,
    slowness: Callable[[Problem], float | None],
    launch: Callable[[Site, Problem, Arrays], Mapping[str, Array]],
    sums: int = 0,
) -> ConvKernel:
    """`slowness` is in multiples of the floor. `launch` gets a group for each of its channels, and
    an epilogue with at most so many `sums`."""

    def estimate(site: Site, problem: Problem) -> float | None:
        factor = slowness(problem) if problem.spec.is_depthwise else None
        return factor and factor * problem.copying(site.device)

    def checked(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
        spec = problem.spec
        window.check_extents(spec.axes)
        widest_step = max(axis.dilation for axis in spec.axes) * spec.inputs
        if widest_step >= 2**26 or math.prod(spec.core_shape("w")) >= 2**30:
            raise Unsupported("the dilation or the weight is too large")
        return launch(site, problem, a)

    def run(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
        site.notes.append("depthwise")
        return Solver(site, partial(checked, site)).rewritten(problem, a, _STEPS)

    def refusal(problem: Problem, epilogue: Chain) -> str:
        as_it_is = needs_no_rewrite(problem)
        return specialised.refusal(epilogue, sums=sums * as_it_is, mask=as_it_is)

    return ConvKernel(name, estimate, refusal, run)


def run_with_epilogue(
    site: Site,
    problem: Problem,
    a: Arrays,
    template: str,
    constants: Mapping[str, int],
    fields: Mapping[str, Field],
    blocks: Sequence[int],
    threads: int,
    partials: int = 1,
) -> dict[str, Array]:
    """The forward pass, or the data gradient. Any sums come in so many `partials`."""
    source, fused = (
        SOURCES[problem.result],
        specialised.program(problem.spec.epilogue, problem.result),
    )
    arrays = dict(
        source=pointer("T", source),
        w=pointer("T", "w"),
        epilogue=fused.parameter("Epilogue"),
        sums=specialised.sums_parameter(fused, partials),
    )
    adding = 4 * len(fused.sums) * threads * QUAD
    launch = Launch(
        template, problem.dtype, constants, {**arrays, **fields}, blocks, [threads], adding
    )
    operands = {name: a[name] for name in (source, "w", *problem.spec.prologue.operands)}
    result = specialised.result_of(problem)
    return specialised.run_with_epilogue(
        site, TARGETS[problem.result], launch, fused, operands, a, result, partials
    )


def thread_for_each_point(
    site: Site, problem: Problem, sizes: Sequence[int], threads: int
) -> tuple[dict[str, Field], list[int]]:
    """The fields and the blocks of a kernel with an Indexer over the batch and `sizes`."""
    if (each := math.prod(sizes)) > _MOST_THREADS:
        raise Unsupported("one sample is too large for this kernel")
    chunk = min(_MOST_THREADS // each, problem.batch)
    blocks = [ceil_div(chunk * each, threads), ceil_div(problem.batch, chunk)]
    axes = parameters.array([divisor(size) for size in sizes])
    indexer: dict[str, Field] = dict(
        axes=axes, batch=int64(problem.batch), chunk=chunk, threads=chunk * each
    )

    source, device = SOURCES[problem.result], site.device
    size = problem.bytes_of(source)
    share = min(ceil_div(size, math.prod(blocks)), 2**20)
    # From further ahead, L2 would drop the data before its use.
    distance = min(3 * share * device.multiprocessors, device.l2_bytes // 5)
    lookahead = dict(
        data=pointer("char", source),
        bytes=int64(size),
        share=int64(share),
        distance=int64(distance),
    )
    include = '#include "cuda/arch/{}.cuh"'.format
    return dict(
        window=specialised.window_parameter(problem.spec.axes),
        channels=problem.spec.inputs,
        indexer=parameters.declared(f"Indexer<{len(sizes)}>", include("indexer"), indexer),
        lookahead=parameters.declared("Lookahead", include("lookahead"), lookahead),
    ), blocks
