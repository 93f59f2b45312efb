"""Writes a safetensors file one tensor at a time.

The safetensors package wants all tensors on the host at once, which for a GPU's or a sharded model is
a whole copy.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor

from lowmem._torch.tensors import is_sharded
from lowmem.base.gradients import row_slices
from lowmem.base.tensors import is_plain, size_in_bytes

_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
}
_PIECE = 2**22


def is_storable(value: Any) -> bool:
    return (is_plain(value) or is_sharded(value)) and value.dtype in _DTYPES


class TensorWriter:
    """Sharded tensors are gathered as they are written, so every process must call `finish`."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        # The widest first, so that each starts at a multiple of its element's size.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        self._metadata = {"format": "pt", **(metadata or {})}
        self._unwritten = iter(self._tensors.values())

    @property
    def size(self) -> int:
        return sum(map(size_in_bytes, self._tensors.values()))

    def write(self, file: IO[bytes]) -> None:
        file.write(self._header())
        for tensor in self._unwritten:
            for piece in _pieces(tensor):
                flat = piece.cpu().resolve_conj().contiguous().as_strided([piece.numel()], [1])
                file.write(flat.view(torch.uint8).numpy().data)
            piece = flat = torch.empty(0)  # Or they would keep a gathered tensor beside the next.

    def finish(self) -> None:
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
        return struct.pack("<Q", len(text)) + text


def _whole(tensor: Any) -> Tensor:
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    whole = _whole(tensor)
    if whole.numel() > _PIECE:
        yield from (whole[rows] for rows in row_slices(whole, _PIECE))
    elif whole.numel():
        yield whole
