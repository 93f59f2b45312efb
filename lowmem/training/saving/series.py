"""A directory of numbered saves, such as `000007-step-1400`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lowmem.base.findings import warn
from lowmem.errors import ConfigError, DamagedFile
from lowmem.training.saving import disk, folder

_NAME = re.compile(r"(\d{6,})-step-\d+")
_UNFINISHED = ".lowmem-unfinished"


def saves_in(directory: Path) -> list[Path]:
    """The oldest first."""
    found = [each for each in directory.glob("*-step-*") if _NAME.fullmatch(each.name) and each.is_dir()]
    return sorted(found, key=_number)


def latest_whole(directory: Path) -> Path:
    """The directory itself, unless it holds numbered saves."""
    saves = [] if (directory / folder.MANIFEST).exists() else saves_in(directory)
    if not saves:
        return directory
    for save in reversed(saves):
        try:
            folder.checked_files(save)
        except DamagedFile as error:
            cause = str(error).partition(". ")[0]
            if save == saves[0]:
                raise DamagedFile(
                    f"No save in {directory} is whole, so the run cannot resume. {cause}. "
                    "Restore one, or move them away to start afresh."
                ) from None
            warn(f"{cause}. Trying the save before it.")
        else:
            break
    return save


@contextmanager
def next_save(directory: Path, step: int, keep: int | None) -> Iterator[Path]:
    """A folder to save into, which gets its name only once it is whole."""
    unfinished = directory / _UNFINISHED
    with disk.explaining_failure(directory):
        _discard(unfinished)
        try:
            yield unfinished
            number = 1 + max(map(_number, saves_in(directory)), default=0)
            newest = unfinished.rename(directory / f"{number:06d}-step-{step}")
        finally:
            _discard(unfinished)
        disk.sync_folder(directory)
        own = [save for save in saves_in(directory) if _run_of(save) == _run_of(newest)]
        for save in own[:-keep] if keep else ():
            if folder.holds_only_own_files(save):  # Renamed first, so that a kill leaves no half of a save.
                save = save.rename(unfinished)
            folder.remove(save)


def _discard(path: Path) -> None:
    if path.is_dir():
        folder.remove(path)


def _number(save: Path) -> int:
    return int(save.name.partition("-")[0])


def _run_of(save: Path) -> str | None:
    with suppress(ConfigError):
        return folder.read_manifest(save).get("run")
    return None
