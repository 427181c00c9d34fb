"""Element-wise expressions over tensors, and over values by channel or by sample and channel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_BOOLEAN = ("bit", "gt", "ge", "eq", "ne", "and")
WIDE = "@wide"
IN_FP8 = "@fp8"  # Ends the name of an emitted tensor that is stored so. It has no gradient.
_VARY_BY_ELEMENT = ("z", "tensor", "bit")


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """An entry of operations.py applied to `args`, or a leaf. Equal ones are the same object."""

    op: str
    args: tuple[Expression, ...]
    label: str  # The name of a leaf's array, or a constant as text.
    is_by_channel: bool  # Whether it is the same for all elements of a channel,
    is_by_sample: bool  # or at least for those within one sample.

    @property
    def is_boolean(self) -> bool:
        return self.op in _BOOLEAN

    def __reduce__(self) -> Any:
        return _interned, (self.op, self.args, self.label)

    def __add__(self, other: Operand) -> Expression:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expression:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expression:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expression:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return apply("div", other, self)

    def __neg__(self) -> Expression:
        return apply("neg", self)

    def __gt__(self, other: Operand) -> Expression:
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> Expression:
        return apply("ge", self, other)

    def __lt__(self, other: Operand) -> Expression:
        return apply("gt", other, self)

    def __and__(self, other: Expression) -> Expression:
        return apply("and", self, other)


Operand = Expression | float
_ALL: dict[Any, Expression] = {}


def _interned(op: str, args: tuple[Expression, ...] = (), label: str = "") -> Expression:
    by_sample = op not in _VARY_BY_ELEMENT and all(arg.is_by_sample for arg in args)
    by_channel = by_sample and op != "sample" and all(arg.is_by_channel for arg in args)
    return _ALL.setdefault((op, args, label), Expression(op, args, label, by_channel, by_sample))


def constant(value: float) -> Expression:
    return _interned("constant", label=repr(float(value)))


def tensor(name: str) -> Expression:
    """An array with the shape and the type of the value that it meets."""
    return _interned("tensor", label=name)


def is_wide(name: str) -> bool:
    """Whether a tensor has the type of sums instead, as a float32 residual stream has.

    Its name says so, and that carries over to its gradient's.
    """
    return WIDE in name


def channel(name: str) -> Expression:
    """An array with a value for each channel, in the type that sums run in."""
    return _interned("channel", label=name)


def sample(name: str) -> Expression:
    """Likewise, with a value for each sample and channel: `(*batch, channels)`."""
    return _interned("sample", label=name)


LEAVES = dict(tensor=tensor, channel=channel, sample=sample)  # Those that have a gradient.
Z = _interned("z")  # The value that comes in: an op's input, its sums, or the step before.
BIT = _interned("bit", label="mask")  # An element's bit in the array `mask`.
ZERO, ONE = constant(0), constant(1)


def apply(op: str, *operands: Operand) -> Expression:
    args = tuple(a if isinstance(a, Expression) else constant(a) for a in operands)
    if op == "mul" and ONE in args:
        return args[args[0] is ONE]
    return _interned(op, args)


def select(condition: Expression, if_true: Operand, if_false: Operand) -> Expression:
    return apply("select", condition, if_true, if_false)


def power(base: Expression, exponent: int) -> Expression:
    if exponent < 0:
        return 1 / power(base, -exponent)
    return base * power(base, exponent - 1) if exponent else ONE


def in_order(roots: Iterable[Expression]) -> list[Expression]:
    """Every subexpression once, after those that it reads."""
    seen: dict[Expression, None] = {}

    def visit(e: Expression) -> None:
        if e not in seen:
            for arg in e.args:
                visit(arg)
            seen[e] = None

    for root in roots:
        visit(root)
    return list(seen)


def names(roots: Iterable[Expression], *kinds: str) -> list[str]:
    """Those of the arrays that are read, of the kinds "tensor", "channel", "sample" or "bit"."""
    return [e.label for e in in_order(roots) if e.op in kinds]


def substitute(root: Expression, changes: Mapping[Expression, Expression]) -> Expression:
    """What `changes` puts in is not looked into again."""
    new: dict[Expression, Expression] = {}
    for e in in_order([root]):
        rebuilt = apply(e.op, *(new[arg] for arg in e.args)) if e.args else e
        new[e] = changes.get(e, rebuilt)
    return new[root]


def invariant_parts(roots: Iterable[Expression]) -> list[Expression]:
    """The largest subexpressions that are the same number at each position, bar mere constants."""
    parts: dict[Expression, None] = {}
    is_part = lambda e: e.is_by_sample and not e.is_boolean
    wanted = set(roots := list(roots))
    for e in reversed(in_order(roots)):
        if e in wanted and not is_part(e):
            wanted.update(e.args)
        elif e in wanted and names([e], "channel", "sample"):
            parts[e] = None
    return list(reversed(parts))
