"""Writes and reads files of tensors, one tensor at a time, and never runs code from a file."""

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch.tensors import is_sharded, offset_in_file
from lowmem.base.gradients import row_slices
from lowmem.base.nested import map_leaves, map_tensors, tensors_in
from lowmem.base.randomness import without_numpy
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.errors import ConfigError, DamagedFile

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
}
_CHUNK_ELEMENTS = 2**22


def is_storable(value: Any) -> bool:
    return (is_plain(value) or is_sharded(value)) and value.dtype in _DTYPES


class TensorWriter:
    """Writes a safetensors file without holding all its tensors on the host, as safetensors itself would.

    Sharded tensors are gathered as they are written, so every process must call `close`.
    """

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        # The widest come first, so that each starts at a multiple of its element's size.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        self._metadata = {"format": "pt", **(metadata or {})}
        self._unwritten = iter(self._tensors.values())

    def write(self, file: IO[bytes]) -> None:
        file.write(self._header())
        for tensor in self._unwritten:
            _write_rows(_whole(tensor), file)

    def close(self) -> None:
        """Take part in the gathering that is left, if this process writes nothing or has failed to."""
        for tensor in filter(is_sharded, self._unwritten):
            _whole(tensor)

    def _header(self) -> bytes:
        header: dict[str, Any] = {"__metadata__": self._metadata}
        end = 0
        for name, tensor in self._tensors.items():
            start, end = end, end + size_in_bytes(tensor)
            header[name] = {
                "dtype": _DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [start, end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def _whole(tensor: Any) -> Tensor:
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def _write_rows(whole: Tensor, file: IO[bytes]) -> None:
    for rows in row_slices(whole, _CHUNK_ELEMENTS) if whole.numel() > _CHUNK_ELEMENTS else [...]:
        if count := (chunk := whole[rows]).numel():
            flat = chunk.cpu().resolve_conj().contiguous().as_strided([count], [1])
            file.write(flat.view(torch.uint8).numpy().data)


def as_plain(state: Any, owner: str) -> Any:
    """Turn NumPy's numbers into Python's, and refuse all else that `weights_only=True` would not load."""
    state = map_leaves(lambda leaf: leaf if getattr(leaf, "ndim", 0) else without_numpy(leaf), state)
    if any(map(is_sharded, tensors_in(state))):
        raise ConfigError(
            f"The state of {owner} holds sharded tensors, of which only one process's part would be saved. "
            "Return each as tensor.full_tensor(), and divide it again in load_state_dict."
        )
    outline = map_tensors(lambda each: None if is_plain(each) or each.numel() > 2**16 else each, state)
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(to_bytes(outline)))
    except Exception as error:  # A lambda, for one, cannot be pickled at all.
        unsafe = [str(error)]
    if unsafe:
        raise ConfigError(
            f"The state of {owner} cannot be saved, as it would not load safely ({', '.join(unsafe)}). "
            "Make its state_dict() hold only tensors, numbers, strings, lists and dicts."
        )
    return state


def to_bytes(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def write_state(state: Any, file: IO[bytes]) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # torch's writer fails once more as it closes, which hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


class Contents(NamedTuple):
    """The entries of an open safetensors or `torch.save` file."""

    shapes: dict[str, tuple[int, ...] | None]  # An entry that is not a tensor has None.
    read: Callable[[str], Any]  # It returns an entry's value, on the CPU.
    metadata: dict[str, str]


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
        # It is not memory-mapped, since that would count the whole file against the process's limit.
        reader = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise _damaged(path, error) from None
    with reader:
        shapes: Any = {name: tuple(reader.get_slice(name).get_shape()) for name in list(reader.keys())}
        yield Contents(shapes, reader.get_tensor, reader.metadata() or {})


def _from_torch(path: Path) -> Contents:
    # On the meta device torch reads no values, and notes where each storage lies. An older torch does not.
    is_zip = zipfile.is_zipfile(path)
    entries = _entries(path, map_location="meta") if is_zip else {}
    if is_zip and all(is_plain(each) and offset_in_file(each) is not None for each in tensors_in(entries)):
        read: Callable[[str], Any] = partial(_read_at_offset, path, entries)
    else:
        entries = _entries(path, map_location="cpu", mmap=is_zip)
        read = entries.__getitem__
    shapes = {name: tuple(each.shape) if isinstance(each, Tensor) else None for name, each in entries.items()}
    return Contents(shapes, read, {})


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
