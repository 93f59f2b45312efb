"""Reads safetensors and `torch.save` files one tensor at a time, and never runs code from them."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.tensors import offset_in_file
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.base.tensors import is_plain
from lowmem.errors import ConfigError, DamagedFile

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")


@dataclass
class Contents:
    """Attributes:
    shapes: Of each entry, or None for one that is not a tensor.
    read: Gives an entry's value, on the CPU.
    """

    shapes: dict[str, tuple[int, ...] | None]
    read: Callable[[str], Any]
    metadata: dict[str, str] = field(default_factory=dict)


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    from safetensors import SafetensorError, safe_open

    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if start[8:] != b"{":
        yield _from_torch(path)
        return
    try:
        # Not memory-mapped, which would count the whole file against the process's limit.
        reader = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise _damaged(path, error) from None
    with reader:
        shapes: Any = {name: tuple(reader.get_slice(name).get_shape()) for name in list(reader.keys())}
        yield Contents(shapes, reader.get_tensor, reader.metadata() or {})


def _from_torch(path: Path) -> Contents:
    # On the meta device torch reads no values, and notes where in the file each storage lies.
    is_zip = zipfile.is_zipfile(path)
    entries = _entries(path, map_location="meta") if is_zip else {}
    if is_zip and all(map(_has_offset, tensors_in(list(entries.values())))):
        read: Callable[[str], Any] = partial(_read_at_offset, path, entries)
    else:
        entries = _entries(path, map_location="cpu", mmap=is_zip)
        read = entries.__getitem__
    return Contents(
        {name: tuple(v.shape) if isinstance(v, Tensor) else None for name, v in entries.items()}, read
    )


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


def _has_offset(tensor: Tensor) -> bool:
    """An older torch leaves it as None."""
    return is_plain(tensor) and offset_in_file(tensor) is not None


def _read_at_offset(path: Path, entries: dict[str, Any], name: str) -> Any:
    def read(layout: Any) -> Tensor:
        strides = zip(layout.shape, layout.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in strides) if layout.numel() else 0
        flat = torch.empty(span, dtype=layout.dtype, device="cpu")
        with path.open("rb") as file:
            file.seek(offset_in_file(layout) + layout.storage_offset() * flat.element_size())
            if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
                raise _damaged(path, f"it ends inside {name!r}")
        return flat.as_strided(layout.shape, layout.stride())

    return map_tensors(read, entries[name])


def _damaged(path: Path, cause: object) -> DamagedFile:
    detail = (str(cause).splitlines() or [type(cause).__name__])[0][:120]
    return DamagedFile(
        f"{path} is damaged, or is neither a safetensors nor a torch.save file ({detail}). "
        "Nothing was loaded. Copy or download it again, or use an earlier save."
    )
