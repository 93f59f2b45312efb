"""One checkpoint: a series of calls whose saved tensors are dropped, and made again in backward.

torch.utils.checkpoint takes a single function. A frame instead grows call by call as the model's own
forward runs, so it can span siblings without that forward being rewritten. Each tensor passed to a
call is either an unchanged output of an earlier call, or is kept. That holds whatever the code
between the calls does, so the choice of calls affects only memory, never the result.
"""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lowmem._torch.compiling import never_compiled
from lowmem._torch.saved_tensors import peekable
from lowmem._torch.tensors import is_weight, version
from lowmem.base.nested import tensors_in
from lowmem.strategies.checkpoint.kept import Kept
from lowmem.strategies.checkpoint.record import Produced, Record
from lowmem.strategies.checkpoint.savings import Savings
from lowmem.strategies.checkpoint.slots import Dropped, Held, differs


class _Enough(Exception):
    """Ends a replay once the last tensor that is needed has been made."""


class Frame:
    """Args:
    enclosure: Gives the context that each call runs in, the first time and again.
    savings: Counts bytes, while the first forward is being judged.
    on_verified: If given, the replay is compared with samples of the first run, and then this is called.
    """

    def __init__(
        self,
        enclosure: Callable[[], AbstractContextManager[Any]],
        savings: Savings | None,
        on_verified: Callable[[], None] | None,
    ) -> None:
        self._enclosure, self._savings, self._on_verified = enclosure, savings, on_verified
        self._records: list[Record] = []
        self._slots: list[weakref.ref[Dropped] | None] = []
        self._sources: dict[int, tuple[weakref.ref[Tensor], int, Kept | Produced]] = {}
        self._kept: list[Kept] = []
        self._unchanging: list[Kept] = []
        self._latest: deque[tuple[weakref.ref[Tensor], int, weakref.ref[Dropped]]] = deque(maxlen=4)
        self.previous: Frame | None = None
        self.model_inputs: set[int] = set()

    def run(self, module: nn.Module | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        record = Record(module, function, (args, kwargs), self._source_of)
        self.previous = None
        self._records.append(record)
        with saved_tensors_hooks(self._pack, _unpack), self._enclosure(), record.first_run():
            output = function(*args, **kwargs)
        record.saves_so_far = len(self._slots)
        for position, tensor in enumerate(tensors_in(output)):
            record.outputs.append(Produced(len(self._records) - 1, position))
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
                slot.twin = kept

    def _pack(self, tensor: Tensor) -> Held | Dropped:
        if is_weight(tensor):
            self._slots.append(None)
            return Held(tensor)
        slot = Dropped(tensor, self._replay, sampled=self._on_verified is not None)
        self._slots.append(weakref.ref(slot))
        self._latest.append((weakref.ref(tensor), version(tensor), weakref.ref(slot)))
        if isinstance(source := self._known(tensor), Kept):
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
                with self._enclosure():
                    output = record.replay(values, saved_tensors_hooks(refill.pack, Held.unpack))
            except _Enough:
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
        if slot := self.missing.pop(self.saves, None):
            slot.fill(tensor, self.block)
        self.saves += 1
        # An operation saves before it runs, and may save a buffer that it has yet to fill (RReLU's noise).
        ready = tensor.requires_grad or is_weight(tensor)
        if not self.missing and ready and self._previous_was_ready:
            raise _Enough
        self._previous_was_ready = ready
        return Held(tensor)


@peekable
@never_compiled  # A compiled training step would compile the replay, which then saves other tensors.
def _unpack(slot: Held | Dropped) -> Tensor:
    return slot.unpack()
