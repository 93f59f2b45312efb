"""Keeps NaN and infinity out of the weights, without stalling a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lowmem.core import gradients
from lowmem.core.devices import LateRead


class FiniteGuard:
    """Attributes:
    strikes: How many updates in a row were found, too late to skip them, to have had bad gradients.
    """

    def __init__(self, may_defer: bool) -> None:
        self._may_defer = may_defer
        self._losses: list[LateRead] = []
        self._earlier: LateRead | None = None
        self.strikes = 0

    def watch(self, loss: Tensor) -> None:
        """Call this before backward, which then keeps the device busy while the loss is read."""
        self._losses.append(LateRead(loss))

    def forget(self) -> None:
        self._losses.clear()

    def loss_passes(self, loss: Tensor) -> bool:
        if self._earlier is not None:
            self.strikes = 0 if self._earlier.is_finite() else self.strikes + 1
            self._earlier = None
        return all(each.is_finite() for each in self._losses or [LateRead(loss)])

    def gradients_pass(self, norm: Tensor, weights: Sequence[Tensor] | None) -> bool:
        """`weights` hold the gradients, unless those are yet to be computed."""
        if weights is None or not (norm.is_cuda and self._may_defer):
            return LateRead(norm).is_finite()
        # Waiting for backward would idle the GPU. So bad gradients are zeroed there, and counted next time.
        self._earlier, spoilt = LateRead(norm), ~torch.isfinite(norm)
        for gradient in gradients.gradients_of(weights):
            gradients.values_of(gradient).masked_fill_(spoilt.to(gradient.device), 0)
        return True

    @contextmanager
    def repairing(self) -> Iterator[Callable[[Tensor], None]]:
        """For gradients that are used one by one: what is not finite is zeroed, and counted next time."""
        total = gradients.RunningNorm()

        def repair(gradient: Tensor) -> None:
            total.add(gradient)
            gradients.values_of(gradient).nan_to_num_(0, 0, 0)

        yield repair
        self._earlier = LateRead(total.norm)
