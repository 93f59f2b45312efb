"""The progress bar."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lowmem.base.devices import used_bytes
from lowmem.base.randomness import draws_undone
from lowmem.base.sizes import format_size
from lowmem.training.history import RunLog

_SECONDS_BETWEEN_READS = 0.5


class ProgressBar:
    """Shows the epoch's progress on a rich display, and prints each finished epoch's figures above it."""

    def __init__(self, display: Any, device: torch.device, log: RunLog) -> None:
        self._display, self._device, self._log = display, device, log
        self._batches, self._counting_since = 0, time.monotonic()
        self._task: Any = None
        self._read_at = self._printed_at = -float("inf")
        self._unprinted: int | None = None

    def start_epoch(self, epoch: int, done: int, total: int | None) -> None:
        description = f"epoch {epoch + 1}"
        if self._task is None:
            self._task = self._display.add_task(description, total=total, completed=done, figures="")
        else:
            self._display.update(self._task, description=description, total=total, completed=done)

    def advance(self) -> None:
        self._display.advance(self._task)
        self._batches += 1
        # Reading a loss waits for the device, so it is done by the clock and not for each step.
        if time.monotonic() - self._read_at > _SECONDS_BETWEEN_READS and (losses := self._log.read().losses):
            rate = self._batches / max(time.monotonic() - self._counting_since, 1e-9)
            speed = f"{rate:,.1f} batches/s" if rate >= 1 else f"{1 / rate:.1f} s/batch"
            figures = f"loss {losses[-1]:.4g}  {speed}  {format_size(used_bytes(self._device))}"
            self._display.update(self._task, figures=figures)
            self._batches = 0
            self._read_at = self._counting_since = time.monotonic()

    def end_epoch(self, epoch: int) -> None:
        self._unprinted = epoch
        if time.monotonic() - self._printed_at > _SECONDS_BETWEEN_READS:
            self.print_epoch()

    def print_epoch(self) -> None:
        if self._unprinted is not None:
            figures = "  ".join(f"{name} {value:.4g}" for name, value in self._log.read().epochs[-1].items())
            line = f"epoch {self._unprinted}  {figures}"
            self._display.console.print(line, markup=False, highlight=False, emoji=False)
            self._unprinted, self._printed_at = None, time.monotonic()


@contextmanager
def progress_bar(wanted: bool | None, device: torch.device, log: RunLog) -> Iterator[ProgressBar | None]:
    """By default there is a bar only on a terminal or in a notebook."""
    interactive = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not (interactive if wanted is None else wanted):
        yield None
        return
    with draws_undone():
        from rich import progress
        from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=16),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[figures]}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    ) as display:
        bar = ProgressBar(display, device, log)
        yield bar
        bar.print_epoch()
