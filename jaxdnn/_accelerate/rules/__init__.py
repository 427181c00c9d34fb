"""The rules, in three passes over a function's graph. Each file has one.

The first pass replaces plain JAX ops by bare jaxdnn ops. The second gives every jaxdnn op its
epilogue, whether it was recognised or written. The third joins ops to their neighbours. A rule
marks what may legally fuse, and lowering decides whether that pays.

After the first, a channels-first network takes one that moves its channels last. Two more are in
preview. One gives convolutions their prologues, and one their sums.
"""

import functools

from jaxdnn._accelerate.graph.rewriting import Pass
from jaxdnn._accelerate.rules.conv_norm import conv_norm
from jaxdnn._accelerate.rules.convolution import convolution
from jaxdnn._accelerate.rules.dense import dense
from jaxdnn._accelerate.rules.emitted_moments import emitted_moments
from jaxdnn._accelerate.rules.epilogue import epilogue
from jaxdnn._accelerate.rules.hard_sigmoid import hard_sigmoid
from jaxdnn._accelerate.rules.layer_norm import layer_norm
from jaxdnn._accelerate.rules.layout import LAYOUT
from jaxdnn._accelerate.rules.leftovers import unfused_reader, why_left
from jaxdnn._accelerate.rules.moments import known_moments
from jaxdnn._accelerate.rules.norm import norm
from jaxdnn._accelerate.rules.pool import pool
from jaxdnn._accelerate.rules.pool_skip import pool_skip
from jaxdnn._accelerate.rules.prologue import function_prologue, norm_prologue
from jaxdnn._accelerate.rules.resize import resize
from jaxdnn._accelerate.rules.resize_concat import resize_concat
from jaxdnn._accelerate.rules.shortcut import shortcut
from jaxdnn._accelerate.rules.upsampling import upsampled_convolution
from jaxdnn._core import settings
from jaxdnn._core.settings import Preview

FUSE = Pass([epilogue])
_RECOGNISING = upsampled_convolution, convolution, pool, resize, hard_sigmoid, norm
_ALSO_RECOGNISING = {Preview.LAYER_NORM: layer_norm, Preview.DENSE: dense}
_BEFORE_CONVOLUTIONS = {
    Preview.NORM_PROLOGUES: norm_prologue,
    Preview.CONV_FUSION: function_prologue,
    Preview.NORM_MOMENTS: known_moments,
}


@functools.cache  # A program is cached by its passes.
def _passes(preview: Preview) -> tuple[Pass, ...]:
    first = [rule for part, rule in _ALSO_RECOGNISING.items() if part in preview]
    before = [rule for part, rule in _BEFORE_CONVOLUTIONS.items() if part in preview]
    return (
        Pass([*first, *_RECOGNISING], why_left),
        LAYOUT,
        FUSE,
        Pass([conv_norm, shortcut, resize_concat, pool_skip, unfused_reader]),
        *[Pass(before)] * bool(before),
        *[Pass([emitted_moments])] * (Preview.NORM_MOMENTS in preview),
    )


def passes(with_layer_norm: bool = False) -> tuple[Pass, ...]:
    """Unless they are asked for, layer and RMS norms are left to XLA, since their kernel has not
    been timed against XLA's fusions in whole networks."""
    preview = settings.current().preview
    return _passes(preview | Preview.LAYER_NORM if with_layer_norm else preview)
