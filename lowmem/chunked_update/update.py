"""The one update that Half, StepInBackward, OffloadOptimizer and QuantizeOptimizer each give a share of."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from lowmem.base.devices import synchronize
from lowmem.base.gradients import multiply, parameters_of
from lowmem.base.nested import tensors_in
from lowmem.chunked_update import optimizer_traits
from lowmem.chunked_update.chunked_step import ChunkedOptimizerStep, piece_limit
from lowmem.chunked_update.optimizer_traits import Granularity
from lowmem.chunked_update.state_codec import SMALLEST_PACKED, STATE_DTYPE, StateCodec
from lowmem.core.engine import Engine, Sweep
from lowmem.core.strategy import Context, Strategy
from lowmem.distributed.processes import Processes
from lowmem.errors import ConflictError, warn
from lowmem.storage import eight_bit
from lowmem.storage.optimizer_state import home_of
from lowmem.storage.rounding import StochasticRounder
from lowmem.storage.stores import Store

_SHARES = ("narrower", "quantizer", "store", "make_sweep")


def update_part(strategy: Strategy, context: Context, **share: Any) -> Callable[[float | Tensor], None]:
    if context.optimizer is None:  # Nothing calls this, but it still tells a loop that it needs Runner.step.
        return PiecewiseEngine(cast(torch.optim.Optimizer, None), context.device, **share)
    if optimizer_traits.wraps_another(context.optimizer):
        raise ConflictError(
            f"{strategy!r} cannot update through {type(context.optimizer).__name__}, which wraps another "
            "optimizer and hides its weights. Pass the inner optimizer, or remove the strategy."
        )
    if optimizer_traits.has_replaced_step(context.optimizer):
        raise ConflictError(
            f"{strategy!r} steps the optimizer in pieces, and would go past the `step` that was set on this "
            "instance. Move that code into optimizer.register_step_post_hook, or remove the strategy."
        )
    return PiecewiseEngine(context.optimizer, context.device, **share)


def require_subsets(strategy: Strategy, context: Context) -> None:
    if context.optimizer is not None and optimizer_traits.granularity(context.optimizer) is Granularity.WHOLE:
        raise ConflictError(
            f"{strategy!r} steps a few weights at a time, but {type(context.optimizer).__name__} must see "
            "them all in one step. Use an optimizer that treats each tensor alone, such as AdamW."
        )


def users_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    hooks = optimizer._optimizer_step_pre_hooks.values()
    return not all(getattr(hook, "__module__", "").startswith("lowmem.") for hook in hooks)


@dataclass(eq=False)
class PiecewiseEngine(Engine):
    """Attributes:
    narrower: Rounds 16-bit weights, which are updated in fp32.
    quantizer: Rounds state to 8 bits.
    store: Holds state away from the device.
    make_sweep: Updates during backward.
    """

    optimizer: torch.optim.Optimizer
    device: torch.device
    narrower: StochasticRounder | None = None
    quantizer: StochasticRounder | None = None
    store: Store | None = None
    make_sweep: Callable[["PiecewiseEngine", Tensor | None, Processes], Sweep] | None = None

    def joined(self, other: object) -> Engine | None:
        if not isinstance(other, PiecewiseEngine):
            return None
        theirs = {name: getattr(other, name) for name in _SHARES if getattr(other, name) is not None}
        return None if any(getattr(self, name) for name in theirs) else dataclasses.replace(self, **theirs)

    @property
    def in_backward(self) -> bool:
        return self.make_sweep is not None

    def sweep(self, loss: Tensor | None, processes: Processes) -> Sweep:
        assert self.make_sweep is not None
        return self.make_sweep(self, loss, processes)

    def check(self) -> None:
        weights = parameters_of(self.optimizer)
        if self.store is not None and not any(
            hasattr(weight, "fake_mode") or weight.is_meta for weight in weights
        ):
            self.store.expected_bytes = sum(map(self._state_bytes, weights))
            held = [
                each for each in tensors_in(list(self.optimizer.state.values())) if home_of(each) is not None
            ]
            self.store.require_room(self.store.expected_bytes - sum(each.nbytes for each in held))

    def settle(self, weight: Tensor) -> None:
        self._new_keeper().settle(self.optimizer.state.get(weight, {}), weight)

    def __call__(self, factor: float | Tensor) -> None:
        if users_step_hooks(self.optimizer):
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

        def step(_: Any) -> None:
            for weight in parameters_of(self.optimizer):
                if (gradient := weight.grad) is not None:
                    weight.grad = None
                    update.add_whole(weight, gradient)
            update.flush()
            if self.store is not None:
                synchronize(self.device)  # The caller may read the state, whose copies were not awaited.

        torch.optim.Optimizer.profile_hook_step(step)(self.optimizer)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # Schedulers look for this.
        for rounder in filter(None, (self.narrower, self.quantizer)):
            rounder.finish_round()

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
