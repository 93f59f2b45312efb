"""Chooses where an activation goes when it leaves the device."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lowmem._torch.modes import has_values
from lowmem.base.devices import device_of
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Context
from lowmem.saved_tensors.packing import Keep, Restore, Use
from lowmem.storage.disk import DiskStore
from lowmem.storage.files import Directory, scratch_folder
from lowmem.storage.host import HostStore
from lowmem.storage.offloaded import note_offloaded
from lowmem.strategies.activations.tally import PackedBytes

_SMALLEST_BYTES = 2**12


class Offloader:
    moves = True

    def __init__(self, directory: Directory, context: Context, tally: PackedBytes) -> None:
        self._directory, self._model, self._tally = directory, context.model, tally
        self._hosts: dict[torch.device, HostStore] = {}
        # A folder that cannot serve is refused now, before any step.
        self._disk = None if self._goes_to_host(context.device) else DiskStore(scratch_folder(directory))

    def release(self) -> None:
        self._hosts.clear()  # Their pinned memory is released with the last activation in it.

    def pack(self, tensor: Tensor, uses: Sequence[Use], keep: Keep, /) -> list[Restore]:
        size = size_in_bytes(tensor)
        self._tally.seen += size
        # The device is looked up each time, since another library's loop may move the model.
        if size < _SMALLEST_BYTES or (tensor.is_cpu and device_of(self._model).type != "cpu"):
            self._tally.kept += size
            return [keep(tensor)] * len(uses)
        restore = self._move(tensor, uses[-1].order)
        note_offloaded(restore, size)
        return [restore] * len(uses)

    def _move(self, tensor: Tensor, order: int) -> Restore:
        if self._goes_to_host(tensor.device):
            if tensor.device not in self._hosts:
                self._hosts[tensor.device] = HostStore(tensor.device)
            return self._hosts[tensor.device].put(tensor, order)
        if not has_values(tensor):
            return partial(torch.empty, len(tensor), dtype=tensor.dtype, device=tensor.device)
        self._disk = self._disk or DiskStore(scratch_folder(self._directory))
        return self._disk.put(tensor)

    def _goes_to_host(self, device: torch.device) -> bool:
        return device.type == "cuda" and self._directory is None
