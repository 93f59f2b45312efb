"""Makes FSDP2 sum a gradient for every weight, with zeros where this process did not use one.

Without that, processes that used different weights would sum the gradients of one into another's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def reduce_unused_too(model: Any) -> None:
    if hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
        return
    # An older torch has no such setting, so the zeros are put in just before it collects the gradients.
    for state in (unit._get_fsdp_state() for unit in model.modules() if hasattr(unit, "_get_fsdp_state")):
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        for group in filter(None, groups):
            group.post_backward = partial(_with_zeros, group, group.post_backward)


def _with_zeros(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    for each in group.fsdp_params if group.reduce_grads else ():
        weight = getattr(each, "_unsharded_param", None)
        if weight is not None and weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    post_backward(*args)
