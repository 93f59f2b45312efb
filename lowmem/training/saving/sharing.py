"""Lets a save share a file with an earlier save, if it would hold the same bytes.

The bytes themselves are compared. No cheaper sign would show a change made through `.data` or NumPy, or
damage to the earlier file.
"""

import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from lowmem.training.saving import disk

_PIECE = 2**20


class Written(NamedTuple):
    """What came of writing a file."""

    crc32: int
    link_error: OSError | None = None  # Why an unchanged file had to be copied.


def write_or_link(path: Path, fill: Callable[[Any], None], earlier: Path | None) -> Written:
    """Make `path` a hard link to `earlier` if `fill` writes just what that holds, and else a new file."""
    with ExitStack() as open_files:
        sink = _ComparingSink(path, earlier, open_files)
        fill(sink)
        is_unchanged = sink.finish()
    if earlier is not None and is_unchanged:
        try:
            os.link(earlier, path)
        except OSError as error:
            with earlier.open("rb") as source, disk.synced(path) as copy:
                shutil.copyfileobj(source, copy)
            return Written(sink.crc32, error)
    return Written(sink.crc32)


class _ComparingSink:
    """Writes nothing until the first difference. One pass must do, since shards are gathered only once."""

    def __init__(self, path: Path, earlier: Path | None, open_files: ExitStack) -> None:
        self._path, self._open_files = path, open_files
        self._earlier: IO[bytes] | None = None
        self._file: IO[bytes] | None = None
        self._matched = 0
        self.crc32 = 0
        if earlier is not None:
            with suppress(OSError):
                self._earlier = open_files.enter_context(earlier.open("rb"))

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self.crc32 = zlib.crc32(view, self.crc32)
        if self._file is None and self._comes_next(view):
            self._matched += len(view)
            return len(view)
        return (self._file or self._diverge()).write(view)

    def finish(self) -> bool:
        """Return whether all was as in the earlier file."""
        if self._file is None and (self._earlier is None or self._earlier.read(1)):
            self._diverge()
        return self._file is None

    def _comes_next(self, view: memoryview) -> bool:
        pieces = (bytes(view[start : start + _PIECE]) for start in range(0, len(view), _PIECE))
        with suppress(OSError):  # A file that cannot be read is damaged, so it is not shared.
            return self._earlier is not None and all(self._earlier.read(len(each)) == each for each in pieces)
        return False

    def _diverge(self) -> IO[bytes]:
        self._file = self._open_files.enter_context(disk.synced(self._path))
        if self._earlier is not None:
            self._earlier.seek(0)
            for start in range(0, self._matched, _PIECE):
                self._file.write(self._earlier.read(min(_PIECE, self._matched - start)))
        return self._file
