"""Whether any runner is stepping. A GAN's step runs one model inside another model's runner."""

from collections.abc import Iterator
from contextlib import contextmanager

# Shared by all threads, because a GPU's backward runs on a thread of its own.
_running: list[object] = []


def in_step() -> bool:
    return bool(_running)


@contextmanager
def stepping() -> Iterator[None]:
    _running.append(None)
    try:
        yield
    finally:
        _running.pop()
