"""The implicit GEMM on e4m3 operands, for a pass that `accelerate` has marked."""

from collections.abc import Mapping

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.expression import Z, channel
from jaxdnn._ops.conv.candidates import implicit_gemm
from jaxdnn._ops.conv.in_fp8 import Factors
from jaxdnn._ops.conv.kernel import FP8_NOTE, ConvKernel
from jaxdnn._ops.conv.spec import SOURCES, Problem

_SCALE = "fp8_scale"
_SCALING = Chain.of(Z * channel(_SCALE))


def _estimate(site: Site, problem: Problem) -> float | None:
    """Other kernels would give other numbers, so they do not compete with it."""
    if problem.result not in problem.spec.fp8_passes:
        return None
    if not site.device.has_fp8:
        raise Unsupported("it is for Hopper")
    return 0.0


def _run(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    site.notes.append(f"an implicit GEMM on {FP8_NOTE}")
    factors = Factors.of(problem.result, a)
    operands = {
        **{name: a[name] for name in problem.spec.epilogue.operands},
        SOURCES[problem.result]: factors.source,
        "w": factors.w,
        _SCALE: factors.w_scale.ravel() * factors.source_scale.ravel(),
    }
    scaled = problem.ending_with(_SCALING + problem.spec.epilogue)._replace(in_fp8=True)
    return implicit_gemm.launch(site, scaled, Arrays(operands))


def _refusal(problem: Problem, epilogue: Chain) -> str:
    return implicit_gemm.refusal(problem, _SCALING + epilogue)


CANDIDATE = ConvKernel("the FP8 kernel", _estimate, _refusal, _run, takes_fp8=True).candidate
