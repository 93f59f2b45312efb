"""The micro-batches that make one update, each with the share that makes them equal one large batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem.base import gradients
from lowmem.base.devices import LateRead
from lowmem.loss.counts import Guard
from lowmem.loss.loss_share import PendingShare, Share


class _Unread(NamedTuple):
    """A micro-batch whose share is still on its way from the GPU."""

    arriving: LateRead
    share_of: Callable[[LateRead], float]
    samples: int
    names: list[str]  # The names of its logged scalars.


@dataclass
class RunningLoss:
    """A running loss over micro-batches, equal to the loss of the micro-batches joined."""

    weighted_sum: Any = 0.0
    total_share: Any = 0.0  # A tensor while any share is on the device.
    constant: float | None = None  # The denominator, as long as it may be the same for any batch size.
    micro_batches: int = 0
    guard: Guard | None = None  # Its excess is that of all the micro-batches.

    def add(self, loss: Tensor | float, share: Any, counted: bool, guard: Guard | None = None) -> None:
        self._add_guard(guard)
        still_constant = not counted and (self.micro_batches == 0 or self.constant == share)
        self.constant = share if still_constant else None
        self.weighted_sum = self.weighted_sum + loss * share
        self.total_share = self.total_share + share
        self.micro_batches += 1

    def merge(self, other: "RunningLoss") -> None:
        if other.micro_batches:
            self._add_guard(other.guard)
            self.constant = (
                other.constant if self.micro_batches == 0 or self.constant == other.constant else None
            )
            self.weighted_sum = self.weighted_sum + other.weighted_sum
            self.total_share += other.total_share
            self.micro_batches += other.micro_batches

    @property
    def denominator(self) -> Any:
        if self.guard is None:
            return self.constant or self.total_share
        return max(self.total_share - self.guard.excess + self.guard.offset, self.guard.floor)

    @property
    def loss(self) -> Tensor:
        return self.weighted_sum / self.denominator

    def _add_guard(self, guard: Guard | None) -> None:
        if guard is not None:
            self.guard = guard._replace(excess=guard.excess + (self.guard.excess if self.guard else 0.0))


@dataclass
class AccumulationWindow:
    """The micro-batches that have been accumulated towards the next update.

    The gradients hold the sum of `share * loss / unit` over the micro-batches. `unit` is a guess at the
    final denominator, so that they have their true size from the start, which fp16 needs.
    """

    running: RunningLoss = field(default_factory=RunningLoss)
    batches: int = 0
    samples: int = 0
    unit: float = 0.0
    scalars: dict[str, list[Any]] = field(default_factory=dict)  # Each name's sum and sample count.
    missing_batches: int = 0  # Those of `batches` that came after this process's data had ended.
    gradient_norm: Tensor | None = None  # It is set if joining the processes has measured it.

    def __post_init__(self) -> None:
        self._unread: list[_Unread] = []
        self._share_read = 0.0

    def add(self, loss: Tensor, share: Share, scalars: dict[str, Any], samples: int) -> None:
        self.read()
        self.running.add(loss, *share)
        self._log(scalars, samples)

    def add_unread(self, loss: Tensor, count: PendingShare, scalars: dict[str, Any], samples: int) -> None:
        """Add a micro-batch whose share is unknown. Until `read`, it counts as if it had labels."""
        if not self._unread:
            self._share_read = self.running.total_share
        self._unread.append(_Unread(LateRead(count.denominators), count.share_of, samples, list(scalars)))
        self.running.add(loss, count.share, counted=True)
        self._log({name: count.or_zero(value) for name, value in scalars.items()}, samples)

    def read(self) -> "AccumulationWindow":
        """Bring the shares to the host. That waits for the last forward, while its backward runs."""
        unread, self._unread = self._unread, []
        if unread:
            unread[-1].arriving.value()
            self.running.total_share = self._share_read
        for micro_batch in unread:
            self.running.total_share += (share := micro_batch.share_of(micro_batch.arriving))
            if not share:
                self.running.micro_batches -= 1
                self.samples -= micro_batch.samples
                for name in micro_batch.names:
                    self.scalars[name][1] -= micro_batch.samples
        if unread:
            self.scalars = {name: entry for name, entry in self.scalars.items() if entry[1]}
        return self

    def fit_unit(self, share: float, counted: bool, expected_passes: int, parameters: list[Tensor]) -> None:
        """Set or grow `unit` for a micro-batch with this share."""
        if not self.unit:
            self.unit = share * (expected_passes if counted else 1)
        if share > self.unit:
            growth = 2.0 ** math.ceil(math.log2(share / self.unit))  # A power of two is free of rounding.
            gradients.multiply(parameters, 1 / growth)
            self.unit *= growth

    @property
    def gradient_factor(self) -> Any:
        return self.unit / self.running.denominator

    def _log(self, scalars: dict[str, Tensor | float], samples: int) -> None:
        self.samples += samples
        for name, value in scalars.items():
            total, count = self.scalars.get(name, (0.0, 0))
            self.scalars[name] = [total + value * samples, count + samples]

    def as_numbers(self) -> list[Any]:
        """What `joined` needs of it, in a form to tell other processes."""
        running = self.running
        constant, guard = running.constant and float(running.constant), running.guard
        loss = [float(running.weighted_sum), float(running.total_share), constant, running.micro_batches]
        scalars = [[name, float(total), count] for name, (total, count) in self.scalars.items()]
        return [loss, guard and list(map(float, guard)), self.samples, scalars, self.missing_batches]

    @classmethod
    def joined(cls, of_processes: Sequence[list[Any]], batches: int) -> "AccumulationWindow":
        whole = cls(RunningLoss(torch.zeros((), dtype=torch.float64)), batches, missing_batches=batches)
        for loss, guard, samples, scalars, missing_batches in of_processes:
            whole.running.merge(replace(RunningLoss(*loss), guard=guard and Guard(*guard)))
            whole.samples += samples
            whole.missing_batches = min(whole.missing_batches, missing_batches)
            for name, total, count in scalars:
                earlier_total, earlier_count = whole.scalars.get(name, (0.0, 0))
                whole.scalars[name] = [earlier_total + total, earlier_count + count]
        whole.unit = whole.running.denominator
        return whole
