"""Dynamic loss scaling, which keeps fp16 gradients from underflowing."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from lowmem.core.devices import LateRead
from lowmem.core.errors import LowmemError
from lowmem.core.tensors import size_in_bytes

_SMALLEST_SCALE = 2.0**-14
_LARGEST_GUARDED_BUFFER = 2**20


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


class BufferGuard:
    """Undoes what a skipped update's forward passes wrote into running statistics."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._saved = [(owner, name, buffer, buffer.clone()) for owner, name, buffer in _guarded(modules)]

    @staticmethod
    def size_for(modules: Sequence[nn.Module]) -> int:
        return sum(size_in_bytes(buffer) for _, _, buffer in _guarded(modules))

    def restore(self) -> None:
        for owner, name, buffer, before in self._saved:
            # A buffer that changed shape is a cache, whose size the module remembers elsewhere.
            if getattr(getattr(owner, name, None), "shape", None) == before.shape:
                buffer.data.copy_(before)
                setattr(owner, name, buffer)


def _guarded(modules: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for owner in (each for module in modules for each in module.modules()):
        for name, buffer in owner.named_buffers(recurse=False):
            # A larger buffer is a table or a quantized weight, and a copy would cost real memory.
            if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_GUARDED_BUFFER:
                yield owner, name, buffer
