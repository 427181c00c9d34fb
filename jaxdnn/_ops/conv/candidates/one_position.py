"""A layer of one position, as in squeeze-and-excitation: cc/cuda/conv/one_position.rtc.cu."""

from collections.abc import Mapping
from typing import NamedTuple

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._fusion.chain import Chain
from jaxdnn._nvrtc import parameters
from jaxdnn._nvrtc.launch import Launch, Target
from jaxdnn._nvrtc.parameters import divisor, pointer
from jaxdnn._ops.arguments import ceil_div
from jaxdnn._ops.conv import specialised
from jaxdnn._ops.conv.kernel import ConvKernel
from jaxdnn._ops.conv.spec import SOURCES, Problem

_SIDE, _WARPS = 16, 8  # A tile's rows and columns, which are also a step's terms.
_MOST_STEPS_AT_ONCE = 4
# Measured on an H100: a step of one multiprocessor, and how much longer the other kernels take to
# start and to end, with the launches round them.
_STEP_MICROSECONDS, _SPARED_MICROSECONDS = 0.06, 3
_TARGET = Target("conv_one_position")


class _Factor(NamedTuple):
    """Each line of it gives a row or a column of the result. The steps are in elements."""

    lines: int
    line_step: int
    term_step: int


class _Product(NamedTuple):
    rows: _Factor
    columns: _Factor
    depth: int

    @staticmethod
    def of(problem: Problem) -> "_Product":
        batch, inputs, outputs = problem.batch, problem.spec.inputs, problem.spec.outputs
        return {
            "y": _Product(_Factor(batch, inputs, 1), _Factor(outputs, 1, outputs), inputs),
            "x": _Product(_Factor(batch, outputs, 1), _Factor(inputs, outputs, 1), outputs),
            "w": _Product(_Factor(inputs, 1, inputs), _Factor(outputs, 1, outputs), batch),
        }[problem.result]

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.columns.lines, _SIDE)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows.lines, _SIDE) * self.tiles_across

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, _SIDE)


def _estimate(site: Site, problem: Problem) -> float | None:
    """It wins by its quick start, for which the estimates of other kernels are not charged."""
    fits = problem.spec.axes and problem.spec.is_pointwise and problem.positions == problem.batch
    if not fits or problem.dtype.itemsize > 2 or site.call.instances:
        return None
    if max(map(problem.bytes_of, "xwy")) >= 2**31:
        raise Unsupported("an array is too large")
    product = _Product.of(problem)
    turns = ceil_div(product.tiles, site.device.multiprocessors)
    microseconds = turns * max(product.steps, _WARPS // 2) * _STEP_MICROSECONDS
    return max(microseconds - _SPARED_MICROSECONDS, 0)


def _refusal(problem: Problem, epilogue: Chain) -> str:
    if specialised.program(epilogue, "y").writes_mask:
        return "it writes no bit mask"
    return specialised.refusal(epilogue)


def _run(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    site.notes.append("a small product of one position")
    product, result = _Product.of(problem), problem.result
    left, right = SOURCES[result], "y" if result == "w" else "w"
    of_warp = ceil_div(product.steps, _WARPS)
    fused = specialised.program(problem.spec.epilogue, result)
    launch = Launch(
        "conv/one_position",
        problem.dtype,
        dict(kSide=_SIDE, kWarps=_WARPS, kStepsAtOnce=min(of_warp, _MOST_STEPS_AT_ONCE)),
        dict(
            a=pointer("T", left),
            b=pointer("T", right),
            rows=parameters.record("Factor", **product.rows._asdict()),
            columns=parameters.record("Factor", **product.columns._asdict()),
            depth=product.depth,
            tiles_across=divisor(product.tiles_across),
            epilogue=fused.parameter("Epilogue"),
        ),
        blocks=[product.tiles],
        threads=[32 * _WARPS],
        shared_bytes=4 * _WARPS * _SIDE * _SIDE,
    )
    factors, like = {left: a[left], right: a[right]}, specialised.result_of(problem)
    return specialised.run_with_epilogue(site, _TARGET, launch, fused, factors, a, like)


CANDIDATE = ConvKernel("the one-position kernel", _estimate, _refusal, _run).candidate
