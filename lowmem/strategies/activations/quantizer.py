"""Rounds activations at random to 8 or 4 bits, so that each is right on average.

The elements of a group share one range. A norm magnifies each channel or token by its own scale, and its
rounding error with it, so a small one must not share a group with a large one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lowmem.base.tensors import small_chunks
from lowmem.saved_tensors.packing import Keep, Restore, Use

BATCH_NORMS = ("NativeBatchNorm", "NativeBatchNormLegit", "CudnnBatchNorm", "MiopenBatchNorm")
_USUAL_SIZE = 256  # A range takes 8 bytes, which is then a quarter of a bit for each element.
_SMALLEST_BY_CHOICE = 64
_SMALLEST_SIZE = 16
_SEED_STEP = 0x9E3779B1  # Keeps the seeds away from the small ones that users give their own generators.


@dataclass(frozen=True)
class Grouping:
    """A view of a flat tensor as (tiles, rows, channels, inner). A group is one channel of one tile."""

    rows: int = _USUAL_SIZE
    channels: int = 1
    inner: int = 1

    def ranges_shape(self, length: int) -> tuple[int, ...]:
        """(2, tiles, 1, channels, 1), for each group's lowest value and step."""
        return 2, -(-length // (self.rows * self.channels * self.inner)), 1, self.channels, 1

    def walk(self, values: Tensor, codes: Tensor, ranges: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Matching chunks of the values and codes, and of their groups' lowest values and steps."""
        tile = self.rows, self.channels, self.inner
        whole, rest = divmod(len(values), math.prod(tile))
        end = len(values) - rest
        tiles = values[:end].view(whole, *tile), codes[:end].view(whole, *tile), ranges[0], ranges[1]
        for chunk in small_chunks(tiles[0]):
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


class Quantizer:
    """A rounder of activations. Its generators are its own, so the model draws as in the plain loop."""

    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._tensors = 0

    def pack(self, tensor: Tensor, grouping: Grouping, keep: Keep) -> Restore:
        self._tensors += 1
        generator = torch.Generator(tensor.device).manual_seed(self._tensors * _SEED_STEP % 2**32)
        top, length = 2**self._bits - 1, len(tensor)
        codes = tensor.new_empty(length + length % 2, dtype=torch.uint8)
        codes[length:].zero_()
        wide = torch.promote_types(tensor.dtype, torch.float32)
        ranges = tensor.new_empty(grouping.ranges_shape(length), dtype=wide)
        for values, target, low, step in grouping.walk(tensor, codes[:length], ranges):
            # A NaN that the model masks out later, as after a softmax over nothing, must not spoil its group.
            levels = values.nan_to_num(0, 0, 0).to(wide)
            _fit_range(levels, low, step, top, on_grid=tensor.dtype != wide)
            _add_noise(levels.sub_(low).div_(step), generator)
            target.copy_(levels.to(torch.int16).clamp_(0, top))  # Much faster than straight to bytes.
            del levels
        if self._bits == 4:
            first, second = codes.chunk(2)
            codes = first | second.bitwise_left_shift_(4)
        return partial(_restore, keep(codes), keep(ranges.view(-1)), grouping, length, tensor.dtype)

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": self._tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tensors = state["tensors"]


def _fit_range(values: Tensor, low: Tensor, step: Tensor, top: int, on_grid: bool) -> None:
    low.copy_(values.amin((1, 3), keepdim=True))
    step.copy_(values.amax((1, 3), keepdim=True)).sub_(low)
    if not on_grid:
        step.div_(top).clamp_(min=torch.finfo(step.dtype).tiny)
        return
    # Levels that 16 bits cannot hold would be rounded again, with a bias. They hold every multiple of a
    # power of two that can be drawn.
    finest = low.abs().mul_(2.0**-16).clamp_(min=torch.finfo(step.dtype).tiny)
    step.div_(top - 1).clamp_(min=finest).log2_().ceil_().exp2_()
    low.div_(step).floor_().mul_(step)


def _add_noise(levels: Tensor, generator: torch.Generator) -> None:
    """Add a number between 0 and 1 to each."""
    if not levels.is_cpu:
        levels.add_(torch.empty_like(levels).uniform_(generator=generator))
        return
    # A CPU draws slowly, so each draw serves four elements.
    draws = levels.new_empty(-(-levels.numel() // 4), dtype=torch.int64)
    noise = draws.random_(-(2**63), None, generator=generator).view(torch.int16)[: levels.numel()]
    levels.add_(noise.view_as(levels).to(levels.dtype), alpha=2.0**-16).add_(0.5 + 2.0**-17)


def _restore(
    restore_codes: Restore, restore_ranges: Restore, grouping: Grouping, length: int, dtype: torch.dtype
) -> Tensor:
    codes, ranges = restore_codes(), restore_ranges().view(grouping.ranges_shape(length))
    if len(codes) < length:
        pairs, codes = codes, codes.new_empty(2 * len(codes))
        torch.bitwise_and(pairs, 15, out=codes[: len(pairs)])
        torch.bitwise_right_shift(pairs, 4, out=codes[len(pairs) :])
    tensor = codes.new_empty(length, dtype=dtype)
    for values, source, low, step in grouping.walk(tensor, codes[:length], ranges):
        values.copy_(source.to(low.dtype).mul_(step).add_(low))
    return tensor
