"""Catches an index that points past the few samples of a trial, as a graph's edges do.

A CPU would raise by itself. A GPU would assert in the kernel, after which the process cannot use it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import TorchDispatchMode, has_values

_BY_DIMENSION = (
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
)


class BoundsCheck(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, length in _indices(func.overloadpacket.__name__.strip("_"), args):
            if has_values(index) and bool(((index >= length) | (index < -length)).any()):
                raise IndexError(f"an index points outside a dimension of size {length}")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    if name in _BY_DIMENSION and args[0].ndim:
        yield args[2], args[0].shape[args[1]]
    elif name == "embedding":
        yield args[1], args[0].shape[0]
    elif name in ("index", "index_put", "index_put_impl"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[dim]
            dim += index.ndim if is_mask else 1
