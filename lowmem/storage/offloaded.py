"""Counts the bytes that strategies keep off the device, which no allocator's meter sees."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class OffloadTally:
    held: int = 0
    peak: int = 0

    def change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


_open: list[OffloadTally] = []


def note_offloaded(owner: object, size: int) -> None:
    """`size` bytes are in host memory or a file for as long as `owner` lives."""
    for tally in _open:
        tally.change(size)
        weakref.finalize(owner, tally.change, -size)


@contextmanager
def counting_offloaded() -> Iterator[OffloadTally]:
    _open.append(tally := OffloadTally())
    try:
        yield tally
    finally:
        _open.remove(tally)
