"""Keeps activations in a few scratch files, which every step uses again."""

import ctypes
import threading
import weakref
from pathlib import Path

import torch
from torch import Tensor

from lowmem.base.sizes import format_size
from lowmem.base.tensors import size_in_bytes
from lowmem.errors import LowmemError
from lowmem.storage.files import scratch_file

_PAGE = 2**12
_SMALLEST_FILE = 2**20


class _File:
    """Is filled from the front, and starts again once nothing in it is needed."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size, self.end = size, 0
        self.contents: weakref.WeakSet[OnDisk] = weakref.WeakSet()
        self._folder, self._file = folder, scratch_file(folder, size)
        self._lock = threading.Lock()  # Each GPU's backward has a thread of its own.
        weakref.finalize(self, self._file.close)

    def has_room(self, size: int) -> bool:
        if not self.contents:
            self.end = 0
        return self.end + size <= self.size

    def transfer(self, tensor: Tensor, offset: int, *, write: bool) -> None:
        rest = memoryview((ctypes.c_char * size_in_bytes(tensor)).from_address(tensor.data_ptr())).cast("B")
        move = self._file.write if write else self._file.readinto  # type: ignore[attr-defined]
        try:
            with self._lock:
                self._file.seek(offset)
                while rest:  # One call moves at most 2 GiB.
                    if not (moved := move(rest)):
                        raise OSError("the file ended early")
                    rest = rest[moved:]
        except OSError as error:
            raise LowmemError(
                f"Cannot {'write' if write else 'read'} {format_size(size_in_bytes(tensor))} of activations "
                f"in {self._folder}: {error}. Pass directory=... with a folder on a sound disk that has room."
            ) from error


class OnDisk:
    def __init__(self, tensor: Tensor, file: _File) -> None:
        self._length, self._dtype, self._device = len(tensor), tensor.dtype, tensor.device
        self._file, self._offset = file, file.end
        file.transfer(tensor.cpu().contiguous(), self._offset, write=True)
        file.end += -(-size_in_bytes(tensor) // _PAGE) * _PAGE
        file.contents.add(self)

    def __call__(self) -> Tensor:
        tensor = torch.empty(self._length, dtype=self._dtype, device="cpu")
        self._file.transfer(tensor, self._offset, write=False)
        return tensor.to(self._device)


class DiskStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: list[_File] = []

    def put(self, tensor: Tensor) -> OnDisk:
        size = size_in_bytes(tensor)
        file = next((file for file in self._files if file.has_room(size)), None)
        return OnDisk(tensor, file or self._new_file(size))

    def _new_file(self, needed: int) -> _File:
        self._files = [file for file in self._files if file.contents]  # The empty ones were too small.
        # Each adds a share of the total, so that any number of activations takes few open files.
        roomy = max(needed, _SMALLEST_FILE, sum(file.size for file in self._files) // 4)
        try:
            self._files.append(_File(self._folder, roomy))
        except LowmemError:
            self._files.append(_File(self._folder, needed))
        return self._files[-1]
