"""The second part of a step: gives a micro-batch its share of the loss, and adds up its gradients."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from lowmem.base.samples import count_samples
from lowmem.core.strategy import Hooks
from lowmem.loss.loss_share import LossShares, PendingShare, Share
from lowmem.loss.objective import Outcome, own_scalar
from lowmem.loss.probe import Adding
from lowmem.model.compiling import has_compiled_parts
from lowmem.step.gradient_sync import GradientSync, idle_backward, power_of_two_near
from lowmem.step.setup import Setup
from lowmem.step.update import UpdatePolicy
from lowmem.step.window import AccumulationWindow, RunningLoss


class Backward:
    """Runs the backward pass of each micro-batch, and keeps the window that they add up in."""

    def __init__(self, setup: Setup, parts: Hooks, policy: UpdatePolicy, sync: GradientSync) -> None:
        self._policy, self._sync = policy, sync
        self.shares = LossShares(parts.weight_fn, has_compiled_parts(setup.model))
        self.window = AccumulationWindow()
        self._postponed: Tensor | None = None  # The loss whose backward the update will run.
        self.in_fp16 = bool(parts.loss_scale) or any(each.dtype == torch.float16 for each in setup.weights)

    def __call__(
        self,
        outcome: Outcome,
        micro_batch: Any,
        of_batch: RunningLoss,
        expected_passes: int,
        probe: Callable[[], Adding | None],
        is_last: bool,
    ) -> Tensor:
        """Add the loss to the window and to `of_batch`, and return a detached copy of it.

        `expected_passes` is how many micro-batches the update is likely to have, in all processes.
        `is_last` says that it has no more in this one.
        """
        window, loss, samples = self.window, outcome.loss, count_samples(micro_batch)
        value = own_scalar(loss)
        found: Share | PendingShare = Share(1.0)
        if expected_passes > 1:
            is_first = not window.running.micro_batches
            found = self.shares.share_of(
                loss, micro_batch, samples, is_first, probe, self._largest_unread_share()
            )
        if isinstance(found, PendingShare):
            kept = cast(Tensor, found.or_zero(value))
            of_batch.add(kept, found.share, counted=True)
            self._policy.watch(kept)
            window.add_unread(kept, found, outcome.scalars, samples)
            window.unit = window.unit or found.most * expected_passes
            self._backward(loss, found.share, is_last)
            return value
        if found.size:  # A fully masked micro-batch has no share, and its loss is 0/0.
            of_batch.add(value, *found)
            self._policy.watch(value)
            window.add(value, found, outcome.scalars, samples)
        self.run(loss, found.size, found.counted, expected_passes, is_last)
        return value

    def run(self, loss: Tensor, share: float, counted: bool, expected_passes: int, is_last: bool) -> None:
        """With a share of 0, it only takes part in the other processes' communication."""
        self._fit_unit(share, counted, expected_passes)
        if share and self._policy.in_backward:
            self._postponed = loss
        elif share:
            self._backward(loss, share, is_last)
        elif self._sync.in_lockstep:
            idle_backward(loss)

    def take_postponed(self, joined: AccumulationWindow) -> Tensor | None:
        """The loss for an update in backward, scaled to its share among all processes."""
        loss, self._postponed = self._postponed, None
        return None if loss is None else self._scaled(loss, self.window.running.total_share / joined.unit)

    def reset(self) -> None:
        self._policy.clear_gradients()
        self.window, self._postponed = AccumulationWindow(), None

    def _fit_unit(self, share: float, counted: bool, expected_passes: int) -> None:
        window, sync = self.window, self._sync
        # Only fp16 has so little range that processes in lockstep must agree on a unit in each pass.
        may_guess = sync.in_lockstep and not self.in_fp16
        if may_guess and sync.standing_unit:
            window.unit = window.unit or sync.standing_unit
            return
        largest, counted = sync.largest_share(share, counted)
        if largest and may_guess and not window.unit:
            window.unit = power_of_two_near(largest * (expected_passes if counted else 1))
        if largest:
            window.fit_unit(largest, counted, expected_passes, self._policy.parameters())

    def _backward(self, loss: Tensor, share: float | Tensor, is_last: bool) -> None:
        scaled = self._scaled(loss, share / self.window.unit)
        with self._sync.summing(scaled, self.window.unit) if is_last else nullcontext():
            scaled.backward()

    def _largest_unread_share(self) -> float:
        """The largest share that backward can run with before the host has read it."""
        if self._sync.in_lockstep or self._policy.in_backward:
            return 0.0
        # fp16 gradients need a true unit, so the first share is read, and any that may outgrow it.
        return self.window.unit if self.in_fp16 else math.inf

    @torch.enable_grad()
    def _scaled(self, loss: Tensor, factor: float | Tensor) -> Tensor:
        loss = loss * factor if isinstance(factor, Tensor) or factor != 1 else loss
        return self._policy.scaler.scale(loss) if self._policy.scaler else loss
