"""Turns a window's gradients into an update: unscale, clip once, step, then schedule."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowmem.core import gradients
from lowmem.core.devices import LateRead
from lowmem.core.engine import Engine, Sweep
from lowmem.core.errors import HALF_UPDATED, ConfigError, LowmemError, WarnOnce
from lowmem.core.finite import FiniteGuard
from lowmem.core.optimizer_state import restore_plain_state
from lowmem.core.scaling import LossScaler
from lowmem.core.setup import Setup
from lowmem.core.strategy import Hooks
from lowmem.core.tensors import version

_MOST_SKIPS_IN_A_ROW = 25
_NOT_FINITE = "the loss or its gradients were not finite. Lower the learning rate, or check the data for NaN"


class Updater:
    def __init__(self, setup: Setup, parts: Hooks, device: torch.device, alone: bool) -> None:
        self._setup, self._replacement = setup, parts.update
        self.engine = parts.update if isinstance(parts.update, Engine) else None
        self.scaler = LossScaler(device, parts.loss_scale) if parts.loss_scale else None
        guarded = setup.skips_non_finite and self.scaler is None
        self._guard = FiniteGuard(may_defer=alone) if guarded else None
        self._alone, self._warn = alone, WarnOnce()
        self.updates = 0
        self._skips = 0

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if self._setup.optimizer is None:
            raise ConfigError("Runner.step has no optimizer to update with. Pass optimizer=... to apply.")
        return self._setup.optimizer

    def parameters(self) -> list[Tensor]:
        return gradients.parameters_of(self.optimizer)

    @property
    def may_skip(self) -> bool:
        return self.scaler is not None or self._guard is not None

    def settle(self, weight: Tensor) -> None:
        """Bring a weight's optimizer state into the form that the strategies keep it in."""
        if self.engine is not None:
            self.engine.settle(weight)
        elif weight in self.optimizer.state:
            restore_plain_state(self.optimizer.state[weight], weight)

    def watch(self, loss: Tensor) -> None:
        """Note a piece's loss, before its backward. With several processes, only their joint one counts."""
        if self._guard is not None and self._alone:
            self._guard.watch(loss)

    def clear_gradients(self) -> None:
        if self._guard is not None:
            self._guard.forget()
        for parameter in self.parameters():
            parameter.grad = None

    def update(self, factor: float, loss: Tensor, sweep: Sweep | None = None) -> bool:
        """Update with the gradients times `factor`, those of `sweep` if given. False if it was skipped."""
        limit, norm = self._setup.max_grad_norm, cache(self._norm if sweep is None else sweep.norm)
        if self.scaler is not None:
            unscale = self.scaler.settle(norm(), loss)
            if unscale is None:
                self.skip("the loss or its gradients were not finite in fp16. Use bf16, or check the data")
                return False
            factor *= unscale
        # A sweep's norm costs a backward pass, so the guard asks for it only where clipping does anyway.
        unmeasured = sweep is not None and limit is None
        if self._guard is not None and not self._is_finite(
            self._guard, loss, None if unmeasured else norm, sweep
        ):
            self.skip(_NOT_FINITE)
            return False
        if self._replacement is None:
            self.finish_gradients(factor, norm if factor == 1 else None)
            self._step()
        else:
            clipped = factor if limit is None else factor * gradients.clip_factor(norm() * factor, limit)
            with (
                self._guard.repairing() if self._guard is not None and unmeasured else nullcontext() as repair
            ):
                self._replacement(clipped) if sweep is None else sweep.update(clipped, repair)
        self._count_update()
        return True

    def _step(self) -> None:
        first = None if self.optimizer.state else list(map(version, self.parameters()))
        try:
            self.optimizer.step()
        except BaseException as error:
            # A first step often runs out of memory as it makes its state, before it has changed anything.
            if first == list(map(version, self.parameters())):
                self.optimizer.state.clear()
            else:
                error.add_note(HALF_UPDATED)
            raise

    def update_with(self, closure: Callable[[], Any]) -> bool:
        # Such an optimizer moves the weights between evaluations, so only a copy can undo a bad step.
        before = [weight.detach().clone() for weight in self.parameters()] if self._guard else None
        try:
            self.optimizer.step(closure)
        except BaseException as error:
            error.add_note(HALF_UPDATED)
            raise
        if (
            before is not None
            and not LateRead(gradients.norm_of([w.detach() for w in self.parameters()])).is_finite()
        ):
            for weight, copy in zip(self.parameters(), before, strict=True):
                weight.detach().copy_(copy)
            self.optimizer.state.clear()
            self._warn("not finite", f"An update was skipped because {_NOT_FINITE}.")
            self.skip(_NOT_FINITE)
            return False
        self._count_update()
        return True

    def finish_gradients(self, factor: float, norm: Callable[[], Tensor] | None = None) -> None:
        parameters = self.parameters()
        gradients.multiply(parameters, factor)
        if self._setup.max_grad_norm is not None:
            gradients.multiply(
                parameters, gradients.clip_factor((norm or self._norm)(), self._setup.max_grad_norm)
            )

    def skip(self, cause_and_fix: str) -> None:
        self._skips += 1
        if self._skips >= _MOST_SKIPS_IN_A_ROW:
            self._skips = 0
            raise LowmemError(
                f"{_MOST_SKIPS_IN_A_ROW} updates in a row were skipped, most recently because "
                f"{cause_and_fix}. The weights are those of the last good update."
            )

    def _is_finite(
        self, guard: FiniteGuard, loss: Tensor, norm: Callable[[], Tensor] | None, sweep: Sweep | None
    ) -> bool:
        holders = self.parameters() if sweep is None else None
        passes = guard.loss_passes(loss) and (norm is None or guard.gradients_pass(norm(), holders))
        if guard.strikes >= _MOST_SKIPS_IN_A_ROW:
            raise LowmemError(
                f"The gradients were not finite in {_MOST_SKIPS_IN_A_ROW} updates in a row, and were set to "
                "zero. The weights are finite. Look for an infinite slope, such as sqrt's at 0."
            )
        if guard.strikes:
            self._warn("zeroed", "Gradients that were not finite were set to zero for an update.")
        if not passes:
            self._warn("not finite", f"An update was skipped because {_NOT_FINITE}.")
        return passes

    def _count_update(self) -> None:
        self.updates += 1
        self._skips = 0
        if self._setup.scheduler is not None:
            self._setup.scheduler.step()

    def _norm(self) -> Tensor:
        parameters = self.parameters()
        if len(self.optimizer.param_groups) > 1:
            # The model's order, so that the sum rounds as clip_grad_norm_(model.parameters()) does.
            order = {p: index for index, p in enumerate(self._setup.model.parameters())}
            parameters.sort(key=lambda parameter: order.get(parameter, len(order)))  # type: ignore[call-overload]
        return gradients.total_norm(parameters)
