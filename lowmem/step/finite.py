"""Keeps NaN and infinity out of the weights, without stalling a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lowmem._torch.optimizers import takes_found_inf
from lowmem.base import gradients
from lowmem.base.devices import LateRead


class FiniteGuard:
    """Attributes:
    strikes: How many updates in a row were found, too late to skip them, to have had bad gradients.
    """

    def __init__(self) -> None:
        self._losses: list[LateRead] = []
        self._earlier: LateRead | None = None
        self.strikes = 0

    def watch(self, loss: Tensor) -> None:
        """Call this before backward, which then keeps the device busy while the loss is read."""
        self._losses.append(LateRead(loss))

    def forget(self) -> None:
        self._losses.clear()

    def loss_passes(self, loss: Tensor) -> bool:
        # Once the latest has arrived, so have all the others.
        passes = all(each.is_finite() for each in reversed(self._losses or [LateRead(loss)]))
        if self._earlier is not None:
            self.strikes = 0 if self._earlier.is_finite() else self.strikes + 1
            self._earlier = None
        return passes

    def zero_if_not_finite(self, norm: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Zero bad gradients on the device, and count them next time. Returns their new norm."""
        self._earlier, spoilt = LateRead(norm), ~torch.isfinite(norm)
        for gradient in gradients.gradients_of(weights):
            gradients.values_of(gradient).masked_fill_(spoilt.to(gradient.device), 0)
        return norm.masked_fill(spoilt, 0)

    @contextmanager
    def repairing(self) -> Iterator[Callable[[Tensor], None]]:
        """For gradients that are used one by one: what is not finite is zeroed, and counted next time."""
        total = gradients.RunningNorm()

        def repair(gradient: Tensor) -> None:
            total.add(gradient)
            gradients.values_of(gradient).nan_to_num_(0, 0, 0)

        yield repair
        self._earlier = LateRead(total.norm)


class ConditionalStep:
    """A fused optimizer's step, which changes nothing if the loss or the gradients are not finite."""

    def __init__(self, optimizer: torch.optim.Optimizer, loss: Tensor, norm: Tensor) -> None:
        self._optimizer = optimizer
        self._spoilt = (~(norm.isfinite() & loss.isfinite())).float()
        self._verdict = LateRead(self._spoilt)
        self._stateless = [
            each for each in gradients.parameters_of(optimizer) if not optimizer.state.get(each)
        ]

    @staticmethod
    def suits(optimizer: torch.optim.Optimizer) -> bool:
        return takes_found_inf(optimizer) and all(
            group.get("fused") and all(weight.is_cuda for weight in group["params"])
            for group in optimizer.param_groups
        )

    @contextmanager
    def queuing(self) -> Iterator[None]:
        """Around the optimizer's step. It is told as torch's GradScaler would tell it."""
        vars(self._optimizer)["found_inf"] = self._spoilt
        try:
            yield
        finally:
            del vars(self._optimizer)["found_inf"]

    def was_made(self) -> bool:
        """Waits for backward, but not for the step itself."""
        if not self._verdict.value():
            return True
        for weight in self._stateless:  # SGD has made its momentum, and left it unwritten.
            self._optimizer.state.pop(weight, None)
        return False
