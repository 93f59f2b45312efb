"""A log of the storages that operators return, for a device whose allocator keeps none, as MPS's does not."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward
from lowmem._torch.modes import TorchDispatchMode
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.measuring.allocation_log import Allocation, Overhead
from lowmem.measuring.cuda_workspaces import cublas_workspaces, in_whole_blocks, uses_cublas
from lowmem.measuring.workspaces import workspace_bytes

_WORKSPACE_ADDRESS = -1


class StorageLog:
    """Stands in for an AllocationLog. It cannot see kernels' workspaces, and adds them by rule."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.events: list[Any] = []
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._operations = 0
        self._multiplying: set[bool] = set()  # Whether forward has used cuBLAS, and whether backward has.

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Noting(self):
            yield

    def mark(self, note: Any) -> None:
        self.events.append(note)

    @staticmethod
    def address(tensor: Tensor) -> int | None:
        storage = storage_of(tensor)
        return None if storage is None else id(storage)

    def note_call(self, func: Any, args: Any, output: Any) -> None:
        self._operations += 1
        inputs = {id(storage_of(tensor)) for tensor in tensors_in(args)}
        for tensor in tensors_in(output):
            storage = storage_of(tensor) if tensor.device.type == self.device.type else None
            if storage is not None and id(storage) not in inputs and storage not in self._live:
                size = in_whole_blocks(storage.nbytes()) if tensor.is_cuda else storage.nbytes()
                self._live.add(storage)
                self.events.append(Allocation(id(storage), size, self._operations))
                weakref.finalize(storage, self.events.append, Allocation(id(storage), -size))
        if self.device.type == "cuda" and uses_cublas(func) and in_backward() not in self._multiplying:
            self._multiplying.add(in_backward())
            self.events.append(Overhead(sum(cublas_workspaces(self.device))))
        if extra := workspace_bytes(func, args, output, self.device):
            self.events += [
                Allocation(_WORKSPACE_ADDRESS, size, self._operations) for size in (extra, -extra)
            ]


class _Noting(TorchDispatchMode):
    def __init__(self, log: StorageLog) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self._log.note_call(func, args, output)
        return output
