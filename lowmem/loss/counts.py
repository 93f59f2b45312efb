"""Sees what a forward does to a count before it divides by it, which the autograd graph does not show.

In `x.sum() / mask.sum().clamp(min=1)`, the batch's divisor is the clamped sum of the micro-batches'
counts, and not the sum of their divisors.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowmem.base.tensors import storage_of

_CASTS = {"to", "float", "double", "half", "bfloat16", "long", "int", "type", "type_as", "detach", "clone"}
_FLOORS = {"clamp", "clamp_min", "clip", "maximum", "max"}


class Guard(NamedTuple):
    """What keeps a divisor from 0. The divisor is `max(count + offset, floor)`, or `count + excess`."""

    excess: float = 0.0
    offset: float = 0.0
    floor: float = 0.0


class _Count(NamedTuple):
    """A number that is `max(scale * raw + offset, floor)`, if it `is_known`."""

    raw: Tensor
    scale: float = 1.0
    offset: Any = 0.0
    floor: Any = 0.0
    is_known: bool = True

    @property
    def is_guarded(self) -> bool:
        return self.is_known and any(isinstance(each, Tensor) or each for each in (self.offset, self.floor))


class CountWatch(TorchFunctionMode):
    """Follows each sum without a gradient through one forward, for as long as it stays a single number."""

    def __init__(self) -> None:
        super().__init__()
        self._of_tensors: dict[Any, _Count] = {}  # By storage.
        self._of_numbers: dict[float, _Count] = {}  # Those that Python has read.
        self._read: list[_Count] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or not (_is_scalar(output) or type(output) in (bool, int, float)):
            return output
        name, operands = getattr(func, "__name__", "").strip("_"), [*args, *(kwargs or {}).values()]
        counts = [count for each in operands if (count := self._count_of(each))]
        if not isinstance(output, Tensor):
            if counts and name in ("item", "int", "float", "bool"):
                self._of_numbers[float(output)] = counts[0]
                self._read.append(counts[0])
        elif counts:
            others = [each for each in operands if each is not None and not self._count_of(each)]
            self._of_tensors[storage_of(output)] = _after(name, counts, others, kwargs or {})
        elif name in ("sum", "count_nonzero"):
            self._of_tensors[storage_of(output)] = _Count(output.clone())
        return output

    def _count_of(self, value: Any) -> _Count | None:
        return self._of_tensors.get(storage_of(value)) if _is_scalar(value) else None

    def _behind(self, divisor: Tensor | float | None) -> _Count | None:
        return self._of_numbers.get(divisor) if isinstance(divisor, float) else self._count_of(divisor)

    def is_plain(self, divisor: Tensor | float | None) -> bool:
        """Whether the divisor was not seen to be anything but a count."""
        count = self._behind(divisor)
        return count is None or (count.is_known and not count.is_guarded)

    def guard_of(self, divisor: Tensor | float | None, denominator: float) -> Guard | None:
        """The guard on a divisor, in the units of the `denominator` that the divisor is a factor of."""
        if divisor is None or (count := self._behind(divisor)) is None or not count.is_guarded:
            return None
        unit = denominator / (float(divisor) or 1)
        excess = denominator - unit * count.scale * float(count.raw)
        return Guard(excess, unit * float(count.offset), unit * float(count.floor))

    def may_hide_a_zero(self, divisor: Tensor | float | None, denominator: float) -> bool:
        """Whether a count of 0 was replaced in a way that cannot be undone, as `max(1, count)` does."""
        count = self._behind(divisor)
        suspects = [count] if count and not count.is_known else self._read if denominator == 1 else []
        return bool(denominator) and any(not each.raw for each in suspects)


def _is_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.numel() == 1 and not value.requires_grad


def _after(name: str, counts: list[_Count], others: list[Any], kwargs: dict[str, Any]) -> _Count:
    count = counts[0]
    if name in _CASTS or name in ("sum", "view", "reshape", "squeeze", "unsqueeze"):
        return count
    if len(counts) == 2 and name in ("add", "iadd") and all(each[1:] == (1, 0, 0, True) for each in counts):
        return _Count(count.raw + counts[1].raw)
    if len(counts) == len(others) == 1 and (type(other := others[0]) in (int, float) or _is_scalar(other)):
        if name in _FLOORS and "max" not in kwargs and not count.floor:
            return count._replace(floor=other)
        if name in ("add", "radd", "iadd"):
            return count._replace(offset=count.offset + other, floor=count.floor and count.floor + other)
        if name in ("mul", "rmul", "div", "truediv") and not isinstance(other, Tensor) and other > 0:
            factor = other if name.endswith("mul") else 1 / other
            return count._replace(
                scale=factor * count.scale, offset=factor * count.offset, floor=factor * count.floor
            )
    return count._replace(is_known=False)
