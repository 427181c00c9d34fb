"""The activations that kernels can fuse: their names, their values and their slopes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdnn._ops.arguments import Checker

ActivationLike = str | tuple[str, float] | Callable[[Array], Array] | None

# In the order of Activation::Kind in cc/common/activation.h.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "none": lambda z: z,
    "relu": jax.nn.relu,
    "clipped_relu": lambda z, ceiling: jnp.where(z >= ceiling, ceiling, jax.nn.relu(z)),
    "leaky_relu": jax.nn.leaky_relu,
    "sigmoid": jax.nn.sigmoid,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}
NAMES = tuple(_FUNCTIONS)
_WITH_PARAMETER = ("leaky_relu", "clipped_relu")
_PLAIN = ("relu6", *(name for name in NAMES[1:] if name not in _WITH_PARAMETER))

# The functions that stand for a name. The package's own activations add themselves.
KNOWN: dict[Callable[..., Any], ActivationLike] = {
    **{_FUNCTIONS[name]: name for name in _PLAIN[1:]},
    jax.nn.relu6: "relu6",
    jax.nn.tanh: "tanh",
    jax.nn.leaky_relu: ("leaky_relu", 0.01),
}


@dataclass(frozen=True, repr=False)
class Activation:
    name: str = "none"
    parameter: float = 0.0

    def __repr__(self) -> str:
        return f"{self.name}({self.parameter:g})" if self.name in _WITH_PARAMETER else self.name

    def __bool__(self) -> bool:
        return self.name != "none"

    def __call__(self, z: Array) -> Array:
        function = _FUNCTIONS[self.name]
        return function(z, self.parameter) if self.name in _WITH_PARAMETER else function(z)

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(activation=NAMES.index(self.name), activation_parameter=self.parameter)

    @property
    def output_gives_slope(self) -> bool:
        if self.name == "leaky_relu":
            return self.parameter > 0
        return NAMES.index(self.name) <= NAMES.index("tanh")

    def backward(self, z: Array, dy: Array) -> Array:
        return jax.vjp(self, z)[1](dy)[0]

    def backward_from_output(self, y: Array, dy: Array) -> Array:
        match self.name:
            case "sigmoid":
                return dy * y * (1 - y)
            case "tanh":
                return dy * (1 - y * y)
            case "hard_sigmoid":
                return jnp.where((y > 0) & (y < 1), dy / 6, 0)
        return self.backward(y, dy)


def parse(check: Checker, given: Any, dtype: Any) -> tuple[Activation, Callable[[Array], Array]]:
    """What a kernel fuses, and what is left to apply to its result."""
    if callable(given):
        known = [name for function, name in KNOWN.items() if function is given]
        if not known:
            return Activation(), lambda y: given(y).astype(dtype)
        given = known[0]
    if given is None:
        fused = Activation()
    elif isinstance(given, str) and given in _PLAIN:
        fused = Activation("clipped_relu", 6.0) if given == "relu6" else Activation(given)
    elif isinstance(given, tuple | list) and len(given) == 2 and given[0] == "leaky_relu":
        fused = Activation("leaky_relu", check.real("the slope", given[1]))
    elif isinstance(given, tuple | list) and len(given) == 2 and given[0] == "clipped_relu":
        # The backward pass knows a clipped result by its equalling the ceiling.
        with np.errstate(over="ignore"):
            ceiling = np.array(check.real("the ceiling", given[1], 0)).astype(dtype)
        fused = Activation("clipped_relu", float(ceiling))
    else:
        fits = f"one of {_PLAIN}, ('leaky_relu', slope), ('clipped_relu', ceiling) or a function"
        check.fail("activation", given, fits)
    return fused, lambda y: y
