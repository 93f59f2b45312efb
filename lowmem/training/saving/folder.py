"""A saved run's folder, and a directory of such folders with names like `000007-step-1400`.

Each save into a folder writes its files under new names, and then replaces the manifest that lists them. So
the earlier save is whole until that moment. Runs that share a folder take turns.

Files of frozen weights that have not changed are hard links to those of the run's previous save. No file is
ever written to again, so each folder is whole by itself, and may be moved, copied or deleted.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lowmem.base.findings import warn
from lowmem.errors import ConfigError, DamagedFile
from lowmem.training.saving import disk
from lowmem.training.saving.format import VERSION, ListedFile, Manifest
from lowmem.training.saving.locking import locked
from lowmem.training.saving.sharing import write_or_link

_MANIFEST = "lowmem-run.json"
_UNFINISHED = ".lowmem-unfinished"
_FROZEN = "frozen-"
_OWN_FILE = re.compile(r"(?:weights|loss|optimizer|state|frozen-\w+-\d+)\.lowmem-(\d+)\.(?:safetensors|pt)")
_NUMBERED_SAVE = re.compile(r"\d{6,}-step-\d+")


def write(
    folder: Path, writers: Mapping[str, Callable[[IO[bytes]], None]], run: str, step: int, epoch: int
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        _remove_unlisted(folder)
        number = 1 + max((int(match[1]) for match in _own_files(folder)), default=0)
        files, earlier, link_error = {}, _earlier_files(folder, run), None
        try:
            for part, fill in writers.items():
                path = folder / f"{part}.lowmem-{number}.{'pt' if part == 'state' else 'safetensors'}"
                if part.startswith(_FROZEN):
                    crc32, error = write_or_link(path, fill, earlier.get(part))
                    link_error = link_error or error
                else:
                    with disk.synced(path) as file:
                        fill(file)
                    crc32 = disk.checksum(path)
                files[part] = ListedFile(name=path.name, bytes=path.stat().st_size, crc32=crc32)
            disk.sync_folder(folder)
            manifest = Manifest(
                format="lowmem-run", version=VERSION, run=run, step=step, epoch=epoch, files=files
            )
            with disk.replacing(folder / _MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1).encode() + b"\n")
        finally:
            _remove_unlisted(folder)
    if link_error is not None:
        warn(
            "Each save holds its own copy of the frozen weights, because this disk refuses hard links "
            f"({link_error.strerror}). Save to a local disk to keep them once."
        )


def frozen_part(part: str, index: int) -> str:
    """Name one of the further files of "weights" or "loss", which saves may share."""
    return f"{_FROZEN}{part}-{index}"


def files_of(part: str, files: Mapping[str, Path]) -> list[Path]:
    return [path for name, path in files.items() if _belongs_to(part, name)]


def whole_of(path: Path) -> Path:
    """Return the run's folder for its file of weights, which may lack the frozen ones, or else `path`."""
    files = _listed_files(path.parent) if _OWN_FILE.fullmatch(path.name) else {}
    is_of_weights = "weights" in files and files["weights"]["name"] == path.name
    return path.parent if is_of_weights and any(name.startswith(_FROZEN) for name in files) else path


def holds_run(directory: Path) -> bool:
    return (directory / _MANIFEST).exists() or bool(saves_in(directory))


def checked_files(folder: Path, only: str | None = None) -> dict[str, Path]:
    """Return each part's file, once its size and checksum have proved it whole."""
    if not (folder / _MANIFEST).exists():
        raise DamagedFile(
            f"{folder} is not a saved run: it has no {_MANIFEST}. Give the folder that Trainer.save wrote, "
            "or use load_weights for a file of weights."
        )
    if damage := _find_damage(folder, only):
        raise DamagedFile(
            f"The save in {folder} is damaged: {damage}. Nothing was loaded. Use an earlier save."
        )
    return {part: folder / entry["name"] for part, entry in _listed_files(folder).items()}


def saves_in(directory: Path) -> list[Path]:
    """Return the numbered saves, the oldest first."""
    found = (each for each in directory.glob("*-step-*") if _NUMBERED_SAVE.fullmatch(each.name))
    return sorted(filter(Path.is_dir, found), key=_number)


def latest_whole(directory: Path) -> Path:
    """Return the latest numbered save that is whole, or the directory itself if it holds none."""
    saves = [] if (directory / _MANIFEST).exists() else saves_in(directory)
    for save in reversed(saves):
        if not (damage := _find_damage(save)):
            return save
        if save == saves[0]:
            raise DamagedFile(
                f"No save in {directory} is whole, so the run cannot resume. The save in {save} is damaged: "
                f"{damage}. Restore one, or move them away to start afresh."
            )
        warn(f"The save in {save} is damaged: {damage}. Trying the save before it.")
    return directory


@contextmanager
def next_save(directory: Path, step: int, keep: int | None) -> Iterator[Path]:
    """Yield a folder to save into, which gets its number only once it is whole."""
    unfinished = directory / _UNFINISHED
    with disk.explaining_failure(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with disk.explaining_failure(directory), locked(directory):
        _remove(unfinished)
        try:
            yield unfinished
            number = 1 + max(map(_number, saves_in(directory)), default=0)
            newest = unfinished.rename(directory / f"{number:06d}-step-{step}")
        finally:
            _remove(unfinished)
        disk.sync_folder(directory)
        runs = {save: _run_of(save) for save in saves_in(directory)}
        own = [save for save, run in runs.items() if run == runs[newest]]
        is_shared = len(own) > 1 and list(runs.values())[-2] not in (None, runs[newest])
        for save in own[:-keep] if keep else ():
            if all(each.name == _MANIFEST or _OWN_FILE.fullmatch(each.name) for each in save.iterdir()):
                save = save.rename(unfinished)  # A kill must not leave half a save under its number.
            _remove(save)
    if is_shared:
        warn(
            f"This run shares {directory} with another. Each keeps its own saves, but resuming from that "
            "directory takes the latest save of either. Give each run its own directory."
        )


def _read_manifest(folder: Path) -> Manifest | None:
    """Return None if it is missing, cut short or not lowmem's. A newer format may hold any other keys."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        manifest: Manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format"] == "lowmem-run" and (
            manifest["version"] > VERSION
            or all(_OWN_FILE.fullmatch(entry["name"]) for entry in manifest["files"].values())
        ):
            return manifest
    return None


def _listed_files(folder: Path) -> dict[str, ListedFile]:
    manifest = _read_manifest(folder)
    return manifest["files"] if manifest and manifest["version"] <= VERSION else {}


def _belongs_to(part: str, name: str) -> bool:
    return name == part or name.startswith(f"{_FROZEN}{part}-")


def _earlier_files(folder: Path, run: str) -> dict[str, Path]:
    """Return the files of the save that this one replaces, or that it follows in its directory."""
    if folder.name == _UNFINISHED:
        folder = next((save for save in reversed(saves_in(folder.parent)) if _run_of(save) == run), folder)
    return {part: folder / entry["name"] for part, entry in _listed_files(folder).items()}


def _run_of(save: Path) -> str | None:
    manifest = _read_manifest(save)
    return manifest.get("run") if manifest and manifest["version"] <= VERSION else None


def _find_damage(folder: Path, only: str | None = None) -> str | None:
    if (manifest := _read_manifest(folder)) is None:
        return f"{_MANIFEST} is missing, is not lowmem's, or is cut short"
    if manifest["version"] > VERSION:
        raise ConfigError(
            f"{folder} was saved in format version {manifest['version']}, and this lowmem reads up to "
            f"{VERSION}. Upgrade lowmem."
        )
    if not manifest["files"].keys() >= {"weights", "optimizer", "state"}:
        return f"{_MANIFEST} lists too few files"
    for entry in (each for part, each in manifest["files"].items() if not only or _belongs_to(only, part)):
        path = folder / entry["name"]
        if not path.is_file():
            return f"{path.name} is missing"
        if (size := path.stat().st_size) != entry.get("bytes"):
            return f"{path.name} has {size} bytes, and {entry.get('bytes')} were written"
        if disk.checksum(path) != entry.get("crc32"):
            return f"{path.name} has changed since it was written"
    return None


def _number(save: Path) -> int:
    return int(save.name.partition("-")[0])


def _own_files(folder: Path) -> list[re.Match[str]]:
    return [match for each in folder.iterdir() if (match := _OWN_FILE.fullmatch(each.name))]


def _remove(folder: Path) -> None:
    """Delete lowmem's own files, and the folder if nothing else is in it."""
    if folder.is_dir():
        (folder / _MANIFEST).unlink(missing_ok=True)
        _remove_unlisted(folder)
        with suppress(OSError):
            folder.rmdir()


def _remove_unlisted(folder: Path) -> None:
    listed = [entry["name"] for entry in _listed_files(folder).values()]
    if not listed and (folder / _MANIFEST).exists():  # What it lists is unknown, so nothing may go.
        return
    for match in _own_files(folder):
        if match[0] not in listed:
            with suppress(OSError):  # Windows cannot delete a file that is still mapped.
                (folder / match[0]).unlink()
    disk.remove_leftovers(folder / _MANIFEST)
