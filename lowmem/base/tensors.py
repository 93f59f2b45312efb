"""Questions about tensors that must have an answer for every kind of tensor."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn


def version(tensor: Tensor) -> int:
    """A count of in-place changes. Inference tensors keep none."""
    return -1 if tensor.is_inference() else tensor._version


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory behind a tensor, which its views share. Sparse and opaque tensors show none."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without importing that."""
    return hasattr(tensor, "_local_tensor")


def has_shards(model: nn.Module) -> bool:
    """Also while FSDP has gathered them."""
    return hasattr(model, "unshard") or any(map(is_sharded, model.parameters()))


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """Whether its values simply lie in memory, unlike a sparse, quantized or wrapped tensor's."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not tensor.is_quantized and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_weight(tensor: Tensor) -> bool:
    """A parameter, or a view of one such as a Linear's transposed weight."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def active_pack_hook() -> Any:
    """The hook that autograd would hand a saved tensor to now, if any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
