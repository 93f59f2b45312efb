"""Learns what an optimizer does by stepping a blank copy of it on dummy parameters."""

import copy
import enum
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from lowmem._torch.modes import TorchDispatchMode, without_dispatch_modes
from lowmem._torch.optimizers import bare_step
from lowmem.base.nested import tensors_in
from lowmem.base.randomness import RandomState, global_generators
from lowmem.storage.optimizer_state import is_per_element

_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
# These treat each tensor alone and pack its state themselves. A trial would compile their kernels.
_PACKING_LIBRARIES = ("bitsandbytes.", "torchao.")
# Large enough for the optimizers that factor or quantize only large tensors.
_TRIAL_SHAPES = {1: (4096,), 2: (256, 160)}
_FAR_FROM_ANY_MOMENT = 1e4


class Granularity(enum.Enum):
    """How finely a step can be divided without changing its result."""

    ROWS = enum.auto()
    TENSORS = enum.auto()
    WHOLE = enum.auto()


class MomentTraits(NamedTuple):
    """An entry of state that has one number for each element of a parameter."""

    signed: bool
    roundable: bool  # False for an average of the parameters, which needs their precision, or if narrow.


def packs_own_state(optimizer: optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith(_PACKING_LIBRARIES) and hasattr(optimizer, "defaults")


def granularity(optimizer: optim.Optimizer) -> Granularity:
    """Known for torch's element-wise optimizers. Any other is tried."""
    if type(optimizer) in _ELEMENT_WISE:
        return Granularity.ROWS
    if type(optimizer) is optim.SparseAdam or packs_own_state(optimizer):
        return Granularity.TENSORS
    with suppress(Exception), _apart():  # One that cannot be tried is not known to be divisible.
        watcher = _ReductionWatcher()
        expected, counts_steps = _trial(optimizer, Granularity.WHOLE, watcher)
        # One that takes a norm of a tensor may act on it only now and then, which no short trial shows.
        cuts = [Granularity.TENSORS] if watcher.saw_reduction else [Granularity.ROWS, Granularity.TENSORS]
        for cut in cuts if expected.any() and not counts_steps else ():
            if torch.allclose(_trial(optimizer, cut, watcher)[0], expected, rtol=1e-4, atol=1e-9):
                return cut
    return Granularity.WHOLE


def moments(optimizer: optim.Optimizer) -> dict[str, MomentTraits] | None:
    """The state that it keeps for each element of a matrix. None if it cannot be tried."""
    if packs_own_state(optimizer):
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
            param.grad = draw().to_sparse(1) if type(optimizer) is optim.SparseAdam else draw()
        bare_step(trial)
    return [
        (name, value)
        for param in params
        for name, value in trial.state[param].items()
        if is_per_element(value, param) and value.is_floating_point()
    ]


class _ReductionWatcher(TorchDispatchMode):
    """A mode that notes whether any operator gives fewer elements than it takes."""

    saw_reduction = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        taken, made = ([each.numel() for each in tensors_in(side)] for side in (args, output))
        if taken and made and max(made) < max(taken) and not func.overloadpacket.__name__.startswith("new_"):
            self.saw_reduction = True
        return output


@contextmanager
def _apart() -> Iterator[None]:
    """With real values on the CPU, also during a dry run, and leaving the random state alone."""
    with without_dispatch_modes(), torch.device("cpu"), RandomState((), global_generators()).rewound():
        yield


def _blank(optimizer: optim.Optimizer) -> optim.Optimizer:
    trial = object.__new__(type(optimizer))
    own = {k: v for k, v in vars(optimizer).items() if k not in ("state", "param_groups", "step")}
    vars(trial).update({k: {} if k.endswith("hooks") else copy.deepcopy(v) for k, v in own.items()})
    trial.state, trial.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        settings = {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        settings |= {key: False for key in ("capturable", "fused") if key in settings}
        # A warm-up may have the rate at 0 now, where every way of stepping looks the same.
        trial.param_groups.append({**settings, "lr": settings.get("lr") or 1e-3})
    return trial


def _trial(optimizer: optim.Optimizer, cut: Granularity, watcher: TorchDispatchMode) -> tuple[Tensor, bool]:
    """How far a blank copy moves parameters in three steps, and whether a step changes its own numbers."""
    trial, generator = _blank(optimizer), torch.Generator().manual_seed(0)

    def draw(shape: torch.Size | tuple[int, ...]) -> Tensor:
        # Uneven from row to row and tensor to tensor, so that any norm or mean over them shows.
        rows = torch.linspace(0.1, 3, shape[0], dtype=torch.float64).view(-1, *[1] * (len(shape) - 1))
        scale = 0.1 + torch.rand((), generator=generator, dtype=torch.float64)
        return torch.randn(shape, generator=generator, dtype=torch.float64) * rows * scale

    params: list[tuple[dict[str, Any], Tensor, list[Tensor]]] = []
    for group, real_group in zip(trial.param_groups, optimizer.param_groups, strict=True):
        for rank in sorted({min(2, max(1, param.ndim)) for param in real_group["params"]}) * 2:
            whole = draw(_TRIAL_SHAPES[rank])
            parts = list(whole.chunk(2 if cut is Granularity.ROWS else 1))
            params.append((group, whole, [part.detach().requires_grad_() for part in parts]))
    before = torch.cat([whole.flatten() for _, whole, _ in params])
    numbers = []
    for _ in range(3):
        for _, whole, parts in params:
            for part, gradient in zip(parts, draw(whole.shape).chunk(len(parts)), strict=True):
                part.grad = gradient
        pairs = [(group, part) for group, _, parts in params for part in parts]
        for batch in [pairs] if cut is Granularity.WHOLE else [[pair] for pair in pairs]:
            for group in trial.param_groups:
                group["params"] = [part for owner, part in batch if owner is group]
            with watcher:
                bare_step(trial)
        settings = [value for owner in (vars(trial), *trial.param_groups) for value in owner.values()]
        numbers.append([float(each) for each in settings if _is_number(each)])
    after = torch.cat([part.detach().flatten() for _, _, parts in params for part in parts])
    return after - before, numbers[-1] != numbers[-2]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
