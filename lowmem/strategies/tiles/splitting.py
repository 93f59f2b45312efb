"""Cuts a program's inputs into tiles, and joins the tiles' results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.randomness import RandomState
from lowmem.base.samples import even_ranges
from lowmem.strategies.tiles.program import Slot

_MOST_SUMS_IN_16_BITS = 8


def rows_of(tensor: Tensor, samples: int, tile: range) -> Tensor:
    """The tile's part of a tensor: (samples * k, ...) becomes (len(tile) * k, ...).

    A sample may take k > 1 rows, as in a mask with one for each attention head.
    """
    each = tensor.shape[0] // samples
    return tensor[tile.start * each : tile.stop * each]


class Part(NamedTuple):
    """A run of positions along one dimension of a tensor."""

    dim: int
    start: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        is_all = self.length == tensor.shape[self.dim]
        return tensor if is_all else tensor.narrow(self.dim, self.start, self.length)


class Cut(ABC):
    """Where a tile lies in each of a program's tensors. A tile is a range of units: samples, or slabs.

    Attributes:
        shared: The inputs that every tile gets whole, and the results that all tiles agree on.
        smallest: The fewest units that the program can run on.
        shares_draws: Whether all tiles must draw the same random numbers.
    """

    units: int
    shared: frozenset[Slot]
    smallest, shares_draws = 1, False

    @abstractmethod
    def shape(self, slot: Slot, tile: range | None) -> tuple[int, ...]:
        """In this tile, or else in the whole."""

    @abstractmethod
    def part(self, slot: Slot, whole: Tensor, tile: range) -> Tensor:
        """What the tile is given of an input."""

    @abstractmethod
    def gradient(self, slot: Slot) -> "Joined | Added":
        """What puts an input's gradient together from those of its parts."""

    @abstractmethod
    def in_whole(self, slot: Slot, tile: range) -> Part:
        """The part of a result that the tile owns."""

    @abstractmethod
    def in_tile(self, slot: Slot, tile: range) -> Part:
        """Where that lies in the tile's own result."""

    def in_norm(self, index: int, tile: range) -> Part | None:
        """The part of a norm's input that counts for its statistics, if that is not all."""
        return None

    def joined(self, slot: Slot) -> "Joined":
        return Joined(self.shape(slot, None), partial(self.in_whole, slot))


class Samples(Cut):
    """The cut along the first dimension. `shapes` are those of one sample's part, or of a shared tensor."""

    def __init__(
        self, units: int, shapes: dict[Slot, tuple[int, ...]], shared: frozenset[Slot], smallest: int
    ) -> None:
        self.units, self._shapes, self.shared, self.smallest = units, shapes, shared, smallest

    def shape(self, slot: Slot, tile: range | None) -> tuple[int, ...]:
        shape, samples = self._shapes[slot], self.units if tile is None else len(tile)
        return shape if slot in self.shared else (*(samples * rows for rows in shape[:1]), *shape[1:])

    def part(self, slot: Slot, whole: Tensor, tile: range) -> Tensor:
        return whole if slot in self.shared else rows_of(whole, self.units, tile)

    def gradient(self, slot: Slot) -> "Joined":
        return self.joined(slot)

    def in_whole(self, slot: Slot, tile: range) -> Part:
        return Part(0, tile.start * self._shapes[slot][0], len(tile) * self._shapes[slot][0])

    def in_tile(self, slot: Slot, tile: range) -> Part:
        return self.in_whole(slot, range(len(tile)))


class Tiles:
    """A cut's even tiles, each of which draws the same random numbers in every pass.

    Args:
        size: The most units in a tile. It gives way where it would leave a tile below the smallest.
        dry: Whether this is a run without values, in which later tiles would only repeat the second.
    """

    def __init__(self, cut: Cut, size: int, random_state: Callable[[], RandomState], dry: bool) -> None:
        self.count = max(1, min(-(-cut.units // size), cut.units // cut.smallest))
        self._ranges = even_ranges(cut.units, self.count)[: 2 if dry else None]
        self._random_state = random_state
        self._starts = dict.fromkeys(self._ranges[: None if cut.shares_draws else 1], random_state())

    def each(self, *, moves_on: bool = False, noting: bool = False) -> Iterator[range]:
        """The units of each tile, for one pass.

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
    """A tensor to which each tile gives its own part, or else leaves zeros."""

    def __init__(self, shape: tuple[int, ...], place: Callable[[range], Part]) -> None:
        self._shape, self._place = shape, place
        self._whole: Tensor | None = None

    def add(self, tile: range, part: Tensor | None) -> None:
        place = self._place(tile)
        if part is None:
            if self._whole is not None:
                place.of(self._whole).zero_()
            return
        if self._whole is None:
            self._whole = _empty_like(part, self._shape)
            if place.start:
                Part(place.dim, 0, place.start).of(self._whole).zero_()
        place.of(self._whole).copy_(part)

    def value(self) -> Tensor | None:
        return self._whole


class Added:
    """A tensor to which each tile adds some pieces, which overlap those of others."""

    def __init__(self, shape: tuple[int, ...], pieces: Callable[[range], list[Part]]) -> None:
        self._shape, self._pieces = shape, pieces
        self._whole: Tensor | None = None

    def add(self, tile: range, part: Tensor | None) -> None:
        if part is None:
            return
        if self._whole is None:
            self._whole = _empty_like(part, self._shape).zero_()
        pieces = self._pieces(tile)
        for piece, values in zip(
            pieces, part.split([each.length for each in pieces], pieces[0].dim), strict=True
        ):
            piece.of(self._whole).add_(values)

    def value(self) -> Tensor | None:
        return self._whole


def _empty_like(part: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Samples outermost, and the rest in the part's order, so that channels-last stays so."""
    order = [0, *(dim for dim in part.dim_order() if dim)]
    return torch.empty_permuted(shape, order, dtype=part.dtype, device=part.device)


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
