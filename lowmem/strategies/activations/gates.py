"""Operations such as ReLU, whose backward asks only which side of a bound each value is on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import has_values, without_dispatch_modes
from lowmem.saved_tensors.packing import Keep, Restore, Use
from lowmem.strategies.activations import masks

aten = torch.ops.aten
_CLAMPS = {
    "Clamp": lambda x: x.clamp(0, 1),
    "ClampMin": lambda x: x.clamp_min(0),
    "ClampMax": lambda x: x.clamp_max(0),
}


@dataclass(frozen=True)
class Gate:
    """Torch's own backward kernel decides each element, so that bounds and rounding are treated alike.

    Attributes:
        backward: Called with a gradient, the values and `settings`.
        closed: A value for which that gives zero.
        open: A value for which it does not.
    """

    backward: Callable[..., Tensor]
    settings: tuple[Any, ...]
    closed: float
    open: float

    def pack(self, tensor: Tensor, keep: Keep) -> Restore:
        one = tensor.new_ones(1)

        def test(chunk: Tensor) -> Tensor:
            return self.backward(one.expand_as(chunk), chunk, *self.settings)

        return masks.as_mask(tensor, test, masks.pair(self.closed, self.open, tensor), keep)

    def fits(self, tensor: Tensor) -> bool:
        """Some CPU kernels let a NaN through or not by its position, which only the NaN itself repeats."""
        consistent = self.backward is aten.threshold_backward or not (tensor.is_cpu and has_values(tensor))
        return consistent or not tensor.max().isnan()


def gate_of(use: Use, dtype: torch.dtype) -> Gate | None:
    kind, settings = use.operation.kind, use.operation.settings
    if not dtype.is_floating_point:
        return None
    if kind == "Relu":
        return Gate(aten.threshold_backward, (0,), 0, 1)
    if kind == "LeakyRelu":
        return Gate(aten.leaky_relu_backward, (0, False), -1, 1)
    if kind == "Hardsigmoid":
        return Gate(aten.hardsigmoid_backward, (), math.inf, 0)
    if kind == "Threshold" and abs(settings["threshold"]) < torch.finfo(dtype).max:
        return Gate(aten.threshold_backward, (settings["threshold"],), -math.inf, math.inf)
    if kind == "Hardtanh":
        return _between(aten.hardtanh_backward, settings["min_val"], settings["max_val"], dtype)
    if kind in _CLAMPS and settings.keys() & {"min", "max"}:  # Bounds that are tensors are not settings.
        backward = _within if clamps_that_include_bounds()[kind] else _strictly_within
        return _between(backward, settings.get("min"), settings.get("max"), dtype)
    return None


def _between(
    backward: Callable[..., Tensor], low: float | None, high: float | None, dtype: torch.dtype
) -> Gate | None:
    limits = torch.finfo(dtype)
    start, end = -limits.max if low is None else low, limits.max if high is None else high
    finite = all(abs(bound) <= limits.max for bound in (start, end))
    if not (finite and end - start > 8 * limits.eps * max(abs(start), abs(end), limits.tiny)):
        return None  # The middle might round to a bound.
    return Gate(backward, (low, high), math.inf if low is None else -math.inf, start / 2 + end / 2)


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
