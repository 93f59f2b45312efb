"""One training step, for `apply` and `Trainer` alike."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from lowmem.base.cuda_settings import without_tf32
from lowmem.base.devices import device_of
from lowmem.base.nested import to_device
from lowmem.base.samples import count_samples
from lowmem.core import activity
from lowmem.core.claims import Claims
from lowmem.core.engine import Sweep
from lowmem.distributed.processes import Processes
from lowmem.errors import ConfigError, ConflictError, WarnOnce
from lowmem.loss.loss_share import LossShares, PendingShare
from lowmem.loss.objective import Outcome, own_scalar
from lowmem.loss.probe import Adding, probe
from lowmem.model.buffers import BufferGuard
from lowmem.step.forward import Forward
from lowmem.step.gradient_sync import NO_BATCH, GradientSync, idle_backward
from lowmem.step.setup import Setup
from lowmem.step.update import UpdatePolicy
from lowmem.step.window import AccumulationWindow, RunningLoss

_STATE_VERSION = 1
_NO_LOSS = torch.tensor(torch.nan)
_with_open_window: "weakref.WeakSet[Step]" = weakref.WeakSet()


@dataclass(frozen=True)
class Update:
    """What one update was made from. Values are still on the device, since reading them would wait for it."""

    loss: Tensor
    samples: int
    scalars: dict[str, Tensor | float]


class Step:
    def __init__(self, setup: Setup, claims: Claims, processes: Processes) -> None:
        self._setup, self._parts, self._states = setup, claims.parts, claims.states
        self.forward = Forward(claims, setup.model)
        self.team = GradientSync(processes, setup.modules, sharded=claims.parts.shard is not None)
        self.updater = UpdatePolicy(setup, claims.parts, alone=processes.count == 1)
        self.batches_per_update = claims.parts.batches_per_update or 1
        self.on_update: Callable[[Update], None] | None = None
        self.closed = False
        self._weigher = LossShares(claims.parts.weight_fn)
        self._window = AccumulationWindow()
        self._buffers: BufferGuard | None = None
        self._warn = WarnOnce()
        self._needs_closure = setup.needs_closure
        self._in_fp16 = bool(claims.parts.loss_scale) or any(
            weight.dtype == torch.float16 for weight in setup.weights
        )
        engine = self.updater.engine
        self._sweeping = engine if engine is not None and engine.in_backward else None
        self._awaiting_backward: Tensor | None = None
        self._unconfirmed: tuple[AccumulationWindow, BufferGuard | None] | None = None
        if self._sweeping is not None and self.team.in_lockstep:
            raise ConflictError(
                "SyncBatchNorm communicates during backward, so the weights cannot be updated then as well. "
                "Use plain BatchNorm, or update after backward."
            )
        rival = claims.claimant("batches_per_update", "loss_scale", "update", "shard")
        if self._needs_closure and rival is not None:
            raise ConflictError(
                f"{rival!r} cannot be used with {type(setup.optimizer).__name__}, which evaluates each "
                "batch several times within one update. Use another optimizer, or remove the strategy."
            )

    @property
    def is_between_updates(self) -> bool:
        return not self._window.batches

    def step(self, batch: Any) -> Tensor:
        if self.closed:
            raise ConfigError(
                "This runner's `with lowmem.apply(...)` block has ended, so its strategies are off. "
                "Call step inside the block."
            )
        self.confirm()
        with activity.stepping(), _other_windows_set_aside(self):
            turns = self.team.turns(self.pieces(batch))
            if self._needs_closure:
                return self._step_with_closure(batch, turns)
            loss = self._gather(batch, turns)
        if self._window.batches >= self.batches_per_update:
            self._close_window()
        else:
            _with_open_window.add(self)
        return loss

    def flush(self) -> None:
        if not self.is_between_updates:
            self._close_window()
        self.confirm()

    def confirm(self) -> None:
        """Learn whether the device made the update that was left to it, and count or undo the rest of it.

        This waits for backward, so it is put off until the next batch is ready or someone needs to know.
        """
        if self._unconfirmed is None:
            return
        (window, buffers), self._unconfirmed = self._unconfirmed, None
        if self.updater.confirm():
            self._report(window.read())
            return
        if buffers is not None:
            buffers.restore()
        self.updater.skip_as_not_finite() if window.read().tally.pieces else self._skip_as_masked()

    def _close_window(self) -> None:
        try:
            with activity.stepping(), _other_windows_set_aside(self):
                window = self._window
                if window.tally.pieces and self.updater.skips_on_device:
                    self._weigher.check_precision(window.tally.pieces, self.updater.parameters())
                    self.updater.queue_update(window.gradient_factor, window.tally.loss)
                    self._unconfirmed = window, self._buffers
                    return
                window = self.team.join(window.read(), self.updater.parameters())
                updated = self._update(window)
        finally:
            self._discard_window()
        if updated:
            self._report(window)

    def state_dict(self) -> dict[str, Any]:
        self.confirm()
        scaler = self.updater.scaler
        parameters = [] if self.is_between_updates else self.updater.parameters()
        return {
            "version": _STATE_VERSION,
            "updates": self.updater.updates,
            "scaler": scaler.state_dict() if scaler else None,
            "strategies": {name: state.state_dict() for name, state in self._states.items()},
            "window": self._window.state_dict(),
            "gradients": [None if p.grad is None else p.grad.detach().cpu().clone() for p in parameters],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or state.get("version") != _STATE_VERSION:
            raise ConfigError(
                f"This is not a runner's state of version {_STATE_VERSION}. Pass what Runner.state_dict() "
                "returned, and upgrade lowmem if a newer release saved it."
            )
        window, scaler = AccumulationWindow.from_state(state["window"]), self.updater.scaler
        if window.batches:
            self._load_gradients(state["gradients"], same_scaling=bool(scaler) == bool(state["scaler"]))
            _with_open_window.add(self)
        self._window, self._buffers = window, None
        self.updater.updates = state["updates"]
        if scaler and state["scaler"]:
            scaler.load_state_dict(state["scaler"])
        for name in self._states.keys() & state["strategies"].keys():
            self._states[name].load_state_dict(state["strategies"][name])

    def _load_gradients(self, saved: list[Tensor | None], same_scaling: bool) -> None:
        parameters = self.updater.parameters()
        fits = len(saved) == len(parameters) and all(
            gradient is None or gradient.shape == p.shape
            for gradient, p in zip(saved, parameters, strict=True)
        )
        if not (fits and same_scaling):
            raise ConfigError(
                "The state holds gradients of an unfinished update, made with other parameters or another "
                "precision. Load it under the same set-up, or call flush() before saving."
            )
        for parameter, gradient in zip(parameters, saved, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)

    def pieces(self, batch: Any) -> list[Any]:
        if batch is NO_BATCH:
            return []
        pieces = [batch] if self._parts.split is None else list(self._parts.split(batch))
        if not pieces:
            raise ConfigError("The batch was split into no pieces. Make split_fn return at least one.")
        for piece in pieces:
            self._setup.objective.check(piece)
        return pieces

    def _gather(self, batch: Any, turns: list[tuple[Any, bool]]) -> Tensor:
        """Add one batch's gradients to the window."""
        window, batch_tally, value = self._window, RunningLoss(), _NO_LOSS
        if not window.batches:
            self.updater.clear_gradients()
            self._buffers = BufferGuard(self._setup.modules) if self.updater.may_skip else None
        expected = len(turns) * self.batches_per_update * self.team.processes.count
        device = device_of(self._setup.model)
        backward_began = False
        try:
            for piece, counts in turns:
                with self.team.passing(counts):
                    piece = to_device(piece, device)
                    outcome, samples = self._loss(piece), count_samples(piece)
                    weighed: tuple[float, bool] | PendingShare = float(counts), True
                    if counts:
                        value = own_scalar(outcome.loss)
                    if counts and expected > 1:
                        first, try_out = not window.tally.pieces, partial(self._probe, batch, turns)
                        weighed = self._weigher.weigh(
                            outcome.loss, piece, samples, first, try_out, self._most_unread()
                        )
                    if isinstance(weighed, PendingShare):
                        backward_began, kept = True, cast(Tensor, weighed.or_zero(value))
                        self.updater.watch(kept)
                        window.add_unread(kept, weighed, outcome.scalars, samples)
                        batch_tally.add(kept, weighed.weight, counted=True)
                        window.unit = window.unit or weighed.most * expected
                        self._scaled(outcome.loss, weighed.weight / window.unit).backward()
                    else:
                        weight, counted = weighed
                        if weight:  # A fully masked piece has no weight, and its loss is 0/0.
                            backward_began = True
                            self.updater.watch(value)
                            window.add(value, weight, counted, outcome.scalars, samples)
                            batch_tally.add(value, weight, counted)
                        self._backward(outcome.loss, weight, counted, expected)
                    del outcome  # A skipped piece's graph must not last into the next forward.
        except BaseException:
            if backward_began:  # Part of a batch cannot be taken out of the gradients again.
                self._discard_window()
            raise
        window.batches += 1
        return batch_tally.loss.to(value.dtype) if len(turns) > 1 and batch_tally.pieces else value

    def _most_unread(self) -> float:
        """The largest weight that a piece's backward can run with before the host has read it."""
        if self.team.in_lockstep or self._sweeping is not None:
            return 0.0
        # fp16 gradients need a true unit, so the first weight is read, and any that may outgrow it.
        return self._window.unit if self._in_fp16 else math.inf

    def _probe(self, batch: Any, turns: list[tuple[Any, bool]]) -> Adding | None:
        if self.team.in_lockstep:  # The other processes would have to make the same extra passes.
            return None
        sizes, device = [count_samples(piece) for piece, _ in turns], device_of(self._setup.model)
        if sum(sizes) != count_samples(batch):  # Only the user's split_fn knows where its samples are.
            return None
        tolerance = 2e-2 if self._parts.autocast else 1e-4
        with without_tf32(device):
            return probe(
                self._setup.modules,
                lambda piece: self._loss(to_device(piece, device)).loss,
                batch,
                sizes[0],
                tolerance,
            )

    def _loss(self, piece: Any) -> Outcome:
        with torch.enable_grad():
            outcome = self._setup.objective(self._setup.model, piece, self.forward)
        if not outcome.loss.requires_grad:
            raise ConfigError(
                "The loss does not depend on any trainable parameter, so there is nothing to learn. Check "
                "that some have requires_grad=True, and that the loss is not detached or under no_grad."
            )
        self.forward.check_loss(outcome.loss)
        # Backward needs neither, and logits can be the largest tensor of the step.
        outcome.output = outcome.target = None
        return outcome

    def _backward(self, loss: Tensor, weight: float, counted: bool, expected_pieces: int) -> None:
        heaviest, counted = self.team.heaviest(weight, counted)
        if heaviest:
            self._window.fit_unit(heaviest, counted, expected_pieces, self.updater.parameters())
        if weight and self._sweeping is not None:
            self._awaiting_backward = loss
        elif weight:
            self._scaled(loss, weight / self._window.unit).backward()
        elif self.team.in_lockstep:
            idle_backward(loss)

    @torch.enable_grad()
    def _scaled(self, loss: Tensor, share: float | Tensor) -> Tensor:
        loss = loss * share if isinstance(share, Tensor) or share != 1 else loss
        return self.updater.scaler.scale(loss) if self.updater.scaler else loss

    def _sweep(self, joined: AccumulationWindow) -> Sweep | None:
        if self._sweeping is None:
            return None
        loss, self._awaiting_backward = self._awaiting_backward, None
        if loss is not None:
            loss = self._scaled(loss, self._window.tally.total_weight / joined.unit)
        return self._sweeping.sweep(loss, self.team.processes)

    def _skip_as_masked(self) -> None:
        cause = "every label was masked, which leaves nothing to learn. Check how the labels are made"
        self._warn("masked", f"An update was skipped because {cause}.")
        self.updater.skip(cause)

    def _update(self, window: AccumulationWindow) -> bool:
        if not window.tally.pieces:
            self._skip_as_masked()
            return False
        self._weigher.check_precision(window.tally.pieces, self.updater.parameters())
        updated = False
        try:
            updated = self.updater.update(window.gradient_factor, window.tally.loss, self._sweep(window))
        finally:
            if not updated and self._buffers is not None:
                self._buffers.restore()
        return updated

    def _step_with_closure(self, batch: Any, turns: list[tuple[Any, bool]]) -> Tensor:
        windows: list[AccumulationWindow] = []

        def closure() -> Tensor:
            self._window = AccumulationWindow()
            loss = self._gather(batch, turns)
            windows.append(window := self.team.join(self._window.read(), self.updater.parameters()))
            if not window.tally.pieces:
                return loss
            self.updater.finish_gradients(window.gradient_factor)
            return window.tally.loss

        buffers, updated = BufferGuard(self._setup.modules), False
        try:
            updated = self.updater.update_with(closure)
        finally:
            self._discard_window()
            if not updated:
                buffers.restore()
        if updated:
            self._report(windows[0])
        return windows[0].tally.loss

    def _report(self, window: AccumulationWindow) -> None:
        self.team.share_buffers(running_averages=False)
        if self.on_update is not None:
            scalars = {name: total / count for name, (total, count) in window.scalars.items()}
            self.on_update(Update(window.tally.loss, window.samples, scalars))

    def _discard_window(self) -> None:
        self.updater.clear_gradients()
        self._window, self._buffers, self._awaiting_backward = AccumulationWindow(), None, None
        _with_open_window.discard(self)

    def take_unfinished(self) -> tuple[AccumulationWindow, BufferGuard | None]:
        """For `carry_on` in another stepper. The gradients stay on the weights."""
        unfinished, self._window, self._buffers = (
            (self._window.read(), self._buffers),
            AccumulationWindow(),
            None,
        )
        _with_open_window.discard(self)
        return unfinished

    def carry_on(self, unfinished: tuple[AccumulationWindow, BufferGuard | None]) -> None:
        self._window, self._buffers = unfinished

    def drop_unfinished_update(self) -> None:
        self.confirm()
        if not self.is_between_updates:
            self._discard_window()


@contextmanager
def _other_windows_set_aside(stepping: Step) -> Iterator[None]:
    """Keep a generator's backward out of the gradients that its discriminator is accumulating."""
    others = [other for other in _with_open_window if other is not stepping]
    own = set(stepping.updater.parameters()) if others else set()
    held = [(p, p.grad) for other in others for p in other.updater.parameters() if p not in own]
    for parameter, _ in held:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in held:
            parameter.grad = gradient
