from dataclasses import dataclass

import torch

from lowmem.core.devices import fast_low_precision
from lowmem.core.errors import ConfigError
from lowmem.core.gradients import HALF_DTYPES
from lowmem.core.strategy import Context, Hooks, Strategy
from lowmem.strategies.worth import judged_once

_INITIAL_SCALE = 2.0**16  # GradScaler's default.


@dataclass(frozen=True, repr=False)
class Autocast(Strategy):
    """Mixed precision: fp32 weights, with forward and its activations in 16 bits. Lossy.

    Args:
        dtype: torch.bfloat16, or torch.float16, which brings a GradScaler. By default bf16, unless
            the device has no native support for it.
    """

    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            require_half_dtype(self.dtype)

    @property
    def exact(self) -> bool:
        return False

    def hooks(self, context: Context) -> Hooks:
        dtype = self.dtype or fast_low_precision(context.device)
        trained = {weight.dtype for weight in context.model.parameters() if weight.requires_grad}
        if trained == {torch.float64}:
            raise ConfigError(
                f"{self!r} would do nothing, since autocast leaves float64 weights alone. "
                "Call model.float() first, or remove the strategy."
            )
        if dtype == torch.float16 and torch.float16 in trained:
            raise ConfigError(
                f"{self!r} needs fp32 weights to update, but this model's are fp16, which optimizers turn "
                "into NaN. Call model.float() first, or use Half(), which trains fp16 weights safely."
            )
        # Each 16-bit activation frees its own size, and each weight's cast copy is new.
        judge = judged_once(
            self, context, lambda activations, cast_weights: activations - cast_weights, dtype
        )
        return Hooks(
            autocast=dtype,
            around_forward=judge,
            loss_scale=_INITIAL_SCALE if dtype == torch.float16 else None,
        )


def require_half_dtype(dtype: object) -> None:
    if dtype not in HALF_DTYPES:
        raise ConfigError(
            f"dtype is {dtype!r}, not a 16-bit float type. Pass torch.bfloat16 or torch.float16."
        )
