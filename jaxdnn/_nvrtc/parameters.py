"""A kernel's `Parameters`: one description gives both the C++ declaration and the bytes."""

import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxdnn._core.sections import names

WORKSPACE = "workspace"  # The name of that buffer.
_ADDRESS, _TENSOR_MAP, _INSTANCES = range(3)  # Binding::Kind in cc/cuda/runtime/launcher.cc.


class Binding(NamedTuple):
    """A field that the launcher fills in."""

    kind: int
    offset: int = 0
    buffer: str = WORKSPACE
    sizes: tuple[int, ...] = ()
    box: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Value:
    type: str
    data: bytes
    alignment: int
    bindings: tuple[Binding, ...] = ()
    declarations: tuple[str, ...] = ()  # What its type needs: `#include` lines and structs.
    extent: str = ""  # Of an array, such as "[2]".

    def needing(self, declaration: str) -> "Value":
        return replace(self, declarations=(*self.declarations, declaration))


Field = Value | int


def int64(number: int) -> Value:
    return Value("int64_t", struct.pack("q", number), 8)


def real(number: float, dtype: np.dtype) -> Value:
    """A number in the type of sums, which is `dtype`."""
    return Value("A", np.array(number, dtype).tobytes(), dtype.itemsize)


def divisor(number: int) -> Value:
    """As the constructor in cc/common/numeric.h makes it."""
    number = max(number, 1)
    shift = (number - 1).bit_length()
    multiplier = ((2**shift - number) << 32) // number + 1
    return Value("Divisor", struct.pack("iIi", number, multiplier, shift), 4)


def instances() -> Value:
    """How many problems vmap and sharding have stacked in the buffers."""
    return Value("int64_t", bytes(8), 8, (Binding(_INSTANCES),))


def pointer(element: str, buffer: str | None) -> Value:
    return Value(f"{element}*", bytes(8), 8, (Binding(_ADDRESS, 0, buffer),) if buffer else ())


def pointers(element: str, buffers: Sequence[str]) -> Value:
    """C++ has no empty arrays, so without buffers it holds one null pointer."""
    return array([pointer(element, name) for name in buffers] or [pointer(element, None)])


def tensor_map(
    buffer: str | None, shape: Sequence[int], box: Sequence[int], steps: Sequence[int] = ()
) -> Value:
    """For TMA to copy boxes whose elements lie `steps` apart. A box's row has at most 128 bytes."""
    fastest_first = (tuple(reversed(axes)) for axes in (shape, box, steps or [1] * len(box)))
    binding = buffer and Binding(_TENSOR_MAP, 0, buffer, *fastest_first)
    header = '#include "cuda/arch/tma.cuh"'
    return Value("TensorMap", bytes(128), 64, (binding,) if binding else (), (header,))


def tensor_maps(buffers: Sequence[str], shape: Sequence[int], box: Sequence[int]) -> Value:
    return array([tensor_map(name, shape, box) for name in buffers] or [tensor_map(None, (), ())])


def _as_value(field: Field) -> Value:
    return field if isinstance(field, Value) else Value("int", struct.pack("i", field), 4)


def _laid_out(name: str, members: Sequence[Value]) -> Value:
    data, bindings = b"", list[Binding]()
    for member in members:
        data += bytes(-len(data) % member.alignment)
        bindings += [b._replace(offset=len(data) + b.offset) for b in member.bindings]
        data += member.data
    alignment = max(member.alignment for member in members)
    declarations = dict.fromkeys(d for member in members for d in member.declarations)
    data += bytes(-len(data) % alignment)
    return Value(name, data, alignment, tuple(bindings), tuple(declarations))


def array(elements: Sequence[Value]) -> Value:
    return replace(_laid_out(elements[0].type, elements), extent=f"[{len(elements)}]")


def integers(numbers: Sequence[int]) -> Value:
    return array([*map(_as_value, numbers)])


def declared(name: str, declaration: str, fields: Mapping[str, Field]) -> Value:
    """A struct that `declaration` makes known, with its fields in their order."""
    value = _laid_out(name, [_as_value(field) for field in fields.values()])
    check = f"static_assert(sizeof({name}) == {len(value.data)});"
    return value.needing(declaration).needing(check)


def room_for(sections: Sequence[int]) -> int:
    return 1 << max(len(sections) - 1, 0).bit_length()


def in_sections(widths: Sequence[int], channels: int, make: Callable[[str, int], Value]) -> Value:
    """An `InSections`. `make` gets the ending of a section's buffers' names, and its width."""
    each = [*map(make, names("", tuple(widths)), widths or [channels])]
    spare = room_for(widths) - len(each)
    ends = itertools.accumulate(widths or [min(channels, 2**31 - 1)])
    fields = dict(of=array(each[:1] * spare + each), starts=integers([0] * (spare + 1) + [*ends]))
    name = f"InSections<{each[0].type}, {spare + len(each)}>"
    return declared(name, '#include "cuda/arch/sections.cuh"', fields)


def record(name: str, **fields: Field) -> Value:
    """A struct that exists only in the variant."""
    members = {key: _as_value(field) for key, field in fields.items()}
    lines = "".join(f"  {member.type} {key}{member.extent};\n" for key, member in members.items())
    return declared(name, f"struct {name} {{\n{lines}}};", members)
