"""Files for offloaded tensors. They have no name, so not even a killed process leaves one behind."""

import errno
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from lowmem.base.sizes import format_size
from lowmem.errors import ConfigError, DiskError

Directory = str | os.PathLike[str] | None

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_FIX = "Pass directory=... with a folder on a disk that has room."
_REMEDIES = {
    (errno.ENOSPC, errno.EDQUOT): "Free some space on that disk",
    (errno.EFBIG,): "Raise the limit on a file's size (`ulimit -f`, or the file system's own)",
    (errno.EACCES, errno.EPERM, errno.EROFS): "Get permission to write there",
    (errno.ENOENT, errno.ESTALE): "See that nothing deletes or unmounts the folder",
    (errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENOTEMPTY): "Move away what is in the way of that path",
    (errno.EMFILE, errno.ENFILE): "Close some files or raise their limit (`ulimit -n`)",
    (errno.ENAMETOOLONG,): "Shorten the name",
}


def remedy_for(error: OSError) -> str:
    """What to do about a failed write, as the first half of a sentence."""
    return next((text for codes, text in _REMEDIES.items() if error.errno in codes), "Check that disk")


def check_directory(directory: object) -> None:
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise ConfigError(f"directory is {directory!r}. Give a folder's path, or leave it out.")


def scratch_folder(directory: Directory) -> Path:
    """An existing folder on the disk that `directory` is on, or else on a disk for temporary files."""
    if directory is None:
        usual = [Path(tempfile.gettempdir()), Path("/var/tmp"), Path(os.path.expanduser("~")), Path.cwd()]
        found = next((each for each in usual if _is_writable(each) and not _is_in_memory(each)), None)
        if found is None:
            raise DiskError(f"Every usual folder for temporary files is in memory or read-only. {_FIX}")
        return found
    given = Path(directory).expanduser().resolve()
    # Files without names need no folder of their own.
    folder = next(each for each in (given, *given.parents) if each.exists())
    if not _is_writable(folder):
        raise DiskError(f"Cannot offload to {str(directory)!r}: {folder} is not a writable folder. {_FIX}")
    if _is_in_memory(folder):
        raise DiskError(
            f"{str(directory)!r} is a folder in memory, so offloading to it would save nothing. {_FIX}"
        )
    return folder


def require_room(folder: Path, size: int) -> None:
    with _explaining_failure(folder, size):
        free = shutil.disk_usage(_still_usable(folder)).free
    if size > free:
        raise DiskError(
            f"Offloading needs {format_size(size)} in {folder}, which has {format_size(free)} free. {_FIX}"
        )


def scratch_file(folder: Path, size: int) -> IO[bytes]:
    """An unbuffered file with `size` bytes reserved, so that no later write finds the disk full."""
    with _explaining_failure(folder, size), ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=_still_usable(folder), buffering=0))
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
        on_failure.pop_all()
    return file


def mapped_file(folder: Path, size: int) -> mmap.mmap:
    with scratch_file(folder, size) as file:
        return mmap.mmap(file.fileno(), size)


def _still_usable(folder: Path) -> Path:
    """The folder looks empty, so a cleaner may delete it. The nearest one above it serves as well."""
    if folder.is_dir():
        return folder
    try:
        return scratch_folder(folder)
    except DiskError:
        raise DiskError(
            f"The folder for offloading, {folder}, was deleted or unmounted, and the one above it cannot "
            "be used. Restore it, or pass directory=... with a folder that stays."
        ) from None


@contextmanager
def _explaining_failure(folder: Path, size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"Cannot offload {format_size(size)} to {folder}: {error.strerror or error}. "
            f"{remedy_for(error)}, or pass directory=... with another folder."
        ) from error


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
