"""Spends spare memory on time: keeps the outputs of costly operations from one pass to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import TorchDispatchMode

_aten = torch.ops.aten
PRODUCTS = frozenset([_aten.convolution.default, _aten.addmm.default, _aten.mm.default, _aten.bmm.default])


class _Outputs:
    """One product's output for each tile, in one block of memory."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._memory: Tensor | None = None
        self.of_tile: dict[range, Tensor] = {}

    def put(self, tile: range, output: Tensor) -> None:
        each = output.numel() // len(tile)
        if self._memory is None:
            self._memory = output.new_empty(each * self._samples)
        if output.numel() * self._samples == len(self._memory) * len(tile):
            part = self._memory[each * tile.start : each * tile.stop]
            self.of_tile[tile] = part.as_strided(output.shape, output.stride()).copy_(output)


class Memo:
    """Holds the outputs of chosen products, which are known by their place in the order.

    Args:
        sizes: The bytes of each product's output for one sample, or 0 for one that is not to be kept.
    """

    def __init__(self, sizes: list[int], samples: int) -> None:
        self._sizes, self._samples = sizes, samples
        self._kept: dict[int, _Outputs] = {}

    def fit(self, budget: int) -> None:
        """Choose the products to keep, the earliest first, since most passes repeat those."""
        before, self._kept = self._kept, {}
        for index, size in enumerate(self._sizes):
            if 0 < size * self._samples <= budget:
                budget -= size * self._samples
                self._kept[index] = before.get(index) or _Outputs(self._samples)

    def __bool__(self) -> bool:
        return bool(self._kept)

    def recalling(self, tile: range, storing: Callable[[], bool]) -> TorchDispatchMode:
        return _Recall(self._kept, tile, storing)


class _Recall(TorchDispatchMode):
    """Works beneath autograd, so an operation that is skipped still gets its node in the graph."""

    def __init__(self, kept: dict[int, _Outputs], tile: range, storing: Callable[[], bool]) -> None:
        super().__init__()
        self._kept, self._tile, self._storing = kept, tile, storing
        self._index = -1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._index += func in PRODUCTS
        outputs = self._kept.get(self._index) if func in PRODUCTS else None
        if outputs is not None and self._tile in outputs.of_tile:
            return outputs.of_tile[self._tile].clone()  # The block may go on to change it in place.
        output = func(*args, **(kwargs or {}))
        if outputs is not None and self._storing():
            outputs.put(self._tile, output)
        return output
