"""Which rewrites and which target serve each problem."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._ops import epilogue, window
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import like, wide_type, widen
from jaxdnn._ops.conv import frozen, rewrites, three_by_three
from jaxdnn._ops.conv.products import VECTOR, OnTensorCores
from jaxdnn._ops.conv.spec import ConvSpec

_SUFFIXES = {"y": "", "x": "_dx", "w": "_dw"}
_OUTPUTS_FIRST = (4, 0, 1, 2, 3)  # How cuDNN's fast engines want the weight.
_MIB = 2**20
_ROOM_FOR_PARTIAL_SUMS = {"depthwise": 16 * _MIB, "conv3x3": 20 * _MIB}

Rewriter = Callable[[ConvSpec], rewrites.Rewrite | None]


@dataclass(frozen=True)
class _Pass:
    """One pass on one family of targets."""

    site: Site
    result: str
    family: str

    def rewritten(self, spec: ConvSpec, a: Arrays, steps: Sequence[Rewriter]) -> Array:
        if not steps:
            return self._merging_vmaps(spec, a)
        rewrite = steps[0](spec)
        if rewrite is None:
            return self.rewritten(spec, a, steps[1:])
        self.site.notes.append(rewrite.note)
        back = rewrite.maps.get(self.result)
        if back and self.result == "x" and _has_epilogue(spec, a):
            return _then_epilogue(spec, a, partial(self.rewritten, steps=steps))
        maps = {**rewrite.maps, "bias": back, "residual": back}
        mapped = Arrays((name, f(v) if (f := maps.get(name)) else v) for name, v in a.items())
        value = self.rewritten(rewrite.spec, mapped, steps[1:])
        if back is None:
            return value
        origin = jnp.zeros_like(value, shape=spec.shape(self.result, _batch(a)))
        return jax.vjp(back, origin)[1](value)[0]

    def _merging_vmaps(self, spec: ConvSpec, a: Arrays) -> Array:
        """A vmap over weights becomes more feature groups, and so stays one launch."""
        # XLA cannot partition those, and the 3x3 kernels take none.
        if self.site.shards.names or self.family == "conv3x3" or not self.site.call.groups:
            return self._launch(spec, a)

        @jax.custom_batching.custom_vmap
        def launch(arrays: dict[str, Array]) -> Array:
            return self._launch(spec, Arrays(arrays))

        @launch.def_vmap
        def merge(size: int, mapped: Any, arrays: dict[str, Array]) -> tuple[Array, bool]:
            def merged(v: Array, is_mapped: bool) -> Array:
                v = jnp.moveaxis(v if is_mapped else lax.broadcast(v, [size]), 0, -2)
                return v.reshape(*v.shape[:-2], -1)

            sizes = {k: size * getattr(spec, k) for k in ("inputs", "outputs", "groups")}
            operands = Arrays(jax.tree.map(merged, arrays, mapped[0]))
            out = self._merging_vmaps(replace(spec, **sizes), operands)
            return jnp.moveaxis(out.reshape(*out.shape[:-1], size, -1), -2, 0), True

        return launch(dict(a))

    def _launch(self, spec: ConvSpec, a: Arrays) -> Array:
        dtype, batch, axes = _dtype(a), _batch(a), window.in_3d(spec.axes)
        solid = replace(spec, axes=axes)
        shapes = {name: solid.shape(name, batch) for name in "xwy"}
        shapes |= {"residual": shapes[self.result], "bias": shapes[self.result][-1:]}
        options: dict[str, Any] = {}
        on_gpu = self.site.platform == "cuda"
        if on_gpu and self.family in _ROOM_FOR_PARTIAL_SUMS and self.result == "w":
            partial_sum = math.prod(shapes["w"]) * wide_type(dtype).itemsize
            wanted = min(1024 * partial_sum, _ROOM_FOR_PARTIAL_SUMS[self.family])
            options["workspace"] = self.site.workspace(wanted, needed=partial_sum)
        if on_gpu and self.family in ("conv", "cudnn_conv"):
            options["layouts"] = {"w": _OUTPUTS_FIRST}
        if self.family == "cudnn_conv":
            options |= dict(
                workspace=self.site.workspace(_cudnn_workspace(spec, shapes, dtype)),
                aliases={"residual": "x"} if self.result == "x" else None,
                full_precision=dtype == jnp.float32 and not _allows_tf32(spec.precision),
                # Any value that gives the same output size will do, and even padding is fastest.
                high=[x.low if 0 <= x.low - x.high < x.stride else max(x.high, 0) for x in axes],
            )
        out = self.site.run(
            self.family + _SUFFIXES[self.result],
            {name: v.reshape(shapes[name]) for name, v in sorted(a.items())},
            {self.result: like(shapes[self.result], dtype)},
            feature_groups=spec.groups,
            **window.attributes(axes),
            **spec.activation.attributes,
            **options,
        )
        return out[self.result].reshape(spec.shape(self.result, batch))


def _batch(a: Arrays) -> tuple[int, ...]:
    return (a.y if a.x is None else a.x).shape[:1]


def _dtype(a: Arrays) -> Any:
    return (a.y if a.x is None else a.x).dtype


def _has_epilogue(spec: ConvSpec, a: Arrays) -> bool:
    return bool(spec.activation) or "bias" in a or "residual" in a


def _then_epilogue(spec: ConvSpec, a: Arrays, solve: Callable[..., Array], keep: str = "") -> Array:
    """Solves the problem with at most the operand `keep` fused, and leaves the rest to XLA."""
    rest = Arrays((k, v) for k, v in a.items() if k in ("bias", "residual") and k != keep)
    bare = Arrays((k, v) for k, v in a.items() if k not in rest)
    z = widen(solve(replace(spec, activation=Activation()), bare))
    return epilogue.apply(spec.activation, z, rest.bias, rest.residual).astype(_dtype(a))


def _allows_tf32(precision: Any) -> bool:
    """As in XLA's own convolutions and products."""
    presets = lax.DotAlgorithmPreset
    loose = (
        None,
        lax.Precision.DEFAULT,
        lax.Precision.HIGH,
        presets.DEFAULT,
        presets.TF32_TF32_F32,
    )
    return all(p in loose for p in (precision if isinstance(precision, tuple) else [precision]))


def _cudnn_workspace(spec: ConvSpec, shapes: Mapping[str, tuple[int, ...]], dtype: Any) -> int:
    """A bound that admits the fast engines: partial weight gradients, and copies of x and y."""
    size = 32 * _MIB + 8 * math.prod(shapes["w"])
    for name, channels in (("x", spec.inputs), ("y", spec.outputs)):
        width = channels // spec.groups
        # Other groups are converted to TF32, or sliced apart, by passes of their own.
        direct = dtype.itemsize == 2 and spec.inputs == spec.outputs and width in (8, 16, 32)
        if width > 1 and (width % 8 or (spec.groups > 1 and not direct)):
            size += math.prod(shapes[name]) // width * (width + -width % 8) * dtype.itemsize
    return size


def _pooled(site: Site, result: str, value: Array) -> Mapping[str, Array]:
    if result == "w" and site.shards.names:
        value = site.shards.sum(widen(value)).astype(value.dtype)
    return {result: value}


def _is_tall_product(result: str, spec: ConvSpec, a: Arrays) -> bool:
    widths = spec.inputs, spec.outputs
    fits = all(width % VECTOR == 0 and width < 2**15 for width in widths)
    return result != "w" and spec.is_pointwise and _dtype(a).itemsize == 2 and fits


def _tall_product(result: str, site: Site, spec: ConvSpec, a: Arrays) -> Array:
    w = a.w.reshape(spec.inputs, spec.outputs)
    x, w = (a.x, w.T) if result == "y" else (a.y, w)
    if not (spec.axes and "residual" in a and x.shape[-1] <= 256 and a.residual.size > 2**22):
        site.yield_to_next("it is the faster only for a large, shallow product with a residual")
    site.notes.append("a 1x1 convolution that is bound by memory")
    operands = Arrays(x=x, w=w, bias=a.bias, residual=a.residual)
    return OnTensorCores(site).tall(operands, spec.activation)["y"]


def native(result: str, site: Site, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    if frozen.fits_one_kernel(spec, a):
        return {result: frozen.in_one_kernel(site, spec, a)}
    a = frozen.folded(spec, a)
    if _is_tall_product(result, spec, a):
        return {result: _tall_product(result, site, spec, a)}
    steps: list[Rewriter]
    if 1 < spec.groups == spec.inputs:
        site.notes.append("depthwise")
        steps = [rewrites.repeat_channels, partial(rewrites.round_channels, multiple=4)]
        family = "depthwise"
    elif three_by_three.fits(spec, a, _dtype(a)):
        if not three_by_three.beats_cudnn(result, spec, _batch(a)[0]):
            site.yield_to_next("it is the faster only where its tiles are well filled")
        site.notes.append("3x3, with each tile loaded once")
        steps, family = [], "conv3x3"
    else:
        site.yield_to_next("it is not tuned for this kind of convolution")
        steps, family = [], "conv"
    solver = _Pass(site, result, family)
    return _pooled(site, result, solver.rewritten(spec, a, [rewrites.pad_explicitly, *steps]))


def on_the_cpu(result: str, site: Site, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    positions = _batch(a)[0] * math.prod(axis.out for axis in spec.axes)
    if not spec.axes or (spec.is_pointwise and positions < 32):
        site.yield_to_next("XLA's matrix product is as fast")
    depthwise = 1 < spec.groups == spec.inputs
    steps: list[Rewriter] = [rewrites.pad_explicitly]
    if depthwise:
        steps.append(rewrites.repeat_channels)
    elif result == "x" and spec.inputs < 8:  # The result's channels are what fills the vectors.
        steps.append(rewrites.space_to_depth)
    solver = _Pass(site, result, "depthwise" if depthwise else "conv")
    return _pooled(site, result, solver.rewritten(spec, a, steps))


def _is_a_convolution_too(spec: ConvSpec, a: Arrays) -> bool:
    """In TF32, the forward engines are the faster."""
    plain = all(
        x.stride == 1 and 0 <= min(x.low, x.high) <= max(x.low, x.high) <= x.reach
        for x in spec.axes
    )
    return plain and spec.groups == 1 and not _has_epilogue(spec, a)


def cudnn(result: str, site: Site, spec: ConvSpec, a: Arrays) -> Mapping[str, Array]:
    if not spec.axes:
        site.yield_to_next("XLA's matrix products fuse their epilogue too")
    solver, dtype = _Pass(site, result, "cudnn_conv"), _dtype(a)
    if spec.is_pointwise and all(n * dtype.itemsize % 16 for n in (spec.inputs, spec.outputs)):
        site.yield_to_next("XLA's matrix product needs no padded copies")
    steps: list[Rewriter] = []
    # Tensor cores want 16 bytes of channels, and the data gradient is slow at large strides.
    large_stride = result == "x" and any(axis.stride > 2 for axis in spec.axes)
    if spec.inputs < 8 or large_stride:
        steps.append(rewrites.space_to_depth)
    if spec.groups == 1 and dtype != jnp.float64:
        steps.append(partial(rewrites.round_channels, multiple=16 // dtype.itemsize))
    elif dtype.itemsize == 2:
        steps.append(rewrites.widen_groups)

    def solve(spec: ConvSpec, a: Arrays) -> Array:
        try:
            return solver.rewritten(spec, a, [*steps, rewrites.pad_explicitly])
        except Unsupported:
            return solver.rewritten(
                spec, a, [*steps, partial(rewrites.pad_explicitly, always=True)]
            )

    if result == "x" and dtype == jnp.float32 and _is_a_convolution_too(spec, a):
        site.notes.append("a convolution with the window reversed")
        axes = tuple(replace(x, size=x.out, out=x.size, low=x.reach - x.low) for x in spec.axes)
        w = jnp.flip(a.w, tuple(range(len(axes)))).mT
        reverse = replace(spec, axes=axes, inputs=spec.outputs, outputs=spec.inputs)
        return dict(x=cudnn("y", site, reverse, Arrays(x=a.y, w=w))["y"])
    if result == "x" and _has_epilogue(spec, a):
        # cuDNN would compile a kernel for each such problem, and a slower one.
        return {result: _then_epilogue(spec, a, solve, keep="residual")}
    return _pooled(site, result, solve(spec, a))
