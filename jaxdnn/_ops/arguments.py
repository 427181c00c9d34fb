"""Checks that many ops share. Each error names the op, the argument, its value and what fits."""

import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdnn._core.settings import check_implementation

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
HALVES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
LAYOUTS = ("channels_last", "channels_first")


def wide_type(dtype: Any) -> np.dtype:
    """The type that sums over `dtype` run in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(x: Array) -> Array:
    return x.astype(wide_type(x.dtype))


def common_type(*dtypes: Any) -> np.dtype:
    """The narrowest that holds them all, even where the user has asked for strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def like(shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def part_size(count: int, most: int) -> int:
    """Cuts `count` into the fewest equal parts of at most `most`, and returns their size."""
    return ceil_div(count, ceil_div(count, most))


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def in_range(indices: Array, size: int, otherwise: int) -> Array:
    """As int32. They are compared in their own type, which may be narrower or wider."""
    valid = (indices >= 0) & (indices <= min(size - 1, jnp.iinfo(indices.dtype).max))
    return jnp.where(valid, indices.astype(jnp.int32), otherwise)


def broadcast_beside(x: Array, array: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts with x's explicit sharding, or the gradient would be gathered."""
    if array.shape == shape:
        return array
    sharding = jax.typeof(x).sharding
    shared = takewhile(lambda axis: axis[0] == axis[1], zip(x.shape, shape[:-1], sharding.spec))
    spec = [name for _, _, name in shared]
    if not any(sharding.spec):
        return jnp.broadcast_to(array, shape)
    channels = jax.typeof(array).sharding.spec[-1] if array.ndim else None
    taken = [*spec, *(name for n, name in zip(x.shape, sharding.spec) if n != shape[-1])]
    spec += [*[None] * (len(shape) - 1 - len(spec)), None if channels in taken else channels]
    own = [name if n > 1 else None for n, name in zip(array.shape, spec[len(shape) - array.ndim :])]
    array = jax.sharding.reshard(array, sharding.update(spec=jax.P(*own)))
    return jnp.broadcast_to(array, shape, out_sharding=sharding.update(spec=jax.P(*spec)))


class Checker:
    """Checks the arguments of one call."""

    def __init__(self, op: str, implementation: object) -> None:
        self.op = op
        check_implementation(op, implementation)

    def fail(
        self, name: str, given: object, fits: str, error: type[Exception] = ValueError
    ) -> NoReturn:
        raise error(f"{self.op}: {name} is {given!r}; it must be {fits}")

    def fail_shape(self, name: str, array: Array, fits: str) -> NoReturn:
        raise ValueError(f"{self.op}: {name} has shape {array.shape}; it must have {fits}")

    def array(self, name: str, value: Any) -> Array:
        if not isinstance(value, jax.Array | np.ndarray | np.generic | numbers.Number):
            self.fail(name, type(value), "an array", TypeError)
        return jnp.asarray(value)

    def floats(self, name: str, value: Any) -> Array:
        array = self.array(name, value)
        if array.dtype not in FLOATS:
            raise TypeError(
                f"{self.op}: {name} has type {array.dtype}; it must be float32, bfloat16, float16"
                " or float64"
            )
        return array.astype(array.dtype)  # Not weakly typed.

    def cast(self, name: str, value: Any, dtype: Any) -> Array:
        array = self.array(name, value)
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            raise TypeError(f"{self.op}: {name} has type {array.dtype}; it must be real")
        return array.astype(dtype)

    def beside(self, name: str, value: Any, x: Array) -> Array:
        """An operand in the type of `x` if it has that, and otherwise in that of x's sums."""
        same = self.array(name, value).dtype == x.dtype
        return self.cast(name, value, x.dtype if same else wide_type(x.dtype))

    def whole_numbers(self, name: str, value: Any, shape: tuple[int, ...]) -> Array:
        array = self.array(name, value)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{self.op}: {name} has type {array.dtype}; it must be of integers")
        if array.shape != shape:
            self.fail_shape(name, array, f"shape {shape}")
        return array

    def parameter(self, name: str, value: Any, x: Array, *shapes: tuple[int, ...]) -> Array | None:
        """An optional scale, bias or statistic, in the type of x's sums."""
        if value is None:
            return None
        array = self.cast(name, value, wide_type(x.dtype))
        if array.shape not in shapes:
            self.fail_shape(name, array, f"shape {' or '.join(map(str, dict.fromkeys(shapes)))}")
        return array

    def broadcast(
        self, name: str, value: Any, x: Array, dtype: Any = None, shape: Any = None
    ) -> Array | None:
        """An optional operand with the type and shape of `x`, unless others are given."""
        if value is None:
            return None
        array, shape = self.cast(name, value, dtype or x.dtype), shape or x.shape
        sizes = zip(array.shape[::-1], shape[::-1])
        if array.ndim > len(shape) or any(given not in (1, full) for given, full in sizes):
            self.fail_shape(name, array, f"a shape that broadcasts to {shape}")
        return broadcast_beside(x, array, shape)

    def integer(self, name: str, value: Any, least: int | None = None) -> int:
        if not is_integer(value):
            self.fail(name, value, "a Python integer", TypeError)
        if least is not None and value < least:
            self.fail(name, value, f"at least {least}")
        return operator.index(value)

    def integers(self, name: str, value: Any, count: int, least: int) -> tuple[int, ...]:
        """One integer for each spatial axis."""
        values = value if isinstance(value, tuple | list) else [value] * count
        fits = f"an integer or {count} of them, one for each spatial axis, each at least {least}"
        if not all(map(is_integer, values)):
            self.fail(name, value, fits, TypeError)
        if len(values) != count or any(v < least for v in values):
            self.fail(name, value, fits)
        return tuple(map(int, values))

    def shape(self, name: str, value: Any, ndim: int | None = None) -> tuple[int, ...]:
        fits = f"a tuple of {'' if ndim is None else f'{ndim} '}Python integers, none negative"
        if not isinstance(value, tuple | list) or not all(map(is_integer, value)):
            self.fail(name, value, fits, TypeError)
        if ndim not in (None, len(value)) or any(v < 0 for v in value):
            self.fail(name, value, fits)
        return tuple(map(int, value))

    def per_axis(self, name: str, value: Any) -> Sequence[Any]:
        """An argument whose length is the number of spatial axes."""
        if not isinstance(value, tuple | list):
            fits = f"a tuple with an entry for each spatial axis, such as {(value, value)!r}"
            self.fail(name, value, fits, TypeError)
        if not 1 <= len(value) <= 3:
            self.fail(name, value, "of length 1, 2 or 3, with an entry for each spatial axis")
        return value

    def real(self, name: str, value: Any, least: float | None = None) -> float:
        if not isinstance(value, numbers.Real) and not (
            isinstance(value, np.ndarray | np.generic | jax.Array)
            and value.shape == ()
            and not isinstance(value, jax.core.Tracer)
        ):
            self.fail(name, value, "a number that is not traced", TypeError)
        if least is not None and not float(value) >= least:
            self.fail(name, value, f"at least {least}")
        return float(value)

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            self.fail(name, value, "True or False, and not traced", TypeError)
        return bool(value)

    def option(self, name: str, value: Any, options: Sequence[str]) -> str:
        if not isinstance(value, str) or value not in options:
            self.fail(name, value, f"one of {tuple(options)}")
        return value

    def axes(self, name: str, value: Any, ndim: int) -> tuple[int, ...]:
        """An axis or several, counted from the end so that they survive a vmap, in order."""
        values = value if isinstance(value, tuple | list) else [value]
        if not all(map(is_integer, values)):
            self.fail(name, value, "an integer or a tuple of them", TypeError)
        axes = {int(v) % ndim - ndim for v in values if -ndim <= v < ndim}
        if len(axes) != len(values) or not axes:
            self.fail(name, value, f"one or more distinct axes of an array that has {ndim}")
        return tuple(sorted(axes))

    def axis(self, name: str, value: Any, ndim: int) -> int:
        return self.axes(name, self.integer(name, value), ndim)[0]

    def image(self, name: str, value: Any, spatial: int, layout: Any) -> tuple[Array, "Layout"]:
        """An array with `spatial` spatial axes, brought to channels-last."""
        array = self.floats(name, value)
        order = Layout(self.option("layout", layout, LAYOUTS) == "channels_first", spatial)
        if array.ndim <= spatial:
            self.fail_shape(name, array, f"at least {spatial} spatial axes and a channel axis")
        return order.to_last(array), order


@dataclass(frozen=True)
class Layout:
    """Ops work channels-last. XLA cancels the transposes between one op and the next."""

    channels_first: bool
    spatial: int

    def to_last(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1 - self.spatial, -1) if self.channels_first else x

    def from_last(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, -1 - self.spatial) if self.channels_first else x

    def shape_from_last(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        at = len(shape) - 1 - self.spatial
        return (*shape[:at], shape[-1], *shape[at:-1]) if self.channels_first else shape

    def batch_ndim(self, x: Array) -> int:
        return x.ndim - 1 - self.spatial

    def size(self, x: Array) -> tuple[int, ...]:
        """The spatial shape of a channels-last array."""
        return x.shape[-1 - self.spatial : -1]
