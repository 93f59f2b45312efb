"""Reads files of tensors, one tensor or a few rows at a time, and never runs code from a file."""

import base64
import io
import json
import mmap
import os
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch.tensors import offset_in_file
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.errors import ConfigError, DamagedFile
from lowmem.training.saving.format import DTYPES, LEFT_OUT, PACKED
from lowmem.training.saving.opaque_values import unpack

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")
_PACKED_IN_HEADER = "lowmem.other_entries"  # Format version 1 kept the packed values themselves there.
_LARGEST_HEADER = 100_000_000  # safetensors refuses a larger one.
_LFS_POINTER = b"version https://git-lfs"


class OpenFile:
    """A file that stays readable even if its name is then deleted or given to another."""

    def __init__(self, path: Path, handle: io.BufferedReader) -> None:
        self.path, self.handle = path, handle

    @cached_property
    def mapping(self) -> mmap.mmap:
        """It is read-only, and outlasts the handle."""
        return mmap.mmap(self.handle.fileno(), 0, access=mmap.ACCESS_READ)


class TensorInFile(NamedTuple):
    """Where a plain tensor's values lie."""

    file: OpenFile
    start: int  # The position of its storage in the file.
    layout: Tensor  # It is on the meta device, and has the shape, strides and dtype.

    @property
    def offset(self) -> int:
        return self.start + int(self.layout.storage_offset()) * self.layout.element_size()

    def read(self, rows: Any = ...) -> Tensor:
        part = self._replace(layout=self.layout[rows]) if rows is not ... else self
        layout = part.layout
        strides = zip(layout.shape, layout.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in strides) if layout.numel() else 0
        flat = torch.empty(span, dtype=layout.dtype, device="cpu")
        self.file.handle.seek(part.offset)
        if self.file.handle.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
            raise _damaged(self.file.path, "it ends inside a tensor")
        return flat.as_strided(layout.shape, layout.stride())


@dataclass
class Contents:
    """The entries of open safetensors or `torch.save` files."""

    shapes: dict[str, tuple[int, ...] | None]  # An entry that is not a tensor has None.
    read: Callable[[str], Any]  # It returns an entry's value, on the CPU.
    packed: Collection[str] = ()  # The names of the entries that may be other than plain tensors.
    stored: dict[str, TensorInFile] = field(default_factory=dict)  # These can be read by rows, or mapped.
    left_out: Collection[str] | None = None  # It is None unless the file holds only what training changes.

    @classmethod
    def gathered(cls, origins: Mapping[str, tuple["Contents", str]]) -> "Contents":
        """Give each new name an entry of other contents."""

        def read(name: str) -> Any:
            contents, own = origins[name]
            return contents.read(own)

        return cls(
            {name: each.shapes[own] for name, (each, own) in origins.items()},
            read,
            {name for name, (each, own) in origins.items() if own in each.packed},
            {name: each.stored[own] for name, (each, own) in origins.items() if own in each.stored},
        )


def open_all(paths: Sequence[Path], open_files: ExitStack) -> Contents:
    parts = [open_files.enter_context(opened(path)) for path in paths]
    if len(parts) == 1:
        return parts[0]
    return Contents.gathered({name: (part, name) for part in parts for name in part.shapes})


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    from safetensors import SafetensorError, safe_open

    with ExitStack() as open_files:
        try:
            file = OpenFile(path, open_files.enter_context(path.open("rb")))
            start = file.handle.read(len(_LFS_POINTER))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        if start == _LFS_POINTER:
            raise ConfigError(
                f"{path} holds no weights: it is a Git LFS pointer, which a clone without LFS leaves in "
                "their place. Nothing was loaded. Run `git lfs pull` there, or use `hf download`."
            )
        if start[8:9] != b"{":
            yield _from_torch(file)
        elif (header_size := int.from_bytes(start[:8], "little")) > _LARGEST_HEADER:
            yield _from_oversized(file, header_size)
        else:
            try:
                # It is not memory-mapped, since that would count the whole file against the process's limit.
                reader = open_files.enter_context(safe_open(path, "pt", backend="pread"))
            except SafetensorError as error:
                raise _damaged(path, error) from None
            yield _from_header(file, header_size, reader.get_tensor)


def shapes_of(entries: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
    return {name: tuple(each.shape) if isinstance(each, Tensor) else None for name, each in entries.items()}


def _from_header(file: OpenFile, size: int, read_tensor: Callable[[str], Tensor] | None = None) -> Contents:
    dtypes = {name: dtype for dtype, name in DTYPES.items()}
    try:
        file.handle.seek(8)
        header = json.loads(file.handle.read(size))
        metadata = header.pop("__metadata__", None) or {}
        stored = {
            name: TensorInFile(
                file,
                8 + size + each["data_offsets"][0],
                torch.empty(each["shape"], dtype=dtypes[each["dtype"]], device="meta"),
            )
            for name, each in header.items()
            if each["dtype"] in dtypes or read_tensor is None
        }
        packed = json.loads(metadata.get(PACKED, "{}"))
        left_out = set(json.loads(metadata[LEFT_OUT])) if LEFT_OUT in metadata else None
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _damaged(file.path, error) from None
    in_header = {}
    if encoded := metadata.get(_PACKED_IN_HEADER):
        in_header = unpack(io.BytesIO(base64.b64decode(encoded)), str(file.path))

    def read(name: str) -> Any:
        if name in packed:
            return unpack(io.BytesIO(read(f"{PACKED}.{name}").numpy().data), f"{name} in {file.path}")
        if name in in_header:
            return in_header[name]
        return stored[name].read() if name in stored or read_tensor is None else read_tensor(name)

    shapes: Any = {name: tuple(each["shape"]) for name, each in header.items() if not name.startswith(PACKED)}
    shapes |= {name: None if shape is None else tuple(shape) for name, shape in packed.items()}
    return Contents(shapes | shapes_of(in_header), read, {*packed, *in_header}, stored, left_out)


def _from_oversized(file: OpenFile, header_size: int) -> Contents:
    """Read a file of format version 1 whose header safetensors refuses."""
    start, size = 8 + header_size, os.fstat(file.handle.fileno()).st_size
    if start > size:
        raise _damaged(file.path, "it ends inside its header")
    contents = _from_header(file, header_size)
    if start + sum(size_in_bytes(each.layout) for each in contents.stored.values()) != size:
        raise _damaged(file.path, "its size is not what its header says")
    return contents


def _from_torch(file: OpenFile) -> Contents:
    def locate(layout: Tensor) -> TensorInFile:
        return TensorInFile(file, offset_in_file(layout), layout)

    def read(name: str) -> Any:
        return map_tensors(lambda each: locate(each).read(), entries[name]) if is_located else entries[name]

    # On the meta device torch reads no values, and notes where each storage lies. An older torch does not.
    is_zip = zipfile.is_zipfile(file.path)
    entries = _entries(file.path, map_location="meta") if is_zip else {}
    is_located = is_zip and all(
        is_plain(each) and offset_in_file(each) is not None for each in tensors_in(entries)
    )
    if not is_located:
        entries = _entries(file.path, map_location="cpu", mmap=is_zip)
    packed = {name for name, each in entries.items() if not is_plain(each)}
    stored = {name: locate(each) for name, each in entries.items() if is_located and name not in packed}
    return Contents(shapes_of(entries), read, packed, stored)


def _entries(path: Path, **options: Any) -> dict[str, Any]:
    try:
        loaded = torch.load(path, weights_only=True, **options)
    except pickle.UnpicklingError as error:
        if "Unsupported global" not in str(error) and "Unsupported class" not in str(error):
            raise _damaged(path, "it is not in torch.save's format") from None
        raise ConfigError(
            f"{path} holds Python objects beside tensors, and loading those could run code. If you trust it, "
            "load it with torch.load yourself and save only its state_dict."
        ) from None
    except Exception as error:
        raise _damaged(path, error) from None
    while isinstance(loaded, Mapping):
        inner = next((loaded[key] for key in _NESTED_UNDER if isinstance(loaded.get(key), Mapping)), None)
        if inner is None and any(isinstance(value, Tensor) for value in loaded.values()):
            return {str(name): value for name, value in loaded.items()}
        loaded = inner
    raise ConfigError(
        f"{path} holds no weights by name, neither at its top nor under any of {list(_NESTED_UNDER)}. "
        "Save model.state_dict(), or use save_weights."
    )


def _damaged(path: Path, cause: object) -> DamagedFile:
    detail = (str(cause).splitlines() or [type(cause).__name__])[0][:120]
    return DamagedFile(
        f"{path} is damaged, or is neither a safetensors nor a torch.save file ({detail}). "
        "Nothing was loaded. Copy or download it again, or use an earlier save."
    )
