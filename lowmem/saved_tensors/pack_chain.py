"""The one pair of saved-tensor hooks, since torch runs only the innermost pair.

An activation is packed when the forward lets go of it, and not when it is saved. By then all its uses
are known and its values are final, and what someone else still holds is never copied for nothing.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.autograd import (
    Node,
    active_pack_hook,
    in_backward,
    saved_argument,
    saved_tensor_hooks_are_disabled,
    unwrapped,
)
from lowmem._torch.compiling import never_compiled
from lowmem._torch.modes import DisableTorchFunction, FakeTensor
from lowmem._torch.saved_tensors import packed_as, peekable, saved_names
from lowmem._torch.tensors import base_of, is_weight, storage_id
from lowmem.base import graph
from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.tensors import storage_of
from lowmem.model.compiling import GraphBreaks, stops_compiling
from lowmem.model.patching import Wrapper
from lowmem.saved_tensors.packing import NodeFacts, Packer, Restore, Use
from lowmem.saved_tensors.slots import SavedSlot, SavedStorage

_SMALLEST_BYTES = 2**12
_LOOKS = 32  # At how many recent activations, and how many older ones, each operation looks.


class PackChain:
    def __init__(self, packers: Sequence[Packer], model: nn.Module, strategy: object) -> None:
        self._packers, self._model = packers, model
        self.graph_breaks = GraphBreaks(
            strategy, model, "To have both, compile each block in place of the model."
        )
        self._unpacked: weakref.WeakValueDictionary[int, SavedStorage] = weakref.WeakValueDictionary()
        self._recent: deque[int] = deque()
        self._older: deque[int] = deque()
        self._saves = count()
        self._frozen_shapes: set[tuple[int, ...]] | None = None
        self._forward_ended = False

    def around(self, wrappers: Sequence[Wrapper]) -> list[Wrapper]:
        """Outermost, so that a checkpoint's hooks take over inside it and hand back only its inputs."""
        return [self._with_hooks, *wrappers, self._then_sweep] if self._packers else list(wrappers)

    @stops_compiling
    def _with_hooks(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = active_pack_hook()
        # Hooks that are already on, such as a checkpoint's around the model, would be cancelled by these.
        taken = outer is not None and not isinstance(getattr(outer, "__self__", None), PackChain)
        if taken or saved_tensor_hooks_are_disabled():
            return call(*args, **kwargs)
        self._frozen_shapes = None
        with (
            torch.autograd.graph.saved_tensors_hooks(self._save, peekable(self._load)),
            self._watching_nodes(),
        ):
            output = self._then_sweep(call, *args, **kwargs)
        self._forward_ended = True
        return output

    def _watching_nodes(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.node_creation_hook(self._on_node)

    def _then_sweep(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if active_pack_hook() == self._save:
            self._sweep()
        return output

    @never_compiled
    def _save(self, tensor: Tensor) -> SavedSlot:
        with DisableTorchFunction():
            self._look()
            if not self._is_activation(tensor):
                return SavedSlot(tensor)
            offset = int(tensor.storage_offset())
            use = Use(tuple(tensor.shape), tensor.stride(), offset, tensor.requires_grad, next(self._saves))
            slot, key = SavedSlot(tensor, use), storage_id(tensor.untyped_storage())
            if (activation := self._unpacked.get(key)) is None:
                activation = self._unpacked[key] = SavedStorage(tensor)
                self._recent.append(key)
            activation.add(slot, tensor.dtype)
            return slot

    @never_compiled
    def _load(self, slot: SavedSlot) -> Tensor:
        with DisableTorchFunction():
            tensor = slot.unpack()
            if self._forward_ended and in_backward():
                self._forward_ended = False
                tensor = tensor.detach()  # One more holder, so that it is not packed as it is read.
                self._sweep()  # For what the output held, such as a key-value cache.
            return tensor

    @never_compiled
    def _on_node(self, node: Node) -> None:
        if active_pack_hook() == self._save:
            describe_uses(node)
            self._look()

    def _look(self) -> None:
        """Pack what has been released, in bounded time however many activations the model holds on to."""
        while len(self._recent) > _LOOKS:
            self._older.append(self._recent.popleft())
        for keys in (self._older, self._recent):
            self._pack_released(keys, min(len(keys), _LOOKS))

    def _sweep(self) -> None:
        for keys in (self._older, self._recent):
            self._pack_released(keys, len(keys))

    def _pack_released(self, keys: deque[int], looks: int) -> None:
        for _ in range(looks):
            key = keys.popleft()
            if (activation := self._unpacked.get(key)) is None:
                continue
            if activation.is_released:
                del self._unpacked[key]
                with DisableTorchFunction():
                    activation.pack(partial(_through, self._packers))
            else:
                keys.append(key)

    def _is_activation(self, tensor: Tensor) -> bool:
        ordinary = type(tensor) in (Tensor, FakeTensor) and tensor.layout == torch.strided
        if not ordinary or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return False
        storage = storage_of(tensor)
        if storage is None or storage.nbytes() < _SMALLEST_BYTES or tensor.is_meta or is_weight(tensor):
            return False
        return not (tensor.dtype in HALF_DTYPES and self._is_cast_weight(tensor))

    def _is_cast_weight(self, tensor: Tensor) -> bool:
        whole = base_of(tensor)
        if whole.grad_fn is not None:
            return _casts_a_weight(whole.grad_fn)
        # A frozen weight's copy has no graph that would show where it came from.
        if self._frozen_shapes is None:
            frozen = [weight for weight in self._model.parameters() if not weight.requires_grad]
            known = [weight for weight in frozen if not nn.parameter.is_lazy(weight)]
            self._frozen_shapes = {tuple(sorted(each.shape)) for each in known if each.dtype != tensor.dtype}
        return tuple(sorted(whole.shape)) in self._frozen_shapes


def _through(packers: Sequence[Packer], tensor: Tensor, uses: Sequence[Use]) -> Sequence[Restore]:
    def keep(part: Tensor) -> Restore:
        whole = Use(tuple(part.shape), part.stride(), 0, False, uses[-1].order)
        return _through(packers[1:], part, [whole])[0] if len(packers) > 1 else lambda: part

    return packers[0].pack(tensor, uses, keep)


def _casts_a_weight(node: Node) -> bool:
    if graph.kind(node) != "ToCopy":
        return False
    while graph.kind(node) in ("ToCopy", "T", "Transpose", "Permute", "View", "Slice", "Split"):
        (node,) = graph.inputs(node)
    return isinstance(getattr(node, "variable", None), nn.Parameter)


def describe_uses(node: Node) -> None:
    node = unwrapped(node)
    tensor_names, setting_names = saved_names(type(node))  # type: ignore[arg-type]
    saved = {name: packed_as(node, name) for name in tensor_names}
    slots = {name: slot for name, slot in saved.items() if isinstance(slot, SavedSlot)}
    if uses := {name: slot.use for name, slot in slots.items() if slot.use is not None}:
        operation = NodeFacts(
            kind=type(node).__name__.rpartition("Backward")[0],
            settings={name: saved_argument(node, name) for name in setting_names},
            shapes={name: slot.shape for name, slot in slots.items()},
            needs_grad=tuple(parent is not None for parent, _ in node.next_functions),
        )
        for name, use in uses.items():
            use.name, use.operation = name, operation
