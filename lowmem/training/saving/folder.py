"""A saved run's folder: data files, and a manifest whose renaming makes them the save.

Each save into a folder writes files under new names, so the earlier save is whole until that rename.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from lowmem.errors import ConfigError, DamagedFile
from lowmem.training.saving import disk

FORMAT_VERSION = 1
MANIFEST = "lowmem-run.json"
_SUFFIXES = {"weights": "safetensors", "loss": "safetensors", "optimizer": "safetensors", "state": "pt"}
_OWN_FILE = re.compile(rf"(?:{'|'.join(_SUFFIXES)})\.lowmem-(\d+)\.(?:safetensors|pt)")


def write(folder: Path, writers: Mapping[str, Callable[[IO[bytes]], None]], facts: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _remove_unlisted(folder)
    number = 1 + max((int(match[1]) for match in _own_files(folder)), default=0)
    files = {}
    try:
        for part, fill in writers.items():
            path = folder / f"{part}.lowmem-{number}.{_SUFFIXES[part]}"
            with disk.synced(path) as file:
                fill(file)
            files[part] = {"name": path.name, "bytes": path.stat().st_size, "crc32": disk.checksum(path)}
        disk.sync_folder(folder)
        manifest = {"format": "lowmem-run", "version": FORMAT_VERSION, **facts, "files": files}
        with disk.replacing(folder / MANIFEST) as file:
            file.write(json.dumps(manifest, indent=1).encode() + b"\n")
    finally:
        _remove_unlisted(folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version: Any = manifest["version"] if manifest["format"] == "lowmem-run" else None
        is_newer = version > FORMAT_VERSION
        if not is_newer and not all(
            _OWN_FILE.fullmatch(entry["name"]) for entry in manifest["files"].values()
        ):
            raise ValueError
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedFile(
            f"{folder} is not a saved run: it has no {MANIFEST}. Give the folder that Trainer.save wrote, "
            "or use load_weights for a file of weights."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(folder, f"{MANIFEST} is not lowmem's, or is cut short") from None
    if is_newer:
        raise ConfigError(
            f"{folder} was saved in format version {version}, and this lowmem reads up to {FORMAT_VERSION}. "
            "Upgrade lowmem."
        )
    return manifest


def checked_files(folder: Path, only: str | None = None) -> dict[str, Path]:
    """Each part's file, once its size and checksum have proved it whole."""
    listed = read_manifest(folder)["files"]
    if not listed.keys() >= {"weights", "optimizer", "state"}:
        raise _damaged(folder, f"{MANIFEST} lists too few files")
    for entry in listed.values() if only is None else [listed[only]]:
        path = folder / entry["name"]
        if not path.is_file():
            raise _damaged(folder, f"{path.name} is missing")
        if (size := path.stat().st_size) != entry.get("bytes"):
            raise _damaged(folder, f"{path.name} has {size} bytes, and {entry.get('bytes')} were written")
        if disk.checksum(path) != entry.get("crc32"):
            raise _damaged(folder, f"{path.name} has changed since it was written")
    return {part: folder / entry["name"] for part, entry in listed.items()}


def remove(folder: Path) -> None:
    """Delete lowmem's own files, and the folder if nothing else is in it."""
    (folder / MANIFEST).unlink(missing_ok=True)
    _remove_unlisted(folder)
    with suppress(OSError):
        folder.rmdir()


def holds_only_own_files(folder: Path) -> bool:
    return all(each.name == MANIFEST or _OWN_FILE.fullmatch(each.name) for each in folder.iterdir())


def _own_files(folder: Path) -> list[re.Match[str]]:
    return [match for each in folder.iterdir() if (match := _OWN_FILE.fullmatch(each.name))]


def _remove_unlisted(folder: Path) -> None:
    try:
        listed = [entry["name"] for entry in read_manifest(folder)["files"].values()]
    except ConfigError:
        if (folder / MANIFEST).exists():  # What it lists is unknown, so nothing may go.
            return
        listed = []
    for match in _own_files(folder):
        if match[0] not in listed:
            with suppress(OSError):  # Windows cannot delete a file that is still mapped.
                (folder / match[0]).unlink()
    disk.remove_leftovers(folder / MANIFEST)


def _damaged(folder: Path, cause: str) -> DamagedFile:
    return DamagedFile(f"The save in {folder} is damaged: {cause}. Nothing was loaded. Use an earlier save.")
