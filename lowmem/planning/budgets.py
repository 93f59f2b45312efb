"""A budget as the user writes it, and the bytes that it stands for."""

from collections.abc import Sequence
from typing import Literal

import torch

from lowmem.base.devices import free_bytes
from lowmem.base.sizes import parse_size
from lowmem.core.options import OFFERS
from lowmem.core.strategy import Context, Strategy
from lowmem.errors import ConfigError
from lowmem.model.footprint import bytes_on

Budget = int | Literal["auto", "min"]
# What is left for the allocator's gaps, and on a CPU for Python and the kernels' own buffers.
_USABLE_SHARE = {"cpu": 0.8}
_USABLE_ELSEWHERE = 0.9
_LEAST_GAPS = 40 * 2**20  # Two of the segments in which CUDA's allocator keeps tensors of a few MiB.


def parse_budget(budget: object) -> Budget:
    word = budget.strip().lower() if isinstance(budget, str) else None
    if word in ("auto", "min"):
        return "auto" if word == "auto" else "min"
    try:
        return parse_size(None if isinstance(budget, bool) else budget)  # type: ignore[arg-type]
    except ConfigError as error:
        raise ConfigError(
            f"The budget {budget!r} cannot be read. {error} 'auto' and 'min' work too."
        ) from None


def usable_bytes(device: torch.device) -> int:
    """What more a job may take of the device's memory."""
    if device.type == "cpu":
        torch.ones(256, 256).mm(torch.ones(256, 256))  # The kernels' threads take their stacks now.
    free = free_bytes(device)
    usable = int(_USABLE_SHARE.get(device.type, _USABLE_ELSEWHERE) * free)
    return min(usable, max(free // 2, free - _LEAST_GAPS)) if device.type == "cuda" else usable


def opening_strategies(context: Context, given: Sequence[Strategy], budget: Budget) -> list[Strategy]:
    """What a job needs before its first plan, so that the budget holds from the first byte."""
    limit = None if budget == "min" else budget
    if limit == "auto":
        limit = usable_bytes(context.device) + bytes_on(context.device, context.model)
    offers = (offer for offer in OFFERS if not any(isinstance(each, offer.kind) for each in given))
    return [strategy for offer in offers if (strategy := offer.opening(context, limit)) is not None]
