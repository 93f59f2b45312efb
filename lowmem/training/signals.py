"""Ctrl-C and SIGTERM, which end a `fit` between two updates."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from lowmem.distributed.processes import Processes


@dataclass(eq=False)
class StopRequest:
    """Whether, and why, one call of `fit` is to end early."""

    is_made: bool = False
    signals: set[int] = field(default_factory=set)  # Those that any of the run's processes received.
    is_noticed: bool = False  # Whether the script has asked about them since the latest.

    def add_signal(self, number: int) -> None:
        if number not in self.signals:
            self.signals.add(number)
            self.is_made, self.is_noticed = True, False

    def share(self, processes: Processes, note: Any = None) -> tuple[bool, list[Any]]:
        """Return whether any process wants to stop, and each one's note. All must ask at the same points."""
        wishes, signals, notes = zip(*processes.tell([self.is_made, list(self.signals), note]), strict=True)
        for number in chain(*signals):
            self.add_signal(number)
        return any(wishes), list(notes)


# Each SIGTERM that would have ended the process, had `fit` not taken it. A forked child has another id.
_terminations: list[tuple[int, StopRequest]] = []


def exit_if_terminated(processes: Processes) -> None:
    """End a script that was sent SIGTERM, and goes on to train as if it had not been."""
    is_due = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and any(
        owner == os.getpid() and not request.is_noticed for owner, request in _terminations
    )
    if processes.any(is_due):
        if processes.is_main:
            _say("exiting, since an earlier fit received SIGTERM. Read trainer.interrupted to go on instead.")
        raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def stopping_on_signals(request: StopRequest, is_main: bool) -> Iterator[None]:
    """A second Ctrl-C acts at once. A handler of the user's own is called when the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before: dict[int, Any] = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    before = {number: handler for number, handler in before.items() if handler not in (None, signal.SIG_IGN)}
    received: list[int] = []
    owner = os.getpid()

    def handle(number: int, _: Any) -> None:
        # A forked child inherits this handler. A loader's worker must outlive Ctrl-C by one update.
        if os.getpid() != owner:
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if is_main and not received:
            _say("stopping after this update. Press Ctrl-C again to stop at once.")
        received.append(number)
        request.add_signal(number)

    try:
        for number in before:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
        if signal.SIGTERM in request.signals and before.get(signal.SIGTERM) is signal.SIG_DFL:
            _terminations.append((owner, request))
    for number in dict.fromkeys(received):
        if callable(before[number]) and before[number] is not signal.default_int_handler:
            before[number](number, None)


def _say(message: str) -> None:
    with suppress(OSError):  # It does not print, since a signal may have interrupted a call of print.
        os.write(2, f"\nlowmem: {message}\n".encode())
