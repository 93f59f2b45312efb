"""Questions about tensors that must have an answer for every kind of tensor."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from lowmem._torch.modes import has_values
from lowmem._torch.tensors import OffDevice, is_sharded, plain_class_of
from lowmem.base.devices import kind_of


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory behind a tensor, which its views share. Sparse and opaque tensors show none."""
    if isinstance(tensor, OffDevice):
        return tensor.host_storage()
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def has_shards(model: nn.Module) -> bool:
    """Whether FSDP has divided the model's weights, even if it has gathered them for now."""
    return hasattr(model, "unshard") or any(map(is_sharded, model.parameters()))


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """Whether its values simply lie in memory, unlike a sparse, quantized or wrapped tensor's."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not tensor.is_quantized and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_ordinary_parameter(tensor: Tensor) -> bool:
    """Whether it is torch's own kind of parameter, on the device or streamed, and not a quantizer's."""
    return plain_class_of(tensor) is nn.Parameter


def small_chunks(tensor: Tensor) -> list[slice]:
    """Row chunks that keep temporaries small. Those of a flat tensor start at multiples of 8."""
    # They fit a CPU's cache, or hide a kernel's launch.
    elements = 2**18 if kind_of(tensor.device) == "cpu" else 2**22
    rows = len(tensor)
    step = max(1, elements * rows // max(1, tensor.numel()))
    slices = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    return slices if has_values(tensor) else slices[:1]  # In a dry run the rest would only repeat it.
