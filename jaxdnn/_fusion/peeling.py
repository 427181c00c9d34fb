"""Splits a chain into what a kernel takes and the rest, and states it for fixed kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxdnn._fusion.activation import Activation
from jaxdnn._fusion.chain import Chain
from jaxdnn._fusion.expression import Expression, Z, tensor

Refusal = Callable[[Chain], str]  # Why a kernel cannot take a chain, or "" if it can.


class Peeled(NamedTuple):
    taken: Chain
    rest: Chain
    reason: str

    @property
    def notes(self) -> list[str]:
        """For `explain`."""
        return [f"XLA adds {self.rest}, since {self.reason}"] if self.rest else []


def peel(chain: Chain, refusal: Refusal) -> Peeled:
    """The kernel gets the longest start of the chain that it does not refuse."""
    count, reason = len(chain), ""
    while count and (why := refusal(chain[:count])):
        count, reason = count - 1, why
    return Peeled(chain[:count], chain[count:], reason)


@dataclass(frozen=True)
class Fixed:
    """`activation(z * gain + bias + residual)`: all that cuDNN and precompiled kernels can fuse."""

    gain: Expression | None = None
    bias: Expression | None = None
    residual: str | None = None
    activation: Activation = field(default_factory=Activation)

    @property
    def chain(self) -> Chain:
        values = [
            self.gain and Z * self.gain,
            self.bias and Z + self.bias,
            self.residual and Z + tensor(self.residual),
        ]
        return Chain.of(*(value for value in values if value)) + self.activation.chain


@functools.lru_cache(1024)
def as_fixed(chain: Chain) -> Fixed | None:
    fixed = Fixed()
    for step in chain:
        if fixed.activation:
            return None
        if step.kind == "activation":
            fixed = replace(fixed, activation=Activation.of(step))
        elif step.kind == "bias":
            bias = step.value.args[1]
            fixed = replace(fixed, bias=fixed.bias + bias if fixed.bias else bias)
        elif step.kind == "residual" and not fixed.residual:
            fixed = replace(fixed, residual=step.value.args[1].label)
        elif step.kind == "scale" and not fixed.residual:
            gain = step.value.args[1]
            fixed = Fixed(
                fixed.gain * gain if fixed.gain else gain, fixed.bias and fixed.bias * gain
            )
        else:
            return None
    return fixed


def fixed_form(chain: Chain) -> Fixed:
    """That of a chain which `unless_fixed` has let through."""
    fixed = as_fixed(chain)
    assert fixed, chain
    return fixed


def unless_fixed(chain: Chain) -> str:
    fits = "it fuses only a scale, a bias, a residual and a named activation, into one result"
    return "" if as_fixed(chain) else fits


def unless_plain_ending(chain: Chain) -> str:
    fixed = as_fixed(chain)
    fits = fixed and not (fixed.gain or fixed.bias)
    return "" if fits else "it fuses only a residual and a named activation"


def has_arithmetic_by_channel(chain: Chain) -> bool:
    """Whether a scale or a bias must be computed first, as a frozen norm's must."""
    return any(step.kind in ("scale", "bias") and step.value.args[1].args for step in chain)


@functools.lru_cache(1024)
def merged(chain: Chain) -> Chain:
    """The same chain, in which the scales and biases at the start are one multiply-add."""
    taken, rest, _ = peel(chain, unless_fixed)
    return fixed_form(taken).chain + rest
