"""The third part of a step: unscales and clips the gradients, steps the optimizer, then the scheduler."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.tensors import version
from lowmem.base import gradients
from lowmem.base.devices import LateRead
from lowmem.base.findings import WarnOnce
from lowmem.chunked_update.update import ChunkedUpdate, PendingBackward
from lowmem.core.strategy import Hooks
from lowmem.distributed.processes import Processes
from lowmem.errors import HALF_UPDATED, ConfigError, LowmemError
from lowmem.step.finite import ConditionalStep, FiniteGuard, LossScaler
from lowmem.step.setup import Setup
from lowmem.storage.optimizer_state import restore_plain_state

_MOST_SKIPS_IN_A_ROW = 25
_NOT_FINITE = "the loss or its gradients were not finite. Lower the learning rate, or check the data for NaN"


class UpdatePolicy:
    """Decides whether an update is made or skipped, and makes it in the way that the strategies ask for."""

    def __init__(self, setup: Setup, parts: Hooks, processes: Processes) -> None:
        self._setup = setup
        self.adopt(parts)
        self.scaler = LossScaler(parts.loss_scale) if parts.loss_scale else None
        guarded = setup.skips_non_finite and self.scaler is None
        self._guard = FiniteGuard() if guarded else None
        self._processes, self._alone, self._warn = processes, processes.count == 1, WarnOnce()
        self._unconfirmed: ConditionalStep | None = None
        self.updates = 0
        self._skips = 0

    def adopt(self, parts: Hooks) -> None:
        self._replacement = parts.update
        self.chunked = parts.update if isinstance(parts.update, ChunkedUpdate) else None
        self._make_backward = None if self.chunked is None else self.chunked.in_backward
        self.in_backward = self._make_backward is not None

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

    @property
    def needs_norm(self) -> bool:
        return self.may_skip or self._setup.max_grad_norm is not None

    @property
    def skips_on_device(self) -> bool:
        """Whether an update can be queued before the host knows anything about its gradients."""
        steps_optimizer = self._replacement is None or (self.chunked is not None and not self.in_backward)
        return (
            self._guard is not None
            and self._alone
            and steps_optimizer
            and ConditionalStep.suits(self.optimizer)
        )

    def settle(self, weight: Tensor) -> None:
        """Bring a weight's optimizer state into the form that the strategies keep it in."""
        if self.chunked is not None:
            self.chunked.settle(weight)
        elif weight in self.optimizer.state:
            restore_plain_state(self.optimizer.state[weight], weight)

    def watch(self, loss: Tensor) -> None:
        """Note a micro-batch's loss before its backward. Several processes check only their joint loss."""
        if self._guard is not None and self._alone and not self.skips_on_device:
            self._guard.watch(loss)

    def clear_gradients(self) -> None:
        if self._guard is not None:
            self._guard.forget()
        for parameter in self.parameters():
            parameter.grad = None

    def update(self, factor: float, loss: Tensor, postponed: Tensor | None, norm: Tensor | None) -> bool:
        """Update with the gradients times `factor`, and say whether that was done.

        For an update `in_backward`, the gradients are those of the loss `postponed`. `norm` is that of
        the gradients, if it has been taken.
        """
        backward = (
            self._make_backward(self.chunked, postponed, self._processes)
            if self.chunked and self._make_backward
            else None
        )
        # In backward, the norm costs a pass, so the guard asks for it only where clipping does anyway.
        clips = self._setup.max_grad_norm is not None
        is_needed = self.scaler is not None or (clips if backward is not None else self._guard is not None)
        if is_needed and norm is None:
            norm = self._norm() if backward is None else backward.norm()
        if self.scaler is not None and norm is not None:
            unscale = self.scaler.settle(norm, loss)
            if unscale is None:
                self.skip("the loss or its gradients were not finite in fp16. Use bf16, or check the data")
                return False
            factor *= unscale
        if self._guard is not None:
            # Waiting for backward would idle a GPU, so its bad gradients are zeroed there.
            zeroes = norm is not None and norm.is_cuda and backward is None and self._alone
            if not self._is_finite(self._guard, loss, None if zeroes else norm):
                self.skip_as_not_finite()
                return False
            if zeroes and norm is not None:
                norm = self._guard.zero_if_not_finite(norm, self.parameters())
        self._apply(factor, norm, backward)
        self._count_update()
        return True

    def queue_update(self, factor: float | Tensor, loss: Tensor) -> None:
        """Queue an update that the device may skip by itself. `confirm` must follow."""
        norm = self._norm()
        step = ConditionalStep(self.optimizer, loss, norm)
        with step.queuing():
            self._apply(factor, norm, None)
        self._unconfirmed = step

    def confirm(self) -> bool:
        """Whether the device made the queued update, which is counted if so."""
        step, self._unconfirmed = self._unconfirmed, None
        if made := step is not None and step.was_made():
            self._count_update()
        elif self.chunked is not None:
            for rounder in self.chunked.rounders:
                rounder.take_back_round()
        return made

    def _apply(self, factor: float | Tensor, norm: Tensor | None, backward: PendingBackward | None) -> None:
        """`norm` is that of the gradients as they are, if it has been taken."""
        if self._replacement is None:
            self.finish_gradients(factor, None if isinstance(factor, Tensor) or factor != 1 else norm)
            self._step()
            return
        if (limit := self._setup.max_grad_norm) is not None:
            factor = factor * gradients.clip_factor((self._norm() if norm is None else norm) * factor, limit)
        if backward is None:
            self._replacement(factor)
            return
        with self._guard.repairing() if self._guard is not None and norm is None else nullcontext() as repair:
            backward.update(factor, repair)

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
        """Step an optimizer that evaluates the loss itself, as LBFGS does."""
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
            self.skip_as_not_finite()
            return False
        self._count_update()
        return True

    def finish_gradients(self, factor: float | Tensor, norm: Tensor | None = None) -> None:
        parameters = self.parameters()
        gradients.multiply(parameters, factor)
        if (limit := self._setup.max_grad_norm) is not None:
            gradients.multiply(
                parameters, gradients.clip_factor(self._norm() if norm is None else norm, limit)
            )

    def skip_as_not_finite(self) -> None:
        self._warn("not finite", f"An update was skipped because {_NOT_FINITE}.")
        self.skip(_NOT_FINITE)

    def skip_as_masked(self) -> None:
        cause = "every label was masked, which leaves nothing to learn. Check how the labels are made"
        self._warn("masked", f"An update was skipped because {cause}.")
        self.skip(cause)

    def skip(self, cause_and_fix: str) -> None:
        self._skips += 1
        if self._skips >= _MOST_SKIPS_IN_A_ROW:
            self._skips = 0
            raise LowmemError(
                f"{_MOST_SKIPS_IN_A_ROW} updates in a row were skipped, most recently because "
                f"{cause_and_fix}. The weights are those of the last good update."
            )

    def _is_finite(self, guard: FiniteGuard, loss: Tensor, norm: Tensor | None) -> bool:
        passes = (norm is None or LateRead(norm).is_finite()) & guard.loss_passes(loss)
        if guard.zeroed_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise LowmemError(
                f"The gradients were not finite in {_MOST_SKIPS_IN_A_ROW} updates in a row, and were set to "
                "zero. The weights are finite. Look for an infinite slope, such as sqrt's at 0."
            )
        if guard.zeroed_in_a_row:
            self._warn("zeroed", "Gradients that were not finite were set to zero for an update.")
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
