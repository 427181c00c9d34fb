"""`jaxdnn.explain`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxdnn._accelerate.rewriting import LEFT_ALONE
from jaxdnn._core import choice
from jaxdnn._core.kernel import KERNELS
from jaxdnn._tools.report import Report, Row

_TYPE_NAMES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float64": "f64"}


class Entry(NamedTuple):
    row: Row
    eqn: Any
    scope: str | None  # What names its instructions in the compiled program, if it is jaxdnn's.


class Inspection(NamedTuple):
    lowered: jax.stages.Lowered
    arrays: list[Any]
    entries: list[Entry]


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

    source = max((v.aval for v in eqn.invars), key=lambda a: (a.ndim, a.dtype.itemsize > 1))
    return f"{describe(source)} -> {describe(eqn.outvars[0].aval)}"


def _row(eqn: Any, chosen: choice.Choice) -> Row:
    call, name = eqn.params["call"], KERNELS[eqn.primitive].name
    fused = [name for name in ("bias", "residual") if name in call.operands]
    if activation := getattr(call.spec, "activation", None):
        fused.append(str(activation))
    return Row(name, chosen.implementation, chosen.reason, _shapes(eqn), tuple(fused))


def _reason_left(eqn: Any) -> str:
    """Why `accelerate` left this equation, if it is in the forward pass and it did."""
    scopes = [scope.name for scope in eqn.source_info.name_stack.stack]
    marked = [name.removeprefix(LEFT_ALONE) for name in scopes if name.startswith(LEFT_ALONE)]
    op, _, reason = marked[-1].partition(": ") if marked else ("", "", "")
    return reason if op == eqn.primitive.name and "transpose" not in scopes else ""


def inspect(fn: Callable[..., Any], args: Any, kwargs: Any, platform: str | None) -> Inspection:
    """Lowers `fn` as a function of the arrays among its arguments."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    is_array = lambda leaf: isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)

    def of_arrays(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        args, kwargs = jax.tree.unflatten(tree, [next(given) if is_array(v) else v for v in leaves])
        return [v for v in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(v, jax.Array)]

    arrays = list(filter(is_array, leaves))
    traced = jax.jit(of_arrays).trace(*arrays)
    with choice.recording() as choices:
        lowered = traced.lower(lowering_platforms=(platform,) if platform else None)
    jaxpr = traced.jaxpr.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    entries = []
    for eqn in _equations(live):
        if kernel := KERNELS.get(eqn.primitive):
            key = choice.key(kernel, eqn.params["call"], [v.aval for v in eqn.invars])
            if chosen := choices.get(key):  # A branch for another platform is never lowered.
                entries.append(Entry(_row(eqn, chosen), eqn, chosen.scope))
        elif reason := _reason_left(eqn):
            row = Row(eqn.primitive.name, "xla", f"left as written: {reason}", _shapes(eqn), ())
            entries.append(Entry(row, eqn, None))
    return Inspection(lowered, arrays, entries)


def explain(
    fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any
) -> Report:
    """Lists the jaxdnn ops of `fn(*args, **kwargs)`: where each runs, and why. Nothing runs.

    What `accelerate` looked at and left has a row too, under the name of its JAX primitive.

    Arrays among the arguments may be given as `jax.ShapeDtypeStruct`. To see the backward pass,
    explain `jax.grad(fn)`. `platform="cuda"` answers for a GPU from a machine without one, except
    for whether cuDNN has a plan.

    Examples:
        >>> layer = lambda x: jaxdnn.batch_norm(x, training=True, activation="relu")[0].sum()
        >>> report = jaxdnn.explain(jax.grad(layer), jnp.ones((8, 32)))
        >>> [(row.op, row.implementation) for row in report.rows]
        [('batch_norm', 'native'), ('batch_norm_grad', 'native')]
    """
    return Report(tuple(entry.row for entry in inspect(fn, args, kwargs, platform).entries))
