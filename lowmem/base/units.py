"""The units of a sharded model: the modules whose weights the processes gather together.

Processes communicate only where a unit begins or ends. No checkpoint or tile reaches across such a place,
and no trial makes them communicate, so each process may cut its own batch as it likes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowmem._torch.fsdp import class_before_sharding, is_fsdp_hook
from lowmem._torch.hooks import is_observer
from lowmem._torch.modules import FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS, tree_of
from lowmem._torch.tensors import is_sharded

Unit = tuple[nn.Module, ...]  # One module, or siblings that are called in a row.
_NUMBER, _HOLDS, _UNITS = "_lowmem_unit", "_lowmem_holds_units", "_lowmem_units"


class Division(NamedTuple):
    """What sharding leaves to one process.

    Attributes:
        divided: The bytes of the weights that are divided.
        whole: Those of the model's other weights and its buffers.
        share: The part of the divided weights that it holds.
        trained_share: Its part of all gradients, and of the optimizer's state.
        gathered: The most bytes that FSDP holds in a pass, of whole weights, gradients and their messages.
    """

    divided: float
    whole: float
    share: float
    trained_share: float
    gathered: float

    def cast(self, factor: float) -> "Division":
        """The same for weights of `factor` times the size."""
        divided, whole, gathered = (factor * each for each in (self.divided, self.whole, self.gathered))
        return Division(divided, whole, self.share, self.trained_share, gathered)

    def weights(self, held: float, window: float) -> float:
        """What is left of the weights that an unsharded step holds, with a `window` for offloaded ones."""
        return held - (1 - self.share) * min(max(0.0, held - window - self.whole), self.divided)


def mark_units(model: nn.Module, units: Sequence[Unit]) -> None:
    for number, unit in enumerate(units):
        for module in (each for member in unit for each in tree_of(member)):
            vars(module)[_NUMBER] = number
    for module in tree_of(model):
        if _NUMBER not in vars(module) and any(_NUMBER in vars(each) for each in tree_of(module)):
            vars(module)[_HOLDS] = True
    names = {module: name for name, module in model.named_modules()}
    vars(model)[_UNITS] = tuple(tuple(names[member] for member in unit) for unit in units)


def units_of(model: nn.Module) -> list[Unit] | None:
    """None if the model has not been divided."""
    names = vars(model).get(_UNITS)
    return None if names is None else [tuple(map(model.get_submodule, unit)) for unit in names]


def holds_units(module: nn.Module) -> bool:
    """Whether the processes communicate inside its forward, which therefore must run exactly once."""
    return _HOLDS in vars(module)


def lie_apart(first: nn.Module, second: nn.Module) -> bool:
    """Whether a unit ends or begins between these two modules' calls."""
    return vars(first).get(_NUMBER) != vars(second).get(_NUMBER)


@contextmanager
def on_scratch_attributes(owners: Sequence[Any]) -> Iterator[None]:
    """Inside, these objects have copies of their attributes, and modules also of their hooks and weights."""
    with ExitStack() as undo:
        for owner in owners:
            own = vars(owner)
            tables = {
                key: own[key].copy() for key in (PARAMETERS, FORWARD_HOOKS, FORWARD_PRE_HOOKS) if key in own
            }
            undo.callback(object.__setattr__, owner, "__dict__", own)
            object.__setattr__(owner, "__dict__", own | tables)
        yield


@contextmanager
def unsharded(root: nn.Module, make: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, nn.Parameter]]:
    """Inside, the modules run in this process alone. It gives what `make` has made for each shard."""
    made: dict[Tensor, nn.Parameter] = {}
    with on_scratch_attributes(modules := tree_of(root)), ExitStack() as undo:
        for module in modules:
            undo.callback(object.__setattr__, module, "__class__", type(module))
            object.__setattr__(module, "__class__", class_before_sharding(module))
            for hooks in (vars(module)[FORWARD_HOOKS], vars(module)[FORWARD_PRE_HOOKS]):
                for key in [key for key, hook in hooks.items() if is_fsdp_hook(hook) or is_observer(hook)]:
                    del hooks[key]
            for name, weight in (weights := vars(module)[PARAMETERS]).items():
                if is_sharded(weight):
                    if weight not in made:
                        made[weight] = nn.Parameter(make(weight), weight.requires_grad)
                    weights[name] = made[weight]
        yield made


def made_up_values(root: nn.Module) -> Callable[[Tensor], Tensor]:
    """A maker of whole weights for a trace, which needs only their shapes. All lie in one piece of memory."""
    largest = max(filter(is_sharded, root.parameters()), key=Tensor.numel, default=torch.empty(0))
    values = torch.zeros(largest.numel(), dtype=largest.dtype, device=largest.device)
    if values.is_floating_point():  # Zeros would make a norm divide by zero.
        values.normal_(std=0.02, generator=torch.Generator(values.device))
    return lambda shard: values[: shard.numel()].view(shard.shape)
