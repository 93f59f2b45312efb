"""The update that StepInBackward, OffloadOptimizer, QuantizeOptimizer and Half make together."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowmem._torch.hooks import has_users_step_hooks
from lowmem._torch.modes import has_values
from lowmem._torch.optimizers import has_replaced_step
from lowmem.base.findings import WarnOnce
from lowmem.base.gradients import multiply, parameters_of
from lowmem.base.nested import tensors_in
from lowmem.base.optimizers import as_one_optimizer, members_of
from lowmem.chunked_update.known_optimizers import Granularity, beneath_accelerate, granularity, wraps_another
from lowmem.chunked_update.optimizer_step import ChunkedOptimizerStep
from lowmem.chunked_update.state_codec import Rows, StateCodec
from lowmem.distributed.processes import Processes
from lowmem.errors import ConflictError
from lowmem.storage.optimizer_state import awaiting_before_saves, loading_unchanged
from lowmem.storage.rounding import StochasticRounder
from lowmem.storage.store import Store, is_offloaded

_ROLES = ("half_rounder", "quantizer", "store", "in_backward")

# It is called with a parameter, some of its rows, and the gradient of those rows.
GradientUser = Callable[[Tensor, Rows, Tensor], None]


class PendingBackward(Protocol):
    """A backward pass that is yet to run, and that keeps no gradient."""

    def norm(self) -> Tensor:
        """The total norm of the gradients, from a pass that changes nothing."""

    def update(self, factor: float | Tensor, check: Callable[[Tensor], None] | None) -> None:
        """Run it, and update with the gradients times `factor`. `check` may repair each one first."""


@dataclass(eq=False)
class ChunkedUpdate:
    """An `update` part whose fields several strategies may fill, one strategy for each field.

    Attributes:
        half_rounder: Rounds 16-bit parameters, which are updated in fp32.
        quantizer: Rounds state to 8 bits.
        store: Holds state away from the device.
        offloaded_share: The least share of each optimizer's state that goes into the store.
        in_backward: Makes the backward pass of a loss, which updates as it goes.
        observer: Is shown each row chunk's true gradient, as that is about to be used.
    """

    optimizer: Optimizer
    device: torch.device
    half_rounder: StochasticRounder | None = None
    quantizer: StochasticRounder | None = None
    store: Store | None = None
    offloaded_share: float = 1.0
    in_backward: Callable[["ChunkedUpdate", Tensor | None, Processes], PendingBackward] | None = None
    observer: GradientUser | None = None
    warn: WarnOnce = field(default_factory=WarnOnce)
    is_attached: bool = field(default=False, init=False)

    def joined(self, other: object) -> "ChunkedUpdate | None":
        """One that does the work of both, or None if they exclude each other."""
        if not isinstance(other, ChunkedUpdate):
            return None
        theirs = {name: getattr(other, name) for name in _ROLES if getattr(other, name) is not None}
        if any(getattr(self, name) for name in theirs):
            return None
        share = min(self.offloaded_share, other.offloaded_share)
        return dataclasses.replace(self, offloaded_share=share, **theirs)

    @property
    def needs_runner(self) -> bool:
        """False if it only stores the state differently, which it can do in place of any loop's step."""
        return self.half_rounder is not None or self.in_backward is not None

    @property
    def stores_state(self) -> bool:
        return self.store is not None or self.quantizer is not None

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Inside, loaded state goes straight into its stored form, and only a save waits for the copies."""
        with ExitStack() as undo:
            for member in () if self.is_attached else members_of(self.optimizer):
                undo.enter_context(loading_unchanged(member, self.settle))
                if self.store is not None and self.store.is_pinned:
                    undo.enter_context(awaiting_before_saves(member))
            undo.callback(setattr, self, "is_attached", self.is_attached)
            self.is_attached = True
            yield

    def check(self) -> None:
        """Raise if the store has no room for the state, before anything has changed."""
        params = parameters_of(self.optimizer)
        if self.store is not None and all(map(has_values, params)):
            total = sum(codec.offloaded_bytes() for codec in self.codecs.values())
            self.store.arena.expected_bytes = total
            held = filter(is_offloaded, tensors_in(list(self.optimizer.state.values())))
            self.store.arena.require_room(total - sum(each.nbytes for each in held))

    def __call__(self, factor: float | Tensor) -> None:
        has_hooks = any(map(has_users_step_hooks, members_of(self.optimizer)))
        if has_hooks:
            # The user's hooks must see true gradients, although the smallest then underflow in fp16.
            multiply(parameters_of(self.optimizer), factor)
            factor = 1.0
        ChunkedOptimizerStep(self, factor, keeps_gradients=has_hooks).run()

    @property
    def rounders(self) -> list[StochasticRounder]:
        return [each for each in (self.half_rounder, self.quantizer) if each is not None]

    @cached_property
    def codecs(self) -> dict[Optimizer, StateCodec]:
        forms = self.half_rounder, self.quantizer, self.store, self.offloaded_share
        return {each: StateCodec(each, *forms) for each in members_of(self.optimizer)}

    def settle(self, param: Tensor) -> None:
        for codec in self.codecs.values():  # Only one has state for it.
            codec.settle(param)


def update_part(strategy: object, optimizer: Any, device: torch.device, **role: Any) -> ChunkedUpdate:
    """A strategy's part of the update. It refuses an optimizer whose step or state is out of its reach.

    Without an optimizer nothing calls the part, but it still tells whether a loop needs Runner.step.
    """
    inner = [beneath_accelerate(member) for member in members_of(optimizer)]
    if inner != list(members_of(optimizer)):
        optimizer = as_one_optimizer(inner)
    for member in inner:
        if wraps_another(member):
            raise ConflictError(
                f"{strategy!r} cannot update through {type(member).__name__}, which wraps another optimizer "
                "and hides its weights. Pass the inner optimizer, or remove the strategy."
            )
        if has_replaced_step(member):
            raise ConflictError(
                f"{strategy!r} steps the optimizer in row chunks, and would go past the `step` that was set "
                "on this instance. Move that code into optimizer.register_step_post_hook, or remove the "
                "strategy."
            )
    return ChunkedUpdate(optimizer, device, **role)


def stepped_whole(optimizer: Optimizer | None) -> list[Optimizer]:
    return [each for each in members_of(optimizer) if granularity(each) is Granularity.WHOLE]
