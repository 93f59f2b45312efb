"""Stores a tensor of two values in one bit for each element."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lowmem._torch.modes import has_values
from lowmem._torch.tensors import version
from lowmem.saved_tensors.packing import Keep, Restore
from lowmem.strategies.activations.chunks import chunks

# Times this, eight bytes that are each 0 or 1 land as the eight bits of the top byte.
_GATHER = 0x0102040810204080
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_mask(tensor: Tensor, test: Callable[[Tensor], Tensor], values: Tensor, keep: Keep) -> Restore:
    """Restores `values[1]` where `test` gave anything but zero, and `values[0]` elsewhere."""
    bits = tensor.new_empty(-(-len(tensor) // 8), dtype=torch.uint8)
    for chunk in chunks(tensor):
        target = bits[chunk.start // 8 : -(-chunk.stop // 8)]
        flags = tensor.new_zeros(8 * len(target), dtype=torch.bool)
        flags[: chunk.stop - chunk.start].copy_(test(tensor[chunk]))
        target.copy_(flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56))
    return partial(_expand, keep(bits), values, len(tensor))


def pair(off: float, on: float, like: Tensor) -> Tensor:
    values = like.new_full((2,), off)  # Filled on the device, since a copy to it would wait.
    values[1:].fill_(on)
    return values


def of_booleans(tensor: Tensor, keep: Keep) -> Restore:
    return as_mask(tensor, lambda chunk: chunk, pair(False, True, tensor), keep)


def of_two_values(tensor: Tensor, keep: Keep) -> Restore | None:
    """For a mask in floats, as dropout makes on a CPU. None if there are more than two values."""
    patterns = tensor.view(_SAME_WIDTH[tensor.element_size()])  # These tell -0.0 from 0.0, and match NaN.
    low, high = patterns.aminmax()
    if has_values(tensor):
        for chunk in chunks(patterns):
            if ((patterns[chunk] != low) & (patterns[chunk] != high)).any():
                return None
    elif not version(tensor):  # A dry run goes by how dropout makes its mask: in place.
        return None
    return as_mask(patterns, lambda chunk: chunk ^ low, torch.stack([low, high]).view(tensor.dtype), keep)


def _expand(restore_bits: Restore, values: Tensor, length: int) -> Tensor:
    bits, every_byte = restore_bits(), torch.arange(256, device=values.device)
    table = values[every_byte[:, None].bitwise_right_shift(every_byte[:8]) & 1]
    rows = values.new_empty(len(bits), 8)
    for chunk in chunks(rows):
        torch.index_select(table, 0, bits[chunk].int(), out=rows[chunk])
    return rows.view(-1)[:length]
