"""What an optimizer keeps for each weight, and where that belongs."""

from typing import Any

import torch
from torch import Tensor

from lowmem.core.tensors import is_sharded, local


def is_per_element(value: Any, weight: Tensor) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and value.ndim > 0 and value.shape == weight.shape


def own_rows(whole: Tensor, weight: Any) -> Tensor:
    """The part of `whole` that matches this process's part of `weight`."""
    if not is_sharded(weight):
        return whole
    rows = -(-len(whole) // weight.device_mesh.size())
    return whole[rows * weight.device_mesh.get_local_rank() :][: len(local(weight))]


def shaped_like(whole: Tensor, weight: Tensor) -> Tensor:
    """State of the weight's shape, on its device, with its strides and divided as it is."""
    if not is_sharded(weight) and (whole.device, whole.stride()) == (weight.device, weight.stride()):
        return whole
    if not is_sharded(weight):
        return torch.empty_strided(
            weight.shape, weight.stride(), dtype=whole.dtype, device=weight.device
        ).copy_(whole)
    placed = torch.empty_like(weight.detach(), dtype=whole.dtype)
    local(placed).copy_(own_rows(whole, weight))
    return placed


def beside(value: Tensor, name: str, weight: Any, group: dict[str, Any]) -> Tensor:
    """Any of a weight's state, placed where the optimizer expects it."""
    if is_per_element(value, weight) and type(value) is Tensor:
        return shaped_like(value, weight)
    # Adam keeps its counters on the CPU unless it is fused or capturable.
    if name in ("step", "mu_product") and not (group.get("fused") or group.get("capturable")):
        return value
    if is_sharded(weight) and value.ndim:
        from torch.distributed.tensor import DTensor, Replicate

        return DTensor.from_local(value.to(weight.device), weight.device_mesh, [Replicate()])
    return value.to(weight.device)
