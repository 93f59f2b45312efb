"""Dynamic loss scaling, which keeps fp16 gradients from underflowing."""

from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from lowmem.base.devices import LateRead
from lowmem.errors import LowmemError

_SMALLEST_SCALE = 2.0**-14


class LossScaler:
    """torch's GradScaler, shown only the gradients' norm.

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
