"""Which of this package's own kernels serves each convolution, and after which rewrites."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.site import Site
from jaxdnn._ops.arguments import wide_type
from jaxdnn._ops.conv import frozen, rewrites, solver, three_by_three
from jaxdnn._ops.conv.products import VECTOR, OnTensorCores
from jaxdnn._ops.conv.rewrites import Rewriter
from jaxdnn._ops.conv.solver import Solver, batch_of, dtype_of
from jaxdnn._ops.conv.spec import ConvSpec

_MIB = 2**20
_ROOM_FOR_PARTIAL_SUMS = {"depthwise": 16 * _MIB, "conv3x3": 20 * _MIB}


def _launch_on_the_gpu(site: Site, family: str, result: str, spec: ConvSpec, a: Arrays) -> Array:
    options: dict[str, Any] = {}
    if family == "conv":
        options["layouts"] = {"w": solver.OUTPUTS_FIRST}
    elif result == "w":
        partial_sum = math.prod(spec.core_shape("w")) * wide_type(dtype_of(a)).itemsize
        wanted = min(1024 * partial_sum, _ROOM_FOR_PARTIAL_SUMS[family])
        options["workspace"] = site.workspace(wanted, needed=partial_sum)
    return solver.launch(site, family, result, spec, a, **options)


def _is_tall_product(result: str, spec: ConvSpec, a: Arrays) -> bool:
    widths = spec.inputs, spec.outputs
    fits = all(width % VECTOR == 0 and width < 2**15 for width in widths)
    return result != "w" and spec.is_pointwise and dtype_of(a).itemsize == 2 and fits


def _tall_product(result: str, site: Site, spec: ConvSpec, a: Arrays) -> Array:
    w = a.w.reshape(spec.inputs, spec.outputs)
    x, w = (a.x, w.T) if result == "y" else (a.y, w)
    if not (spec.axes and "residual" in a and x.shape[-1] <= 256 and a.residual.size > 2**22):
        site.yield_to_next("it is the faster only for a large, shallow product with a residual")
    site.notes.append("a 1x1 convolution that is bound by memory")
    operands = Arrays(x=x, w=w, gain=a.gain, bias=a.bias, residual=a.residual)
    return OnTensorCores(site).tall(operands, spec.activation)["y"]


def native(result: str, site: Site, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    if frozen.fits_one_kernel(spec, a):
        return {result: frozen.in_one_kernel(site, spec, a)}
    a = frozen.folded(spec, a)
    if _is_tall_product(result, spec, a):
        return {result: _tall_product(result, site, spec, a)}
    steps: list[Rewriter] = [rewrites.pad_explicitly]
    if 1 < spec.groups == spec.inputs:
        site.notes.append("depthwise")
        steps += [rewrites.repeat_channels, partial(rewrites.round_channels, multiple=4)]
        family = "depthwise"
    elif three_by_three.fits(spec, a, dtype_of(a)):
        if not three_by_three.beats_cudnn(result, spec, batch_of(a)[0]):
            site.yield_to_next("it is the faster only where its tiles are well filled")
        site.notes.append("3x3, with each tile loaded once")
        family = "conv3x3"
    else:
        site.yield_to_next("it is not tuned for this kind of convolution")
        family = "conv"
    on_target = partial(_launch_on_the_gpu, site, family, result)
    solve = partial(Solver(site, result, on_target, family != "conv3x3").rewritten, steps=steps)
    if result == "x" and "gain" in a:
        return {result: solver.then_epilogue(spec, a, solve)}
    return solver.summed_over_shards(site, result, solve(spec, a))


def on_the_cpu(result: str, site: Site, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    positions = batch_of(a)[0] * math.prod(axis.out for axis in spec.axes)
    if not spec.axes or (spec.is_pointwise and positions < 32):
        site.yield_to_next("XLA's matrix product is as fast")
    depthwise = 1 < spec.groups == spec.inputs
    steps: list[Rewriter] = [rewrites.pad_explicitly]
    if depthwise:
        steps.append(rewrites.repeat_channels)
    elif result == "x" and spec.inputs < 8:  # The result's channels are what fills the vectors.
        steps.append(rewrites.space_to_depth)
    on_target = partial(solver.launch, site, "depthwise" if depthwise else "conv", result)
    value = Solver(site, result, on_target).rewritten(spec, a, steps)
    return solver.summed_over_shards(site, result, value)
