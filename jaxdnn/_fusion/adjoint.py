"""Derivatives of chains, which are chains again, and what a backward pass must keep for them.

The adjoint of `relu(z + bias)` takes the result's gradient as its Z. Its value is
`select(y > 0, Z, 0)`, which reads the saved result y, and it emits the sum of that as `dbias`.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxdnn._fusion.chain import Chain, Step
from jaxdnn._fusion.expression import (
    BIT,
    LEAVES,
    ONE,
    ZERO,
    Expression,
    Z,
    in_order,
    substitute,
    tensor,
)
from jaxdnn._fusion.operations import OPERATIONS

INPUT = tensor("z")  # In an adjoint, the value that went into the forward chain.
RESULT = tensor("y")  # The value that came out of it.
SAVED = tensor("x")  # One from between two of its steps.


def _pull_back(seeds: list[tuple[Expression, Expression]]) -> dict[Expression, Expression]:
    """The gradient of each subexpression, element by element, given those of some."""
    gradients: dict[Expression, Expression] = {}

    def add(e: Expression, term: Expression) -> None:
        gradients[e] = gradients[e] + term if e in gradients else term

    for e, seed in seeds:
        add(e, seed)
    for e in reversed(in_order(e for e, _ in seeds)):
        if e.args and e in gradients:
            for arg, term in zip(e.args, OPERATIONS[e.op].adjoint(gradients[e], e, *e.args)):
                if isinstance(term, Expression):
                    add(arg, term)
    return gradients


@functools.lru_cache(1024)
def adjoint(chain: Chain, operands: tuple[str, ...], results: tuple[str, ...] = ()) -> Step:
    """Its value is the gradient of the chain's input, and it emits `dp` for each of `operands`.

    For each `r` of `results`, it reads that result's gradient `dr`.
    """
    forward = chain.whole.substitute(Z, INPUT)
    seeds = [(forward.value, Z)]
    for outputs, leaf in zip(forward.outputs, LEAVES.values()):
        seeds += [(e, leaf(f"d{name}")) for name, e in outputs if name in results]
    gradients = _pull_back(seeds)
    outputs_of_adjoint = (
        tuple((f"d{n}", gradients.get(leaf(n), ZERO)) for n in forward.reads(kind) if n in operands)
        for kind, leaf in LEAVES.items()
    )
    return Step(gradients.get(INPUT, ZERO), *outputs_of_adjoint)


def tangent(chain: Chain, tangents: Mapping[str, str], primal: str) -> Chain:
    """The chain's derivative along Z and the arrays that `tangents` names for its operands.

    It reads the forward chain's input as the tensor `primal`.
    """
    forward = chain.whole.substitute(Z, tensor(primal))
    directions = {tensor(primal): Z}
    for kind, leaf in LEAVES.items():
        directions |= {leaf(n): leaf(tangents[n]) for n in forward.reads(kind) if n in tangents}
    for e in in_order(forward.roots):
        # Element by element, an operation's derivative is its own transpose.
        moving = ((i, directions[arg]) for i, arg in enumerate(e.args) if arg in directions)
        shares = (OPERATIONS[e.op].adjoint(t, e, *e.args)[i : i + 1] for i, t in moving)
        if terms := [term for share in shares for term in share if isinstance(term, Expression)]:
            directions[e] = functools.reduce(Expression.__add__, terms)
    return Chain((forward.map(lambda e: directions.get(e, ZERO)),))


def slopes(e: Expression) -> dict[str, Expression]:
    """Its derivative along each array that it reads, and under INPUT's name along Z."""
    found = _pull_back([(e, ONE)])
    leaves = {leaf.label: leaf for leaf in in_order([e]) if leaf.op in LEAVES} | {INPUT.label: Z}
    return defaultdict(lambda: ZERO, {name: found.get(leaf, ZERO) for name, leaf in leaves.items()})


def _value_after(chain: Chain) -> Expression:
    return substitute(chain.whole.value, {Z: INPUT})


class Saving(NamedTuple):
    """An adjoint that reads RESULT or SAVED in place of INPUT."""

    step: Step
    place: int | None  # SAVED is the value after this many steps, if it is read.


@functools.lru_cache(1024)
def saving(chain: Chain, operands: tuple[str, ...], results: tuple[str, ...] = ()) -> Saving:
    """Keeps the latest value that will do, so that the backward pass repeats the fewest steps."""
    step = adjoint(chain, operands, results)
    last = _value_after(chain)
    for value in (last, *last.args * (last.op == "round")):  # The result is rounded either way.
        if value is not INPUT or value is not last:
            step = step.substitute(value, RESULT)
    if not step.contains(INPUT):
        return Saving(step, None)
    options = (
        (step.substitute(_value_after(chain[:n]), SAVED), n) for n in range(len(chain), -1, -1)
    )
    return next(Saving(*option) for option in options if not option[0].contains(INPUT))


class Gated(NamedTuple):
    forward: Chain  # It also emits `mask`.
    backward: Step  # It reads that, and no tensor.


@functools.lru_cache(1024)
def gated(chain: Chain) -> Gated | None:
    """For a chain whose adjoint needs only one bit of each element, such as a ReLU's."""
    step = saving(chain, tuple(chain.operands)).step
    for gate in reversed(in_order(step.roots)):
        if gate.is_boolean and Step(gate).reads() == [RESULT.label] and not Step(gate).contains(Z):
            backward = step.substitute(gate, BIT)
            if not backward.reads("tensor"):
                return Gated(chain + Chain.emit(BIT.label, substitute(gate, {RESULT: Z})), backward)
    return None


def is_linear(step: Step, unknown: Collection[str]) -> bool:
    """Whether an adjoint can be computed without the chain's input and its `unknown` operands."""
    return not step.contains(INPUT) and set(step.reads()).isdisjoint(unknown)
