"""The implicit GEMM on e4m3 operands, for a pass that `accelerate` has marked."""

from collections.abc import Mapping

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._fusion import fp8
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.expression import Z, channel
from jaxdnn._nvrtc.launch import Launch, Target
from jaxdnn._nvrtc.parameters import divisor, pointer, real
from jaxdnn._ops.arguments import like
from jaxdnn._ops.conv import in_fp8
from jaxdnn._ops.conv.candidates import implicit_gemm
from jaxdnn._ops.conv.kernel import ConvKernel
from jaxdnn._ops.conv.spec import SOURCES, Problem

_TARGET = Target("weight_in_fp8")
_THREADS, _COLUMNS = 1024, 4
_SCALE = "fp8_scale"
_SCALING = Chain.of(Z * channel(_SCALE))


def _estimate(site: Site, problem: Problem) -> float | None:
    """Other kernels would give other numbers, so they do not compete with it."""
    if problem.result not in problem.spec.fp8_passes:
        return None
    if not site.device.has_fp8:
        raise Unsupported("it is for Hopper")
    return 0.0


def _weight(site: Site, problem: Problem, w: Array, source_scale: Array) -> dict[str, Array]:
    """Its `bytes` with the depth last, and the `scales` of the sums."""
    columns, depth = (problem.shape(n)[-1] for n in (problem.result, SOURCES[problem.result]))
    taps, wide = w.size // (columns * depth), source_scale.dtype
    launch = Launch(
        "conv/weight_in_fp8",
        w.dtype,
        dict(kThreads=_THREADS, kColumns=_COLUMNS, kDepthLast=problem.result == "x"),
        dict(
            w=pointer("T", "w"),
            source_scale=pointer("float", "source_scale"),
            bytes=pointer("uint8_t", "bytes"),
            scales=pointer("float", "scales"),
            taps=taps,
            columns=columns,
            vectors=divisor(depth // 16),
            least_bound=real(fp8.LEAST_BOUND, wide),
            largest=real(fp8.LARGEST, wide),
        ),
        blocks=[columns // _COLUMNS],
        threads=[_THREADS],
        shared_bytes=4 * _COLUMNS * _THREADS // 32,
    )
    results = dict(bytes=like((taps, columns, depth), "uint8"), scales=like([columns], wide))
    return _TARGET(site, [launch], dict(w=w, source_scale=source_scale), results)


def _run(site: Site, problem: Problem, a: Arrays) -> Mapping[str, Array]:
    site.notes.append(f"an implicit GEMM on {in_fp8.NOTE}")
    source, source_scale = in_fp8.source(problem.result, a)
    weight = _weight(site, problem, a.w, source_scale)
    operands = {
        **{name: a[name] for name in problem.spec.epilogue.operands},
        SOURCES[problem.result]: source,
        "w": weight["bytes"],
        _SCALE: weight["scales"],
    }
    scaled = problem.ending_with(_SCALING + problem.spec.epilogue)._replace(in_fp8=True)
    return implicit_gemm.launch(site, scaled, Arrays(operands))


def _refusal(problem: Problem, epilogue: Chain) -> str:
    return implicit_gemm.refusal(problem, _SCALING + epilogue)


CANDIDATE = ConvKernel(
    "the FP8 kernel", _estimate, _refusal, _run, is_self_contained=True, takes_fp8=True
).candidate
