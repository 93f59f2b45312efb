"""Stores one bit for each element of a tensor whose backward needs no more.

That is a tensor of two values, such as a dropout mask, or one that backward only compares with bounds, as
that of ReLU does. All tensors here are flat: (elements,) becomes (elements / 8,) bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import has_values, without_dispatch_modes
from lowmem._torch.tensors import version
from lowmem.base.tensors import small_chunks
from lowmem.saved_tensors.packing import Keep, Restore, Use

# Times this, eight bytes that are each 0 or 1 land as the eight bits of the top byte.
_GATHER = 0x0102040810204080
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}
aten = torch.ops.aten
_CLAMPS = {
    "Clamp": lambda x: x.clamp(0, 1),
    "ClampMin": lambda x: x.clamp_min(0),
    "ClampMax": lambda x: x.clamp_max(0),
}


def _as_mask(tensor: Tensor, test: Callable[[Tensor], Tensor], values: Tensor, keep: Keep) -> Restore:
    """Restores `values[1]` where `test` gave anything but zero, and `values[0]` elsewhere."""
    bits = tensor.new_empty(-(-len(tensor) // 8), dtype=torch.uint8)
    for chunk in small_chunks(tensor):
        target = bits[chunk.start // 8 : -(-chunk.stop // 8)]
        flags = tensor.new_zeros(8 * len(target), dtype=torch.bool)
        flags[: chunk.stop - chunk.start].copy_(test(tensor[chunk]))
        target.copy_(flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56))
    return partial(_expand, keep(bits), values, len(tensor))


def _pair(off: float, on: float, like: Tensor) -> Tensor:
    values = like.new_full((2,), off)  # It is filled on the device, since a copy to it would wait.
    values[1:].fill_(on)
    return values


def of_booleans(tensor: Tensor, keep: Keep) -> Restore:
    return _as_mask(tensor, lambda chunk: chunk, _pair(False, True, tensor), keep)


def of_two_values(tensor: Tensor, keep: Keep) -> Restore | None:
    """For a mask in floats, as dropout makes on a CPU. None if there are more than two values."""
    patterns = tensor.view(_SAME_WIDTH[tensor.element_size()])  # These tell -0.0 from 0.0, and match NaN.
    low, high = patterns.aminmax()
    if has_values(tensor):
        for chunk in small_chunks(patterns):
            if ((patterns[chunk] != low) & (patterns[chunk] != high)).any():
                return None
    elif not version(tensor):  # A dry run goes by how dropout makes its mask: in place.
        return None
    return _as_mask(patterns, lambda chunk: chunk ^ low, torch.stack([low, high]).view(tensor.dtype), keep)


def _expand(restore_bits: Restore, values: Tensor, length: int) -> Tensor:
    bits, every_byte = restore_bits(), torch.arange(256, device=values.device)
    table = values[every_byte[:, None].bitwise_right_shift(every_byte[:8]) & 1]
    rows = values.new_empty(len(bits), 8)
    for chunk in small_chunks(rows):
        torch.index_select(table, 0, bits[chunk].int(), out=rows[chunk])
    return rows.view(-1)[:length]


@dataclass(frozen=True)
class BoundsTest:
    """A test of which elements pass their gradient on, for an operation such as ReLU.

    Torch's own backward kernel decides each element, so that bounds and rounding are treated alike.

    Attributes:
        backward: Called with a gradient, the values and `settings`.
        blocking: A value for which that gives zero.
        passing: A value for which it does not.
    """

    backward: Callable[..., Tensor]
    settings: tuple[Any, ...]
    blocking: float
    passing: float

    def pack(self, tensor: Tensor, keep: Keep) -> Restore:
        one = tensor.new_ones(1)

        def test(chunk: Tensor) -> Tensor:
            return self.backward(one.expand_as(chunk), chunk, *self.settings)

        return _as_mask(tensor, test, _pair(self.blocking, self.passing, tensor), keep)

    def fits(self, tensor: Tensor) -> bool:
        """Some CPU kernels let a NaN through or not by its position, which only the NaN itself repeats."""
        consistent = self.backward is aten.threshold_backward or not (tensor.is_cpu and has_values(tensor))
        return consistent or not tensor.max().isnan()


def bounds_test_of(use: Use, dtype: torch.dtype) -> BoundsTest | None:
    kind, settings = use.operation.kind, use.operation.settings
    if not dtype.is_floating_point:
        return None
    if kind == "Relu":
        return BoundsTest(aten.threshold_backward, (0,), 0, 1)
    if kind == "LeakyRelu":
        return BoundsTest(aten.leaky_relu_backward, (0, False), -1, 1)
    if kind == "Hardsigmoid":
        return BoundsTest(aten.hardsigmoid_backward, (), math.inf, 0)
    if kind == "Threshold" and abs(settings["threshold"]) < torch.finfo(dtype).max:
        return BoundsTest(aten.threshold_backward, (settings["threshold"],), -math.inf, math.inf)
    if kind == "Hardtanh":
        return _between(aten.hardtanh_backward, settings["min_val"], settings["max_val"], dtype)
    if kind in _CLAMPS and settings.keys() & {"min", "max"}:  # Bounds that are tensors are not settings.
        backward = _within if clamps_that_include_bounds()[kind] else _strictly_within
        return _between(backward, settings.get("min"), settings.get("max"), dtype)
    return None


def _between(
    backward: Callable[..., Tensor], low: float | None, high: float | None, dtype: torch.dtype
) -> BoundsTest | None:
    limits = torch.finfo(dtype)
    start, end = -limits.max if low is None else low, limits.max if high is None else high
    finite = all(abs(bound) <= limits.max for bound in (start, end))
    if not (finite and end - start > 8 * limits.eps * max(abs(start), abs(end), limits.tiny)):
        return None  # The middle might round to a bound.
    return BoundsTest(backward, (low, high), math.inf if low is None else -math.inf, start / 2 + end / 2)


def _within(_: Tensor, values: Tensor, low: float | None, high: float | None) -> Tensor:
    return (True if low is None else values >= low) & (values == values if high is None else values <= high)


def _strictly_within(_: Tensor, values: Tensor, low: float | None, high: float | None) -> Tensor:
    return (True if low is None else values > low) & (values == values if high is None else values < high)


@cache
def clamps_that_include_bounds() -> dict[str, bool]:
    """Clamping has no backward kernel to ask, and its gradient at a bound is up to the version of torch."""
    with without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad():
        bound = torch.zeros((), device="cpu", requires_grad=True)
        return {kind: bool(torch.autograd.grad(clamp(bound), bound)[0]) for kind, clamp in _CLAMPS.items()}
