"""The public function, and its primitives."""

import math
from collections.abc import Hashable

from jax import Array
from jax.typing import ArrayLike

from jaxdnn._core import settings
from jaxdnn._core.derivatives import Backward
from jaxdnn._core.op import Op, own
from jaxdnn._ops.arguments import LAYOUTS, Checker, wide_type
from jaxdnn._ops.grid_sample import natives
from jaxdnn._ops.grid_sample.definition import definition, gradient_definition
from jaxdnn._ops.grid_sample.stencil import LONGEST_AXIS, METHODS, PADDING_MODES, GridSpec
from jaxdnn._ops.pool.resize import SYNONYMS


def _labels(spec: GridSpec, name: str, ndim: int) -> list[Hashable]:
    """The result has the grid's points and the image's channels."""
    if name in ("grid", "dgrid"):
        return [*range(ndim - 1), None]
    axes = [("image", axis) if name in ("x", "dx") else axis for axis in range(ndim - 1)]
    return ["channels", *axes] if spec.channels_first else [*axes, "channels"]


_OP = Op("grid_sample", definition, own(natives.forward), batched="x grid y", labels=_labels)
Backward(_OP, gradient_definition, own(natives.backward), saves="x grid")


def _check_shapes(check: Checker, x: Array, grid: Array, channels_first: bool) -> None:
    if grid.shape[-1:] not in ((2,), (3,)) or grid.ndim <= grid.shape[-1]:
        check.fail_shape("grid", grid, "shape (*batch, height, width, 2) or (*batch, d, h, w, 3)")
    spatial = grid.shape[-1]
    batch = grid.shape[: -1 - spatial]
    if x.ndim != grid.ndim or x.shape[: len(batch)] != batch:
        fits = f"the batch axes {batch}, {spatial} spatial axes and a channel axis"
        check.fail_shape("x", x, f"{fits}, since grid has shape {grid.shape}")
    size = x.shape[len(batch) + channels_first :][:spatial]
    if not 0 < math.prod(size) < 2**31 or max(size) >= LONGEST_AXIS:
        fits = "spatial axes that are not empty, each under 2**28, and fewer than 2**31 pixels"
        check.fail_shape("x", x, fits)


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    method: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    layout: str = "channels_last",
    implementation: str | None = None,
) -> Array:
    """Reads a 2-d or 3-d image at the points of `grid`, as `torch.nn.functional.grid_sample` does.

    The result has the batch, channels and layout of `x`, and the spatial shape of `grid`. Both
    arrays get gradients. A point with a NaN gives NaN, and adds nothing to the gradient of `x`. An
    infinite coordinate is far outside, except that its reflection is NaN.

    Args:
        grid: `(*batch, *size, 2 or 3)` in either layout. A point is `(x, y)` or `(x, y, z)`, so its
            first coordinate runs along the *last* spatial axis. The image spans -1 to 1. Keep the
            grid in float32 for a half-precision `x`: bfloat16 misses pixels of a wide image.
        method: `"linear"`, `"nearest"` or, in 2-d, `"cubic"`. `"bilinear"`, `"trilinear"` and
            `"bicubic"` are accepted too.
        padding_mode: What lies outside the image: `"zeros"`, its `"border"`, or its `"reflection"`.
        align_corners: Put -1 and 1 at the centres of the corner pixels, not at their outer edges.
        layout, implementation: As in `conv`.

    Examples:
        >>> x = jnp.array([[1.0, 2], [3, 4]])[..., None]  # One channel, and no batch.
        >>> grid = jnp.array([[[0.5, -0.5], [0, 0], [1, 0.5]]])  # Top right, centre, right edge.
        >>> jaxdnn.grid_sample(x, grid).ravel().tolist()
        [2.0, 2.5, 2.0]
        >>> jaxdnn.grid_sample(x, grid, padding_mode="border").ravel().tolist()
        [2.0, 2.5, 4.0]
    """
    check = Checker("grid_sample", implementation)
    x, grid = check.floats("x", x), check.floats("grid", grid)
    spec = GridSpec(
        SYNONYMS.get(check.option("method", method, (*METHODS, *SYNONYMS)), method),
        check.option("padding_mode", padding_mode, PADDING_MODES),
        check.flag("align_corners", align_corners),
        check.option("layout", layout, LAYOUTS) == "channels_first",
        settings.current().repeatable,
    )
    _check_shapes(check, x, grid, spec.channels_first)
    spatial = grid.shape[-1]
    if spec.method == "cubic" and spatial == 3:
        check.fail("method", method, "'linear' or 'nearest' for a 3-d grid")
    operands = dict(x=x, grid=grid.astype(wide_type(x.dtype)))
    return _OP(spec, implementation, operands, batch_ndim=x.ndim - 1 - spatial).y
