"""An epilogue as an op of its own. That serves the activations, and every convolution's backward
pass, which first takes the gradient back through the epilogue and sums those by channel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array

from jaxdnn._core.call import Arrays
from jaxdnn._core.derivatives import Backward
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.op import Op
from jaxdnn._core.site import Site
from jaxdnn._core.spatial import SpatialShard
from jaxdnn._fusion import adjoint
from jaxdnn._fusion.activation import Activation
from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.evaluation import evaluate, types_of
from jaxdnn._fusion.peeling import as_fixed
from jaxdnn._ops import cudnn, elementwise_kernel
from jaxdnn._ops.arguments import like, wide_type
from jaxdnn._ops.halo import CHANNELS_ARE_SHARDED

_XLA_FUSES = "XLA fuses an element-wise op into its neighbours"


@dataclass(frozen=True)
class EpilogueSpec:
    epilogue: Chain
    moving: tuple[str, ...] = ()  # The operands that need a gradient, besides x.
    seeded: tuple[str, ...] = ()  # The results that have one, besides y.
    stays_channels_first: bool = field(default=False, repr=False)  # As in `ConvSpec`.
    spatial: int = field(default=0, repr=False)  # The axes that a sum by sample runs over.

    @property
    def batched(self) -> frozenset[str]:
        return self.epilogue.batched

    @property
    def saving(self) -> adjoint.Saving:
        return adjoint.saving(self.epilogue, self.moving, self.seeded)

    @property
    def forward(self) -> Step:
        return self.epilogue.whole.emitting("y")

    @property
    def backward(self) -> Step:
        return self.saving.step.emitting("dx")


def definition(spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    return evaluate(spec.forward, a.x, a, spatial=spec.spatial)[1]


def _gradient_definition(spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    return evaluate(spec.backward, a.dy, a, spatial=spec.spatial)[1]


def _on_the_gpu(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    site.yield_to_next(_XLA_FUSES)
    return elementwise_kernel.run(site, spec.forward, a.x, a, in_place=True)


def _yield_unless_it_saves_a_pass(site: Site, spec: EpilogueSpec) -> None:
    """XLA takes two passes to write a gradient and to sum it."""
    step = spec.backward.only(site.call.results)
    if not (step.all_sums and step.reads("tensor")):
        site.yield_to_next(_XLA_FUSES)


def _gradient_on_the_gpu(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    _yield_unless_it_saves_a_pass(site, spec)
    return elementwise_kernel.run(site, spec.backward, a.dy, a)


def _rows(x: Array | None) -> Array | None:
    return None if x is None else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _activation(spec: EpilogueSpec) -> Activation:
    """That of an op which is nothing else."""
    (step,) = spec.epilogue
    return Activation.of(step)


def _on_the_cpu(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    site.yield_to_next(_XLA_FUSES)
    if len(spec.epilogue) > 1:
        raise Unsupported("its kernel takes only a named activation")
    x, attributes = _rows(a.x), _activation(spec).attributes
    out = site.run("activate", dict(x=x), dict(y=x), aliases={"x": "y"}, **attributes)
    return dict(y=out["y"].reshape(a.x.shape))


def _gradient_on_the_cpu(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    _yield_unless_it_saves_a_pass(site, spec)
    if spec.stays_channels_first:
        site.yield_to_next("the channels are not last, and XLA needs no transposes")
    fixed, step = as_fixed(spec.epilogue), spec.backward.only(site.call.results)
    all_alike = all(e is step.value for e in step.results.values())
    if not (fixed and fixed.activation and not fixed.gain and all_alike):
        site.yield_to_next("its kernel takes only a bias, a residual and a named activation")
        return {
            name: site.shards.sum(value) if name in dict(step.sums) else value
            for name, value in evaluate(step, a.dy, a, spatial=spec.spatial)[1].items()
        }
    sums = like(a.dy.shape[-1:], wide_type(a.dy.dtype)) if step.sums else None
    out = site.run(
        "activate_grad",
        dict(dy=_rows(a.dy), x=_rows(a.x), y=_rows(a.y)),
        dict(dx=_rows(a.dy), sums=sums),
        **fixed.activation.attributes,
    )
    emitted = {name: out["dx"].reshape(a.dy.shape) for name, _ in step.emits}
    return emitted | {name: site.shards.sum(out["sums"]) for name, _ in step.sums}


def _activation_for_cudnn(site: Site, spec: EpilogueSpec, x: Array) -> Activation:
    site.yield_to_next(_XLA_FUSES)
    activation = _activation(spec)
    if activation.name not in ("relu", "clipped_relu", "sigmoid", "tanh"):
        raise Unsupported(f"cuDNN does not have {activation.name}")
    if x.size >= 2**31:
        raise Unsupported("it takes fewer than 2**31 elements")
    return activation


def _cudnn(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    activation = _activation_for_cudnn(site, spec, a.x)
    return cudnn.run(site, "activate", a, dict(y=a.x), **activation.attributes)


def _cudnn_gradient(site: Site, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    activation = _activation_for_cudnn(site, spec, a.dy)
    if activation.name == "clipped_relu":  # cuDNN passes a gradient at the ceiling itself.
        a = Arrays(a, y=jnp.where(a.y < activation.parameter, a.y, 0))
    return cudnn.run(site, "activate_grad", a, dict(dx=a.dy), **activation.attributes)


def on_spatial_shard(shard: SpatialShard, spec: EpilogueSpec, a: Arrays) -> Mapping[str, Array]:
    if -1 in shard.cuts:
        raise Unsupported(CHANNELS_ARE_SHARDED)
    return shard.run(spec, a)


def activation_op(name: str, with_cudnn: bool = True) -> tuple[Op, Backward]:
    forward = {("cpu", "native"): _on_the_cpu, ("cuda", "native"): _on_the_gpu}
    backward = {("cpu", "native"): _gradient_on_the_cpu, ("cuda", "native"): _gradient_on_the_gpu}
    if with_cudnn:
        forward["cuda", "cudnn"], backward["cuda", "cudnn"] = _cudnn, _cudnn_gradient
    op = Op(name, definition, forward, batched="x y", spatial=on_spatial_shard)
    saves = lambda spec, _: " ".join(spec.backward.reads())
    types = lambda spec, a: types_of(spec.backward, a.dy, spec.spatial)
    return op, Backward(
        op, _gradient_definition, backward, saves=saves, types=types, spatial=op.spatial
    )


# A convolution uses only the backward pass, since the forward pass is part of its kernel.
EPILOGUE, BACKWARD = activation_op("epilogue", with_cudnn=False)
