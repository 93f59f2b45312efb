"""Keeps NaN and infinity out of the weights without stalling a GPU, and scales the loss for fp16."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from lowmem._torch.optimizers import takes_found_inf
from lowmem.base import gradients
from lowmem.base.devices import LateRead
from lowmem.errors import LowmemError

_SMALLEST_SCALE = 2.0**-14


class LossScaler:
    """Dynamic loss scaling by torch's GradScaler, which is shown only the gradients' norm.

    That one fp32 number overflows whenever a gradient does. It lets the scaler serve fp16 weights,
    which it otherwise refuses, and leaves the decision to step with the runner: a fused optimizer
    would run its hooks on a skipped step too. The scale stays on the host, so reading it is free.
    """

    def __init__(self, initial: float) -> None:
        self._scaler = torch.amp.GradScaler("cpu", init_scale=initial)

    def scale(self, loss: Tensor) -> Tensor:
        # By a copy of the scale, which may change between two backward passes of one loss.
        scale = self._scaler.scale(torch.ones((), dtype=torch.float32, device="cpu"))
        return (loss.float() if loss.element_size() < 4 else loss) * scale

    def settle(self, norm: Tensor, loss: Tensor) -> float | None:
        """Adjust the scale. Returns the factor that undoes it, or None if the update must be skipped."""
        scale, finite = self._scaler.get_scale(), LateRead(norm).is_finite()
        # A loss that is not finite says nothing about the scale, so the scale is left alone.
        if finite or loss.isfinite():
            witness = torch.zeros((), dtype=torch.float32, device="cpu")
            witness.grad = torch.full_like(witness, 0.0 if finite else torch.inf)
            stand_in = SimpleNamespace(param_groups=[{"params": [witness]}])
            self._scaler.unscale_(cast(torch.optim.Optimizer, stand_in))
            self._scaler.update()
        if not finite and scale < _SMALLEST_SCALE:
            raise LowmemError(
                f"Gradients are not finite even with the loss scaled down to {scale:g}, so scaling is not "
                "the cause. The weights are those of the last good update. Use bf16, or look for an "
                "operation with an infinite slope, such as sqrt or log at 0."
            )
        return 1 / scale if finite else None

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler.load_state_dict(state)


class FiniteGuard:
    """Finds losses and gradients that are not finite, reading each as late as it can.

    Attributes:
        zeroed_in_a_row: How many updates in a row had bad gradients that were found too late to skip them.
    """

    def __init__(self) -> None:
        self._losses: list[LateRead] = []
        self._earlier: LateRead | None = None
        self.zeroed_in_a_row = 0

    def watch(self, loss: Tensor) -> None:
        """Call this before backward, which then keeps the device busy while the loss is read."""
        self._losses.append(LateRead(loss))

    def forget(self) -> None:
        self._losses.clear()

    def loss_passes(self, loss: Tensor) -> bool:
        # Once the latest has arrived, so have all the others.
        passes = all(each.is_finite() for each in reversed(self._losses or [LateRead(loss)]))
        if self._earlier is not None:
            self.zeroed_in_a_row = 0 if self._earlier.is_finite() else self.zeroed_in_a_row + 1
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
        """Give a function that zeroes what is not finite in one gradient, to be counted later."""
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
        """While the optimizer steps, tell it what torch's GradScaler would."""
        vars(self._optimizer)["found_inf"] = self._spoilt
        try:
            yield
        finally:
            del vars(self._optimizer)["found_inf"]

    def was_made(self) -> bool:
        """Whether the step changed the weights. This waits for backward, but not for the step itself."""
        if not self._verdict.value():
            return True
        for weight in self._stateless:  # SGD has made its momentum, and left it unwritten.
            self._optimizer.state.pop(weight, None)
        return False
