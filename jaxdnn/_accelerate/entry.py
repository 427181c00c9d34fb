"""`jaxdnn.accelerate`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from jaxdnn._accelerate.tracing import rewritten


def accelerate(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with its convolutions, pools, batch and group norms and resizes on jaxdnn's kernels.

    Each is fused with the bias, residual and activation round it. Results and derivatives are the
    original's up to rounding, and what is not recognised runs as written. `explain` lists both.

    ```python
    jaxdnn.accelerate(model.apply)                                  # Flax linen, or any function
    jaxdnn.accelerate(model)(x)                                     # Flax NNX
    jaxdnn.accelerate(jax.vmap(model, ...))                         # Equinox: vmap goes inside
    model.stateless_call = jaxdnn.accelerate(model.stateless_call)  # Keras
    ```

    `fn` must be traceable. NNX objects among its arguments are updated as under `nnx.jit`, and
    arrays that it stores in other Python objects get their values. Put `jit` and `grad` outside:
    each call traces `fn` again, and a `grad` inside hides the norms.

    Examples:
        >>> window = (1, 2, 1)
        >>> def pool(x):
        ...     return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        >>> jaxdnn.accelerate(pool)(jnp.arange(4.0).reshape(1, 4, 1)).ravel().tolist()
        [1.0, 3.0]
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn is {type(fn)}; it must be a function, such as model.apply")

    # Not the `__dict__`, which for a module holds its layers.
    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        trace = functools.partial(rewritten, state=lambda: (fn, args, kwargs), follows_code=True)
        if "flax.nnx" not in sys.modules:
            return trace(lambda: fn(*args, **kwargs))
        from jaxdnn._accelerate import nnx_objects

        return nnx_objects.call(trace, fn, args, kwargs)

    return accelerated
