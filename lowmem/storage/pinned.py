"""Pinned host memory that stays near what is stored in it, and goes back to the system afterwards.

torch rounds each pinned tensor up to a power of two, and caches it for good. So lowmem takes whole slabs of
such sizes and divides them itself.
"""

import ctypes
import weakref
from bisect import insort
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch.allocators import release_pinned_cache
from lowmem.base.devices import free_host_bytes
from lowmem.base.sizes import format_size
from lowmem.errors import ConfigError

SMALLEST_SLAB, LARGEST_SLAB = 2**20, 2**30
ALIGNMENT = 512
_GROWTH = 8  # An arena's new slab adds at least this fraction, so that it has few of them.


def require_host_room(size: int, strategy: str) -> None:
    """Pinned memory cannot be swapped out, so the system would kill a process that took too much."""
    if size > (free := free_host_bytes()):
        raise ConfigError(
            f"Offloading needs {format_size(size)} more of host memory, and this process may take only "
            f"{format_size(free)}. Pass directory=... to {strategy}, to use files."
        )


def power_of_two_below(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def new_slab(size: int, device: torch.device) -> Any:
    """A buffer for `torch.frombuffer`. It is released when the last tensor made from it has gone."""
    memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    slab = (ctypes.c_ubyte * size).from_address(memory.data_ptr())
    weakref.finalize(slab, _release, [memory], device).atexit = False
    return slab


def _release(memory: list[Tensor], device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_initialized():  # It is not in a forked DataLoader worker.
        torch.cuda.synchronize(device)  # torch cannot tell that a copy still uses it.
        memory.clear()
        release_pinned_cache()


class Extent(NamedTuple):
    slab: int
    start: int
    end: int


class Arena:
    """Hands out bytes in as many extents as it takes, so that no gap is too small to be used."""

    def __init__(self, device: torch.device, strategy: str) -> None:
        self._device, self._strategy = device, strategy
        self._slabs: list[Tensor] = []
        self._free: list[Extent] = []
        self._returned: deque[Extent] = deque()  # Any thread may add to it, also in a garbage collection.

    def take(self, size: int) -> list[Extent]:
        self._gather_returned()
        missing = size + -size % ALIGNMENT
        self._grow(missing - sum(each.end - each.start for each in self._free))
        taken = []
        while missing:
            slab, start, end = self._free.pop(0)
            taken.append(Extent(slab, start, min(end, start + missing)))
            if taken[-1].end < end:
                self._free.insert(0, Extent(slab, taken[-1].end, end))
            missing -= taken[-1].end - start
        return taken

    def give_back(self, extents: list[Extent]) -> None:
        self._returned.extend(extents)

    def pairs(self, extents: list[Extent], tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each extent's bytes, and those of the flat `tensor` that belong there."""
        rest, found = tensor.view(torch.uint8), []
        for slab, start, end in extents:
            part, rest = rest[: end - start], rest[end - start :]
            found.append((self._slabs[slab][start : start + len(part)], part))
        return found

    def _grow(self, missing: int) -> None:
        while missing > 0:
            wanted = max(missing, sum(map(len, self._slabs)) // _GROWTH, SMALLEST_SLAB)
            size = min(power_of_two_below(wanted), LARGEST_SLAB)
            require_host_room(max(size, missing), self._strategy)
            self._slabs.append(torch.frombuffer(new_slab(size, self._device), dtype=torch.uint8))
            self._free.append(Extent(len(self._slabs) - 1, 0, size))
            missing -= size

    def _gather_returned(self) -> None:
        if not self._returned:
            return
        while self._returned:
            insort(self._free, self._returned.popleft())
        joined = self._free[:1]
        for extent in self._free[1:]:
            if (joined[-1].slab, joined[-1].end) == extent[:2]:
                joined[-1] = joined[-1]._replace(end=extent.end)
            else:
                joined.append(extent)
        self._free = joined
