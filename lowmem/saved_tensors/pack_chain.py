"""The one pair of saved-tensor hooks, since torch runs only the innermost pair.

An activation is packed when the forward lets go of it, and not when it is saved. By then all its uses
are known and its values are final, and what someone else still holds is never copied for nothing.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import (
    Node,
    active_pack_hook,
    in_backward,
    next_sequence_number,
    saved_argument,
    saved_tensor_hooks_are_disabled,
    sequence_number,
    unwrapped,
)
from lowmem._torch.compiling import never_compiled
from lowmem._torch.modes import DisableTorchFunction, is_fake
from lowmem._torch.saved_tensors import packed_as, peekable, saved_names
from lowmem._torch.tensors import base_of, is_weight, storage_id
from lowmem.base import graph
from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.tensors import is_plain, storage_of
from lowmem.model.compiling import GraphBreaks, stops_compiling
from lowmem.model.patching import Wrapper
from lowmem.saved_tensors.packing import (
    NodeFacts,
    Packer,
    Restore,
    SavedSlot,
    SavedStorage,
    SelectivePacker,
    Use,
)

_HAS_NODE_HOOK = hasattr(torch.autograd.graph, "node_creation_hook")
_SMALLEST_BYTES = 2**12
_CHECKED = 32  # Each operation checks this many recent activations, and this many older ones.


class PackChain:
    """The saved-tensor hooks of one model, which pass each released activation through the packers."""

    def __init__(self, packers: Sequence[Packer], model: nn.Module, strategy: object) -> None:
        self._model = model
        self.graph_breaks = GraphBreaks(
            strategy, model, "To have both, compile each block in place of the model."
        )
        self._unpacked: weakref.WeakValueDictionary[int, SavedStorage] = weakref.WeakValueDictionary()
        self._recent: deque[int] = deque()
        self._older: deque[int] = deque()
        self._saves = count()
        self._packing = threading.Lock()
        self._frozen_shapes: set[tuple[int, ...]] | None = None
        self._forwards = 0  # How many have entered the hooks, one inside another.
        self._forward_ended = self._in_function = False
        self._packers: tuple[Packer, ...] = ()
        self._selective: list[SelectivePacker] = []
        self.use(packers)

    def use(self, packers: Sequence[Packer]) -> None:
        """Pack with these from now on, in their order. What is packed already stays as it is.

        They also get the activations that are held because no packer took them, and in the middle of a
        forward they get those at once.
        """
        self._packers = tuple(packers)
        self._selective = [packer for packer in packers if isinstance(packer, SelectivePacker)]
        self._older, self._recent = deque(self._unpacked if packers else ()), deque()
        if packers and active_pack_hook() == self._save and not self._in_function:
            self._pack_released()

    def around(self, wrappers: Sequence[Wrapper], *, always: bool = False) -> list[Wrapper]:
        """Outermost, so that a checkpoint's hooks take over inside it and hand back only its inputs.

        With `always`, the hooks are entered even while there are no packers, ready for a later `use`.
        """
        return [self._with_hooks, *wrappers, self._then_pack] if self._packers or always else list(wrappers)

    @stops_compiling
    def _with_hooks(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.hooked():
            return self._then_pack(call, *args, **kwargs)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Hooks that are already on, such as a checkpoint's around the model, would be cancelled by these."""
        outer = active_pack_hook()
        if (
            outer == self._save
            or (outer is not None and not is_a_chains(outer))
            or saved_tensor_hooks_are_disabled()
        ):
            yield
            return
        self._frozen_shapes = None
        for packer in () if self._forwards else self._selective:
            packer.begin_forward()
        self._forwards += 1
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(self._save, peekable(self._load)),
                self._watching_nodes(),
            ):
                yield
        finally:
            self._forwards -= 1
            self._forward_ended = not self._forwards

    def _watching_nodes(self) -> AbstractContextManager[Any]:
        if _HAS_NODE_HOOK:
            return torch.autograd.graph.node_creation_hook(self._on_node)
        # Moving a tensor is the same for any use, so it need not pay for the walk.
        return nullcontext() if all(packer.moves for packer in self._packers) else _Around(self._find_nodes)

    def _then_pack(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if active_pack_hook() == self._save:
            self._pack_released()
        return output

    @never_compiled
    def _save(self, tensor: Tensor) -> SavedSlot:
        with DisableTorchFunction():
            self._pack_some()
            if not self._is_activation(tensor):
                return SavedSlot(tensor)
            offset = int(tensor.storage_offset())
            use = Use(tuple(tensor.shape), tensor.stride(), offset, tensor.requires_grad, next(self._saves))
            slot, key = SavedSlot(tensor, use), storage_id(tensor.untyped_storage())
            if (activation := self._unpacked.get(key)) is None:
                activation = self._unpacked[key] = SavedStorage(tensor)
                if self._packers:
                    self._recent.append(key)
            activation.add(slot, tensor.dtype)
            for packer in self._selective:
                packer.note_saved(activation.storage)
            return slot

    @never_compiled
    def _load(self, slot: SavedSlot) -> Tensor:
        with DisableTorchFunction():
            tensor = slot.unpack()
            if self._forward_ended and in_backward():
                self._forward_ended = False
                tensor = tensor.detach()  # One more holder, so that it is not packed as it is read.
                self._pack_released()  # This packs what the output held, such as a key-value cache.
            return tensor

    @never_compiled
    def _on_node(self, node: Node) -> None:
        if self._packers and active_pack_hook() == self._save:
            _describe_uses(node)
            self._pack_some()

    def _find_nodes(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a torch function, and walk back from its result, since torch before 2.14 announces no nodes.

        A node that is missed does no harm: what it saved is then of unknown use, and is kept whole.
        """
        if self._in_function or active_pack_hook() != self._save:
            return func(*args, **kwargs)
        first, self._in_function = next_sequence_number(), True
        try:
            output = func(*args, **kwargs)
        finally:
            self._in_function = False
        if next_sequence_number() > first:
            with DisableTorchFunction():
                for node in _nodes_since(first, output):
                    _describe_uses(node)
                self._pack_some()
        return output

    def _pack_some(self) -> None:
        """Pack what has been released, in bounded time however many activations the model holds on to."""
        if not self._in_function:  # What that has saved so far is not described yet.
            self._pack_released(_CHECKED)

    def _pack_released(self, most: int | None = None) -> None:
        # A backward with create_graph=True saves tensors on each device's thread. One of them packs for all.
        if self._packing.acquire(blocking=False):
            try:
                self._go_through_queues(most)
            finally:
                self._packing.release()

    def _go_through_queues(self, most: int | None) -> None:
        while len(self._recent) > _CHECKED:
            self._older.append(self._recent.popleft())
        for keys in (self._older, self._recent):
            for _ in range(len(keys) if most is None else min(len(keys), most)):
                key = keys.popleft()
                if (activation := self._unpacked.get(key)) is None:
                    continue
                if not activation.is_released:
                    keys.append(key)
                elif packers := self._taking(activation):
                    del self._unpacked[key]
                    with DisableTorchFunction():
                        activation.pack(partial(_through, packers))

    def _taking(self, activation: SavedStorage) -> list[Packer]:
        refusing = [packer for packer in self._selective if not packer.takes(activation.storage)]
        return [packer for packer in self._packers if packer not in refusing]

    def _is_activation(self, tensor: Tensor) -> bool:
        # A subclass that only adds __torch_function__ is plain too, since torch's backward never calls that.
        faked = is_fake(tensor) and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_plain(tensor) or faked) or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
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


def is_a_chains(pack_hook: object) -> bool:
    """Whether the hook belongs to a PackChain, of this model or of another."""
    return isinstance(getattr(pack_hook, "__self__", None), PackChain)


class _Around(TorchFunctionMode):
    """A mode that passes every torch function to `run`."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._run(func, args, kwargs or {})


def _nodes_since(first: int, output: Any) -> set[Node]:
    def is_older(node: Node) -> bool:
        return sequence_number(node) < first

    results = output if isinstance(output, tuple | list) else [output]
    roots = [result.grad_fn for result in results if isinstance(result, Tensor) and result.grad_fn]
    return {node for root in roots for node in graph.upstream(root, stop=is_older) if not is_older(node)}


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


def _describe_uses(node: Node) -> None:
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
