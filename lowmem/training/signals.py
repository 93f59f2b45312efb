"""Turns Ctrl-C and SIGTERM into a stop between updates."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from lowmem.distributed.processes import Processes


@dataclass
class StopRequest:
    processes: Processes
    is_made: bool = False
    by_signal: bool = False

    def on_signal(self) -> None:
        self.is_made = self.by_signal = True

    def is_agreed(self) -> bool:
        """Whether any process has made one. All must ask at the same point."""
        requests = self.processes.exchange((self.is_made, self.by_signal))
        if any(by_signal for _, by_signal in requests):
            self.by_signal = True
        return any(is_made for is_made, _ in requests)


@contextmanager
def deferred_signals(on_signal: Callable[[], None], *, quiet: bool) -> Iterator[None]:
    """A second Ctrl-C acts at once. A handler of the user's own is called when the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before: dict[int, Any] = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    before = {number: handler for number, handler in before.items() if handler not in (None, signal.SIG_IGN)}
    received: list[int] = []
    owner = os.getpid()

    def handle(number: int, _: Any) -> None:
        if os.getpid() != owner:  # A forked child. A loader's worker must outlive Ctrl-C by one update.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not (received or quiet):
            with suppress(OSError):  # Not print, which the signal may have interrupted.
                os.write(2, b"\nlowmem: stopping after this update. Press Ctrl-C again to stop at once.\n")
        received.append(number)
        on_signal()

    try:
        for number in before:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
    for number in dict.fromkeys(received):
        if callable(before[number]) and before[number] is not signal.default_int_handler:
            before[number](number, None)
