"""Element-wise, reducing and copying tensor functions, each with a kernel behind `"native"`.

Broadcasting is NumPy's, and the first array decides the result's type. Under `None` they run as
plain JAX, which XLA fuses into its neighbours.
"""

from jaxdnn._ops.tensor.copies import (
    add_padded,
    copy_region,
    multiply_padded,
    shortcut,
    to_channels_first,
    to_channels_last,
)
from jaxdnn._ops.tensor.maps import affine, exp, log, log10, threshold, weighted_sum
from jaxdnn._ops.tensor.reductions import dot, inverse_norm, l2_normalize, sum_to

__all__ = [
    "add_padded",
    "affine",
    "copy_region",
    "dot",
    "exp",
    "inverse_norm",
    "l2_normalize",
    "log",
    "log10",
    "multiply_padded",
    "shortcut",
    "sum_to",
    "threshold",
    "to_channels_first",
    "to_channels_last",
    "weighted_sum",
]
