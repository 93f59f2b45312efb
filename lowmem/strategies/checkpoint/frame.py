"""One checkpoint: a series of calls whose saved tensors are dropped, and made again in backward.

torch.utils.checkpoint takes a single function. A frame instead grows call by call as the model's own
forward runs, so it can span siblings without that forward being rewritten. Each tensor passed to a
call is either an unchanged output of an earlier call, or is kept. That holds whatever the code
between the calls does, so the choice of calls affects only memory, never the result.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lowmem._torch.compiling import never_compiled
from lowmem._torch.saved_tensors import peekable
from lowmem._torch.tensors import is_weight, version
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.model.replay.attributes import KnownAttributes
from lowmem.strategies.checkpoint.kept_results import Keep
from lowmem.strategies.checkpoint.record import Produced, Record
from lowmem.strategies.checkpoint.scope import Scope, entered
from lowmem.strategies.checkpoint.slots import Dropped, Held, Kept, differs
from lowmem.strategies.savings_check import SavingsCheck


class _ReplayDone(Exception):
    """Ends a replay once the last tensor that is needed has been made."""


class Frame:
    """The calls of one checkpoint, with the inputs that they keep and the tensors that they drop.

    Args:
        savings: Counts the bytes that are freed, in the first forward only.
        on_verified: If given, the replay is compared with samples of the first run, and then this is called.
        keep: The kinds of result that are kept too.
    """

    def __init__(
        self,
        savings: "Savings | None",
        on_verified: Callable[[], None] | None,
        known: KnownAttributes,
        keep: Keep | None,
    ) -> None:
        self._savings, self._on_verified, self._keep = savings, on_verified, keep
        self._known_attributes = known
        self._records: list[Record] = []
        self._slots: list[weakref.ref[Dropped] | None] = []
        self._sources: dict[int, tuple[weakref.ref[Tensor], int, Kept | Produced]] = {}
        self._kept: list[Kept] = []
        self._unchanging: list[Kept] = []
        self._latest: deque[tuple[weakref.ref[Tensor], int, weakref.ref[Dropped]]] = deque(maxlen=4)
        self.previous: Frame | None = None
        self.model_inputs: set[int] = set()

    def run(self, module: nn.Module | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        record = Record(module, function, (args, kwargs), self._source_of, self._known_attributes, self._keep)
        self.previous = None
        self._records.append(record)
        with (
            saved_tensors_hooks(self._pack, _unpack),
            entered(Scope(in_frame=True)),
            record.first_run(self._slots.__len__),
        ):
            output = function(*args, **kwargs)
        if self._savings is not None and record.results is not None:
            self._savings.keep_results(record.results.tensors())
        record.saves_so_far = len(self._slots)
        for tensor in tensors_in(output):
            record.outputs.append(Produced())
            self._sources[id(tensor)] = weakref.ref(tensor), version(tensor), record.outputs[-1]
        return output

    def produced(self, tensor: Tensor) -> bool:
        return isinstance(self._known(tensor), Produced)

    def complete(self) -> None:
        """No more calls will join. Free the spare copies of inputs that nothing else should change."""
        for kept in self._unchanging:
            kept.settle()
        self._sources.clear()

    def settle(self) -> None:
        for kept in self._kept:
            kept.settle()

    def _known(self, tensor: Tensor) -> Kept | Produced | None:
        reference, seen_at, source = self._sources.get(id(tensor), (None, None, None))
        return source if reference and reference() is tensor and seen_at == version(tensor) else None

    def _source_of(self, tensor: Tensor) -> Kept | Produced:
        source = self._known(tensor)
        if isinstance(source, Produced):
            source.last_use = len(self._records)
        elif source is None:
            source = Kept(tensor)
            self._kept.append(source)
            self._sources[id(tensor)] = weakref.ref(tensor), version(tensor), source
            if id(tensor) in self.model_inputs:
                self._unchanging.append(source)
            if self.previous is not None and source.held_directly:
                self.previous.share(tensor, source)
            if self._savings is not None:
                self._savings.keep(tensor)
        return source

    def share(self, tensor: Tensor, kept: Kept) -> None:
        """Spare this frame from recomputing its own output, since the next frame keeps it."""
        for reference, seen_at, slot_reference in self._latest:
            if reference() is tensor and seen_at == version(tensor) and (slot := slot_reference()):
                slot.kept_by_next = kept

    def _pack(self, tensor: Tensor) -> Held | Dropped:
        if is_weight(tensor):
            self._slots.append(None)
            return Held(tensor)
        slot = Dropped(tensor, self._replay, sampled=self._on_verified is not None)
        self._slots.append(reference := weakref.ref(slot))
        self._latest.append((weakref.ref(tensor), version(tensor), reference))
        if id(tensor) in self._sources and isinstance(source := self._known(tensor), Kept):
            self._unchanging.append(source)  # Plain autograd would refuse a later change too.
        if self._savings is not None:
            self._savings.drop(tensor)
        return slot

    def _replay(self) -> None:
        slots = [reference and reference() for reference in self._slots]
        refill = _Refill({index: slot for index, slot in enumerate(slots) if slot and slot.is_missing})
        values: dict[Any, Tensor] = {}
        for index, record in enumerate(self._records):
            refill.block = record.name
            try:
                with entered(Scope(in_frame=True)):
                    output = record.replay(
                        values, saved_tensors_hooks(refill.pack, Held.unpack), lambda: refill.saves
                    )
            except _ReplayDone:
                break
            if refill.saves != record.saves_so_far:
                raise differs(record.name, "another number of saved tensors than the first run")
            if not refill.missing:
                break
            values.update(zip(record.outputs, tensors_in(output), strict=False))
            del output
            for source in [s for s in values if isinstance(s, Produced) and s.last_use <= index]:
                del values[source]
        if self._on_verified is not None:
            self._on_verified()


class _Refill:
    """Puts the tensors that a replay saves into the slots that wait for them."""

    def __init__(self, missing: dict[int, Dropped]) -> None:
        self.missing = missing
        self.block = ""
        self.saves = 0
        self._previous_was_ready = True

    def pack(self, tensor: Tensor) -> Held:
        slot = self.missing.pop(self.saves, None)
        held = Held(tensor) if slot is None else slot.fill(tensor, self.block)
        self.saves += 1
        # An operation saves before it runs, and may save a buffer that it has yet to fill (RReLU's noise).
        ready = tensor.requires_grad or is_weight(tensor)
        if not self.missing and ready and self._previous_was_ready:
            raise _ReplayDone
        self._previous_was_ready = ready
        return held


@peekable
@never_compiled  # A compiled training step would compile the replay, which then saves other tensors.
def _unpack(slot: Held | Dropped) -> Tensor:
    return slot.unpack()


class Savings:
    """Counts what checkpoints and tiles freed in one forward, to warn where that is next to nothing."""

    def __init__(self) -> None:
        self.frames: list[list[nn.Module]] = []
        self.tiled_bytes = 0  # What tiled calls, which need no frame, did not keep.
        self._dropped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._kept: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._dropped_bytes = 0

    def drop(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage not in self._dropped:
            self._dropped.add(storage)
            self._dropped_bytes += storage.nbytes()

    def keep(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and tensor.grad_fn is not None:
            self._kept.add(storage)

    def keep_results(self, tensors: Iterable[Tensor]) -> None:
        self._kept.update(each.untyped_storage() for each in tensors)

    def complaint(self, model: nn.Module, check: SavingsCheck) -> str | None:
        """Why nothing was saved and what to do, or None. It is called at the end of the forward."""
        if not (self.frames or self.tiled_bytes):
            return (
                "no part of the model was checkpointed in this forward. Name blocks of several layers "
                "that do run, with CheckpointBlocks(...), or remove the strategy."
            )
        inside = {weight for frame in self.frames[:1] for module in frame for weight in module.parameters()}
        if len(self.frames) == 1 and not self.tiled_bytes and inside.issuperset(model.parameters()):
            return (
                "its one checkpoint spans the whole model, so backward recomputes everything at once. "
                "Name smaller blocks, or use CheckpointSequential()."
            )
        freed = self._dropped_bytes - sum(storage.nbytes() for storage in {*self._dropped, *self._kept})
        freed += self.tiled_bytes
        if freed <= 0:
            return (
                "the checkpointed blocks keep as much for their inputs as they drop, as happens around a "
                "single operation, and around blocks that checkpoint themselves. Checkpoint runs of several "
                "layers, such as 'first..last', or turn off the model's own gradient_checkpointing."
            )
        return check.weights_dominate(freed)
