"""Homes for optimizer state away from the device: pinned host memory, or memory-mapped files."""

import mmap
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import without_dispatch_modes
from lowmem.storage.files import mapped_file, require_room
from lowmem.storage.offloaded import note_offloaded
from lowmem.storage.optimizer_state import home_of, mark_offloaded
from lowmem.storage.pinned import (
    ALIGNMENT,
    LARGEST_SLAB,
    SMALLEST_SLAB,
    new_slab,
    power_of_two_below,
    require_host_room,
)

_FEWEST_FILES = 32  # Each file stays open, so small tensors share one. Only the last is part empty.
_SMALLEST_SHARED = 2**19


class Store(ABC):
    def __init__(self) -> None:
        self.expected_bytes = 0

    def empty(self, layout: Tensor, weight: Tensor) -> Tensor:
        """With the shape, strides and dtype of the meta tensor `layout`."""
        home: object = self
        if (dry_run := getattr(weight, "fake_mode", None)) is not None:
            with without_dispatch_modes(), dry_run:
                flat = torch.empty(layout.numel(), dtype=layout.dtype)
        else:
            flat, home = self._allocate(layout)
        tensor = flat.as_strided(layout.shape, layout.stride())
        mark_offloaded(tensor, home)
        note_offloaded(tensor, layout.nbytes)
        return tensor

    @abstractmethod
    def require_room(self, size: int) -> None: ...

    @abstractmethod
    def _allocate(self, layout: Tensor) -> tuple[Tensor, object]: ...


class PinnedStore(Store):
    """Each tensor goes into the first slab that has room for it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._stored = device, 0
        self._slabs: list[tuple[weakref.ref[Any], int]] = []  # Each with how much of it is used.

    def require_room(self, size: int) -> None:
        require_host_room(size, "OffloadOptimizer")

    def _allocate(self, layout: Tensor) -> tuple[Tensor, object]:
        size = layout.nbytes + -layout.nbytes % ALIGNMENT
        slabs = [(slab, used) for reference, used in self._slabs if (slab := reference()) is not None]
        index = next(
            (index for index, (slab, used) in enumerate(slabs) if used + size <= len(slab)), len(slabs)
        )
        if index == len(slabs):
            to_come = min(max(self.expected_bytes - self._stored, SMALLEST_SLAB), max(LARGEST_SLAB, 8 * size))
            slab_size = max(power_of_two_below(to_come), power_of_two_below(2 * size - 1))
            self.require_room(slab_size)
            slabs.append((new_slab(slab_size, self._device), 0))
        slab, start = slabs[index]
        slabs[index], self._stored = (slab, start + size), self._stored + size
        self._slabs = [(weakref.ref(each), used) for each, used in slabs]
        return torch.frombuffer(slab, dtype=layout.dtype, count=layout.numel(), offset=start), "pinned"


class FileStore(Store):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._mapping: mmap.mmap | None = None
        self._used = 0

    def require_room(self, size: int) -> None:
        require_room(self._folder, size)

    def _allocate(self, layout: Tensor) -> tuple[Tensor, object]:
        size, shared_size = layout.nbytes, max(self.expected_bytes // _FEWEST_FILES, _SMALLEST_SHARED)
        if 4 * size > shared_size:
            mapping, start = mapped_file(self._folder, size), 0
        else:
            if self._mapping is None or self._used + size > len(self._mapping):
                self._mapping, self._used = mapped_file(self._folder, shared_size), 0
            mapping, start = self._mapping, self._used
            self._used += size + -size % 64
        return torch.frombuffer(mapping, dtype=layout.dtype, count=layout.numel(), offset=start), mapping


def release(tensor: Tensor) -> None:
    """Take a mapped file's pages out of this process. They are still in the file, or on their way to it."""
    if isinstance(mapping := home_of(tensor), mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
