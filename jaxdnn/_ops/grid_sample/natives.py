"""The calls of the CPU's and the GPU's kernels, which read either layout as it is."""

import math
from collections.abc import Mapping
from typing import Any

from jax import Array, lax

from jaxdnn._core.call import Arrays
from jaxdnn._core.errors import Unsupported
from jaxdnn._core.site import Site
from jaxdnn._ops.arguments import Layout, like
from jaxdnn._ops.grid_sample.stencil import METHODS, PADDING_MODES, GridSpec

_MOST_POINTS_ON_A_GPU = 2**26  # A point takes up to 16 of a sample's 2**31 threads.


def _run(
    site: Site, name: str, spec: GridSpec, a: Arrays, results: Mapping[str, Any], **more: Array
) -> dict[str, Array]:
    grid = lax.collapse(a.grid, 1, -1)
    if site.platform == "cuda" and grid.shape[1] > _MOST_POINTS_ON_A_GPU:
        raise Unsupported("a grid must have at most 2**26 points")
    attributes: dict[str, Any] = dict(
        method=METHODS.index(spec.method),
        padding=PADDING_MODES.index(spec.padding_mode),
        align_corners=spec.align_corners,
        channels_first=spec.channels_first,
    )
    return site.run(name, dict(x=a.x, grid=grid, **more), results, **attributes)


def forward(site: Site, spec: GridSpec, a: Arrays) -> Mapping[str, Array]:
    batch, *size, spatial = a.grid.shape
    channels = a.x.shape[1 if spec.channels_first else -1]
    flat = Layout(spec.channels_first, 1).shape_from_last((batch, math.prod(size), channels))
    y = _run(site, "grid_sample", spec, a, dict(y=like(flat, a.x.dtype)))["y"]
    shape = Layout(spec.channels_first, spatial).shape_from_last((batch, *size, channels))
    return dict(y=y.reshape(shape))


def backward(site: Site, spec: GridSpec, a: Arrays) -> Mapping[str, Array]:
    if site.platform == "cuda" and spec.repeatable and site.wants("dx"):
        raise Unsupported("it adds up x's gradient with atomics, so its bits do not repeat")
    batch, *size, spatial = a.grid.shape
    dy = lax.collapse(a.dy, 2) if spec.channels_first else lax.collapse(a.dy, 1, -1)
    # Both are summed in the grid's type, which is float32 or wider.
    shapes = dict(dx=a.x.shape, dgrid=(batch, math.prod(size), spatial))
    results = {name: like(shapes[name], a.grid.dtype) for name in shapes if site.wants(name)}
    out = _run(site, "grid_sample_grad", spec, a, results, dy=dy)
    primals = dict(dx=a.x, dgrid=a.grid)
    return {n: g.reshape(primals[n].shape).astype(primals[n].dtype) for n, g in out.items()}
