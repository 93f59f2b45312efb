"""Questions about tensors that must have an answer for every kind of tensor."""

from typing import Any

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


def is_weight(tensor: Tensor) -> bool:
    """A parameter, or a view of one such as a Linear's transposed weight."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def active_pack_hook() -> Any:
    """The hook that autograd would hand a saved tensor to now, if any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
