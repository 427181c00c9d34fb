"""Adam, AdamW and SGD with `torch.optim`'s numbers, as one fused update of a whole pytree."""

from jaxdnn._ops.optim.api import AdamState, SgdState, adam_init, adam_update, sgd_init, sgd_update

__all__ = ["AdamState", "SgdState", "adam_init", "adam_update", "sgd_init", "sgd_update"]
