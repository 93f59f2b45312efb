"""Homes for optimizer state away from the device: pinned host memory, or memory-mapped files."""

import mmap
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lowmem.core.errors import ConfigError
from lowmem.core.optimizer_state import home_of, mark_offloaded
from lowmem.core.sizes import format_size
from lowmem.measuring.offloaded import note_offloaded
from lowmem.strategies.scratch import require_room, scratch_file

_FEWEST_FILES = 32  # Each file stays open, so small tensors share one. Only the last is part empty.
_SMALLEST_SHARED = 2**19


class Store(ABC):
    def __init__(self) -> None:
        self.expected_bytes = 0

    def empty(self, layout: Tensor, weight: Tensor) -> Tensor:
        """With the shape, strides and dtype of the meta tensor `layout`."""
        home: object = self
        if (dry_run := getattr(weight, "fake_mode", None)) is not None:
            with _disable_current_modes(), dry_run:
                flat = torch.empty(layout.numel(), dtype=layout.dtype)
        else:
            flat, home = self._allocate(layout)
        tensor = flat.as_strided(layout.shape, layout.stride())
        mark_offloaded(tensor, home)
        note_offloaded(tensor, layout.nbytes)
        return tensor

    def footprint(self, size: int) -> int:
        return size

    @abstractmethod
    def require_room(self, size: int) -> None: ...

    @abstractmethod
    def _allocate(self, layout: Tensor) -> tuple[Tensor, object]: ...


class PinnedStore(Store):
    def footprint(self, size: int) -> int:
        return 1 << (size - 1).bit_length()  # As torch's allocator of pinned memory rounds it.

    def require_room(self, size: int) -> None:
        import psutil

        if size > (free := psutil.virtual_memory().available):
            raise ConfigError(
                f"Offloading needs {format_size(size)} of host memory, and {format_size(free)} is free. "
                "Pass directory=... to OffloadOptimizer, to use files."
            )

    def _allocate(self, layout: Tensor) -> tuple[Tensor, object]:
        return torch.empty(layout.numel(), dtype=layout.dtype, device="cpu", pin_memory=True), "pinned"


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
            mapping, start = self._map(size), 0
        else:
            if self._mapping is None or self._used + size > len(self._mapping):
                self._mapping, self._used = self._map(shared_size), 0
            mapping, start = self._mapping, self._used
            self._used += size + -size % 64
        return torch.frombuffer(mapping, dtype=layout.dtype, count=layout.numel(), offset=start), mapping

    def _map(self, size: int) -> mmap.mmap:
        with scratch_file(self._folder, size) as file:
            return mmap.mmap(file.fileno(), size)


def release(tensor: Tensor) -> None:
    """Take a mapped file's pages out of this process. They are still in the file, or on their way to it."""
    if isinstance(mapping := home_of(tensor), mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
