"""A convolution in canonical form.

x is `(*batch, *size, inputs)`, w is `(*window, inputs / groups, outputs)`, and y is
`(*batch, *out, outputs)`. Each of the three passes computes one of them from the other two.
"""

from dataclasses import dataclass, field
from typing import Any

from jaxdnn._ops.activation import Activation
from jaxdnn._ops.window import Window


@dataclass(frozen=True)
class ConvSpec:
    axes: Window
    inputs: int
    outputs: int
    groups: int
    precision: Any
    activation: Activation = field(default_factory=Activation)
    eps: float = field(default=0.0, repr=False)  # Of a frozen norm.
    channels_first: bool = field(default=False, repr=False)  # Whether the caller's arrays are.

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a matrix product at each position."""
        dense = all((a.window, a.stride, a.low, a.out) == (1, 1, 0, a.size) for a in self.axes)
        return dense and self.groups == 1

    def core_shape(self, name: str) -> tuple[int, ...]:
        """The shape of x, w or y, without a batch."""
        if name == "w":
            return (*(a.window for a in self.axes), self.inputs // self.groups, self.outputs)
        if name == "x":
            return (*(a.size for a in self.axes), self.inputs)
        return (*(a.out for a in self.axes), self.outputs)

    def shape(self, name: str, batch: tuple[int, ...]) -> tuple[int, ...]:
        return (() if name == "w" else batch) + self.core_shape(name)
