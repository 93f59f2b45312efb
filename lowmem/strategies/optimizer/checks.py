"""Refuses an optimizer that cannot be stepped in row chunks."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from lowmem._torch.optimizers import has_replaced_step
from lowmem.chunked_update import optimizer_traits
from lowmem.chunked_update.optimizer_traits import Granularity
from lowmem.chunked_update.update import ChunkedUpdate
from lowmem.core.strategy import Context, Strategy
from lowmem.errors import ConflictError


def update_part(strategy: Strategy, context: Context, **share: Any) -> Callable[[float | Tensor], None]:
    if context.optimizer is None:  # Nothing calls this, but it still tells a loop that it needs Runner.step.
        return ChunkedUpdate(cast(torch.optim.Optimizer, None), context.device, **share)
    if optimizer_traits.wraps_another(context.optimizer):
        raise ConflictError(
            f"{strategy!r} cannot update through {type(context.optimizer).__name__}, which wraps another "
            "optimizer and hides its weights. Pass the inner optimizer, or remove the strategy."
        )
    if has_replaced_step(context.optimizer):
        raise ConflictError(
            f"{strategy!r} steps the optimizer in pieces, and would go past the `step` that was set on this "
            "instance. Move that code into optimizer.register_step_post_hook, or remove the strategy."
        )
    return ChunkedUpdate(context.optimizer, context.device, **share)


def require_subsets(strategy: Strategy, context: Context) -> None:
    if context.optimizer is not None and optimizer_traits.granularity(context.optimizer) is Granularity.WHOLE:
        raise ConflictError(
            f"{strategy!r} steps a few weights at a time, but {type(context.optimizer).__name__} must see "
            "them all in one step. Use an optimizer that treats each tensor alone, such as AdamW."
        )
