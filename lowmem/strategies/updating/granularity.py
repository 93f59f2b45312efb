"""Finds how finely an optimizer's step can be divided without changing its result."""

import copy
import enum
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim

from lowmem.core.randomness import RandomState, global_generators

_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
# Large enough for the optimizers that factor or quantize only large tensors.
_TRIAL_SHAPES = {1: (4096,), 2: (256, 160)}


class Granularity(enum.Enum):
    ROWS = enum.auto()
    TENSORS = enum.auto()
    WHOLE = enum.auto()


def bare_step(optimizer: optim.Optimizer) -> None:
    """A step without the hooks and scheduler bookkeeping that belong once to each update."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def granularity(optimizer: optim.Optimizer) -> Granularity:
    """Known for torch's element-wise optimizers. Any other is tried on a few made-up weights."""
    if type(optimizer) in _ELEMENT_WISE:
        return Granularity.ROWS
    if type(optimizer) is optim.SparseAdam:
        return Granularity.TENSORS
    with RandomState((), global_generators()).rewound():
        try:
            expected = _trial(optimizer, Granularity.WHOLE)
            for finer in (Granularity.ROWS, Granularity.TENSORS):
                if torch.allclose(_trial(optimizer, finer), expected, rtol=1e-4, atol=1e-9):
                    return finer
        except Exception:  # One that cannot be tried is not known to be divisible.
            pass
    return Granularity.WHOLE


def _trial(optimizer: optim.Optimizer, cut: Granularity) -> Tensor:
    """How far a blank copy of the optimizer moves fixed weights in three steps."""
    trial = object.__new__(type(optimizer))
    shared = {"state", "param_groups", "step"}
    vars(trial).update(
        {
            k: {} if k.endswith("hooks") else copy.deepcopy(v)
            for k, v in vars(optimizer).items()
            if k not in shared
        }
    )
    trial.state, trial.param_groups = defaultdict(dict), []
    generator = torch.Generator().manual_seed(0)

    def draw(shape: torch.Size | tuple[int, ...]) -> Tensor:
        # Uneven from row to row and tensor to tensor, so that any norm or mean over them shows.
        rows = torch.linspace(0.1, 3, shape[0], dtype=torch.float64).view(-1, *[1] * (len(shape) - 1))
        scale = 0.1 + torch.rand((), generator=generator, dtype=torch.float64)
        return torch.randn(shape, generator=generator, dtype=torch.float64) * rows * scale

    weights: list[tuple[dict[str, Any], Tensor, list[Tensor]]] = []
    for group in optimizer.param_groups:
        settings = {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        # A warm-up may have the rate at 0 now, where every way of stepping looks the same.
        trial.param_groups.append({**settings, "lr": settings.get("lr") or 1e-3})
        for rank in sorted({min(2, max(1, weight.ndim)) for weight in group["params"]}) * 2:
            whole = draw(_TRIAL_SHAPES[rank])
            parts = list(whole.chunk(2 if cut is Granularity.ROWS else 1))
            weights.append(
                (trial.param_groups[-1], whole, [part.detach().requires_grad_() for part in parts])
            )
    before = torch.cat([whole.flatten() for _, whole, _ in weights])
    for _ in range(3):
        for _, whole, parts in weights:
            for part, gradient in zip(parts, draw(whole.shape).chunk(len(parts)), strict=True):
                part.grad = gradient
        pairs = [(group, part) for group, _, parts in weights for part in parts]
        for batch in [pairs] if cut is Granularity.WHOLE else [[pair] for pair in pairs]:
            for group in trial.param_groups:
                group["params"] = [part for owner, part in batch if owner is group]
            bare_step(trial)
    return torch.cat([whole.flatten() for _, whole, _ in weights]) - before
