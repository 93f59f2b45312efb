"""The one store for tensors that leave the device. It keeps them in pinned host memory or in files.

Copies to and from pinned memory run on a side stream. Device memory is only ever allocated on the compute
stream, which may use it again as soon as it is freed. So a copy starts after the compute stream's work so
far, and the compute stream waits for the copy before that memory is read or freed. `record_stream` would
instead let memory pile up for as long as the host runs ahead of the device. All copies of what is `put`
share one stream, so host memory is written before it is read, and read before it is used again.
"""

import mmap
import weakref
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lowmem._torch.modes import fake_mode_of, has_values, without_dispatch_modes
from lowmem._torch.tensors import local
from lowmem.base.devices import kind_of
from lowmem.base.tensors import size_in_bytes
from lowmem.storage.arena import Arena, FileSlab, transfer
from lowmem.storage.files import Directory, scratch_folder

_Rank = tuple[int, int]  # The tensor of the highest rank is expected to be read first.
_extents = WeakTensorKeyDictionary()  # Where each tensor from `Store.empty` lies. It outlives its store.
_counters: list["OffloadedBytes"] = []


def open_store(device: torch.device, directory: Directory, strategy: str) -> "Store":
    """A CUDA device gets pinned memory, unless a directory is given. Any other device gets files."""
    is_pinned = kind_of(device) == "cuda" and directory is None
    return Store(device, None if is_pinned else scratch_folder(directory), strategy)


class Store:
    """A place for one device's tensors, in files in `folder`, or in pinned memory if that is None.

    `empty` makes a tensor that stays in the store, as optimizer state does. `put` takes a tensor in until it
    is read, as for an activation. From pinned memory, each read prefetches the next tensors. Those in
    transit stay on the device, and are as few as add up to the size of the largest.
    """

    def __init__(self, device: torch.device, folder: Path | None = None, strategy: str = "") -> None:
        self.device, self.is_pinned = device, folder is None
        self.arena = Arena(device, folder, strategy)
        self._stored: weakref.WeakValueDictionary[_Rank, StoredTensor] = weakref.WeakValueDictionary()
        self._ranks: list[_Rank] = []
        self._in_transit: list[_Rank] = []
        self._largest = 0
        self._puts = count()

    @cached_property
    def side(self) -> Any:
        """The stream for copies. Files have none, since the host itself copies to them."""
        return self._new_stream()

    @cached_property
    def second_side(self) -> Any:
        """A stream for copies that go against those on `side`. A card moves both ways at once."""
        return self._new_stream()

    def _new_stream(self) -> Any:
        """A GPU that a dry run only assumes has none."""
        return torch.cuda.Stream(self.device) if self.is_pinned and self.device.type == "cuda" else None

    def empty(self, layout: Tensor, like: Tensor) -> Tensor:
        """A CPU tensor with the shape, strides and dtype of the meta tensor `layout`. Fake if `like` is."""
        if (fake_mode := fake_mode_of(like)) is not None:
            with without_dispatch_modes(), fake_mode:
                extent, flat = None, torch.empty(layout.numel(), dtype=layout.dtype)
        else:
            extent = self.arena.take_contiguous(layout.nbytes)
            memory = memoryview(extent.slab.buffer)[extent.start : extent.end]
            weakref.finalize(memory, self.arena.give_back, [extent])  # It outlives every view of the tensor.
            flat = torch.frombuffer(memory, dtype=layout.dtype, count=layout.numel())
        tensor = flat.as_strided(layout.shape, layout.stride())
        _extents[tensor] = extent
        _count(tensor, layout.nbytes)
        return tensor

    def put(self, tensor: Tensor, order: int) -> "StoredTensor":
        """Store a flat tensor. The highest `order` is expected back first, and among equals the first put."""
        stored = StoredTensor(tensor, self, (order, -next(self._puts)))
        _count(stored, stored.size)
        if not self.is_pinned:
            stored.copy = None
            return stored
        if len(self._ranks) > 2 * len(self._stored):
            self._ranks = sorted(self._stored)
        self._largest = max(self._largest if self._stored else 0, stored.size)
        self._stored[stored.rank] = stored
        insort(self._ranks, stored.rank)
        self._set_in_transit([stored.rank, *self._in_transit])
        return stored

    def prefetch_after(self, rank: _Rank) -> None:
        lower = range(bisect_left(self._ranks, rank) - 1, -1, -1)
        for stored in self._set_in_transit(self._ranks[index] for index in lower):
            stored.fetch()

    def _set_in_transit(self, candidates: Iterable[_Rank]) -> list["StoredTensor"]:
        chosen: dict[_Rank, StoredTensor] = {}
        room = self._largest
        for rank in candidates:
            if (stored := self._stored.get(rank)) is not None and not stored.was_read:
                chosen[rank], room = stored, room - stored.size
            if room <= 0:
                break
        for rank in self._in_transit:
            if rank not in chosen and (stored := self._stored.get(rank)) is not None:
                stored.copy = None
        self._in_transit = list(chosen)
        return list(chosen.values())


class StoredTensor:
    """A flat tensor in a store. Calling it gives the tensor back on its device."""

    def __init__(self, tensor: Tensor, store: Store, rank: _Rank) -> None:
        self._store, self.rank, self.size = store, rank, size_in_bytes(tensor)
        self._length, self._dtype = len(tensor), tensor.dtype
        # A dry run copies nothing, but its tensors stay on the device for as long as real ones do.
        self._extents = store.arena.take(self.size if has_values(tensor) else 0)
        weakref.finalize(self, store.arena.give_back, self._extents)
        write = partial(transfer, extents=self._extents, write=True)
        self.copy: SideCopy | None = SideCopy(tensor.contiguous(), store.side, write)
        self.was_read = False

    def fetch(self) -> "SideCopy":
        if self.copy is None:
            tensor = torch.empty(self._length, dtype=self._dtype, device=self._store.device)
            self.copy = SideCopy(
                tensor, self._store.side, partial(transfer, extents=self._extents, write=False)
            )
        return self.copy

    def __call__(self) -> Tensor:
        tensor = self.fetch().result()
        self.copy, self.was_read = None, True
        self._store.prefetch_after(self.rank)
        return tensor


class SideCopy:
    """A copy to or from a store that may still be running, and the tensor at the device's end of it."""

    def __init__(self, on_device: Tensor, side: Any, copy: Callable[[Tensor], object]) -> None:
        self._on_device, self.done = on_device, None
        if side is None:
            copy(on_device)
            return
        self._streams = torch.get_device_module(on_device.device)
        self._compute = self._streams.current_stream(on_device.device)
        side.wait_stream(self._compute)
        with self._streams.stream(side):
            copy(on_device)
        self.done = side.record_event()

    def result(self) -> Tensor:
        """Work that is queued after this sees the finished copy. The host does not wait."""
        if self.done is not None:
            reader = self._streams.current_stream(self._on_device.device)
            reader.wait_event(self.done)
            if reader != self._compute:
                self._on_device.record_stream(reader)
        return self._on_device

    def __del__(self) -> None:
        if self.done is not None:
            self._compute.wait_event(self.done)


def is_offloaded(value: object) -> bool:
    """Whether `Store.empty` made this tensor, or this process's part of it."""
    return isinstance(value, Tensor) and local(value) in _extents


def drop_pages(tensor: Tensor) -> None:
    """If the tensor lies in a file, take its pages out of this process. The file keeps their values."""
    extent = _extents.get(local(tensor))
    if extent is not None and isinstance(extent.slab, FileSlab) and hasattr(mmap, "MADV_DONTNEED"):
        extent.slab.buffer.madvise(mmap.MADV_DONTNEED, extent.start, extent.end - extent.start)


@dataclass(eq=False)
class OffloadedBytes:
    """A count of the bytes in all stores, which no allocator's meter sees."""

    held: int = 0
    peak: int = 0

    def change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


@contextmanager
def counting_offloaded() -> Iterator[OffloadedBytes]:
    _counters.append(counter := OffloadedBytes())
    try:
        yield counter
    finally:
        _counters.remove(counter)


def _count(owner: object, size: int) -> None:
    for counter in _counters:
        counter.change(size)
        weakref.finalize(owner, counter.change, -size)
