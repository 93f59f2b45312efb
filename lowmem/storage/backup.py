"""Keeps the values of tensors that a trial may overwrite, and puts them back."""

import ctypes
import os
import tempfile
from contextlib import ExitStack
from functools import cached_property
from typing import IO

import torch
from torch import Tensor

from lowmem._torch.modes import without_dispatch_modes
from lowmem.base.gradients import row_slices
from lowmem.errors import DiskError
from lowmem.storage.files import remedy_for, scratch_folder

_AT_ONCE = 2**18


class Backup(ExitStack):
    """Saved values, which are restored on exit. Those beyond `in_memory` bytes wait in a file."""

    def __init__(self, in_memory: float) -> None:
        super().__init__()
        self._room = in_memory

    def save(self, tensor: Tensor) -> None:
        with without_dispatch_modes():
            for part in _parts(tensor.data):
                self._room -= part.nbytes
                values = _bytes_of(part)
                self.callback(self._restore, part, values if self._room >= 0 else self._write(values))

    @cached_property
    def _file(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(dir=scratch_folder(None), buffering=0))

    def _write(self, values: bytes) -> int:
        try:
            start, rest = self._file.seek(0, os.SEEK_END), memoryview(values)
            while rest:  # A buffered file would fail once more as it closes, and hide the message below.
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise DiskError(
                f"A trial step keeps a copy of your tensors in {scratch_folder(None)}, and cannot: "
                f"{error.strerror}. {remedy_for(error)}, or set TMPDIR to a folder on another disk."
            ) from None
        return start

    def _restore(self, part: Tensor, saved: bytes | int) -> None:
        if isinstance(saved, int):
            self._file.seek(saved)
            saved = self._file.read(part.nbytes)
        with without_dispatch_modes():
            # Only what has changed is written, since a batch may lie in a read-only file.
            if saved != _bytes_of(part):
                part.copy_(torch.frombuffer(bytearray(saved), dtype=part.dtype).view(part.shape))


def _parts(tensor: Tensor) -> list[Tensor]:
    """Small views that cover it, since one with gaps is copied through a temporary."""
    if not tensor.numel():
        return []
    # Nothing can be copied into what broadcasting repeats.
    tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    tensor = tensor.view(-1) if tensor.is_contiguous() else tensor
    return [tensor[rows] for rows in row_slices(tensor, _AT_ONCE)]


def _bytes_of(part: Tensor) -> bytes:
    # Not through NumPy, which would leave the storage unable to be resized.
    on_host = part.cpu().resolve_conj().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)
