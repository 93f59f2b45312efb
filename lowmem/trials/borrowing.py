"""Lets a trial on a CPU use the user's own large tensors, since there may be no memory for copies."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import torch
from torch import Tensor

from lowmem.base.tensors import is_plain
from lowmem.errors import LowmemError
from lowmem.storage.files import require_room, scratch_file, scratch_folder
from lowmem.trials.job import Make
from lowmem.trials.stand_ins import real_copy

_SMALLEST_BORROWED = 2**12
_AT_ONCE = 2**20


@contextmanager
def borrowing(device: torch.device) -> Iterator[tuple[Make, list[torch.UntypedStorage]]]:
    """A maker of stand-ins, and the memory that they have borrowed. Its values wait in a file."""
    borrowed: list[torch.UntypedStorage] = []
    with ExitStack() as undo:
        try:
            folder = scratch_folder(None) if device.type == "cpu" else None
        except LowmemError:
            folder = None
        if folder is None:
            yield real_copy, borrowed
            return
        file, known = undo.enter_context(scratch_file(folder, 0)), set()

        def borrow(tensor: Tensor) -> Tensor:
            if not (is_plain(tensor) and tensor.is_cpu) or tensor.nbytes < _SMALLEST_BORROWED:
                return real_copy(tensor)
            storage = tensor.untyped_storage()
            if storage.nbytes() > 2 * tensor.nbytes or tensor.is_inference():  # As a slice of a dataset is.
                return real_copy(tensor)
            if storage not in known:
                require_room(folder, storage.nbytes())
                start = file.tell()
                if sum(map(file.write, _views(storage))) != storage.nbytes():
                    raise LowmemError(
                        f"The disk of {folder} is full, and planning needs room there. Free some."
                    )
                undo.callback(_restore, file, start, storage)
                known.add(storage)
                borrowed.append(storage)
            return tensor.data

        yield borrow, borrowed


def _restore(file: IO[bytes], start: int, storage: torch.UntypedStorage) -> None:
    file.seek(start)
    for view in _views(storage):
        # Only what has changed is written, since a batch may lie in a read-only file.
        if (saved := file.read(len(view))) != view.tobytes():
            view[:] = saved


def _views(storage: torch.UntypedStorage) -> Iterator[memoryview]:
    # Not through NumPy, which would leave the storage unable to be resized.
    whole = memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")
    return (whole[start : start + _AT_ONCE] for start in range(0, len(whole), _AT_ONCE))
