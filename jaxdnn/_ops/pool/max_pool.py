"""`max_pool` and `adaptive_max_pool`.

The backward pass keeps only each window's winner: the number of its tap, in a byte, or where
that will not do, its position in the image.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdnn._core import settings
from jaxdnn._core.call import Arrays
from jaxdnn._core.derivatives import Backward
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.op import Op, own
from jaxdnn._core.site import Site
from jaxdnn._core.spatial import SpatialShard
from jaxdnn._ops import halo
from jaxdnn._ops import window as windows
from jaxdnn._ops.arguments import Checker, Layout, like, widen
from jaxdnn._ops.pool import cudnn, geometry
from jaxdnn._ops.slices import MOST_SLICES, tap_slices
from jaxdnn._ops.window import Axis, Window, as_5d

_MOST_TAPS_IN_A_BYTE = 255
_NOWHERE = 2**31 - 1  # The position of padding, which loses every tie.


@dataclass(frozen=True)
class MaxPoolSpec:
    axes: Window
    by_tap: bool
    keeps_input: bool  # In place of the winners, as cuDNN's backward pass needs.
    shares_input: bool = False  # Whether x has another reader, whose gradient is added to this one.

    @property
    def tiles(self) -> bool:
        """Whether each input lies in exactly one window."""
        return self.by_tap and all(axis.tiles for axis in self.axes)


def _windows(spec: MaxPoolSpec, x: Array, fill: float) -> Array:
    """Splits each spatial axis in two: the windows, and their taps. Padding is `fill`."""
    first = x.ndim - 1 - len(spec.axes)
    for i, axis in enumerate(spec.axes):
        at = first + 2 * i
        if axis.tiles:
            x = x.reshape(*x.shape[:at], axis.out, axis.window, *x.shape[at + 1 :])
        elif _is_sliced(axis):
            x = jnp.stack(tap_slices(x, at, axis, fill), at + 1)
        else:
            x = _indexed(axis, at, x)
    return x


def _is_sliced(axis: Axis) -> bool:
    return axis.tiles or 0 < axis.window <= MOST_SLICES


def _indexed(axis: Axis, at: int, x: Array) -> Array:
    """A short window repeats its last element."""
    counts = geometry.counts(axis)
    taps = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    positions = geometry.firsts(axis)[:, None] + taps * axis.dilation
    return jnp.take(x, positions.astype(np.int32), axis=at, mode="clip")


def _offsets(spec: MaxPoolSpec, ndim: int) -> list[Array]:
    """Where each window starts, along each axis."""
    starts = [np.arange(a.out, dtype=np.int32) * a.stride - a.low for a in spec.axes]
    shapes = [(-1,) + (1,) * (len(starts) - i) for i in range(len(starts))]
    return [lax.broadcast_to_rank(s.reshape(shape), ndim) for s, shape in zip(starts, shapes)]


def _taps_of(spec: MaxPoolSpec, positions: Array) -> Array:
    taps, scale = jnp.zeros_like(positions), 1
    for a, start in zip(spec.axes[::-1], _offsets(spec, positions.ndim)[::-1]):
        taps += lax.div(lax.rem(positions, np.int32(a.size)) - start, np.int32(a.dilation)) * scale
        positions, scale = lax.div(positions, np.int32(a.size)), scale * a.window
    return taps.astype(jnp.uint8)


def _positions_of(spec: MaxPoolSpec, taps: Array) -> Array:
    taps = taps.astype(jnp.int32)
    positions, scale = jnp.zeros_like(taps), 1
    for a, start in zip(spec.axes[::-1], _offsets(spec, taps.ndim)[::-1]):
        positions += (start + lax.rem(taps, np.int32(a.window)) * a.dilation) * scale
        taps, scale = lax.div(taps, np.int32(a.window)), scale * a.size
    return positions


def _tap_positions(spec: MaxPoolSpec, ndim: int) -> Array:
    """The position in the image that each tap of each window reads."""
    sizes = [axis.size for axis in spec.axes]
    flat = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(*sizes, 1)
    return _windows(spec, lax.broadcast_to_rank(flat, ndim), _NOWHERE)


def _first_nearest(
    values: Array, y: Array, positions: Array, count: int, axes: tuple[int, ...]
) -> Array:
    """The first position whose value reaches the maximum `y`, or else comes nearest to it.

    XLA may compute the values again for each reader and round them differently, so none need equal
    y. The least key wins. Its high bits are the gap, rounded up, and its low bits the position,
    which is under `count`. A reduction of pairs would gather along a sharded axis.
    """
    low_bits = np.uint32(2 ** count.bit_length() - 1)
    gaps = lax.stop_gradient(widen(y) - widen(values)).astype(jnp.float32)
    gap_bits = jnp.where(values >= y, 0, jnp.maximum(lax.bitcast_convert_type(gaps, jnp.uint32), 1))
    keys = (gap_bits + low_bits) & ~low_bits | positions.astype(jnp.uint32)
    return (keys.min(axes) & low_bits).astype(jnp.int32)


def _definition(spec: MaxPoolSpec, a: Arrays) -> Mapping[str, Array]:
    """As in PyTorch, the first of equal numbers wins, and the last NaN."""
    values, positions = _windows(spec, a.x, -np.inf), _tap_positions(spec, a.x.ndim)
    tap_axes = tuple(range(-2 * len(spec.axes), 0, 2))
    y = values.max(tap_axes)
    count = math.prod(axis.size for axis in spec.axes)
    first = _first_nearest(values, jnp.expand_dims(y, tap_axes), positions, count, tap_axes)
    last_nan = jnp.where(jnp.isnan(values), positions, -1).max(tap_axes)
    winner = jnp.where(last_nan < 0, first, last_nan)
    y = jnp.where(last_nan < 0, y, np.nan)
    return dict(y=y, winner=_taps_of(spec, winner) if spec.by_tap else winner)


def scatter_channels(update: Any, initial: Array, positions: Array, values: Array) -> Array:
    """`update(initial.at[positions], values)` for each sample and channel of `(..., n, C)`."""

    def one(initial: Array, positions: Array, values: Array) -> Array:
        return update(initial.at[positions], values)

    each = jax.vmap(one, -1, -1)
    for _ in range(initial.ndim - 2):
        each = jax.vmap(each)
    return each(initial, positions, values)


def _spread(spec: MaxPoolSpec, winner: Array, dy: Array) -> Array:
    """The gradient of windows that tile x is element-wise."""
    count, windows = len(spec.axes), [a.window for a in spec.axes]
    tap_axes = range(-2 * count, 0, 2)
    taps = np.arange(math.prod(windows), dtype=np.uint8).reshape(
        [n for k in windows for n in (k, 1)]
    )
    won = jnp.expand_dims(winner, tap_axes) == lax.broadcast_to_rank(taps, dy.ndim + count)
    dx = jnp.where(won, jnp.expand_dims(dy, tap_axes), 0)
    return dx.reshape(*dy.shape[: -1 - count], *(a.size for a in spec.axes), dy.shape[-1])


def _gradient_definition(spec: MaxPoolSpec, a: Arrays) -> Mapping[str, Array]:
    batch, channels = a.dy.shape[: -1 - len(spec.axes)], a.dy.shape[-1]
    sizes = [axis.size for axis in spec.axes]
    flat = (*batch, math.prod(axis.out for axis in spec.axes), channels)
    winner = (
        _definition(spec, Arrays(x=lax.stop_gradient(a.x)))["winner"]
        if a.winner is None
        else a.winner
    )
    if spec.tiles:
        return dict(dx=_spread(spec, winner, a.dy))
    positions = _positions_of(spec, winner) if spec.by_tap else winner
    dy = widen(a.dy)
    if all(map(_is_sliced, spec.axes)):
        tap_axes = range(-2 * len(sizes), 0, 2)
        won = jnp.expand_dims(positions, tap_axes) == _tap_positions(spec, dy.ndim)
        pull_back = jax.vjp(lambda x: _windows(spec, x, 0), _resized(dy, sizes))[1]
        (dx,) = pull_back(jnp.where(won, jnp.expand_dims(dy, tap_axes), 0))
        return dict(dx=dx.astype(a.dy.dtype))
    zeros = jnp.zeros_like(dy, shape=(*batch, math.prod(sizes), channels))
    dx = scatter_channels(lambda at, v: at.add(v), zeros, positions.reshape(flat), dy.reshape(flat))
    return dict(dx=dx.reshape(*batch, *sizes, channels).astype(a.dy.dtype))


def _outline(spec: MaxPoolSpec, a: Arrays) -> Mapping[str, Array]:
    y = _resized(a.x, [axis.out for axis in spec.axes])
    return dict(y=y, winner=jnp.zeros_like(y, jnp.uint8 if spec.by_tap else jnp.int32))


def _gradient_outline(spec: MaxPoolSpec, a: Arrays) -> Mapping[str, Array]:
    return dict(dx=_resized(a.dy, [axis.size for axis in spec.axes]))


def _resized(x: Array, sizes: list[int]) -> Array:
    return jnp.zeros_like(x, x.dtype, (*x.shape[: -1 - len(sizes)], *sizes, x.shape[-1]))


def _attributes(spec: MaxPoolSpec) -> dict[str, Any]:
    return dict(windows.attributes(spec.axes), window=[a.window for a in windows.in_3d(spec.axes)])


def native(site: Site, spec: MaxPoolSpec, a: Arrays) -> Mapping[str, Array]:
    """On a GPU, it takes the least where an operand `scale` is negative."""
    shape = (len(a.x), *(axis.out for axis in windows.in_3d(spec.axes)), a.x.shape[-1])
    wanted = site.wants("winner") or site.wants("dx")
    winner = like(shape, jnp.uint8 if spec.by_tap else jnp.int32) if wanted else None
    results = dict(y=like(shape, a.x.dtype), winner=winner)
    out = site.run("max_pool", dict(x=as_5d(a.x), scale=a.scale), results, **_attributes(spec))
    return {k: v.reshape(shape[:1] + shape[1 - a.x.ndim :]) for k, v in out.items()}


def native_gradient(site: Site, spec: MaxPoolSpec, a: Arrays) -> Mapping[str, Array]:
    """On a GPU, it adds `offset + slope * x` if it has those operands."""
    if spec.shares_input and spec.tiles and site.platform == "cuda":
        site.yield_to_next("XLA fuses it into the sum of x's gradients")
    shape = (len(a.dy), *(axis.size for axis in windows.in_3d(spec.axes)), a.dy.shape[-1])
    winner = native(site, spec, a)["winner"] if a.winner is None else a.winner
    operands = dict(y=as_5d(a.dy), winner=as_5d(winner))
    if "slope" in a:
        operands |= dict(input=as_5d(a.x), offset=a.offset, slope=a.slope)
    out = site.run("max_pool_grad", operands, dict(x=like(shape, a.dy.dtype)), **_attributes(spec))
    return dict(dx=out["x"].reshape(shape[:1] + shape[1 - a.dy.ndim :]))


def _own_spec(shard: SpatialShard, spec: MaxPoolSpec) -> MaxPoolSpec:
    if spec.keeps_input or not spec.by_tap:
        raise Unsupported("a position in the whole image is wanted")
    return replace(spec, axes=halo.of_outputs(shard, spec.axes))


def _on_spatial_shard(shard: SpatialShard, spec: MaxPoolSpec, a: Arrays) -> Mapping[str, Array]:
    own, x = _own_spec(shard, spec), halo.inputs(shard, spec.axes, a.x, -np.inf)
    if "winner" not in shard.call.results:
        return shard.run(own, dict(x=x))
    out = shard.run(own, dict(x=x), ("y", "winner"))
    # In a window of -inf alone, the first tap has won, though it may be padding.
    for at, axis in halo.cut_axes(shard, spec.axes).items():
        starts = shard.positions(at, x.ndim, out.y.shape[at]) * axis.stride - axis.low
        skipped = jnp.maximum(-(starts // axis.dilation), 0)
        taps_after = math.prod(later.window for later in spec.axes[len(spec.axes) + at + 2 :])
        out["winner"] += jnp.where(out.y == -np.inf, skipped * taps_after, 0).astype(jnp.uint8)
    return out


def _gradient_on_spatial_shard(
    shard: SpatialShard, spec: MaxPoolSpec, a: Arrays
) -> Mapping[str, Array]:
    return dict(dx=halo.returned(shard, spec.axes, shard.run(_own_spec(shard, spec), a).dx))


def _kernel(name: str) -> tuple[Op, Backward]:
    forward = {**own(native), ("cuda", "cudnn"): cudnn.maximum}
    backward = {**own(native_gradient), ("cuda", "cudnn"): cudnn.maximum_gradient}
    kernel = Op(
        name,
        _definition,
        forward,
        batched="x y winner",
        outline=_outline,
        spatial=_on_spatial_shard,
    )
    saves = lambda spec, _: "x y" if spec.keeps_input else "winner"
    return kernel, Backward(
        kernel,
        _gradient_definition,
        backward,
        saves=saves,
        outline=_gradient_outline,
        spatial=_gradient_on_spatial_shard,
    )


MAX_POOL, MAX_POOL_BACKWARD = _kernel("max_pool")
_OPS = dict(max_pool=MAX_POOL, adaptive_max_pool=_kernel("adaptive_max_pool")[0])


def _pool(
    check: Checker, x: Array, order: Layout, axes: Window, indices: Any, implementation: str | None
) -> Any:
    indices = check.flag("return_indices", indices)
    if math.prod(order.size(x)) >= 2**31:
        check.fail_shape("x", x, "fewer than 2**31 positions in an image")
    by_tap = not indices and 0 < math.prod(a.window for a in axes) <= _MOST_TAPS_IN_A_BYTE
    out = _OPS[check.op](
        MaxPoolSpec(axes, by_tap, (implementation or settings.current().implementation) == "cudnn"),
        implementation,
        dict(x=x),
        results="y winner" if indices else "y",
        batch_ndim=order.batch_ndim(x),
    )
    y = order.from_last(out.y)
    return (y, order.from_last(out.winner)) if indices else y


def max_pool(
    x: ArrayLike,
    window: tuple[int, ...] | list[int],
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> Any:
    """The largest element of each window. NaN passes, and a tie goes to the first element.

    `x` and the result have the shapes that they have in `conv`, with the channels kept.

    Args:
        window: A size for each of the 1, 2 or 3 spatial axes.
        stride: By default the window, as in PyTorch. Flax's pools default to 1.
        padding: As in `conv`, but not negative, and every window must hold an element of `x`.
        ceil_mode: Keep a last window that runs past the padding, if it starts before that.
        return_indices: Also return where each maximum was: int32, flat over the spatial axes.
        dilation, layout, implementation: As in `conv`.

    Examples:
        >>> x = jnp.array([1.0, 5, 3, 4, 2])[:, None]  # Five positions of one channel.
        >>> y, indices = jaxdnn.max_pool(x, (2,), return_indices=True)
        >>> y.ravel().tolist(), indices.ravel().tolist()
        ([5.0, 4.0], [1, 3])
    """
    check = Checker("max_pool", implementation)
    x, order = check.image("x", x, len(check.per_axis("window", window)), layout)
    axes, _ = geometry.sliding(check, order.size(x), window, stride, dilation, padding, ceil_mode)
    return _pool(check, x, order, axes, return_indices, implementation)


def adaptive_max_pool(
    x: ArrayLike,
    size: tuple[int, ...] | list[int],
    *,
    return_indices: bool = False,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> Any:
    """`max_pool` to a spatial `size`, over the windows of `adaptive_avg_pool`.

    Examples:
        >>> x = jnp.array([1.0, 5, 3, 4, 2])[:, None]  # Five positions of one channel.
        >>> jaxdnn.adaptive_max_pool(x, (3,)).ravel().tolist()
        [5.0, 5.0, 4.0]
    """
    check = Checker("adaptive_max_pool", implementation)
    x, order = check.image("x", x, len(check.per_axis("size", size)), layout)
    axes = geometry.adaptive(check, order.size(x), size)
    return _pool(check, x, order, axes, return_indices, implementation)
