"""Sets aside the small arithmetic that only leads to results, such as a norm's running averages.

No rule looks at it, and in some networks it is half of what each pass would trace again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxdnn._fusion.operations import PRIMITIVES


def without_aftermath(closed: Any) -> tuple[Any, Callable[[Sequence[Any]], list[Any]]]:
    """The rest of a jaxpr that has no arguments, and the way from its results to the old ones."""
    jaxpr, needed = closed.jaxpr, set[Any]()
    early, late = list[Any](), list[Any]()
    for eqn in reversed(jaxpr.eqns):
        is_small = eqn.primitive.name in PRIMITIVES and eqn.outvars[0].aval.ndim <= 1
        if is_small and eqn.outvars[0] not in needed:
            late.append(eqn)
        else:
            early.append(eqn)
            needed.update(v for v in eqn.invars if isinstance(v, core.Var))
    read = (*jaxpr.outvars, *(v for eqn in late for v in eqn.invars))
    made_late = {eqn.outvars[0] for eqn in late}
    between = [*dict.fromkeys(v for v in read if isinstance(v, core.Var) and v not in made_late)]
    unnamed = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    first = core.Jaxpr(jaxpr.constvars, [], between, early[::-1], jaxpr.effects, unnamed)
    last = core.Jaxpr([], between, jaxpr.outvars, late[::-1], debug_info=unnamed)
    finish = lambda values: jax.core.eval_jaxpr(last, [], *values)
    return core.ClosedJaxpr(first, closed.consts), finish
