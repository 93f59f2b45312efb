"""What a strategy's `pack` part is handed and gives back, and what autograd holds meanwhile."""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lowmem._torch.autograd import at_end_of_backward, in_backward
from lowmem._torch.modes import is_fake
from lowmem._torch.tensors import holders_of, version

Restore = Callable[[], Tensor]
Keep = Callable[[Tensor], Restore]


@dataclass(frozen=True)
class NodeFacts:
    """Facts about an autograd node. The node itself would form a cycle with what it saved.

    Attributes:
        kind: `Relu` for `ReluBackward0`. Empty where it is not known.
        settings: What it saved beside tensors, such as `kernel_size`.
        shapes: The shape of each tensor that it saved, by name.
        needs_grad: Whether each of its operands gets a gradient.
    """

    kind: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    needs_grad: tuple[bool, ...] = ()


@dataclass(eq=False, slots=True)
class Use:
    """One view of an activation, which one operation saved. Its fields are not public.

    Attributes:
        order: Counts up with each save. Backward asks in about the reverse order.
        name: What the operation calls it, such as `self` or `result`.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    requires_grad: bool
    order: int
    name: str = ""
    operation: NodeFacts = field(default_factory=NodeFacts)


class Packer(Protocol):
    """A part that stores activations from the time that only backward needs them."""

    @property
    def moves(self) -> bool:
        """True if it takes tensors off the device. It then comes after one that shrinks them."""

    def pack(self, tensor: Tensor, uses: Sequence[Use], keep: Keep, /) -> Sequence[Restore]:
        """Return, for each use, a function that gives `tensor` back. Uses may share one.

        `tensor` is an activation's whole storage, flat. `keep` hands a flat tensor on to the next packer.
        """


class SelectivePacker(Packer, ABC):
    """A packer that takes only some activations. The others go on to the next packer as they are."""

    @abstractmethod
    def begin_forward(self) -> None:
        """The outermost forward begins."""

    @abstractmethod
    def note_saved(self, storage: torch.UntypedStorage) -> None:
        """An operation is saving a view of this activation now."""

    @abstractmethod
    def takes(self, storage: torch.UntypedStorage) -> bool:
        """Whether it packs this activation. It is asked once the forward has let go of it."""


class SavedSlot:
    """One saved tensor. Hooks turn off autograd's in-place check, so it is made here."""

    __slots__ = ("__weakref__", "activation", "is_constant", "packed", "shape", "tensor", "use", "version")

    def __init__(self, tensor: Tensor, use: Use | None = None) -> None:
        # A parameter is held itself, as autograd would, in case its `.data` is swapped before backward.
        self.tensor: Tensor | None = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
        self.shape = () if tensor.is_nested else tuple(tensor.shape)
        self.version, self.use = version(tensor), use
        self.is_constant = not tensor.requires_grad
        self.activation: SavedStorage | None = None
        self.packed: _Packed | None = None

    @property
    def is_outdated(self) -> bool:
        return self.packed is None and (self.tensor is None or version(self.tensor) != self.version)

    def unpack(self) -> Tensor:
        if self.packed is not None and self.use is not None:
            flat = self.packed.take()
            step = flat.stride(0)  # 0 for a stand-in that has a shape and no values.
            strides = [stride * step for stride in self.use.stride]
            return flat.as_strided(self.shape, strides, flat.storage_offset() + self.use.offset * step)
        if self.tensor is None or self.is_outdated:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {self.shape} has changed since it was saved at version "
                f"{self.version}. Write that operation out of place (x = x + y)."
            )
        return self.tensor


class SavedStorage:
    """A storage that is not packed yet, and the slots that hold views of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self._dtype, self._device = tensor.dtype, None if is_fake(tensor) else tensor.device
        self._stream = self._current_stream()
        self._slots: weakref.WeakSet[SavedSlot] = weakref.WeakSet()

    def add(self, slot: SavedSlot, dtype: torch.dtype) -> None:
        # A slot that is left out counts as an outside holder, and so keeps the storage as it is.
        if dtype == self._dtype and self._current_stream() == self._stream:
            self._slots.add(slot)
            slot.activation = self

    @property
    def is_released(self) -> bool:
        """Whether only the slots hold it. Then its values are final, and packing it frees memory."""
        holders = holders_of(self.storage)
        return holders == len(self._slots) and self._current_stream() == self._stream

    def pack(self, packer: Callable[[Tensor, Sequence[Use]], Sequence[Restore]]) -> None:
        uses = {slot: slot.use for slot in self._slots if slot.use and not slot.is_outdated}
        slots = sorted(uses, key=lambda slot: uses[slot].order)
        if slots and (view := slots[0].tensor) is not None:
            flat = view.as_strided((self.storage.nbytes() // view.element_size(),), (1,), 0)
            restores = packer(flat, [uses[slot] for slot in slots])
            packed = {restore: _Packed(restore, count) for restore, count in Counter(restores).items()}
            for slot, restore in zip(slots, restores, strict=True):
                slot.packed = packed[restore]
        for slot in list(self._slots):
            slot.tensor = slot.activation = None

    def _current_stream(self) -> object:
        """Packing on another stream than the one that wrote the values could read them too early."""
        on_cuda = self._device is not None and self._device.type == "cuda"
        return torch.cuda.current_stream(self._device).cuda_stream if on_cuda else None


class _Packed:
    """A packed activation, which is restored once in each backward for all the slots that share it."""

    def __init__(self, restore: Restore, slots: int) -> None:
        self._restore, self._slots = restore, slots
        self.value: Tensor | None = None
        self._waiting = 0

    def take(self) -> Tensor:
        value = self.value
        if value is None:
            value, self._waiting = self._restore(), self._slots if in_backward() else 1
            if self._waiting > 1:  # This backward may never reach the others, and its graph may be retained.
                me = weakref.ref(self)
                at_end_of_backward(lambda: _forget(me()))
        self._waiting -= 1
        self.value = value if self._waiting else None
        return value


def _forget(packed: _Packed | None) -> None:
    if packed is not None:
        packed.value = None
