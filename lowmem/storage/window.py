"""The device memory that streamed tensors visit, and the host memory in which they live.

The window learns in which order their parts are read, and fetches those that come next on a side stream. It
drops first what it does not expect soon, so a recomputed block's weights stay for the block's backward. A
wrong guess only costs time. Device memory is allocated on the compute stream, as in the store.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward
from lowmem._torch.modes import has_values
from lowmem.base.devices import free_host_bytes, kind_of, synchronize
from lowmem.storage import files
from lowmem.storage.store import SideCopy, Store, drop_pages

PARTS = 4  # One part is in use, two are on their way, and one is a temporary such as a cast.
_HORIZON, _MOST_LEARNED = 48, 2**16
_STAGED_BYTES = 2**25
_HOST_RESERVE = 2**30

_Key = tuple[int, int, int]  # A memory's number, and the first and last element of a part of it.
_Read = tuple[_Key, bool]  # Backward reads in another order than forward, so it is learned apart.
_memories: "weakref.WeakValueDictionary[int, HostMemory]" = weakref.WeakValueDictionary()
_numbers = count()


class HostMemory:
    """The values of a streamed tensor and its views.

    Attributes:
        flat: They, as a CPU tensor.
        release: Takes a file's pages out of this process.
        is_weight: Whether it lasts, unlike a gradient, so that its place in a step is worth learning.
        written: The latest copy from the device, which may still be running.
        windows: Those that may hold some of it.
    """

    def __init__(
        self,
        flat: Tensor,
        release: Callable[[], None],
        *,
        pinned_for: torch.device | None = None,
        is_writable: bool = True,
    ) -> None:
        self.flat, self.release, self.pinned_for, self.is_writable = flat, release, pinned_for, is_writable
        self.number, self.item_bytes, self.length = next(_numbers), flat.element_size(), len(flat)
        self.has_values, self.is_weight = has_values(flat), False
        self.written: Any = None
        self.windows: weakref.WeakSet[Window] = weakref.WeakSet()
        _memories[self.number] = self

    def await_values(self) -> None:
        """Call it before the host reads."""
        if self.written is not None:
            self.written.synchronize()
            self.written = None

    def prepare_host_write(self) -> None:
        if self.pinned_for is not None and self.has_values:
            synchronize(self.pinned_for)  # A copy may still read these bytes, also for their last owner.
        for window in self.windows:
            window.forget(self, 0, self.length)


class _ReadOrder:
    """Learns which part follows each pair of parts, and how often the second of them is read before that."""

    def __init__(self) -> None:
        self._followers: dict[tuple[_Read | None, _Read | None], tuple[_Read, int]] = {}
        self._latest: tuple[_Read | None, _Read | None] = None, None
        self._times = 0

    def note(self, key: _Key) -> None:
        if (read := (key, in_backward())) == self._latest[1]:
            self._times += 1
            return
        if len(self._followers) > _MOST_LEARNED:
            self._followers.clear()
        self._followers[self._latest] = (
            read,
            max(self._times, self._followers.get(self._latest, (None, 0))[1]),
        )
        self._latest, self._times = (self._latest[1], read), 1

    def expected(self) -> Iterator[_Key]:
        latest = self._latest
        if latest[1] is not None and self._times < self._followers.get(latest, (None, math.inf))[1]:
            yield latest[1][0]
        for _ in range(_HORIZON):
            if (following := self._followers.get(latest)) is None:
                return
            latest = latest[1], following[0]
            yield following[0][0]


class Window:
    """At most `size` bytes of one device, for the parts of streamed tensors that are in use or expected.

    Attributes:
        largest: The bytes of the largest tensor that visits whole. Larger ones come by rows where they can.
        held: The bytes that are on the device now.
        used_for: The model, while its strategy is on. Weights then stay streamed when that is moved.
        observer: It is given the device memory of each fetch, and whether that is for a weight.
    """

    def __init__(self, device: torch.device, size: int, directory: files.Directory = None) -> None:
        self.device, self.size, self.largest, self._directory = device, size, size // PARTS, directory
        self.held = 0
        self.used_for: object = None
        self.observer: Callable[[Tensor, bool], None] | None = None
        self._visits: dict[_Key, tuple[SideCopy, int]] = {}  # The longest unused comes first.
        self._awaited: set[_Key] = set()
        self._leaving: tuple[SideCopy, int] | None = None
        self._order = _ReadOrder()
        self._staged: deque[tuple[Any, int]] = deque()
        self._stores: dict[bool, Store] = {}
        self.siblings = {device: self}
        self._expected_bytes = 0

    def on(self, device: torch.device) -> "Window":
        """One like it, for a model that has been moved."""
        if device not in self.siblings:
            other = self.siblings[device] = Window(device, self.size, self._directory)
            other.siblings, other.used_for = self.siblings, self.used_for
        return self.siblings[device]

    def close(self) -> None:
        """Give back the device memory, and the host memory that is free. The window stays usable."""
        self.used_for = None
        self._make_room(self.size + 1)
        while self._stores:
            self._stores.popitem()[1].arena.close()

    @property
    def pins(self) -> bool:
        return kind_of(self.device) == "cuda" and self._directory is None

    def expect(self, now: int, later: int, freed: int) -> None:
        """Raise unless there is room for these bytes, once the host has got `freed` bytes back."""
        self._expected_bytes, size = now or later, now + later
        short = size - max(0, free_host_bytes() + freed - _HOST_RESERVE) if self.pins else size
        if short > 0:
            self._store(pinned=False).arena.require_room(short)

    def allocate(self, length: int, dtype: torch.dtype, like: Tensor) -> HostMemory:
        """Pinned memory while the host has enough, and otherwise a file. It is fake if `like` is."""
        layout = torch.empty(length, dtype=dtype, device="meta")
        pins = self.pins
        if pins and has_values(like) and (slab := self._store(pins).arena.growth_for(layout.nbytes)):
            pins = slab + max(slab, _HOST_RESERVE) <= free_host_bytes()
        with torch.inference_mode(False):
            flat = self._store(pins).empty(layout, like)
        return HostMemory(flat, partial(drop_pages, flat), pinned_for=self.device if pins else None)

    def read(self, memory: HostMemory, start: int, end: int) -> Tensor:
        """These elements on the device. The caller must not write to them, and must call `look_ahead`."""
        self._awaited.discard(key := (memory.number, start, end))
        if memory.is_weight:
            self._order.note(key)
        if (visit := self._visits.pop(key, None)) is None:
            self._make_room(size := (end - start) * memory.item_bytes)
            visit = self._fetch(memory, start, end), size
            if size > self.size - self.largest:
                return visit[0].result()
            self.held += size
        self._visits[key] = visit
        return visit[0].result()

    def take(self, memory: HostMemory, start: int, end: int) -> Tensor:
        """The same, but the caller's own, which the window no longer counts."""
        if (key := (memory.number, 0, memory.length)) in self._visits and end - start < memory.length:
            return self.read(memory, 0, memory.length)[start:end].clone()
        values = self.read(memory, start, end)
        self._drop((key[0], start, end))
        return values

    def send(self, values: Tensor, memory: HostMemory, start: int) -> None:
        """Store flat values, which nothing may change afterwards."""
        end = start + len(values)
        for window in memory.windows:
            window.forget(memory, start, end)
        target = memory.flat[start:end]
        if memory.pinned_for != self.device:
            if memory.has_values:
                target.copy_(values)
                memory.release()
            return
        if memory.has_values:
            leaving = SideCopy(values, self._streams[1], partial(target.copy_, non_blocking=True))
        else:  # A dry run copies nothing, but holds the values for as long.
            leaving = SideCopy(values, None, lambda _: None)
        memory.written = leaving.done
        self._finish_sending()
        if values.nbytes <= self.largest:
            self._leaving, self.held = (leaving, values.nbytes), self.held + values.nbytes
            self._make_room(0, keeps_leaving=True)

    def prefetch(self, memory: HostMemory, start: int, end: int) -> None:
        """Announce a `read` that the order so far would not foretell."""
        key, size = (memory.number, start, end), (end - start) * memory.item_bytes
        if kind_of(self.device) == "cuda" and size <= self.largest and not self._has(key, memory):
            self._make_room(size, keeps_leaving=True)
            self._visits[key], self.held = (self._fetch(memory, start, end), size), self.held + size
            self._awaited.add(key)

    def look_ahead(self) -> None:
        """Fetch what followed the latest reads before, as far as it fits."""
        if kind_of(self.device) != "cuda":
            return
        wanted: dict[_Key, HostMemory | None] = dict.fromkeys(self._awaited)
        room = self.size - self.largest - sum(self._visits[key][1] for key in wanted)
        room -= self._leaving[1] if self._leaving else 0
        for key in self._order.expected():
            if key not in wanted and (memory := _memories.get(key[0])) is not None:
                if (room := room - (key[2] - key[1]) * memory.item_bytes) < 0:
                    break
                wanted[key] = memory
        for key, memory in wanted.items():
            if memory is not None and not self._has(key, memory):
                self._make_room(size := (key[2] - key[1]) * memory.item_bytes, wanted, keeps_leaving=True)
                self._visits[key], self.held = (self._fetch(memory, *key[1:]), size), self.held + size

    def forget(self, memory: HostMemory, start: int, end: int) -> None:
        """Drop the copies of elements that are about to change."""
        for key in [key for key in self._visits if key[0] == memory.number]:
            if key[1] < end and start < key[2]:
                self._drop(key)

    def _has(self, key: _Key, memory: HostMemory) -> bool:
        return key in self._visits or (memory.number, 0, memory.length) in self._visits

    def _make_room(self, size: int, wanted: Container[_Key] = (), *, keeps_leaving: bool = False) -> None:
        room = self.size - self.largest - size
        # What was announced goes last.
        for key in sorted(self._visits, key=self._awaited.__contains__) if self.held > room else ():
            if key not in wanted:
                self._drop(key)
            if self.held <= room:
                return
        if self.held > room and not keeps_leaving:
            self._finish_sending()

    def _drop(self, key: _Key) -> None:
        self._awaited.discard(key)
        self.held -= self._visits.pop(key, (None, 0))[1]

    def _finish_sending(self) -> None:
        if self._leaving is not None:
            self.held, self._leaving = self.held - self._leaving[1], None

    def _fetch(self, memory: HostMemory, start: int, end: int) -> SideCopy:
        memory.windows.add(self)
        target = torch.empty(end - start, dtype=memory.flat.dtype, device=self.device)
        if self.observer is not None:
            self.observer(target, memory.is_weight)
        if not memory.has_values:
            return SideCopy(target, None, lambda _: None)
        side = self._streams[0] if self.device.type == "cuda" else None
        return SideCopy(target, side, partial(self._copy_in, memory, start))

    def _copy_in(self, memory: HostMemory, start: int, target: Tensor) -> None:
        source = memory.flat[start : start + len(target)]
        if memory.pinned_for == self.device:
            if memory.written is not None:
                self._streams[0].wait_event(memory.written)
            target.copy_(source, non_blocking=True)
            return
        memory.await_values()
        step = _STAGED_BYTES // memory.item_bytes
        for into, part in zip(target.split(step), source.split(step), strict=True):
            self._stage(part, into) if self.device.type == "cuda" else into.copy_(part)
            memory.release()

    def _stage(self, source: Tensor, target: Tensor) -> None:
        """A file goes through pinned memory, or the copy would hold up the host until its turn comes."""
        while sum(size for _, size in self._staged) > self.size:
            self._staged.popleft()[0].synchronize()  # torch can then use that pinned block again.
        target.copy_(source.pin_memory(), non_blocking=True)
        self._staged.append((self._streams[0].record_event(), source.nbytes))

    @cached_property
    def _streams(self) -> tuple[Any, Any]:
        """One for each direction."""
        return torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)

    def _store(self, pinned: bool) -> Store:
        if pinned not in self._stores:
            folder = None if pinned else files.scratch_folder(self._directory)
            self._stores[pinned] = Store(self.device, folder, "OffloadWeights")
        self._stores[pinned].arena.expected_bytes = self._expected_bytes
        return self._stores[pinned]
