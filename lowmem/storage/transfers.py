"""Copies rows of stored optimizer state to the device and back."""

from functools import partial

import torch
from torch import Tensor

from lowmem._torch.modes import has_values
from lowmem._torch.tensors import local
from lowmem.base.devices import synchronize
from lowmem.storage.store import SideCopy, Store, is_offloaded


class Transfers:
    """Copies that take their turn with the kernels. `rows` is None for all of them."""

    def prefetch(self, stored: Tensor, rows: slice | None, device: torch.device) -> None:
        """Announce a `fetch`."""

    def fetch(self, stored: Tensor, rows: slice | None, device: torch.device) -> Tensor:
        """The rows on the device. Unless they are offloaded, that is a view."""
        source = _ready(stored, rows, device)
        return source.to(device, non_blocking=device.type == "cuda", copy=is_offloaded(stored))

    def send(self, value: Tensor, stored: Tensor, rows: slice | None) -> None:
        _ready(stored, rows, value.device).copy_(value, non_blocking=value.is_cuda)

    def finish_sending(self) -> None:
        """Free what was sent. Kernels that are queued after this wait for those copies."""

    def finish(self) -> None:
        """The same, and drop what was prefetched in vain."""


DIRECT = Transfers()


class OverlappedTransfers(Transfers):
    """Copies to and from pinned memory, on a stream for each direction.

    Nothing orders the two streams. So rows that were sent may only be fetched again after `finish`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._arriving: dict[tuple[Tensor, int], SideCopy] = {}
        self._leaving: list[SideCopy] = []

    def prefetch(self, stored: Tensor, rows: slice | None, device: torch.device) -> None:
        if self._overlaps(stored, rows, device):
            source = _rows(stored, rows)
            copy = partial(Tensor.copy_, other=source, non_blocking=True)
            target = torch.empty_like(source, device=device)
            self._arriving[stored, rows.start if rows else 0] = SideCopy(target, self._store.side, copy)

    def fetch(self, stored: Tensor, rows: slice | None, device: torch.device) -> Tensor:
        arriving = self._arriving.pop((stored, rows.start if rows else 0), None)
        return super().fetch(stored, rows, device) if arriving is None else arriving.result()

    def send(self, value: Tensor, stored: Tensor, rows: slice | None) -> None:
        if not self._overlaps(stored, rows, value.device):
            return super().send(value, stored, rows)
        target = _rows(stored, rows)
        if (value.dtype, value.stride()) != (target.dtype, target.stride()):
            # The copy would convert it in a temporary, which the allocator keeps apart for that stream.
            value = torch.empty_like(target, device=value.device).copy_(value)
        copy = partial(target.copy_, non_blocking=True)
        return self._leaving.append(SideCopy(value, self._store.second_side, copy))

    def finish_sending(self) -> None:
        self._leaving.clear()

    def finish(self) -> None:
        self._leaving.clear()
        self._arriving.clear()

    def _overlaps(self, stored: Tensor, rows: slice | None, device: torch.device) -> bool:
        return device == self._store.device and is_offloaded(stored) and not _has_gaps(stored, rows)


def _rows(stored: Tensor, rows: slice | None) -> Tensor:
    return local(stored) if rows is None else local(stored)[rows]


def _has_gaps(stored: Tensor, rows: slice | None) -> bool:
    return rows is not None and stored.stride(0) * len(stored) != stored.numel()


def _ready(stored: Tensor, rows: slice | None, device: torch.device) -> Tensor:
    """The rows. The host itself gathers or scatters those with gaps, so earlier copies must have ended."""
    if device.type == "cuda" and is_offloaded(stored) and _has_gaps(stored, rows) and has_values(stored):
        synchronize(device)
    return _rows(stored, rows)
