"""Brings a job's weights to its device, but for those that a strategy keeps off it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn

from lowmem._torch.tensors import is_streamed
from lowmem.base.devices import free_host_bytes
from lowmem.base.sizes import format_size
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Placement
from lowmem.errors import ConfigError
from lowmem.model.footprint import other_modules, streamed_for
from lowmem.model.isolation import is_isolated
from lowmem.step.setup import Setup
from lowmem.storage.aliases import aliases_following
from lowmem.storage.optimizer_state import beside
from lowmem.storage.streamed import restore


class WeightMover:
    """Follows the placement as a budget changes it.

    Attributes:
        beside: Gives the job's modules other than the model.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self.beside = setup, cache(lambda: _modules_beside(setup))
        self._moved_for: tuple[Placement | None, bool] = None, False
        self._attached_for: tuple[Placement | None, bool] = None, False
        self._off_device: set[Tensor] = set()
        self._ever_moved: set[Tensor] = set()
        self._attachment = ExitStack()
        self._devices = {weight: weight.device for weight in setup.weights}  # They are those before any move.

    def move_out(self, placement: Placement | None, steps_in_backward: bool) -> None:
        if (placement, steps_in_backward) != self._moved_for:
            leaving = [each for each in placement.parameters if not is_streamed(each)] if placement else []
            with _with_aliases(leaving):
                self._off_device = placement.move_out(not steps_in_backward) if placement else set()
            self._ever_moved |= self._off_device
            self._moved_for = placement, steps_in_backward

    def attach(self, placement: Placement | None, steps_in_backward: bool) -> bool:
        """Move weights out, in place of the placement before. Return whether some may have to come back."""
        before, wanted = self._attached_for, (placement, steps_in_backward and placement is not None)
        if wanted == before:
            return False
        self.detach()
        self.move_out(placement, steps_in_backward)
        if placement is not None:
            self._attachment.enter_context(placement.attached(not steps_in_backward))
        self._attached_for = wanted
        return True

    def detach(self) -> None:
        self._attachment.close()
        self._attached_for = None, False

    def move_in(self, device: torch.device) -> None:
        """Make ordinary tensors of the streamed weights that the placement does not keep."""
        own = streamed_for(self._setup.model, *self._setup.modules)
        coming = [
            weight
            for weight in dict.fromkeys([*own, *self._ever_moved])
            # A Trainer may run inside `apply`, whose window is then in use.
            if is_streamed(weight) and weight not in self._off_device and weight.window.used_for is None
        ]
        if coming and device.type == "cpu" and (size := sum(map(size_in_bytes, coming))) > free_host_bytes():
            raise ConfigError(
                f"{format_size(size)} of the model's weights lie in files, and would not fit in memory. "
                "Add OffloadWeights() to the strategies, or give a budget."
            )
        with _with_aliases(coming):
            for weight in coming:
                restore(weight, device)

    def move_the_rest(self, device: torch.device) -> None:
        setup = self._setup
        for module in setup.modules:
            if any(tensor.device != device for tensor in chain(module.parameters(), module.buffers())):
                module.to(device)
        if setup.optimizer is None:
            return
        for group in setup.optimizer.param_groups:
            for weight in group["params"]:
                has_moved = self._devices.get(weight, weight.device) != weight.device
                if has_moved and (state := setup.optimizer.state.get(weight)):
                    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
                    state.update(
                        {name: beside(value, name, weight, group) for name, value in tensors.items()}
                    )


def _with_aliases(weights: Sequence[Tensor]) -> AbstractContextManager[None]:
    """A trial's weights may borrow the memory of the user's, whose aliases must stay as they are."""
    return aliases_following([] if is_isolated() else weights)


def _modules_beside(setup: Setup) -> list[nn.Module]:
    return [*setup.modules[1:], *other_modules(setup.model, setup.objective.user_code(setup.model)[1:])]
