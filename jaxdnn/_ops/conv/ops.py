"""The primitives of the three passes, and the `remat` policy that knows them."""

from functools import partial
from typing import Any

import jax

from jaxdnn._core.op import Op
from jaxdnn._ops.conv import candidates, sharding
from jaxdnn._ops.conv.definition import definition, types
from jaxdnn._ops.conv.derivatives import FusedRules
from jaxdnn._ops.conv.spec import Y_SUM


def _family(**names: str) -> dict[str, Op]:
    ops = {
        result: Op(
            name,
            partial(definition, result),
            {},
            batched="x y",
            candidates=candidates.of_pass(result),
            sources={Y_SUM: "y"},
            types=partial(types, result),
            labels=partial(sharding.labels, result),
            spatial=partial(sharding.on_spatial_shard, result),
        )
        for result, name in names.items()
    }
    FusedRules(**ops).install()
    return ops


# Keyed by the array that each computes. A data gradient is a transposed convolution.
CONV = _family(y="conv", x="conv_transpose", w="conv_weight_grad")
DENSE = _family(y="dense", x="dense_input_grad", w="dense_weight_grad")
_PRODUCTS = {op.primitive for op in (*CONV.values(), *DENSE.values())}


def convs_saveable(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy: `dots_saveable`, plus jaxdnn's convolutions and `dense`."""
    return primitive in _PRODUCTS or jax.checkpoint_policies.dots_saveable(
        primitive, *args, **params
    )
