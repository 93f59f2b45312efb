"""Writes and reads files of tensors, one tensor at a time, and never runs code from a file."""

import base64
import io
import json
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch.tensors import is_sharded, offset_in_file
from lowmem.base.gradients import row_slices
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.errors import ConfigError, DamagedFile
from lowmem.training.saving.opaque_values import pack, unpack

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
}
_CHUNK_ELEMENTS = 2**22
# The metadata lists the shapes of packed values under this key, and their entries' names start with it.
_PACKED = "lowmem.packed"
_PACKED_IN_HEADER = "lowmem.other_entries"  # Format version 1 kept the values themselves there.
_LARGEST_HEADER = 100_000_000  # safetensors refuses a larger one.


def is_storable(value: Any) -> bool:
    return (is_plain(value) or is_sharded(value)) and value.dtype in _DTYPES


class TensorWriter:
    """Writes a safetensors file without holding all its tensors on the host, as safetensors itself would.

    Sharded tensors are gathered as they are written, so every process must call `close`. Each value of
    `others` is packed into an entry of bytes.
    """

    def __init__(self, tensors: Mapping[str, Tensor], others: Mapping[str, Any] | None = None) -> None:
        # The widest come first, so that each starts at a multiple of its element's size.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        self._others = others or {}
        self._unwritten = iter(self._tensors.values())

    def write(self, file: IO[bytes]) -> None:
        # Each is packed twice, since the header needs its size and all of them might not fit in memory.
        sizes = {name: len(pack(value).getbuffer()) for name, value in self._others.items()}
        file.write(self._header(sizes))
        for tensor in self._unwritten:
            _write_rows(_whole(tensor), file)
        for name, value in self._others.items():
            if file.write(pack(value).getbuffer()) != sizes[name]:
                raise ConfigError(
                    f"{name} changed while it was being saved. Any earlier save is intact. "
                    "Save when no other thread changes the model."
                )

    def close(self) -> None:
        """Take part in the gathering that is left, if this process writes nothing or has failed to."""
        for tensor in filter(is_sharded, self._unwritten):
            _whole(tensor)

    def _header(self, packed_sizes: dict[str, int]) -> bytes:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        if self._others:
            header["__metadata__"][_PACKED] = json.dumps(_shapes_of(self._others))
        entries: list[tuple[str, torch.dtype, Sequence[int], int]] = [
            *((name, each.dtype, each.shape, size_in_bytes(each)) for name, each in self._tensors.items()),
            *((f"{_PACKED}.{name}", torch.uint8, [size], size) for name, size in packed_sizes.items()),
        ]
        end = 0
        for name, dtype, shape, size in entries:
            header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [end, end + size]}
            end += size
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
    packed: Collection[str] = ()  # The names of the entries that may be other than plain tensors.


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
    if (header_size := int.from_bytes(start[:8], "little")) > _LARGEST_HEADER:
        yield _from_oversized(path, header_size)
        return
    try:
        # It is not memory-mapped, since that would count the whole file against the process's limit.
        reader = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise _damaged(path, error) from None
    with reader:
        shapes: Any = {name: tuple(reader.get_slice(name).get_shape()) for name in list(reader.keys())}
        yield _with_packed(path, shapes, reader.get_tensor, reader.metadata() or {})


def _with_packed(
    path: Path, shapes: dict[str, Any], read_tensor: Callable[[str], Tensor], metadata: dict[str, str]
) -> Contents:
    in_header = {}
    if encoded := metadata.get(_PACKED_IN_HEADER):
        in_header = unpack(io.BytesIO(base64.b64decode(encoded)), str(path))
    packed = json.loads(metadata.get(_PACKED, "{}"))

    def read(name: str) -> Any:
        if name in packed:
            return unpack(io.BytesIO(read_tensor(f"{_PACKED}.{name}").numpy().data), f"{name} in {path}")
        return in_header[name] if name in in_header else read_tensor(name)

    shapes = {name: shape for name, shape in shapes.items() if not name.startswith(_PACKED)}
    shapes |= {name: None if shape is None else tuple(shape) for name, shape in packed.items()}
    return Contents(shapes | _shapes_of(in_header), read, {*packed, *in_header})


def _from_oversized(path: Path, header_size: int) -> Contents:
    """Read a file of format version 1 whose header safetensors refuses."""
    dtypes = {name: dtype for dtype, name in _DTYPES.items()}
    start, size = 8 + header_size, path.stat().st_size
    if start > size:
        raise _damaged(path, "it ends inside its header")
    try:
        with path.open("rb") as file:
            file.seek(8)
            header = json.loads(file.read(header_size))
        metadata = header.pop("__metadata__")
        layouts = {
            name: torch.empty(each["shape"], dtype=dtypes[each["dtype"]], device="meta")
            for name, each in header.items()
        }
        offsets = {name: start + each["data_offsets"][0] for name, each in header.items()}
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _damaged(path, error) from None
    if start + sum(map(size_in_bytes, layouts.values())) != size:
        raise _damaged(path, "its size is not what its header says")
    return _with_packed(
        path, _shapes_of(layouts), lambda name: _read_like(layouts[name], path, offsets[name]), metadata
    )


def _shapes_of(entries: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
    return {name: tuple(each.shape) if isinstance(each, Tensor) else None for name, each in entries.items()}


def _from_torch(path: Path) -> Contents:
    # On the meta device torch reads no values, and notes where each storage lies. An older torch does not.
    is_zip = zipfile.is_zipfile(path)
    entries = _entries(path, map_location="meta") if is_zip else {}
    if is_zip and all(is_plain(each) and offset_in_file(each) is not None for each in tensors_in(entries)):
        read: Callable[[str], Any] = partial(_read_at_offset, path, entries)
    else:
        entries = _entries(path, map_location="cpu", mmap=is_zip)
        read = entries.__getitem__
    return Contents(_shapes_of(entries), read, {name for name, each in entries.items() if not is_plain(each)})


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
        offset = offset_in_file(layout) + layout.storage_offset() * layout.element_size()
        return _read_like(layout, path, offset)

    return map_tensors(read, entries[name])


def _read_like(layout: Tensor, path: Path, offset: int) -> Tensor:
    strides = zip(layout.shape, layout.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in strides) if layout.numel() else 0
    flat = torch.empty(span, dtype=layout.dtype, device="cpu")
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
            raise _damaged(path, "it ends inside a tensor")
    return flat.as_strided(layout.shape, layout.stride())


def _damaged(path: Path, cause: object) -> DamagedFile:
    detail = (str(cause).splitlines() or [type(cause).__name__])[0][:120]
    return DamagedFile(
        f"{path} is damaged, or is neither a safetensors nor a torch.save file ({detail}). "
        "Nothing was loaded. Copy or download it again, or use an earlier save."
    )
