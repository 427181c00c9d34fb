"""An activation as a kernel of its own, and `activation(z + bias + residual)` as another's end.

The two share a backward kernel, which finds the bias's gradient in the same pass.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdnn._core.call import Arrays, Call
from jaxdnn._core.derivatives import Backward
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.kernel import Kernel, own
from jaxdnn._core.site import Site
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.arguments import like, wide_type, widen


@dataclass(frozen=True)
class EpilogueSpec:
    activation: Activation


def apply(activation: Activation, z: Array, bias: Array | None, residual: Array | None) -> Array:
    """The definition, on a channels-last `z` that is already wide."""
    if bias is not None:
        z = z + lax.broadcast_to_rank(bias, z.ndim)
    return activation(z if residual is None else z + widen(residual))


def column_workspace(site: Site, channels: int, dtype: Any) -> int:
    """Room for the partial sums of cc/cuda/column_plan.h. With less, fewer blocks share a sum."""
    if site.platform != "cuda":
        return 0
    most_blocks, widest_tile = 256, 1024
    row = 4 * min(channels, widest_tile) * wide_type(dtype).itemsize
    return site.workspace(most_blocks * row, needed=most_blocks // 8 * row)


def _definition(spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    return dict(y=spec.activation(widen(a.x)).astype(a.x.dtype))


def _saves(spec: EpilogueSpec, operands: Collection[str]) -> str:
    if not spec.activation:
        return ""
    return "y" if spec.activation.output_gives_slope else "x"


def _gradient_definition(spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    dz = widen(a.dy)
    if a.y is not None:
        dz = spec.activation.backward_from_output(widen(a.y), dz)
    elif a.x is not None:
        dz = spec.activation.backward(widen(a.x), dz)
    dx = dz.astype(a.dy.dtype)
    return dict(dx=dx, dresidual=dx, dbias=dz.sum(range(dz.ndim - 1)))


def _rows(x: Array | None) -> Array | None:
    return None if x is None else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _native(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    site.yield_to_next("XLA fuses an element-wise op into its neighbours")
    operands = dict(x=_rows(a.x))
    out = site.run(
        "activate",
        operands,
        dict(y=operands["x"]),
        aliases={"x": "y"},
        **spec.activation.attributes,
    )
    return dict(y=out["y"].reshape(a.x.shape))


def _native_gradient(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    if not (site.wants("dbias") and spec.activation):
        site.yield_to_next("XLA fuses an element-wise op into its neighbours")
    if not spec.activation:
        return _gradient_definition(spec, a)
    channels, dtype, sums = a.dy.shape[-1], a.dy.dtype, site.wants("dbias")
    out = site.run(
        "activate_grad",
        dict(dy=_rows(a.dy), x=_rows(a.x), y=_rows(a.y)),
        dict(dx=_rows(a.dy), sums=like([channels], wide_type(dtype)) if sums else None),
        workspace=column_workspace(site, channels, dtype) if sums else 0,
        **spec.activation.attributes,
    )
    dx = out["dx"].reshape(a.dy.shape)
    return dict(dx=dx, dresidual=dx) | ({"dbias": site.shards.sum(out["sums"])} if sums else {})


def _check_for_cudnn(site: Site, spec: EpilogueSpec, x: Array) -> None:
    site.yield_to_next("XLA fuses an element-wise op into its neighbours")
    if spec.activation.name not in ("relu", "clipped_relu", "sigmoid", "tanh"):
        raise Unsupported(f"cuDNN does not have {spec.activation.name}")
    if x.size >= 2**31:
        raise Unsupported("it takes fewer than 2**31 elements")


def _cudnn(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    _check_for_cudnn(site, spec, a.x)
    return site.run("cudnn_activate", a, dict(y=a.x), **spec.activation.attributes)


def _cudnn_gradient(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    _check_for_cudnn(site, spec, a.dy)
    if spec.activation.name == "clipped_relu":  # cuDNN passes a gradient at the ceiling itself.
        a = Arrays(a, y=jnp.where(a.y < spec.activation.parameter, a.y, 0))
    return site.run("cudnn_activate_grad", a, dict(dx=a.dy), **spec.activation.attributes)


def activation_kernel(name: str, with_cudnn: bool = True) -> tuple[Kernel, Backward]:
    forward = dict(own(_native)) | ({("cuda", "cudnn"): _cudnn} if with_cudnn else {})
    backward = {key: _native_gradient if key[1] == "native" else _cudnn_gradient for key in forward}
    kernel = Kernel(name, _definition, forward, batched="x residual y")
    return kernel, Backward(kernel, _gradient_definition, backward, saves=_saves)


_activate, _backward = activation_kernel("epilogue", with_cudnn=False)


def differentiate_through(kernel: Kernel, result: str) -> None:
    """Extends the rules of a multilinear kernel to its `bias`, `residual` and `activation`."""
    bare_rule, bare_transpose = kernel.jvp, kernel.transpose

    def transpose(*args: Any, call: Call) -> Any:
        is_bare = len(call.operands) == 2 and not call.spec.activation
        return (bare_transpose if is_bare else kernel.transpose_of_jvp)(*args, call=call)

    def rule(call: Call, args: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
        activation = call.spec.activation
        extras = [name for name in ("bias", "residual") if name in args]
        if not (extras or activation):
            return bare_rule(call, args, moving)
        whole = replace(call, results=(result,))
        bare = replace(call, spec=replace(call.spec, activation=Activation()))
        own = None if call.implementation == "cudnn" else call.implementation
        ending = replace(call, spec=EpilogueSpec(activation), implementation=own, results=("y",))
        if activation.output_gives_slope:
            y = kernel.bind(whole, args)[result]
            saved = dict(y=y) if activation else {}
        else:
            saved = dict(x=kernel.bind(whole, args, spec=bare.spec)[result])
            y = _activate.bind(ending, saved).y

        tangents = {name: moving.pop(name) for name in extras if name in moving}
        factors = Arrays((name, a) for name, a in args.items() if name not in extras)
        outs, douts = Arrays(copy=args.x), Arrays({result: jnp.zeros_like(y)})
        if moving:
            outs, douts = bare_rule(bare, factors, moving)
        dy = _backward.push_forward(ending, saved, {"x": douts[result], **tangents}, dict(y=y)).y
        return Arrays(outs | {result: y}), Arrays(douts | {result: dy})

    kernel.jvp, kernel.transpose = rule, transpose
