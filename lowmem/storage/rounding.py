"""Stochastic rounding, under which updates too small for 16 bits still add up on average."""

import math
from typing import Any

import torch
from torch import Tensor

_FP32_EXPONENT = 0x7F800000
_NOISE_BITS = 12  # All that fp32 has left beside fp16's 11.


class StochasticRounder:
    """A source of rounding noise. Its generator is its own, so the model draws as in the plain loop."""

    def __init__(self, stream: int = 0) -> None:
        self._stream, self._rounds = stream, 0
        self._noise: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._uses = 0

    def finish_round(self) -> None:
        self._rounds += 1
        self._noise, self._uses = {}, 0

    def take_back_round(self) -> None:
        """For an update that turned out to be skipped."""
        self._rounds -= 1

    def rounded(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        """Round fp32 `exact` in place to values that `dtype` holds: up or down, by how near each is."""
        limits = torch.finfo(dtype)
        spacing = (exact.view(torch.int32) & _FP32_EXPONENT).view(torch.float32).mul_(limits.eps)
        spacing.clamp_(min=max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny))
        return exact.div_(spacing).add_(self.noise_for(exact, dtype)).floor_().mul_(spacing)

    def noise_for(self, tensor: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Uniform in (0, 1), in as many bits as fp32 has left beside those of `dtype`."""
        # Random numbers are slow, and need only be fresh for each element in each round. So one
        # table serves the whole round, at shifting offsets.
        size, key = tensor.numel(), (tensor.device, dtype)
        if key not in self._noise or len(self._noise[key]) < size + 1024:
            generator = torch.Generator(tensor.device).manual_seed(self._rounds + self._stream * 2**31)
            levels = 2 ** (_NOISE_BITS + int(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.half).eps)))
            noise = torch.empty(size + 1024, dtype=torch.float32, device=tensor.device)
            self._noise[key] = noise.random_(levels, generator=generator).add_(0.5).div_(levels)
        self._uses += 1
        offset = self._uses % 1024
        return self._noise[key][offset : offset + size].view(tensor.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self._rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rounds = state["rounds"]
