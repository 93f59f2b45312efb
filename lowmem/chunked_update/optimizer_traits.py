"""Learns what state a known optimizer keeps, by stepping a blank copy of it on dummy parameters."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from lowmem._torch.modes import without_dispatch_modes
from lowmem._torch.optimizers import bare_step, is_hook_table
from lowmem.base.randomness import RandomState, global_generators
from lowmem.chunked_update.known_optimizers import known_class, packs_own_state
from lowmem.storage.optimizer_state import is_per_element

_FAR_FROM_ANY_MOMENT = 1e4


class MomentTraits(NamedTuple):
    """An entry of state that has one number for each element of a parameter."""

    signed: bool
    roundable: bool  # False for an average of the parameters, which needs their precision, or if narrow.


# Of any other optimizer's state, only what has one of torch's names is taken to mean what it does there.
USUAL_MOMENTS = {
    **dict.fromkeys(("exp_avg", "momentum_buffer"), MomentTraits(signed=True, roundable=True)),
    **dict.fromkeys(("exp_avg_sq", "max_exp_avg_sq"), MomentTraits(signed=False, roundable=True)),
}


def moments(optimizer: optim.Optimizer) -> dict[str, MomentTraits] | None:
    """The state that it keeps for each element of a matrix. None if that is unknown.

    Unknown code is never tried, since it may count its calls or write to a log.
    """
    if known_class(optimizer) is None or packs_own_state(optimizer):
        return None
    with suppress(Exception), _apart():
        # Weight decay leaks the parameters into the moments, so signs show only beside small ones.
        small, large = _states(optimizer, 0.0), _states(optimizer, _FAR_FROM_ANY_MOMENT)
        signed = {name for name, value in small if value.min() < 0}
        precise = {name for name, value in large if (value / _FAR_FROM_ANY_MOMENT - 1).abs().max() < 0.2}
        return {
            name: MomentTraits(name in signed, name not in precise and value.dtype == torch.float32)
            for name, value in small
        }
    return None


def _states(optimizer: optim.Optimizer, centre: float) -> list[tuple[str, Tensor]]:
    trial, generator = _blank(optimizer), torch.Generator().manual_seed(0)
    draw = partial(torch.randn, 16, 16, generator=generator, dtype=torch.float32)
    params = [(centre + draw()).requires_grad_() for _ in trial.param_groups]
    for group, param in zip(trial.param_groups, params, strict=True):
        group["params"] = [param]
    if isinstance(optimizer, optim.Adagrad):  # In an older torch, only its constructor makes its state.
        trial.state = optim.Adagrad(params).state
    for _ in range(3):
        for param in params:
            param.grad = draw().to_sparse(1) if isinstance(optimizer, optim.SparseAdam) else draw()
        bare_step(trial)
    return [
        (name, value)
        for param in params
        for name, value in trial.state[param].items()
        if is_per_element(value, param) and value.is_floating_point()
    ]


@contextmanager
def _apart() -> Iterator[None]:
    """With real values on the CPU, also during a dry run, and leaving the random state alone."""
    with without_dispatch_modes(), torch.device("cpu"), RandomState((), global_generators()).rewound():
        yield


def _blank(optimizer: optim.Optimizer) -> optim.Optimizer:
    trial: Any = object.__new__(type(optimizer))
    vars(trial).update({k: {} if is_hook_table(k) else v for k, v in vars(optimizer).items() if k != "step"})
    trial.state, trial.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        settings = {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        settings |= {key: False for key in ("capturable", "fused") if key in settings}
        settings |= {"train_mode": True}  # A schedule-free optimizer steps in no other.
        # A warm-up may have the rate at 0 now, where nothing would move.
        trial.param_groups.append({**settings, "lr": settings.get("lr") or 1e-3})
    return trial
