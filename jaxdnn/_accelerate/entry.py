"""`jaxdnn.accelerate`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxdnn._accelerate.fold import FOLD
from jaxdnn._accelerate.fuse import FUSE
from jaxdnn._accelerate.recognise import RECOGNISE


def rewritten(thunk: Callable[[], Any]) -> Any:
    """The result of `thunk` on jaxdnn's ops.

    Arguments stay in its closure and other results pass round the trace, so whatever is not an
    array stays what it is.
    """
    seen: list[Any] = []

    def arrays() -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(thunk())
        seen[:] = tree, [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    results = iter(FOLD(FUSE.retrace(RECOGNISE.retrace(jax.make_jaxpr(arrays)()))))
    tree, others = seen
    return jax.tree.unflatten(tree, [next(results) if leaf is None else leaf for leaf in others])


def _with_nnx_modules(nnx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    """NNX modules change in place. So copies run, and what changed in them is handed back."""
    is_module = lambda value: isinstance(value, nnx.Module | nnx.Rngs)
    if is_module(owner := getattr(fn, "__self__", None)):
        fn, args = fn.__func__, (owner, *args)
    leaves, tree = jax.tree.flatten((fn, args, kwargs), is_module)
    modules = list(filter(is_module, leaves))
    if not modules:
        return rewritten(lambda: fn(*args, **kwargs))
    graph, state = nnx.split(modules)
    value_of = lambda leaf: leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
    before = {path: value_of(leaf) for path, leaf in nnx.to_flat_state(state)}

    def pure() -> Any:
        copies = nnx.merge(graph, state, copy=True)
        fresh = iter(copies)
        fn, args, kwargs = jax.tree.unflatten(
            tree, [next(fresh) if is_module(v) else v for v in leaves]
        )
        out, after = fn(*args, **kwargs), nnx.to_flat_state(nnx.state(copies))
        changed = {path: v for path, v in after if value_of(v) is not before.get(path)}
        return out, nnx.from_flat_state(changed)

    out, changed = rewritten(pure)
    nnx.update(modules, changed)
    return out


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

    `fn` must be traceable and, apart from the NNX modules that it is given, pure. Put `jit` and
    `grad` outside: each call traces `fn` again, and a `grad` inside hides the norms.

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
        if nnx := sys.modules.get("flax.nnx"):
            return _with_nnx_modules(nnx, fn, args, kwargs)
        return rewritten(lambda: fn(*args, **kwargs))

    return accelerated
