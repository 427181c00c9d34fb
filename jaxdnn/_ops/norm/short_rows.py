"""The launches of cc/cuda/norm/short_rows.rtc.cu and its gradient, on arrays of `(rows, width)`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from jaxdnn._core.site import Site
from jaxdnn._fusion import adjoint
from jaxdnn._fusion.chain import Step
from jaxdnn._fusion.program import program_of
from jaxdnn._nvrtc.launch import Launch
from jaxdnn._nvrtc.parameters import Field, int64, real
from jaxdnn._ops.arguments import ceil_div, like, wide_type
from jaxdnn._ops.norm.on_gpu import BACKWARD, FORWARD, pointer_fields

_THREADS, _WARP = 128, 32
_MOST_HELD = 4  # With the sums of their columns, more vectors would not fit in registers.
_RESIDENT_BLOCKS = 3  # Of the backward pass, which leaves a thread 168 registers.


class _Shape(NamedTuple):
    lanes: int
    held: int

    @staticmethod
    def of(vectors: int) -> "_Shape":
        """The fewest idle lanes, and then the most loads in flight."""
        shapes = (_Shape(2**n, ceil_div(vectors, 2**n)) for n in range(_WARP.bit_length()))
        # A lane alone would read half of each 32-byte sector.
        fitting = (s for s in shapes if s.held <= _MOST_HELD and s.lanes >= min(vectors, 2))
        return min(fitting, key=lambda s: (s.lanes * s.held, -s.held))

    @property
    def rows_of_block(self) -> int:
        return _THREADS // self.lanes


def takes(site: Site, x: Array) -> bool:
    vectors, ragged = divmod(x.shape[-1] * x.dtype.itemsize, 16)
    fits = not ragged and vectors <= _WARP * _MOST_HELD and site.instances == 1
    return fits and site.platform == "cuda"


def _plan(x: Array, centres: bool) -> tuple[_Shape, dict[str, int]]:
    width, vector = x.shape[-1], 16 // x.dtype.itemsize
    shape = _Shape.of(width // vector)
    sizes = dict(V=vector, kWidth=width, kThreads=_THREADS, kLanes=shape.lanes, kHeld=shape.held)
    return shape, sizes | dict(kCentres=centres)


def _fields(buffers: Mapping[str, Any], full: str, small: str) -> dict[str, Field]:
    return pointer_fields(buffers, full, small) | dict(rows=int64(len(buffers["x"])))


def normalise(
    site: Site, a: Mapping[str, Array], epilogue: Step, eps: float, centres: bool
) -> dict[str, Array]:
    """`y`, `mean` and `rstd`."""
    x, program = a["x"], program_of(epilogue.emitting("y"))
    (shape, constants), statistic = _plan(x, centres), like([len(x)], wide_type(x.dtype))
    results = dict(y=x, mean=statistic, rstd=statistic)
    fields = _fields({**a, **results}, "x", "scale bias mean rstd")
    fields |= dict(eps=real(eps, statistic.dtype), epilogue=program.parameter("Epilogue"))
    blocks = ceil_div(len(x), shape.rows_of_block)
    launch = Launch("norm/short_rows", x.dtype, constants, fields, [blocks], [_THREADS])
    return FORWARD(site, [launch], a, results)


def gradients(
    site: Site, a: Mapping[str, Array], prologue: Step, centres: bool
) -> dict[str, Array]:
    """`dx`, and those of the parameters and of `prologue` that the call wants."""
    x, wide, prologue = a["x"], wide_type(a["x"].dtype), prologue.only(site.call.results)
    unchanged = dict.fromkeys(prologue.copies, a["dy"])
    program = program_of(prologue.only(prologue.results.keys() - unchanged), adjoint.INPUT.label)
    shape, constants = _plan(x, centres)
    resident = _RESIDENT_BLOCKS * site.device.multiprocessors
    blocks = min(ceil_div(len(x), shape.rows_of_block), resident)
    sums = [name for name in ("dscale", "dbias") if site.wants(name)]
    results: dict[str, Any] = dict.fromkeys(["dx", *program.results], x)
    results |= dict.fromkeys(sums, like([blocks, x.shape[-1]], wide))
    constants |= dict(kSumsScale="dscale" in sums, kSumsBias="dbias" in sums)
    fields = _fields({**a, **results}, "x dy dx", "scale bias mean rstd dscale dbias")
    launch = Launch(
        "norm/short_rows_grad",
        x.dtype,
        constants | dict(kResidentBlocks=_RESIDENT_BLOCKS),
        fields | dict(prologue=program.parameter("Prologue")),
        blocks=[blocks],
        threads=[_THREADS],
        shared_bytes=shape.rows_of_block * x.shape[-1] * wide.itemsize,
    )
    out = program.collect(BACKWARD(site, [launch], a, results))
    return unchanged | out | {name: out[name].sum(0) for name in sums}
