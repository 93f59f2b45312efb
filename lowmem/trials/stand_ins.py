"""The tensors that a trial runs on in place of the user's: copies, or the user's own with a backup."""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modes import is_fake, without_dispatch_modes
from lowmem._torch.tensors import STANDS_FOR, is_streamed, make_subclass, own_attributes, plain_class_of
from lowmem.base.devices import free_host_bytes
from lowmem.base.nested import copy_batch
from lowmem.base.tensors import is_plain, storage_of
from lowmem.errors import LowmemError
from lowmem.storage.backup import Backup
from lowmem.storage.files import scratch_folder
from lowmem.trials.parking import USABLE_SHARE

Make = Callable[[Tensor], Tensor]
Borrowed = dict[torch.UntypedStorage, Tensor]  # Each storage, with one of the user's tensors that lies in it.
_SMALLEST_BORROWED = 2**12


class StandIns:
    """A maker of one stand-in for each tensor, so that ties and aliases hold."""

    def __init__(self, make: Callable[[Tensor], Tensor]) -> None:
        self._make = make
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        self._by_memory: dict[Hashable, Tensor] = {}

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._made:
            other = self._with_attributes(value) if _carries_attributes(value) else self._for_memory(value)
            if type(value) is nn.Parameter or (
                isinstance(value, nn.Parameter) and not isinstance(other, nn.Parameter)
            ):
                other = nn.Parameter(other, value.requires_grad)
            self._made[id(value)] = value, other.requires_grad_(value.requires_grad)
            self.exempt(other)  # An attribute that a module holds too may have been replaced already.
        return self._made[id(value)][1]

    def _for_memory(self, tensor: Tensor) -> Tensor:
        """Two tensors may be the same memory, as bitsandbytes' 8-bit weight and its `CB` are."""
        if tensor.requires_grad or not _can_share(tensor):
            return self._make(tensor)
        key = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if key in self._by_memory:
            return self._by_memory[key].data
        self._by_memory[key] = other = self._make(tensor)
        return other

    def _with_attributes(self, weight: Tensor) -> Tensor:
        """Its own `__deepcopy__` would copy the scales apart from its module's, and cannot make a fake."""
        if is_streamed(weight):
            other = self._make(weight)
        else:
            with without_dispatch_modes():
                plain = weight.as_subclass(Tensor).detach()
            other = self(plain).detach()
        if is_fake(other):
            other = nn.Parameter(other, requires_grad=False)
            vars(other)[STANDS_FOR] = plain_class_of(weight)
        elif not is_streamed(other):
            other = make_subclass(type(weight), other)
        vars(other).update(copy_batch(own_attributes(weight), self))
        return other

    def exempt(self, tensor: Tensor) -> None:
        self._made[id(tensor)] = tensor, tensor

    def sharing_memory(self) -> list["weakref.ref[Tensor]"]:
        pairs = (pair for pair in self._made.values() if pair[0] is not pair[1] and not is_streamed(pair[1]))
        return [
            weakref.ref(other) for own, other in pairs if storage_of(own) is storage_of(other) is not None
        ]

    def forget(self) -> None:
        """Let go, so that a stand-in which is replaced, as by a cast, is freed."""
        self._made.clear()
        self._by_memory.clear()


def _carries_attributes(tensor: Tensor) -> bool:
    """Whether it is a parameter of a library's class, which may keep its scales in attributes."""
    kind = plain_class_of(tensor)
    return (
        kind is not nn.Parameter
        and issubclass(kind, nn.Parameter)
        and (is_plain(tensor) or is_streamed(tensor))
    )


def real_copy(tensor: Tensor) -> Tensor:
    if is_streamed(tensor):  # It may be larger than memory.
        return tensor.borrowed()
    # A subclass, such as a quantized weight, knows best how to copy itself.
    return tensor.detach().clone() if type(tensor) in (Tensor, nn.Parameter) else copy.deepcopy(tensor)


def shared_if_on_host(tensor: Tensor) -> Tensor:
    """A stand-in that is about to move to the device, and so needs no memory of its own on the host."""
    return tensor.data if tensor.is_cpu and _can_share(tensor) else real_copy(tensor)


def shared_until_moved(tensor: Tensor) -> Tensor:
    """A stand-in whose values a strategy copies off the device before anything can write to them."""
    return tensor.data if _can_share(tensor) else real_copy(tensor)


def is_lent(tensor: Tensor) -> bool:
    """Whether a trial uses this tensor of a batch itself."""
    return tensor.is_cuda and _can_share(tensor)


@contextmanager
def lending(batch: Sequence[Tensor]) -> Iterator[Make]:
    """A maker of the batch's stand-ins on a GPU. A model may write to it, so its values are saved."""
    lent = set(filter(is_lent, batch))
    with Backup(USABLE_SHARE * free_host_bytes()) as backup:
        for tensor in lent:
            backup.save(tensor)
        yield lambda tensor: tensor.data if tensor in lent else real_copy(tensor)


@contextmanager
def borrowing(device: torch.device) -> Iterator[tuple[Make, Borrowed]]:
    """A maker of stand-ins on a CPU that may have no memory for copies, and the memory that they borrow."""
    borrowed: Borrowed = {}

    def borrow(tensor: Tensor) -> Tensor:
        if not (is_plain(tensor) and tensor.is_cpu) or tensor.nbytes < _SMALLEST_BORROWED:
            return real_copy(tensor)
        storage = tensor.untyped_storage()
        if storage.nbytes() > 2 * tensor.nbytes or tensor.is_inference():  # As a slice of a dataset is.
            return real_copy(tensor)
        backup.save(tensor)
        borrowed[storage] = tensor
        return tensor.data

    with Backup(in_memory=0) as backup:
        yield (borrow if device.type == "cpu" and _has_a_disk() else real_copy), borrowed


def _has_a_disk() -> bool:
    try:
        return bool(scratch_folder(None))
    except LowmemError:
        return False


def _can_share(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor) and not tensor.is_inference()
