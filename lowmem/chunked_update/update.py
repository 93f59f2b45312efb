"""The one update that Half, StepInBackward, OffloadOptimizer and QuantizeOptimizer each give a share of."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from lowmem._torch.hooks import has_users_step_pre_hooks
from lowmem._torch.modes import is_fake
from lowmem._torch.optimizers import run_as_step
from lowmem.base.devices import synchronize
from lowmem.base.findings import warn
from lowmem.base.gradients import multiply, parameters_of
from lowmem.base.nested import tensors_in
from lowmem.chunked_update import optimizer_traits
from lowmem.chunked_update.chunked_step import ChunkedOptimizerStep, Observer, piece_limit
from lowmem.chunked_update.optimizer_traits import Granularity
from lowmem.chunked_update.state_codec import SMALLEST_PACKED, STATE_DTYPE, StateCodec
from lowmem.distributed.processes import Processes
from lowmem.storage import eight_bit
from lowmem.storage.rounding import StochasticRounder
from lowmem.storage.store import Store, is_offloaded

_SHARES = ("narrower", "quantizer", "store", "make_sweep")


class Sweep(Protocol):
    """A backward pass that is yet to run, and that keeps no gradient."""

    def norm(self) -> Tensor:
        """The total norm of the gradients, from a pass that changes nothing."""

    def update(self, factor: float | Tensor, check: Callable[[Tensor], None] | None) -> None:
        """Run it, and update with the gradients times `factor`. `check` may repair each one first."""


@dataclass(eq=False)
class ChunkedUpdate:
    """An `update` part whose fields several strategies may fill, one strategy for each field.

    Attributes:
    narrower: Rounds 16-bit weights, which are updated in fp32.
    quantizer: Rounds state to 8 bits.
    store: Holds state away from the device.
    make_sweep: Updates during backward.
    observer: Is shown a weight, some of its rows and their true gradient, as they are about to be used.
    """

    optimizer: torch.optim.Optimizer
    device: torch.device
    narrower: StochasticRounder | None = None
    quantizer: StochasticRounder | None = None
    store: Store | None = None
    make_sweep: Callable[["ChunkedUpdate", Tensor | None, Processes], Sweep] | None = None
    observer: Observer | None = None

    def joined(self, other: object) -> "ChunkedUpdate | None":
        """One that does the work of both, or None if they exclude each other."""
        if not isinstance(other, ChunkedUpdate):
            return None
        theirs = {name: getattr(other, name) for name in _SHARES if getattr(other, name) is not None}
        return None if any(getattr(self, name) for name in theirs) else dataclasses.replace(self, **theirs)

    def check(self) -> None:
        """Raise if it cannot work, before anything has changed."""
        weights = parameters_of(self.optimizer)
        if self.store is not None and not any(is_fake(weight) or weight.is_meta for weight in weights):
            self.store.arena.expected_bytes = sum(map(self._state_bytes, weights))
            held = [each for each in tensors_in(list(self.optimizer.state.values())) if is_offloaded(each)]
            self.store.arena.require_room(self.store.arena.expected_bytes - sum(each.nbytes for each in held))

    def settle(self, weight: Tensor) -> None:
        self._new_keeper().settle(self.optimizer.state.get(weight, {}), weight)

    def __call__(self, factor: float | Tensor) -> None:
        if has_users_step_pre_hooks(self.optimizer):
            # The user's hooks must see true gradients, although the smallest then underflow in fp16.
            multiply(parameters_of(self.optimizer), factor)
            factor = 1.0
        update = self.new_pass(factor)
        with update.all_or_reported():
            self.finish(update)

    def new_pass(self, factor: float | Tensor) -> ChunkedOptimizerStep:
        limit = piece_limit(self.optimizer, self.device)
        return ChunkedOptimizerStep(
            self.optimizer, self._new_keeper(), self.granularity, limit, factor, self.observer
        )

    def finish(self, update: ChunkedOptimizerStep) -> None:
        """Step whatever still has a gradient. The optimizer's hooks run once, around that."""

        def step() -> None:
            for weight in parameters_of(self.optimizer):
                if (gradient := weight.grad) is not None:
                    weight.grad = None
                    update.add_whole(weight, gradient)
            update.flush()
            if self.store is not None:
                synchronize(self.device)  # The caller may read the state, whose copies were not awaited.

        run_as_step(self.optimizer, step)
        for rounder in self.rounders:
            rounder.finish_round()

    @property
    def rounders(self) -> list[StochasticRounder]:
        return [each for each in (self.narrower, self.quantizer) if each is not None]

    @cached_property
    def granularity(self) -> Granularity:
        found = optimizer_traits.granularity(self.optimizer)
        if found is Granularity.WHOLE:
            warn(
                f"{type(self.optimizer).__name__} must see all weights in one step, so each update holds "
                "fp32 copies of all weights, gradients and state, and Half saves only activations. "
                "Use an optimizer that treats each tensor alone, such as AdamW, or use Autocast()."
            )
        return found

    @cached_property
    def _moments(self) -> dict[str, optimizer_traits.StateEntry]:
        return optimizer_traits.moments(self.optimizer) or {}

    @property
    def _signs(self) -> dict[str, bool]:
        moments = self._moments if self.quantizer is not None else {}
        return {name: moment.signed for name, moment in moments.items() if moment.roundable}

    def _new_keeper(self) -> StateCodec:
        return StateCodec(self.narrower, self.quantizer, self._signs, self.store)

    def _state_bytes(self, weight: Tensor) -> int:
        if torch.nn.parameter.is_lazy(weight) or not weight.requires_grad or weight.numel() < SMALLEST_PACKED:
            return 0
        unpacked = weight.element_size() if self.narrower is None else STATE_DTYPE.itemsize
        each = [1 + 4 / eight_bit.BLOCK if name in self._signs else unpacked for name in self._moments]
        if not self._moments and optimizer_traits.packs_own_state(self.optimizer):
            each = [1, 1]  # Adam's two moments in 8 bits.
        return sum(int(weight.numel() * size) for size in each)
