"""Files for offloaded tensors. They have no name, so not even a killed process leaves one behind."""

import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from lowmem.base.sizes import format_size
from lowmem.errors import ConfigError, LowmemError

Directory = str | os.PathLike[str] | None

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_FIX = "Pass directory=... with a folder on a disk that has room."


def check_directory(directory: object) -> None:
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise ConfigError(f"directory is {directory!r}. Give a folder's path, or leave it out.")


def scratch_folder(directory: Directory) -> Path:
    """An existing folder on the disk that `directory` is on, or else on a disk for temporary files."""
    if directory is None:
        usual = [Path(tempfile.gettempdir()), Path("/var/tmp"), Path(os.path.expanduser("~")), Path.cwd()]
        found = next((each for each in usual if _is_writable(each) and not _is_in_memory(each)), None)
        if found is None:
            raise ConfigError(f"Every usual folder for temporary files is in memory or read-only. {_FIX}")
        return found
    given = Path(directory).expanduser().resolve()
    # Files without names need no folder of their own.
    folder = next(each for each in (given, *given.parents) if each.exists())
    if not _is_writable(folder):
        raise ConfigError(f"Cannot offload to {str(directory)!r}: {folder} is not a writable folder. {_FIX}")
    if _is_in_memory(folder):
        raise ConfigError(
            f"{str(directory)!r} is a folder in memory, so offloading to it would save nothing. {_FIX}"
        )
    return folder


def require_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise ConfigError(
            f"Offloading needs {format_size(size)} in {folder}, which has {format_size(free)} free. {_FIX}"
        )


def scratch_file(folder: Path, size: int) -> IO[bytes]:
    """An unbuffered file with `size` bytes reserved, so that no later write finds the disk full."""
    file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
    try:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
    except OSError as error:
        file.close()
        raise LowmemError(
            f"Cannot offload {format_size(size)} to {folder}: {error.strerror}. {_FIX}"
        ) from None
    return file


def mapped_file(folder: Path, size: int) -> mmap.mmap:
    with scratch_file(folder, size) as file:
        return mmap.mmap(file.fileno(), size)


def _is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def _is_in_memory(folder: Path) -> bool:
    import psutil

    mounts = [
        each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)
    ]
    # The deepest mount holds the folder. Of several at one place, the last hides the others.
    holder = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return holder is not None and holder.fstype in _IN_MEMORY
