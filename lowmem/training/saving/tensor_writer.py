"""Writes files of tensors, a few rows at a time."""

import json
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from lowmem._torch.fsdp import divided_like
from lowmem._torch.tensors import is_sharded, is_streamed, local
from lowmem.base.gradients import row_slices
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.errors import ConfigError
from lowmem.storage.streamed import on_device
from lowmem.training.saving.format import DTYPES, PACKED
from lowmem.training.saving.opaque_values import pack
from lowmem.training.saving.tensor_files import shapes_of

_CHUNK_ELEMENTS = 2**22


def is_storable(value: Any) -> bool:
    return (is_plain(value) or is_sharded(value) or is_streamed(value)) and value.dtype in DTYPES


class TensorWriter:
    """Writes a safetensors file without holding all its tensors on the host, as safetensors itself would.

    Sharded tensors are gathered as they are written, so every process must call `close`. Each value of
    `others` is packed into an entry of bytes.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        others: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        # The widest come first, so that each starts at a multiple of its element's size.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        self._others, self._metadata = others or {}, metadata or {}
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
        header: dict[str, Any] = {"__metadata__": {"format": "pt", **self._metadata}}
        if self._others:
            header["__metadata__"][PACKED] = json.dumps(shapes_of(self._others))
        entries: list[tuple[str, torch.dtype, Sequence[int], int]] = [
            *((name, each.dtype, each.shape, size_in_bytes(each)) for name, each in self._tensors.items()),
            *((f"{PACKED}.{name}", torch.uint8, [size], size) for name, size in packed_sizes.items()),
        ]
        end = 0
        for name, dtype, shape, size in entries:
            header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def chunks_of(tensor: Tensor) -> Sequence[Any]:
    """Return indices that divide a tensor into rows which are few enough to copy."""
    return row_slices(tensor, _CHUNK_ELEMENTS) if tensor.numel() > _CHUNK_ELEMENTS else [...]


def on_host(tensor: Tensor) -> Tensor:
    """A streamed weight may report the CPU already, so only a copy is sure to be a plain tensor."""
    return tensor.to("cpu", copy=is_streamed(tensor))


def has_same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike equality of values, this holds for NaN, and tells the two zeros apart."""
    return torch.equal(_bytes_of(first), _bytes_of(second))


def _whole(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor.detach()
    # This process's part may be offloaded, and the collective needs it on the device.
    own = on_device(local(tensor)).to(tensor.device_mesh.device_type)
    return divided_like(tensor, own).full_tensor()  # type: ignore[attr-defined]


def _write_rows(whole: Tensor, file: IO[bytes]) -> None:
    for rows in chunks_of(whole):
        if (chunk := whole[rows]).numel():
            file.write(_bytes_of(on_host(chunk)).numpy().data)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def write_state(state: Any, file: IO[bytes]) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # torch's writer fails once more as it closes, which hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
