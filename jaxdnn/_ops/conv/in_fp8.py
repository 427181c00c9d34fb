"""The factors of a pass that multiplies in FP8.

Its source has one scale, and its weight one for each channel of the result. So both come out of the
sums, and the epilogue starts with their product.
"""

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._fusion import fp8
from jaxdnn._ops.conv.spec import GIVEN_BYTES, GIVEN_SCALE, SOURCES

NOTE = "FP8 operands (float8_e4m3fn), since it is bound by arithmetic"


def source(result: str, a: Arrays) -> tuple[Array, Array]:
    """Its bytes and its scale."""
    if GIVEN_BYTES in a:
        return a[GIVEN_BYTES], a[GIVEN_SCALE]
    return fp8.quantised(a[SOURCES[result]])


def rounded(result: str, a: Arrays) -> dict[str, Array]:
    """Both factors with FP8's errors, so that a CPU shows what those do to a model."""
    name, w = SOURCES[result], fp8.quantised(a.w, -1 if result == "y" else -2)
    return {
        own: (fp8.from_bytes(data) * scale).astype(a[name].dtype)
        for own, (data, scale) in ((name, source(result, a)), ("w", w))
    }
