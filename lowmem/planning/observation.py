"""Watches the allocator through one real forward and backward, to correct what was calculated."""

from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch

from lowmem.errors import ConfigError
from lowmem.measuring.allocation_log import Allocation, AllocationLog, CpuLog, inside_users_profiler
from lowmem.measuring.cuda_log import CudaLog, HistoryTooShort
from lowmem.storage.store import counting_offloaded

ENTER, LEAVE, BACKWARD = "a call begins", "a call ends", "backward reaches the model"


class Observed(NamedTuple):
    """What a step took, in bytes above those at its start.

    Attributes:
        ahead: What it held when it first called the model.
        loss_rise: The most that it rose between a call of the model and the next, or backward.
        offloaded: What had left the device when backward reached the model.
    """

    peak: int
    ahead: int
    loss_rise: int
    offloaded: int


def can_observe(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_allocator_backend() == "native"
    return device.type == "cpu" and not inside_users_profiler()


class Observation:
    """A log that begins now. Another library's loop runs between its calls, so it is no context manager."""

    def __init__(self, device: torch.device) -> None:
        self._log: AllocationLog = CudaLog(device) if device.type == "cuda" else CpuLog(device)
        self._open, self._offloaded = ExitStack(), 0
        self._counter = self._open.enter_context(counting_offloaded())
        self._has_begun = False
        with suppress(ConfigError):
            self._open.enter_context(self._log.recording())
            self._has_begun = True

    def mark(self, note: str) -> None:
        if not self._has_begun:
            return
        if note == BACKWARD:
            self._offloaded = self._offloaded or self._counter.peak
        self._log.mark(note)

    def abandon(self) -> None:
        with suppress(ConfigError, HistoryTooShort):
            self._open.close()

    def finish(self) -> Observed | None:
        """None if the user's own profiler or history got in its way."""
        with suppress(ConfigError, HistoryTooShort):
            self._open.close()
            return self._read() if self._has_begun else None
        return None

    def _read(self) -> Observed:
        live: dict[int, int] = {}
        level = peak = rise = 0
        ahead = left_at = None
        knows_older_blocks = self._log.device.type == "cuda"
        for event in self._log.events:
            if isinstance(event, Allocation):
                level -= live.pop(event.address, -min(0, event.size) * knows_older_blocks)
                if event.size > 0:
                    live[event.address] = event.size
                    level += event.size
                    peak, rise = max(peak, level), rise if left_at is None else max(rise, level - left_at)
            elif event in (ENTER, LEAVE, BACKWARD):
                ahead = level if ahead is None else ahead
                left_at = level if event == LEAVE else None
        return Observed(peak, ahead or 0, rise, self._offloaded)
