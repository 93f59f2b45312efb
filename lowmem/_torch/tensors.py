"""Facts about tensors and storages that torch keeps in private attributes."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lowmem._torch.lookup import private

multiply_all = private("torch:_foreach_mul_", "clipping and accumulating gradients")
make_subclass = private("torch:Tensor._make_subclass", "trials of quantized weights")
make_wrapper_subclass = private("torch:Tensor._make_wrapper_subclass", "tiles and ChunkedLoss")
_set_access_error = private("torch._C:_set_storage_data_ptr_access_error_msg", "OffloadWeights")
_storage_use_count = private("torch._C:_storage_Use_Count", "compressing and offloading activations")

# What autograd reads or sets on any tensor, as `__torch_function__` names it. None of it needs values.
AUTOGRAD_ATTRIBUTES = frozenset({"_version", "_base", "_backward_hooks ="})
FakeTensor = private("torch._subclasses.fake_tensor:FakeTensor", "estimates and budgets")
_OF_FAKES = ("fake_mode", "constant", "real_tensor")
STANDS_FOR = "_lowmem_class"  # The attribute in which a fake tensor names the class of its original.
HOME = "_lowmem_home"  # The attribute in which a streamed tensor keeps its values.


class OffDevice(Tensor):
    """The base of tensors that belong to a device, while their values are elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    plain_class: type[Tensor] = Tensor  # What it was before it left the device.

    def host_storage(self) -> torch.UntypedStorage:
        """The memory that holds its values, perhaps in another dtype."""
        raise NotImplementedError

    def host_values(self) -> Tensor:
        """The same, as a flat tensor. It is fake in a dry run."""
        raise NotImplementedError


_WEIGHTS = nn.Parameter, OffDevice


def is_streamed(tensor: object) -> TypeGuard[Any]:
    return isinstance(tensor, OffDevice)


def refuse_reads(tensor: Tensor, message: str) -> None:
    """A wrapper's storage has no memory. A kernel that gets hold of it raises this, and does not crash."""
    _set_access_error(torch._C.TensorBase.untyped_storage(tensor)._cdata, message)


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that the user or a quantizer has given it."""
    own = {name: value for name, value in vars(tensor).items() if name != HOME}
    if isinstance(tensor, FakeTensor):  # Its bookkeeping refers to all others of its mode.
        return {name: value for name, value in own.items() if name not in _OF_FAKES and name[0] != "_"}
    return own


def plain_class_of(tensor: Tensor) -> type[Tensor]:
    """Its class, or the one that it would have if it were neither streamed nor fake."""
    if isinstance(tensor, OffDevice):
        return tensor.plain_class
    if isinstance(tensor, FakeTensor):
        return vars(tensor).get(STANDS_FOR) or (nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)
    return type(tensor)


def as_class(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """The same object, as an instance of a class that dispatches as its own does."""
    tensor.__class__ = kind
    return tensor


def become(tensor: Any, other: Any, kind: type[Tensor] | None = None, without: str = "") -> None:
    """Give a leaf the memory, device and class of `other`, which is used up. `kind` overrides the class.

    The object stays the same, with its hooks, its gradient and its attributes, apart from `without`.
    """
    gradient, trains, is_read = tensor.grad, tensor.requires_grad, tensor._use_count() > 2
    kind = kind or (type(tensor) if type(other) is Tensor and not is_streamed(tensor) else type(other))
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor.grad = None
    kept = own_attributes(tensor) if isinstance(tensor, FakeTensor) else vars(tensor)
    own, tensor.__dict__ = vars(tensor), {**kept, **vars(other)}
    vars(tensor).pop(without, None)
    other.__dict__ = own
    tensor.__class__, other.__class__ = kind, type(tensor)
    torch._C._swap_tensor_impl(tensor, other)
    tensor.requires_grad = trains
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]
    if gradient is not None and (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient.to(tensor.device)
    if trains and other._use_count() > 1:
        _hand_gradients_on(other, tensor, is_read)


def _hand_gradients_on(old: Tensor, new: Tensor, is_read: bool) -> None:
    """A graph from before still ends in the old tensor. It must neither lose a gradient nor keep memory."""

    def hand_on(leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            torch.autograd.backward(new, gradient.to(new.device))

    old._backward_hooks = {}
    old._post_accumulate_grad_hooks = {0: hand_on}
    if not (is_read or is_streamed(old)):
        Tensor.data.__set__(old, old.new_empty(()).detach().expand(old.shape))  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """A count of in-place changes. Inference tensors keep none."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without importing that."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def is_weight(tensor: Tensor) -> bool:
    """A parameter, or a view of one such as a Linear's transposed weight. A streamed cast counts too."""
    # Parameter's own instance check is slow, and this is asked of every saved tensor.
    if type(tensor) is not Tensor and isinstance(tensor, _WEIGHTS):
        return True
    kind = type(base := tensor._base)
    return kind is nn.Parameter or (
        base is not None and kind is not Tensor and isinstance(base, nn.Parameter)
    )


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
