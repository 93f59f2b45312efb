"""Makes the processes and threads that use one folder take turns."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK = ".lowmem-lock"
_held: set[tuple[int, Path]] = set()  # A thread must not wait for itself.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until nobody else uses the folder. The system frees the lock of a process that is killed."""
    holder = threading.get_ident(), folder.resolve()
    with ExitStack() as release:
        if holder not in _held:
            # A folder that is read-only or has no locks is used as it is. A write fails for its own cause.
            with suppress(OSError):
                _acquire(holder[1] / _LOCK, release)
            _held.add(holder)
            release.callback(_held.remove, holder)
        yield


def _acquire(path: Path, release: ExitStack) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    while True:
        with ExitStack() as attempt:
            file = attempt.enter_context(path.open("ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:
                _remove(path)
                raise
            attempt.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A child that was forked has it open too.
            with suppress(FileNotFoundError):
                # Each holder deletes the file, so the one that was waited for may no longer be the lock.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    attempt.callback(_remove, path)
                    release.push(attempt.pop_all())
                    return


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
