"""Fuses a function that is given as an op's `activation`."""

import functools
import inspect
import numbers
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdnn._accelerate.rules import FUSE
from jaxdnn._accelerate.tracing import rewritten

R = TypeVar("R")
_STATELESS = ("jax", "jaxlib", "jaxdnn", "numpy", "math", "operator", "builtins")
_VALUES = (jax.Array, np.ndarray, np.generic, np.dtype, numbers.Number, str, type(None))


def _can_be_traced(thing: Any, depth: int = 6) -> bool:
    """Whether it reaches only arrays and plain functions. A framework's layer, which may create
    its variables when it is called, must run in its caller's trace, and only once."""
    parts: Any
    if isinstance(thing, _VALUES):
        return True
    if isinstance(thing, functools.partial):
        parts = thing.func, *thing.args, *thing.keywords.values()
    elif isinstance(thing, tuple | list | dict):
        parts = thing.values() if isinstance(thing, dict) else thing
    elif hasattr(thing, "__wrapped__"):
        parts = [thing.__wrapped__]
    else:
        home = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
        if str(home).partition(".")[0] in _STATELESS:
            return True
        if not isinstance(thing, types.FunctionType):
            return False
        nonlocals, global_names, *_ = inspect.getclosurevars(thing)
        parts = *nonlocals.values(), *global_names.values(), *(thing.__defaults__ or ())
    return depth > 0 and all(_can_be_traced(part, depth - 1) for part in parts)


def fused(call: Callable[[], R], function: Callable[..., Any]) -> R:
    """The result of `call`, which applies `function` to an op's result."""
    try:
        if _can_be_traced(function):
            return rewritten(call, lambda: [function], follows_code=True, passes=(FUSE,))
    except Exception:  # It may need concrete values. Any other error comes again.
        pass
    return call()
