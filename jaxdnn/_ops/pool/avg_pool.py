"""`avg_pool` and `adaptive_avg_pool`."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxdnn._ops.arguments import Checker
from jaxdnn._ops.pool import geometry
from jaxdnn._ops.pool.resample import Resampler
from jaxdnn._ops.pool.taps import Average, Sum

_SLIDING, _ADAPTIVE = Resampler("avg_pool"), Resampler("adaptive_avg_pool")


def avg_pool(
    x: ArrayLike,
    window: tuple[int, ...] | list[int],
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> Array:
    """The mean of each window.

    With `count_include_pad`, padding counts as zeros; what `ceil_mode` adds past it never counts.
    The other arguments are as in `max_pool`.

    Examples:
        >>> x = jnp.array([1.0, 5, 3, 4, 2])[:, None]  # Five positions of one channel.
        >>> jaxdnn.avg_pool(x, (2,), ceil_mode=True).ravel().tolist()
        [3.0, 3.5, 2.0]
    """
    check = Checker("avg_pool", implementation)
    x, order = check.image("x", x, len(check.per_axis("window", window)), layout)
    axes, pads = geometry.sliding(check, order.size(x), window, stride, 1, padding, ceil_mode)
    counted = check.flag("count_include_pad", count_include_pad)
    maps = tuple(Average(axis, high if counted else None) for axis, (_, high) in zip(axes, pads))
    return _SLIDING(x, order, maps, implementation)


def scaled_sum_pool(
    x: Array, window: tuple[int, ...], stride: Any, padding: Any, layout: str, factor: float
) -> Array:
    """Each window's sum, and only then times `factor`, so that whole numbers add up exactly."""
    check = Checker("avg_pool", None)
    x, order = check.image("x", x, len(window), layout)
    axes, _ = geometry.sliding(check, order.size(x), window, stride, 1, padding, False)
    return _SLIDING(x, order, tuple(map(Sum, axes)), None, factor)


def adaptive_avg_pool(
    x: ArrayLike,
    size: tuple[int, ...] | list[int],
    *,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> Array:
    """Averages to a spatial `size`. `(1, 1)` is a global average pool.

    Output `o` of `out` is the mean of the inputs from `floor(o * n / out)` up to, and not
    including, `ceil((o + 1) * n / out)`.

    Examples:
        >>> jaxdnn.adaptive_avg_pool(jnp.ones((8, 7, 7, 64)), (1, 1)).shape
        (8, 1, 1, 64)
    """
    check = Checker("adaptive_avg_pool", implementation)
    x, order = check.image("x", x, len(check.per_axis("size", size)), layout)
    maps = tuple(map(Average, geometry.adaptive(check, order.size(x), size)))
    return _ADAPTIVE(x, order, maps, implementation)
