"""Keeps the outputs of convolutions and matrix products from one pass to the next, where memory is free."""

from contextlib import AbstractContextManager, nullcontext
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


class ProductCache(TorchDispatchMode):
    """Returns a product's stored output in place of computing it. Products are told apart by their order.

    It works beneath autograd, so an operation that is skipped still gets its node in the graph.

    Args:
        sizes: The bytes of each product's output for one sample.
    """

    def __init__(self, sizes: list[int], samples: int) -> None:
        super().__init__()
        self._sizes, self._samples = sizes, samples
        self._kept: dict[int, _Outputs] = {}
        self._tile, self._index, self.storing = range(0), -1, False

    def fit(self, budget: int) -> None:
        """Choose the products to keep, the earliest first, since most passes repeat those."""
        before, self._kept = self._kept, {}
        for index, size in enumerate(self._sizes):
            if 0 < size * self._samples <= budget:
                budget -= size * self._samples
                self._kept[index] = before.get(index) or _Outputs(self._samples)

    def serving(self, tile: range, storing: bool) -> AbstractContextManager[Any]:
        """The context for one run of the program. New outputs are kept for as long as `storing` is true."""
        self._tile, self._index, self.storing = tile, -1, storing
        return self if self._kept else nullcontext()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._index += func in PRODUCTS
        outputs = self._kept.get(self._index) if func in PRODUCTS else None
        if outputs is not None and self._tile in outputs.of_tile:
            return outputs.of_tile[self._tile].clone()  # The block may go on to change it in place.
        output = func(*args, **(kwargs or {}))
        if outputs is not None and self.storing:
            outputs.put(self._tile, output)
        return output
