"""`jaxdnn.explain`."""

import html
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxdnn._accelerate.rewriting import LEFT_ALONE
from jaxdnn._core import choice
from jaxdnn._core.kernel import KERNELS

_TYPE_NAMES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float64": "f64"}


@dataclass(frozen=True)
class Row:
    """One call. Backward passes have rows of their own, such as `batch_norm_grad`."""

    op: str
    implementation: str
    reason: str
    shapes: str
    fused: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """The calls of a function, in order. It prints as a table, in which equal rows are counted."""

    rows: tuple[Row, ...]

    def _cells(self) -> Sequence[tuple[str, ...]]:
        return [("op", "calls", "shapes", "fused", "runs on", "why")] + [
            (row.op, str(n), row.shapes, " ".join(row.fused), row.implementation, row.reason)
            for row, n in Counter(self.rows).items()
        ]

    def __repr__(self) -> str:
        if not self.rows:
            return "no jaxdnn ops"
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in row)
            return f"<tr>{''.join(cells)}</tr>"

        head, *body = self._cells()
        return f"<table>{line('th', head)}{''.join(line('td', row) for row in body)}</table>"


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _shapes(eqn: Any) -> str:
    def describe(aval: Any) -> str:
        return (
            f"{_TYPE_NAMES.get(aval.dtype.name, aval.dtype.name)}[{','.join(map(str, aval.shape))}]"
        )

    source = max((v.aval for v in eqn.invars), key=lambda aval: aval.ndim)
    return f"{describe(source)} -> {describe(eqn.outvars[0].aval)}"


def _row(eqn: Any, chosen: choice.Choice) -> Row:
    call = eqn.params["call"]
    fused = [name for name in ("bias", "residual") if name in call.operands]
    if activation := getattr(call.spec, "activation", None):
        fused.append(str(activation))
    return Row(KERNELS[eqn.primitive].name, *chosen, _shapes(eqn), tuple(fused))


def _reason_left(eqn: Any) -> str:
    """Why `accelerate` left this equation, if it is in the forward pass and it did."""
    scopes = [scope.name for scope in eqn.source_info.name_stack.stack]
    marked = [name.removeprefix(LEFT_ALONE) for name in scopes if name.startswith(LEFT_ALONE)]
    op, _, reason = marked[-1].partition(": ") if marked else ("", "", "")
    return reason if op == eqn.primitive.name and "transpose" not in scopes else ""


def explain(
    fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any
) -> Report:
    """Lists the jaxdnn ops of `fn(*args, **kwargs)`: where each runs, and why. Nothing runs.

    What `accelerate` looked at and left has a row too, under the name of its JAX primitive.

    Arrays among the arguments may be given as `jax.ShapeDtypeStruct`. To see the backward pass,
    explain `jax.grad(fn)`. `platform="cuda"` answers for a GPU from a machine without one, except
    for whether cuDNN has a plan.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    is_array = lambda leaf: isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)

    def of_arrays(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        args, kwargs = jax.tree.unflatten(tree, [next(given) if is_array(v) else v for v in leaves])
        return [v for v in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(v, jax.Array)]

    traced = jax.jit(of_arrays).trace(*filter(is_array, leaves))
    with choice.recording() as choices:
        traced.lower(lowering_platforms=(platform,) if platform else None)
    jaxpr = traced.jaxpr.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    rows = []
    for eqn in _equations(live):
        if kernel := KERNELS.get(eqn.primitive):
            key = choice.key(kernel, eqn.params["call"], [v.aval for v in eqn.invars])
            if key in choices:  # A branch for another platform is never lowered.
                rows.append(_row(eqn, choices[key]))
        elif reason := _reason_left(eqn):
            rows.append(
                Row(eqn.primitive.name, "xla", f"left as written: {reason}", _shapes(eqn), ())
            )
    return Report(tuple(rows))
