"""`jaxdnn.accelerate`."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from jaxdnn._accelerate import frameworks, jitted
from jaxdnn._accelerate.accelerator import Accelerator
from jaxdnn._accelerate.advice import Adviser
from jaxdnn._fusion import fp8
from jaxdnn._ops.arguments import HALVES

T = TypeVar("T")
_NOT_GIVEN: Any = object()


@overload
def accelerate(fn: T, *, dtype: Any = None) -> T: ...
@overload
def accelerate(*, dtype: Any = None) -> Callable[[T], T]: ...
def accelerate(fn: Any = _NOT_GIVEN, *, dtype: Any = None) -> Any:
    """`fn`, with its convolutions, pools, norms and resizes on jaxdnn's kernels.

    Each is fused with the bias, residual and activation round it. Results and derivatives are the
    original's up to rounding, and what is not recognised runs as written. `compare` measures the
    gain, and `explain` lists the ops.

    ```python
    model = jaxdnn.accelerate(model)  # Flax linen or NNX, Equinox, Keras or Haiku

    @jaxdnn.accelerate  # Or any function that JAX can trace.
    def forward(params, images): ...
    ```

    Args:
        fn: A model, which comes back as one of the same framework with the same variables, or a
            function. A jitted function comes back jitted. State is updated as it is without
            `accelerate`. Without `fn`, the result is a decorator.
        dtype: `jnp.bfloat16` or `jnp.float16` runs float32 convolutions and matrix products in that
            type, and keeps the activations between them in it. `jnp.float8_e4m3fn` is as bfloat16,
            and gives FP8 operands to the convolutions that gain by them on Hopper. Arguments,
            results, state and gradients keep their own types. `None` keeps the model's.

    Warns:
        AccelerateWarning: If nothing runs on a kernel or in `dtype`, or a `grad` inside `fn`
            prevents fusion.

    Examples:
        >>> window = (1, 2, 1)
        >>> def pool(x):
        ...     return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        >>> jaxdnn.accelerate(pool)(jnp.arange(4.0).reshape(1, 4, 1)).ravel().tolist()
        [1.0, 3.0]
    """
    dtype = checked_dtype("accelerate", dtype)
    if fn is _NOT_GIVEN:
        return functools.partial(accelerate, dtype=dtype)
    return accelerated(fn, Accelerator(Adviser.at_caller(fn), dtype))


# A pickled model names this function, and the public name will not move.
accelerate.__module__ = "jaxdnn"


def checked_dtype(caller: str, dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if np.dtype(dtype) in (*HALVES, fp8.DTYPE):
            return np.dtype(dtype)
    known = "None, jnp.bfloat16, jnp.float16 or jnp.float8_e4m3fn"
    raise ValueError(f"{caller}: dtype is {dtype!r}; it must be {known}")


def accelerated(fn: Any, accelerator: Accelerator) -> Any:
    """Something of the same kind as `fn`, whose calls go through `accelerator`."""
    again = functools.partial(accelerated, accelerator=accelerator)
    if jitted.is_jitted(fn):
        return jitted.around(fn, again)
    for framework in frameworks.imported():
        if (result := framework.accelerated(fn, accelerator, again)) is not None:
            return result
    if not callable(fn):
        raise TypeError(f"accelerate: fn is {type(fn)}; it must be a function or a model")
    if inspect.ismethod(fn):  # The tools look for a model in `__self__`.
        return types.MethodType(_function(fn.__func__, accelerator), fn.__self__)
    return _function(fn, accelerator)


def _function(fn: Callable[..., Any], accelerator: Accelerator) -> Callable[..., Any]:
    # A function's `__dict__` has marks such as `nn.compact`'s. An object's has its own state.
    @functools.wraps(fn, updated=["__dict__"] if inspect.isfunction(fn) else [])
    def function(*args: Any, **kwargs: Any) -> Any:
        return accelerator.call_step(fn, args, kwargs)

    return function
