"""Rounds activations at random to 8 or 4 bits, so that each is right on average."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem.saved_tensors.packing import Keep, Restore
from lowmem.strategies.activations.grouping import Grouping

_SEED_STEP = 0x9E3779B1  # Keeps the seeds away from the small ones that users give their own generators.


class Quantizer:
    """Draws from generators of its own, so that the model's random numbers stay the plain loop's."""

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
