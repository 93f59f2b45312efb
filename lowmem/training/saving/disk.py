"""Writes files so that they survive a kill or a power cut: under another name, synced, and then renamed."""

import glob
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from lowmem.errors import ConfigError, LowmemError
from lowmem.storage.files import remedy_for

PathName = str | os.PathLike[str]


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{name} is {value!r}. Give a path, as a string or a Path.")
    return Path(value).expanduser()


def check_writable(folder: Path) -> None:
    """Say now, and not after hours of training, that a folder cannot be made or written to."""
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ConfigError(
            f"Cannot save in {folder}: {existing} is not a writable folder. Choose another path."
        )


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LowmemError(
            f"Cannot save to {path}: {error.strerror or error}. The model and any earlier save are intact. "
            f"{remedy_for(error)}, or save elsewhere."
        ) from error


@contextmanager
def synced(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is whole."""
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with synced(aside) as file:
            yield file
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
    sync_folder(path.parent)


def remove_leftovers(path: Path) -> None:
    """Delete what killed calls of `replacing` left, where no other process may be writing."""
    for each in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        each.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network disks cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(2**18):
            total = zlib.crc32(chunk, total)
    return total
