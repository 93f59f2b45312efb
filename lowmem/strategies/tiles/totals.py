"""Makes one tensor of the tiles' parts."""

import torch
from torch import Tensor

from lowmem.base.gradients import HALF_DTYPES
from lowmem.strategies.tiles.anatomy import rows_of

_MOST_SUMS_IN_16_BITS = 8


class Joined:
    """Each tile has its own rows. A tile that gives nothing leaves zeros."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._whole: Tensor | None = None

    def add(self, tile: range, part: Tensor | None) -> None:
        if part is None:
            if self._whole is not None:
                rows_of(self._whole, self._samples, tile).zero_()
            return
        if self._whole is None:
            shape = part.shape[0] // len(tile) * self._samples, *part.shape[1:]
            # Samples outermost, and the rest in the part's order, so that channels-last stays so.
            order = [0, *(dim for dim in part.dim_order() if dim)]
            self._whole = torch.empty_permuted(shape, order, dtype=part.dtype, device=part.device)
            rows_of(self._whole, self._samples, range(tile.start)).zero_()
        rows_of(self._whole, self._samples, tile).copy_(part)

    def value(self) -> Tensor | None:
        return self._whole


class Summed:
    """The tiles' parts add up. Many 16-bit parts are summed in fp32, since each would round away more."""

    def __init__(self, tiles: int) -> None:
        self._widens = tiles > _MOST_SUMS_IN_16_BITS
        self._total: Tensor | None = None
        self._dtype = torch.float32
        self._own = False  # The first part may be a view of a gradient that others still read.

    def add(self, _: range | None, part: Tensor | None) -> None:
        if part is None:
            return
        if self._total is None:
            self._dtype = part.dtype
            self._total = part.float() if self._widens and part.dtype in HALF_DTYPES else part
        elif self._own:
            self._total += part
        else:
            self._total, self._own = self._total + part, True

    def collecting(self, leaf: Tensor) -> Tensor:
        """Takes the leaf's gradient as soon as it is made, so that a tile's never all exist at once."""
        leaf.register_post_accumulate_grad_hook(self._take)
        return leaf

    def _take(self, leaf: Tensor) -> None:
        self.add(None, leaf.grad)
        leaf.grad = None

    def value(self) -> Tensor | None:
        total, self._total = self._total, None
        return None if total is None else total.to(self._dtype)
