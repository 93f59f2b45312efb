"""Allocates the store's bytes from a few large slabs, which are pinned host memory or files.

torch rounds each pinned tensor up to a power of two and caches it for good, and each file stays open. So
lowmem takes whole slabs and divides them itself.
"""

import ctypes
import mmap
import threading
import weakref
from bisect import insort
from collections import deque
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lowmem._torch.allocators import release_pinned_cache
from lowmem.base.devices import free_host_bytes
from lowmem.base.sizes import format_size
from lowmem.errors import ConfigError, DiskError
from lowmem.storage import files

SMALLEST_SLAB, LARGEST_SLAB = 2**20, 2**30
ALIGNMENT = 512
_GROWTH = 8  # A new slab adds at least an eighth, so that there are few of them.
_FEWEST_FILES = 16  # Small tensors share a file of this fraction of the expected bytes.


class PinnedSlab:
    """A block of pinned host memory, which goes back to the system when nothing uses its `buffer`."""

    def __init__(self, size: int, device: torch.device) -> None:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self.size, self.buffer = size, (ctypes.c_ubyte * size).from_address(memory.data_ptr())
        weakref.finalize(self.buffer, _unpin, [memory], device).atexit = False
        self._bytes = torch.frombuffer(self.buffer, dtype=torch.uint8)

    def transfer(self, data: Tensor, start: int, write: bool) -> None:
        """Queue a copy of `data`, which is (bytes,), to or from the slab, on the current stream."""
        stored = self._bytes[start : start + len(data)]
        target, source = (stored, data) if write else (data, stored)
        target.copy_(source, non_blocking=True)


def _unpin(memory: list[Tensor], device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_initialized():  # It is not in a forked DataLoader worker.
        torch.cuda.synchronize(device)  # torch cannot tell that a copy still uses it.
        memory.clear()
        release_pinned_cache()


class FileSlab:
    """A scratch file. Copies read and write it, since a write to its mapping would first read each page."""

    def __init__(self, size: int, folder: Path) -> None:
        self.size, self._folder, self._file = size, folder, files.scratch_file(folder, size)
        self._lock = threading.Lock()  # Each GPU's backward has a thread of its own.
        weakref.finalize(self, self._file.close)

    @cached_property
    def buffer(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), self.size)

    def transfer(self, data: Tensor, start: int, write: bool) -> None:
        """Copy `data`, which is (bytes,), to or from the file."""
        on_host = data.cpu() if write or data.is_cpu else torch.empty_like(data, device="cpu")
        rest = memoryview((ctypes.c_char * len(data)).from_address(on_host.data_ptr())).cast("B")
        move = self._file.write if write else self._file.readinto  # type: ignore[attr-defined]
        try:
            with self._lock:
                self._file.seek(start)
                while rest:  # One call moves at most 2 GiB.
                    if not (moved := move(rest)):
                        raise OSError("the file ended early")
                    rest = rest[moved:]
        except OSError as error:
            raise DiskError(
                f"Cannot {'write' if write else 'read'} {format_size(len(data))} of offloaded tensors in "
                f"{self._folder}: {error}. Pass directory=... with a folder on a sound disk that has room."
            ) from error
        if not (write or data.is_cpu):
            data.copy_(on_host)


class Extent(NamedTuple):
    """A run of bytes in one slab. `number` is larger for a later slab, so that extents sort."""

    number: int
    start: int
    end: int
    slab: PinnedSlab | FileSlab


class Arena:
    """An allocator of extents in files in `folder`, or in pinned memory if that is None.

    Attributes:
        size: The bytes of all slabs so far.
        expected_bytes: What all contiguous allocations will add up to. It decides the size of their slabs.
    """

    def __init__(self, device: torch.device, folder: Path | None, strategy: str) -> None:
        self._device, self._folder, self._strategy = device, folder, strategy
        self._alignment = ALIGNMENT if folder is None else mmap.PAGESIZE
        self._free: list[Extent] = []
        self._returned: deque[Extent] = deque()  # Any thread may add to it, also in a garbage collection.
        self.size = self.expected_bytes = self._contiguous_bytes = 0

    def require_room(self, size: int) -> None:
        if self._folder is not None:
            files.require_room(self._folder, size)
        elif size > (free := free_host_bytes()):  # The system would kill a process that pinned too much.
            raise ConfigError(
                f"Offloading needs {format_size(size)} more of host memory, and this process may take only "
                f"{format_size(free)}. Pass directory=... to {self._strategy}, to use files."
            )

    def take(self, size: int) -> list[Extent]:
        """Allocate in as many extents as it takes, so that no gap is too small to be used."""
        self._gather_returned()
        missing, taken = size + -size % self._alignment, []
        while (short := missing - sum(gap.end - gap.start for gap in self._free)) > 0:
            wanted = max(short, self.size // _GROWTH, SMALLEST_SLAB)
            self._add_slab(min(_power_of_two_below(wanted), LARGEST_SLAB), short)
        while missing:
            taken.append(self._cut(0, missing))
            missing -= taken[-1].end - taken[-1].start
        return taken

    def take_contiguous(self, size: int) -> Extent:
        """Allocate in the first gap that is large enough."""
        self._gather_returned()
        size += -size % self._alignment
        index = next((index for index, gap in enumerate(self._free) if gap.end - gap.start >= size), None)
        if index is None:
            index = len(self._free)
            self._add_slab(self._slab_size_for(size), size)
        self._contiguous_bytes += size
        return self._cut(index, size)

    def growth_for(self, size: int) -> int:
        """The bytes of the slab that `take_contiguous` would add, or 0."""
        self._gather_returned()
        size += -size % self._alignment
        return 0 if any(gap.end - gap.start >= size for gap in self._free) else self._slab_size_for(size)

    def give_back(self, extents: list[Extent]) -> None:
        self._returned.extend(extents)

    def close(self) -> None:
        """Stop keeping free bytes for reuse, so that each slab goes with the last tensor in it."""
        self._free, self._returned = [], deque(maxlen=0)

    def _slab_size_for(self, size: int) -> int:
        if self._folder is not None:
            shared = max(self.expected_bytes // _FEWEST_FILES, SMALLEST_SLAB)
            return size if 4 * size > shared else shared + -shared % self._alignment
        to_come = min(self.expected_bytes - self._contiguous_bytes, max(LARGEST_SLAB, 8 * size))
        return _power_of_two_below(max(to_come, SMALLEST_SLAB, 2 * size - 1))

    def _add_slab(self, size: int, needed: int) -> None:
        slab: PinnedSlab | FileSlab
        if self._folder is None:
            self.require_room(max(size, needed))
            slab = PinnedSlab(size, self._device)
        else:
            try:
                slab = FileSlab(size, self._folder)
            except DiskError:  # A disk that is nearly full may still hold what is needed.
                slab = FileSlab(needed, self._folder)
        self._free.append(Extent(self.size, 0, slab.size, slab))
        self.size += slab.size

    def _cut(self, index: int, size: int) -> Extent:
        """Take at most `size` bytes from the front of a free extent."""
        gap = self._free.pop(index)
        if gap.start + size < gap.end:
            self._free.insert(index, gap._replace(start=gap.start + size))
        return gap._replace(end=min(gap.end, gap.start + size))

    def _gather_returned(self) -> None:
        if not self._returned:
            return
        while self._returned:
            insort(self._free, self._returned.popleft())
        joined = self._free[:1]
        for extent in self._free[1:]:
            if (joined[-1].number, joined[-1].end) == extent[:2]:
                joined[-1] = joined[-1]._replace(end=extent.end)
            else:
                joined.append(extent)
        self._free = joined


def transfer(tensor: Tensor, extents: list[Extent], write: bool) -> None:
    """Copy a flat, contiguous tensor to or from its extents."""
    rest = tensor.view(torch.uint8)
    for _, start, end, slab in extents:
        slab.transfer(rest[: end - start], start, write)
        rest = rest[end - start :]


def _power_of_two_below(size: int) -> int:
    return 1 << (size.bit_length() - 1)
