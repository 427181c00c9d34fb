"""The factors of a pass that multiplies in FP8.

Its source has one scale, and its weight one for each channel of the result. So both come out of the
sums, and the epilogue starts with their product.
"""

from typing import NamedTuple

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._fusion import fp8
from jaxdnn._ops.conv.spec import GIVEN_BYTES, GIVEN_SCALE, SOURCES


class Factors(NamedTuple):
    source: Array
    source_scale: Array
    w: Array
    w_scale: Array

    @staticmethod
    def of(result: str, a: Arrays) -> "Factors":
        is_given = GIVEN_BYTES in a
        source = (a[GIVEN_BYTES], a[GIVEN_SCALE]) if is_given else fp8.quantised(a[SOURCES[result]])
        return Factors(*source, *fp8.quantised(a.w, -1 if result == "y" else -2))


def rounded(result: str, a: Arrays) -> dict[str, Array]:
    """Both factors with FP8's errors, so that a CPU shows what those do to a model."""
    factors, name = Factors.of(result, a), SOURCES[result]
    return {
        name: (fp8.from_bytes(factors.source) * factors.source_scale).astype(a[name].dtype),
        "w": (fp8.from_bytes(factors.w) * factors.w_scale).astype(a.w.dtype),
    }
