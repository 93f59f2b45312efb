"""The pieces that make one update, weighted so that they equal one large batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem.base import gradients
from lowmem.base.devices import LateRead
from lowmem.loss.loss_share import PendingShare


class _Unread(NamedTuple):
    arriving: LateRead
    weigh: Callable[[LateRead], float]
    samples: int
    names: list[str]  # Of its scalars.


@dataclass
class RunningLoss:
    """A running loss over pieces, equal to the loss of the pieces joined."""

    weighted_sum: Any = 0.0
    total_weight: Any = 0.0  # A tensor while any weight is on the device.
    constant: float | None = None  # The denominator, as long as it may be the same for any batch size.
    pieces: int = 0

    def add(self, loss: Tensor | float, weight: Any, counted: bool) -> None:
        still_constant = not counted and (self.pieces == 0 or self.constant == weight)
        self.constant = weight if still_constant else None
        self.weighted_sum = self.weighted_sum + loss * weight
        self.total_weight = self.total_weight + weight
        self.pieces += 1

    def merge(self, other: "RunningLoss") -> None:
        if other.pieces:
            self.constant = other.constant if self.pieces == 0 or self.constant == other.constant else None
            self.weighted_sum = self.weighted_sum + other.weighted_sum
            self.total_weight += other.total_weight
            self.pieces += other.pieces

    @property
    def denominator(self) -> Any:
        return self.constant or self.total_weight

    @property
    def loss(self) -> Tensor:
        return self.weighted_sum / self.denominator


@dataclass
class AccumulationWindow:
    """What has been gathered towards the next update.

    The gradients hold the sum of `weight * loss / unit` over the pieces. `unit` is a guess at the
    final denominator, so that they have their true size from the start, which fp16 needs.
    """

    tally: RunningLoss = field(default_factory=RunningLoss)
    batches: int = 0
    samples: int = 0
    unit: float = 0.0
    scalars: dict[str, list[Any]] = field(default_factory=dict)  # Each name's sum and sample count.

    def __post_init__(self) -> None:
        self._unread: list[_Unread] = []
        self._weight_read = 0.0

    def add(self, loss: Tensor, weight: float, counted: bool, scalars: dict[str, Any], samples: int) -> None:
        self.read()
        self.tally.add(loss, weight, counted)
        self._log(scalars, samples)

    def add_unread(self, loss: Tensor, count: PendingShare, scalars: dict[str, Any], samples: int) -> None:
        """Until `read`, the piece counts as if it had labels."""
        if not self._unread:
            self._weight_read = self.tally.total_weight
        self._unread.append(_Unread(LateRead(count.denominators), count.weigh, samples, list(scalars)))
        self.tally.add(loss, count.weight, counted=True)
        self._log({name: count.or_zero(value) for name, value in scalars.items()}, samples)

    def read(self) -> "AccumulationWindow":
        """Bring the weights to the host. That waits for the last forward, while its backward runs."""
        unread, self._unread = self._unread, []
        if unread:
            unread[-1].arriving.value()
            self.tally.total_weight = self._weight_read
        for piece in unread:
            self.tally.total_weight += (weight := piece.weigh(piece.arriving))
            if not weight:
                self.tally.pieces -= 1
                self.samples -= piece.samples
                for name in piece.names:
                    self.scalars[name][1] -= piece.samples
        if unread:
            self.scalars = {name: entry for name, entry in self.scalars.items() if entry[1]}
        return self

    def fit_unit(self, weight: float, counted: bool, expected_pieces: int, parameters: list[Tensor]) -> None:
        """Set or grow `unit` for a piece of this weight."""
        if not self.unit:
            self.unit = weight * (expected_pieces if counted else 1)
        if weight > self.unit:
            growth = 2.0 ** math.ceil(math.log2(weight / self.unit))  # A power of two is free of rounding.
            gradients.multiply(parameters, 1 / growth)
            self.unit *= growth

    @property
    def gradient_factor(self) -> Any:
        return self.unit / self.tally.denominator

    def _log(self, scalars: dict[str, Tensor | float], samples: int) -> None:
        self.samples += samples
        for name, value in scalars.items():
            total, count = self.scalars.get(name, (0.0, 0))
            self.scalars[name] = [total + value * samples, count + samples]

    def as_numbers(self) -> "AccumulationWindow":
        """A copy that holds no tensors, to send to other processes."""
        scalars = {name: [float(total), count] for name, (total, count) in self.scalars.items()}
        tally = replace(self.tally, weighted_sum=float(self.tally.weighted_sum))
        return replace(self, tally=tally, scalars=scalars)

    @classmethod
    def joined(cls, windows: Sequence["AccumulationWindow"]) -> "AccumulationWindow":
        whole = cls(RunningLoss(torch.zeros((), dtype=torch.float64)), windows[0].batches)
        for window in windows:
            whole.tally.merge(window.tally)
            whole.samples += window.samples
            for name, (total, count) in window.scalars.items():
                earlier_total, earlier_count = whole.scalars.get(name, (0.0, 0))
                whole.scalars[name] = [earlier_total + total, earlier_count + count]
        whole.unit = whole.tally.denominator
        return whole

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.read())

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "AccumulationWindow":
        return cls(**{**state, "tally": RunningLoss(**state["tally"]), "scalars": dict(state["scalars"])})
