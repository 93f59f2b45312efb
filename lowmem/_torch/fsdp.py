"""What lowmem needs of FSDP2 and of its sharded tensors, beyond their public methods."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.hooks import is_from_torch


def is_fsdp_hook(hook: Any) -> bool:
    return is_from_torch(hook, "distributed.fsdp")


def class_before_sharding(module: nn.Module) -> type[nn.Module]:
    return type(module).__bases__[-1] if hasattr(module, "_get_fsdp_state") else type(module)


def divided_like(shard: Any, own_part: Tensor) -> Tensor:
    """A sharded tensor of the same shape. This process's part is `own_part` itself, on whatever device."""
    layout = shard._spec.tensor_meta._replace(dtype=own_part.dtype)
    return type(shard)(own_part, dataclasses.replace(shard._spec, tensor_meta=layout), requires_grad=False)


def _groups_in(model: Any) -> Iterator[Any]:
    states = (unit._get_fsdp_state() for unit in model.modules() if hasattr(unit, "_get_fsdp_state"))
    for state in dict.fromkeys(states):
        is_recent = hasattr(state, "_fsdp_param_groups")
        yield from filter(None, state._fsdp_param_groups if is_recent else [state._fsdp_param_group])


def reduce_unused_too(model: Any) -> None:
    """Make FSDP2 sum a gradient for every weight, with zeros where this process did not use one.

    Without that, processes that used different weights would sum the gradients of one into another's.
    """
    if hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
        return
    # An older torch has no such setting, so the zeros are put in just before it collects the gradients.
    for group in _groups_in(model):
        group.post_backward = partial(_with_zeros, group, group.post_backward)


def _with_zeros(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    for each in group.fsdp_params if group.reduce_grads else ():
        weight = getattr(each, "_unsharded_param", None)
        if weight is not None and weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    post_backward(*args)


def let_shards_move(model: nn.Module, shards: set[Tensor]) -> None:
    """Make FSDP2 read these anew for each gathering. It would otherwise hold on to their first memory."""
    for each in (each for group in _groups_in(model) for each in group.fsdp_params):
        if each.sharded_param in shards and vars(each).pop("_sharded_param_data", None) is not None:
            each.__class__ = _reading_anew(each.__class__)


@cache
def _reading_anew(kind: type) -> type:
    def padded(self: Any) -> Tensor:
        own_part = self.sharded_param._local_tensor
        flat = torch.zeros(self.padded_sharded_param_size.numel(), dtype=own_part.dtype, device=self.device)
        flat[: own_part.numel()].copy_(own_part.view(-1))
        return flat

    def follow_module(self: Any) -> None:
        self.sharded_param = getattr(self._module_info.module, self._module_info.param_name)

    methods = {"_sharded_param_data": property(padded), "reset_sharded_param": follow_module}
    return type(kind.__name__, (kind,), methods)
