"""What `conv_batch_norm` stands for, and when two calls may become one."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdnn._core.call import Call
from jaxdnn._fusion import adjoint
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.peeling import unless_plain_ending
from jaxdnn._ops.conv import im2col
from jaxdnn._ops.conv.candidates import gemm
from jaxdnn._ops.conv.spec import VECTOR, ConvSpec

# The covariance is of x, so it can spare traffic only where x is much the narrower. im2col makes a
# first layer's x wider, but such a layer has no data gradient to pay for.
_LEAST_WIDENING, _WIDEST_WINDOW = 3, 32


@dataclass(frozen=True)
class ConvNormSpec:
    """The convolution has no epilogue, and no prologue but one that hands on a shortcut."""

    conv: Call
    norm: Call

    @property
    def axis_name(self) -> tuple[Hashable, ...]:
        return self.norm.spec.axis_name

    @property
    def epilogue(self) -> Chain:
        return self.norm.spec.epilogue

    @property
    def batched(self) -> frozenset[str]:
        return self.conv.spec.batched | self.epilogue.batched

    @property
    def sources(self) -> dict[str, set[str]]:
        return self.conv.spec.sources

    def with_norm(self, spec: Any) -> "ConvNormSpec":
        return replace(self, norm=replace(self.norm, spec=spec))

    @property
    def differentiated(self) -> "ConvNormSpec":
        return self.with_norm(self.norm.spec.differentiated)

    @property
    def is_gated(self) -> bool:
        return adjoint.gated(self.epilogue) is not None

    @property
    def repeats_product(self) -> bool:
        """Whether the backward pass must form the epilogue's input again."""
        return _needs_its_input(self.epilogue)

    @property
    def needs_im2col(self) -> bool:
        return not self.conv.spec.is_pointwise or self.conv.spec.inputs % VECTOR > 0

    def matrix(self, w: Array) -> Array:
        """The weight of the 1x1 convolution that it comes to."""
        w = w.reshape(-1, w.shape[-1])
        return jnp.pad(w, [(0, im2col.width(self.conv.spec) - len(w)), (0, 0)])


def _needs_its_input(epilogue: Chain) -> bool:
    return any(step.kind != "residual" for step in epilogue) and not adjoint.gated(epilogue)


def widens(conv: ConvSpec, dtype: Any) -> bool:
    """Whether it is the kind of convolution whose norm the covariance can serve."""
    if conv.is_pointwise:
        narrow = conv.inputs * _LEAST_WIDENING <= conv.outputs
    else:
        narrow = conv.groups == 1 and im2col.width(conv) <= min(_WIDEST_WINDOW, conv.outputs)
    fits = conv.outputs < gemm.MOST_COLUMNS and conv.outputs % VECTOR == 0
    return narrow and fits and dtype == jnp.bfloat16


def refusal(norm: Any) -> str:
    """Why a norm cannot join its convolution. The epilogue's input is never stored."""
    if unless_plain_ending(norm.epilogue):
        return "it ends with more than a residual and a named activation"
    if norm.epilogue.operands and _needs_its_input(norm.epilogue):
        return "it has a residual, and the activation's slope takes more than a bit"
    return ""
