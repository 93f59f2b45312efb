"""Keeps a GPU's activations in pinned host memory, and copies them on a side stream while it computes.

Device memory is only ever allocated on the compute stream, which may use it again as soon as it is
freed. So a copy starts after the compute stream's work so far, and the compute stream waits for the
copy before that memory is read or freed. `record_stream` would instead let memory pile up for as long
as the host runs ahead of the device. All copies share one stream, so host memory is written before it is
read, and read before it is used again.
"""

import weakref
from bisect import bisect_left, insort
from collections.abc import Iterable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import has_values
from lowmem.base.tensors import size_in_bytes
from lowmem.storage.pinned import Arena


class _Copy:
    """A copy that may still be running, and the device's end of it."""

    def __init__(self, on_device: Tensor, pairs: list[tuple[Tensor, Tensor]], side: Any) -> None:
        """Each pair is a target and its source."""
        streams = torch.get_device_module(on_device.device)
        self._done = None
        self._compute, self._on_device = streams.current_stream(on_device.device), on_device
        side.wait_stream(self._compute)
        with streams.stream(side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._done = side.record_event()

    def result(self) -> Tensor:
        """Work that is queued after this sees the finished copy. The host does not wait."""
        device = self._on_device.device
        reader = torch.get_device_module(device).current_stream(device)
        reader.wait_event(self._done)
        if reader != self._compute:
            self._on_device.record_stream(reader)
        return self._on_device

    def __del__(self) -> None:
        if self._done is not None:
            self._compute.wait_event(self._done)


class InHost:
    def __init__(self, tensor: Tensor, store: "HostStore", place: tuple[int, int]) -> None:
        self._store, self.place, self.size = store, place, size_in_bytes(tensor)
        self._length, self._dtype = len(tensor), tensor.dtype
        # A dry run copies nothing, but its blocks stay on the device for as long as real ones do.
        self._extents = store.arena.take(self.size if has_values(tensor) else 0)
        weakref.finalize(self, store.arena.give_back, self._extents)
        tensor = tensor.contiguous()
        self.copy: _Copy | None = _Copy(tensor, store.arena.pairs(self._extents, tensor), store.side)
        self.was_read = False

    def fetch(self) -> _Copy:
        if self.copy is None:
            tensor = torch.empty(self._length, dtype=self._dtype, device=self._store.device)
            pairs = [
                (on_device, on_host) for on_host, on_device in self._store.arena.pairs(self._extents, tensor)
            ]
            self.copy = _Copy(tensor, pairs, self._store.side)
        return self.copy

    def __call__(self) -> Tensor:
        tensor = self.fetch().result()
        self.copy, self.was_read = None, True
        self._store.fetch_ahead_of(self)
        return tensor


class HostStore:
    """The blocks in transit stay on the device: as few as add up to the largest block's size."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.side = torch.get_device_module(device).Stream(device)
        self.arena = Arena(device, "OffloadActivations")
        self._blocks: weakref.WeakValueDictionary[tuple[int, int], InHost] = weakref.WeakValueDictionary()
        self._places: list[tuple[int, int]] = []
        self._in_transit: list[tuple[int, int]] = []
        self._largest = 0
        self._puts = count()

    def put(self, tensor: Tensor, order: int) -> InHost:
        """Backward is expected to ask for the highest `order` first, and among equals for the first put."""
        if len(self._places) > 2 * len(self._blocks):
            self._places = sorted(self._blocks)
        if not self._blocks:
            self._largest = 0
        block = InHost(tensor, self, (order, -next(self._puts)))
        self._blocks[block.place], self._largest = block, max(self._largest, block.size)
        insort(self._places, block.place)
        self._set_in_transit([block.place, *self._in_transit])
        return block

    def fetch_ahead_of(self, block: InHost) -> None:
        earlier = range(bisect_left(self._places, block.place) - 1, -1, -1)
        for each in self._set_in_transit(self._places[index] for index in earlier):
            each.fetch()

    def _set_in_transit(self, candidates: Iterable[tuple[int, int]]) -> list[InHost]:
        chosen: dict[tuple[int, int], InHost] = {}
        room = self._largest
        for place in candidates:
            if (block := self._blocks.get(place)) is not None and not block.was_read:
                chosen[place], room = block, room - block.size
            if room <= 0:
                break
        for place in self._in_transit:
            if place not in chosen and (block := self._blocks.get(place)) is not None:
                block.copy = None
        self._in_transit = list(chosen)
        return list(chosen.values())
