"""What the Hopper kernels of cc/cuda/conv3x3.cuh take, and where they are the faster."""

from typing import Any

from jaxdnn._core import library
from jaxdnn._core.call import Arrays
from jaxdnn._ops.activation import Activation
from jaxdnn._ops.conv.products import VECTOR, count_tiles
from jaxdnn._ops.conv.spec import ConvSpec

_PANEL = 64
_TILE_WIDTH = 8
_LEAST_WORK = 2**16  # In pixels, times the panels of inputs and of outputs.


def fits(spec: ConvSpec, a: Arrays, dtype: Any) -> bool:
    return (
        [(axis.window, axis.stride, axis.dilation) for axis in spec.axes] == [(3, 1, 1)] * 2
        and spec.groups == 1
        and dtype.itemsize == 2
        and all(width % VECTOR == 0 and width < 2**13 for width in (spec.inputs, spec.outputs))
        and spec.activation in (Activation(), Activation("relu"))
        and a.residual is None
        and library.hopper_multiprocessors() > 0
    )


def beats_cudnn(result: str, spec: ConvSpec, batch: int) -> bool:
    """Whether enough of the tensor cores' time is used. At 64 channels, cuDNN sets a lower bar."""
    height, width, channels = spec.core_shape("x" if result == "x" else "y")
    panels = count_tiles(spec.inputs, _PANEL) * count_tiles(spec.outputs, _PANEL)
    if result == "w":
        channels, blocks, tiles_at_once = min(spec.inputs, spec.outputs), panels, 1
        tile_height = 2 * count_tiles(height, 2 * count_tiles(height, 16))
    else:
        blocks, tiles_at_once = count_tiles(channels, _PANEL), 2
        tile_height = 28 if count_tiles(height, 28) == count_tiles(height, 32) else 32
    multiprocessors = library.hopper_multiprocessors()
    if blocks > multiprocessors or batch * height * width * panels < _LEAST_WORK:
        return False
    tiles = batch * count_tiles(height, tile_height) * count_tiles(width, _TILE_WIDTH)
    rounds = count_tiles(tiles, tiles_at_once * (multiprocessors // blocks))
    of_a_block = rounds * tiles_at_once * tile_height * _TILE_WIDTH * _PANEL**2 * panels / blocks
    used = batch * height * width * spec.inputs * spec.outputs / (multiprocessors * of_a_block)
    return used > (0.75 if channels <= _PANEL else 0.9)
