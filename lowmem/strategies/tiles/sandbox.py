"""Runs a program's modules again and again, unseen by the rest of the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lowmem._torch.fsdp import is_fsdp_hook
from lowmem._torch.hooks import is_from_torch, is_observer
from lowmem._torch.modules import BACKWARD_HOOKS, FORWARD_HOOKS, FORWARD_PRE_HOOKS
from lowmem.base.nested import leaves_of
from lowmem.base.randomness import RandomState, generator_types
from lowmem.base.units import holds_units
from lowmem.errors import LowmemError
from lowmem.model.compiling import all_eager
from lowmem.model.replay.snapshot import Snapshot
from lowmem.strategies.checkpoint.scope import Scope, entered, without_glue
from lowmem.strategies.checkpoint.slots import Held
from lowmem.strategies.tiles.program import Program

_HOOKS = (FORWARD_HOOKS, FORWARD_PRE_HOOKS, *BACKWARD_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    hooks = (hook for kind in _HOOKS for hook in getattr(module, kind).values())
    # The hooks of torch's utilities only compute a weight from other weights.
    return not all(
        is_observer(hook) or is_fsdp_hook(hook) or is_from_torch(hook, "nn.utils") for hook in hooks
    )


def has_inner_hooks(module: nn.Module) -> bool:
    """Whether a hook on a module beneath this one would be handed tiles, where it expects the batch."""
    inner = (each for each in module.modules() if each is not module)
    return holds_units(module) or any(map(has_hooks, inner))


def discard(_: Tensor) -> None:
    """A pack hook for a graph that no backward will walk."""


def _refuse(_: Any) -> Tensor:
    raise LowmemError(
        "A gradient is asked of a tensor from inside a tiled block, which holds only a few samples. Return "
        "that tensor from the block, or name other blocks in CheckpointTiles(...)."
    )


@contextmanager
def tile_graph(pack: Callable[[Tensor], None] | None) -> Iterator[None]:
    """Builds a graph that outer hooks do not see. With `pack`, its saved tensors are not kept.

    Gradients are on in every pass, since layers pick kernels, and so their random draws, by that.
    """
    hooks = saved_tensors_hooks(Held, Held.unpack) if pack is None else saved_tensors_hooks(pack, _refuse)
    with without_glue(), entered(Scope(in_frame=True, in_tile=True)), torch.enable_grad(), hooks:
        yield


class Sandbox:
    """The program's modules as they are now."""

    def __init__(self, program: Program, inputs: list[Tensor]) -> None:
        self._modules = program.modules
        self.snapshot = Snapshot(*self._modules)
        every = dict.fromkeys(weight for module in self._modules for weight in module.parameters(False))
        self.weights = [weight for weight in every if weight.requires_grad]
        self._indices = {id(weight): index for index, weight in enumerate(self.weights)}
        passed = [leaf for step in program.steps for leaf in leaves_of(step.arguments)]
        self.generators = [
            *dict.fromkeys(self.snapshot.generators),
            *(leaf for leaf in passed if isinstance(leaf, generator_types())),
        ]
        self._devices = {tensor.device for tensor in (*inputs, *every)}

    def random_state(self) -> RandomState:
        return RandomState(self._devices, self.generators)

    @contextmanager
    def entered(self, lend: Callable[[int, Tensor], Tensor] = lambda _, weight: weight) -> Iterator[None]:
        """Writes are thrown away, and `lend(index, stand_in)` takes the place of each of `weights`.

        A stand-in shares its weight's memory, but neither its gradient nor its hooks.
        """
        lent: dict[int, Tensor] = {}

        def substitute(key: int, value: Tensor) -> Tensor:
            if key in self._indices and key not in lent:
                lent[key] = lend(self._indices[key], nn.Parameter(value.detach()))
            return lent.get(key, value)

        # A compiled graph would hide its BatchNorm calls, and draw other random numbers than a watched run.
        with all_eager(), self.snapshot.restored(substitute):
            for module in self._modules:
                for kind in _HOOKS[:2]:
                    if hooks := getattr(module, kind):
                        kept = {key: hook for key, hook in hooks.items() if is_from_torch(hook)}
                        vars(module)[kind] = type(hooks)(kept)
            yield
