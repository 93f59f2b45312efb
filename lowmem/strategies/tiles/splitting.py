"""Splits a batch into tiles along its first dimension, and joins the tiles' results."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.randomness import RandomState
from lowmem.base.samples import even_ranges

_MOST_SUMS_IN_16_BITS = 8


def rows_of(tensor: Tensor, samples: int, tile: range) -> Tensor:
    """The tile's part of a tensor: (samples * k, ...) becomes (len(tile) * k, ...).

    A sample may take k > 1 rows, as in a mask with one for each attention head.
    """
    each = tensor.shape[0] // samples
    return tensor[tile.start * each : tile.stop * each]


class Tiles:
    """A batch's even tiles, each of which draws the same random numbers in every pass.

    Args:
        size: The most samples in a tile. It gives way where it would leave a tile below `smallest`.
        dry: Whether this is a run without values, in which later tiles would only repeat the second.
    """

    def __init__(
        self, samples: int, size: int, smallest: int, random_state: Callable[[], RandomState], dry: bool
    ) -> None:
        self.count = max(1, min(-(-samples // size), samples // smallest))
        self._ranges = even_ranges(samples, self.count)[: 2 if dry else None]
        self._random_state = random_state
        self._starts = {self._ranges[0]: random_state()}

    def each(self, *, moves_on: bool = False, noting: bool = False) -> Iterator[range]:
        """The samples of each tile, for one pass.

        Args:
            moves_on: Whether to leave the generators where this pass ends.
            noting: Whether to note where each tile's draws begin, for later passes that stop half way.
        """
        with nullcontext() if moves_on else self._random_state().rewound():
            for tile in self._ranges:
                if noting and tile not in self._starts:
                    self._starts[tile] = self._random_state()
                if tile in self._starts:  # Also just after noting, since restoring resets cuDNN's dropout.
                    self._starts[tile].restore()
                yield tile


class Joined:
    """A tensor (samples * k, ...) to which each tile gives its own rows, or else leaves zeros."""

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
    """The sum of one tensor from each tile. Many 16-bit parts are summed in fp32, to limit rounding."""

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
