"""The log of a CUDA device's allocations, from the caching allocator's own history.

That needs no profiler, so it works inside the user's. It also shares a history that the user is recording.
"""

from bisect import bisect_right, insort
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lowmem._torch.allocators import cuda_history_is_on, cuda_snapshot, record_cuda_history
from lowmem.measuring.allocation_log import Allocation, AllocationLog, Overhead
from lowmem.measuring.workspaces import held_by_cublas, in_whole_blocks

_LARGEST_SMALL_BLOCK = 2**20  # From a larger one, the allocator splits off no remainder of up to this size.
_UNEXPLAINED = -1  # The address of what the allocator counts beyond the blocks as they are read here.
_COUNTED = ("alloc", "free_requested")


class HistoryTooShort(Exception):
    """The history that the user is recording has kept too few events."""


class _Mark(NamedTuple):
    """A note, and the allocator's counters when it was made."""

    position: int  # How many blocks the process had allocated and freed.
    allocated: int
    note: Any


class CudaLog(AllocationLog):
    """The log of CUDA's caching allocator."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._marks: list[_Mark] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            if is_own := not cuda_history_is_on():
                record_cuda_history("all", context=None)
        try:
            before = cuda_snapshot()
            self.mark(None)
            yield
            self.mark(None)
            self._read(before, cuda_snapshot()["device_traces"][self.device.index])
        finally:
            if is_own:
                record_cuda_history(None)

    def mark(self, note: Any) -> None:
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        blocks = statistics["allocation"]["all"]
        position = blocks["allocated"] + blocks["freed"]
        self._marks.append(_Mark(position, statistics["allocated_bytes"]["all"]["current"], note))

    def _read(self, before: dict[str, Any], history: list[dict[str, Any]]) -> None:
        first, last = self._marks[0], self._marks[-1]
        changes = _BlockMap(before, self.device).changes(_latest(history, last.position - first.position))
        # cuBLAS's workspaces count the same whether they are older than the log or not.
        workspaces = held_by_cublas(self.device)
        made = {change.address: index for index, change in enumerate(changes) if change.size > 0}
        lasting = {made.get(address) for address in workspaces}
        self.events.append(Overhead(sum(workspaces.values())))
        total, unexplained, done, operation = first.allocated, 0, 0, 0
        for mark in self._marks[1:]:
            for index in range(done, mark.position - first.position):
                total += changes[index].size
                # What is freed before anything else is allocated or marked was a kernel's scratch memory.
                operation += changes[index].size > 0
                if index not in lasting:
                    self.events.append(changes[index]._replace(operation=operation))
            done, operation = mark.position - first.position, operation + 1
            if (excess := max(0, mark.allocated - total)) != unexplained:  # Its settings can round sizes up.
                self.events.append(Allocation(_UNEXPLAINED, unexplained := excess))
            if mark.note is not None:
                self.events.append(mark.note)


def _latest(history: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """The end of the history that holds its latest `count` allocations and frees."""
    counted = [-1, *(index for index, entry in enumerate(history) if entry["action"] in _COUNTED)]
    if len(counted) <= count:
        raise HistoryTooShort
    return history[counted[-count - 1] + 1 :]


class _BlockMap:
    """A map of blocks and segments, which gives the size granted where the history has the size asked."""

    def __init__(self, snapshot: dict[str, Any], device: torch.device) -> None:
        self._splits_all = snapshot["allocator_settings"]["expandable_segments"]
        self._sizes: dict[int, int] = {}
        self._edges: list[int] = []  # Where a block in use begins, or a segment ends.
        for segment in (each for each in snapshot["segments"] if each["device"] == device.index):
            insort(self._edges, segment["address"] + segment["total_size"])
            for block in (each for each in segment["blocks"] if each["state"] != "inactive"):
                insort(self._edges, block["address"])
                self._sizes[block["address"]] = block["size"]

    def changes(self, history: list[dict[str, Any]]) -> list[Allocation]:
        found = []
        for entry in history:
            action, address, size = entry["action"], entry.get("addr", 0), entry["size"]
            if action == "alloc":
                self._sizes[address] = self._granted(address, in_whole_blocks(size))
                insort(self._edges, address)
                found.append(Allocation(address, self._sizes[address]))
            elif action == "free_requested":
                found.append(Allocation(address, -self._sizes.pop(address, size)))
            elif action == "segment_alloc":
                insort(self._edges, address + size)
            elif action in ("free_completed", "segment_free"):
                edge = address + size * (action == "segment_free")
                if (index := bisect_right(self._edges, edge)) and self._edges[index - 1] == edge:
                    del self._edges[index - 1]
        return found

    def _granted(self, address: int, size: int) -> int:
        following = bisect_right(self._edges, address)
        if self._splits_all or size <= _LARGEST_SMALL_BLOCK or following == len(self._edges):
            return size
        room = self._edges[following] - address
        return room if size <= room <= size + _LARGEST_SMALL_BLOCK else size
