"""Facts about tensors and storages that torch keeps in private attributes."""

from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.lookup import private

multiply_all = private("torch:_foreach_mul_", "clipping and accumulating gradients")
make_wrapper_subclass = private("torch:Tensor._make_wrapper_subclass", "tiles and ChunkedLoss")
_storage_use_count = private("torch._C:_storage_Use_Count", "compressing and offloading activations")

# What autograd reads or sets on any tensor, as `__torch_function__` names it. None of it needs values.
AUTOGRAD_ATTRIBUTES = frozenset({"_version", "_base", "_backward_hooks ="})


def version(tensor: Tensor) -> int:
    """A count of in-place changes. Inference tensors keep none."""
    return -1 if tensor.is_inference() else tensor._version


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without importing that."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def is_weight(tensor: Tensor) -> bool:
    """A parameter, or a view of one such as a Linear's transposed weight."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def stored_values(tensor: Tensor) -> Tensor:
    """The numbers that this process stores, also of a sparse or sharded tensor."""
    return tensor._values() if tensor.is_sparse else local(tensor)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The indices and values of a sparse tensor, coalesced or not. Any other tensor has none."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return []


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def holders_of(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage."""
    return _storage_use_count(storage._cdata) - 1  # One holder is the Python object itself.


def offset_in_file(tensor: Tensor) -> Any:
    """Where `torch.load` saw the storage of a tensor that it left unread. An older torch gives None."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
