"""Which elements share a range when they are rounded.

A norm magnifies each channel or token by its own scale, and its rounding error with it. So a small one
must not share a range with a large one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from lowmem.saved_tensors.packing import Use
from lowmem.strategies.activations.chunks import chunks
from lowmem.strategies.activations.readers import BATCH_NORMS

_USUAL_SIZE = 256  # A range takes 8 bytes, which is then a quarter of a bit for each element.
_SMALLEST_BY_CHOICE = 64
_SMALLEST_SIZE = 16


@dataclass(frozen=True)
class Grouping:
    """Reads a flat tensor as (tiles, rows, channels, inner). A group is one channel of one tile."""

    rows: int = _USUAL_SIZE
    channels: int = 1
    inner: int = 1

    def ranges_shape(self, length: int) -> tuple[int, ...]:
        return 2, -(-length // (self.rows * self.channels * self.inner)), 1, self.channels, 1

    def walk(self, values: Tensor, codes: Tensor, ranges: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Matching chunks of the values and codes, and of their groups' lowest values and steps."""
        tile = self.rows, self.channels, self.inner
        whole, rest = divmod(len(values), math.prod(tile))
        end = len(values) - rest
        tiles = values[:end].view(whole, *tile), codes[:end].view(whole, *tile), ranges[0], ranges[1]
        for chunk in chunks(tiles[0]):
            yield tuple(each[chunk] for each in tiles)
        if rest:
            last = 1, -1, self.channels, self.inner
            yield values[end:].view(last), codes[end:].view(last), ranges[0, whole:], ranges[1, whole:]


def grouping_for(uses: Sequence[Use], length: int) -> Grouping | None:
    """None where the groups would be so small that their ranges take much of what rounding saves."""
    for use in uses:
        grouping = _for_norm(use)
        if grouping and (row := grouping.channels * grouping.inner) and length % row == 0:
            groups = math.prod(grouping.ranges_shape(length)[1:])
            return grouping if groups * _SMALLEST_SIZE <= length else None
    # A norm that is written out by hand shows only in the length of its rows.
    dims = zip(uses[0].shape, uses[0].stride, strict=True)
    row = max((size for size, stride in dims if stride == 1), default=1)
    return Grouping(_part_of(row)) if _SMALLEST_BY_CHOICE <= row < length else Grouping()


def _for_norm(use: Use) -> Grouping | None:
    kind, settings = use.operation.kind, use.operation.settings
    if kind in BATCH_NORMS:
        plane = max(1, use.stride[1])
        rows = _USUAL_SIZE // plane
        return Grouping(rows, use.shape[1], plane) if rows > 1 else Grouping(_part_of(plane))
    if kind in ("NativeLayerNorm", "FusedRmsNorm"):
        size = math.prod(settings["normalized_shape"])
        return Grouping(_part_of(size), channels=use.stride[-1])
    if kind == "NativeGroupNorm":
        size = math.prod(use.shape[1:]) // settings["group"]
        if use.stride[1] > 1 or len(use.shape) == 2:
            return Grouping(_part_of(size))
        return Grouping(_part_of(math.prod(use.shape[2:])), channels=use.shape[1])  # Channels come last.
    return None


@cache
def _part_of(size: int) -> int:
    """A group's size that divides `size`."""
    near_usual = [*range(_USUAL_SIZE, _USUAL_SIZE // 2, -1), *range(_USUAL_SIZE, 4 * _USUAL_SIZE)]
    return next((part for part in near_usual if size % part == 0), size)
