"""Keeps NaN and infinity out of the weights, without stalling a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowmem.core import gradients
from lowmem.core.devices import LateRead
from lowmem.core.tensors import local


class FiniteGuard:
    """Attributes:
    strikes: How many updates in a row were found, too late to skip them, to have had bad gradients.
    """

    def __init__(self, may_defer: bool) -> None:
        self._may_defer = may_defer
        self._losses: list[LateRead] = []
        self._earlier_norm: LateRead | None = None
        self.strikes = 0

    def watch(self, loss: Tensor) -> None:
        """Call this before backward, which then keeps the device busy while the loss is read."""
        self._losses.append(LateRead(loss))

    def forget(self) -> None:
        self._losses.clear()

    def passes(self, loss: Tensor, weights: Sequence[Tensor]) -> bool:
        if not all(each.is_finite() for each in self._losses or [LateRead(loss)]):
            return False
        norm = gradients.total_norm(weights)
        if not (norm.is_cuda and self._may_defer):
            return LateRead(norm).is_finite()
        # Waiting for backward would idle the GPU. So bad gradients are zeroed there, and counted next time.
        if self._earlier_norm is not None:
            self.strikes = 0 if self._earlier_norm.is_finite() else self.strikes + 1
        self._earlier_norm, spoilt = LateRead(norm), ~torch.isfinite(norm)
        for gradient in gradients.gradients_of(weights):
            values = gradient._values() if gradient.is_sparse else local(gradient)
            values.masked_fill_(spoilt.to(values.device), 0)
        return True
