"""One step, for `apply` and `Trainer` alike: forward and backward for each micro-batch, then update."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from lowmem.base.devices import device_of
from lowmem.base.nested import to_device
from lowmem.core import activity
from lowmem.core.claims import Claims
from lowmem.core.strategy import Hooks, InternalHooks
from lowmem.distributed.processes import Processes, is_announced
from lowmem.errors import ConfigError, ConflictError
from lowmem.model.buffers import BufferGuard
from lowmem.step import runner_state
from lowmem.step.backward import Backward
from lowmem.step.forward import Forward
from lowmem.step.gradient_sync import NO_BATCH, GradientSync
from lowmem.step.setup import Setup
from lowmem.step.split_checks import SplitBatch, SplitChecks
from lowmem.step.update import UpdatePolicy
from lowmem.step.window import AccumulationWindow, RunningLoss

_NO_LOSS = torch.tensor(torch.nan, device="cpu")
# Shared by all runners, since one's backward may pass through a model that another is accumulating for.
_with_open_window: "weakref.WeakSet[Step]" = weakref.WeakSet()
_Unconfirmed = tuple[AccumulationWindow, BufferGuard | None]


@dataclass(frozen=True)
class Update:
    """What one update was made from. Values are still on the device, since reading them would wait for it."""

    loss: Tensor
    samples: int
    scalars: dict[str, Tensor | float]


class StepListener(Protocol):
    """What a budget is told, so that it can change the strategies in time."""

    def begin_batch(self, batch: Any) -> None: ...

    def before_update(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """It may raise. `optimizer` is given if another library's loop is about to step it."""

    def after_update(self) -> None:
        """Another library's loop has stepped an optimizer."""

    def finish_batch(self) -> None: ...

    def end_batch(self) -> None:
        """It follows `begin_batch`, also after an error."""


class Step:
    """Drives `forward`, `backward` and `update` over the batches that it is called with."""

    def __init__(self, setup: Setup, claims: Claims, processes: Processes) -> None:
        self._setup, self._parts, self._states = setup, claims.parts, claims.states
        self.sync = GradientSync(processes, setup.modules, sharded=claims.parts.shard is not None)
        self.policy = UpdatePolicy(setup, claims.parts, processes)
        self.forward = Forward(setup, claims)
        self.backward = Backward(setup, claims.parts, self.policy, self.sync)
        self.batches_per_update = claims.parts.batches_per_update or 1
        self._split_checks = SplitChecks(setup, claims.parts, self.forward, self.sync.in_lockstep)
        self.on_update: Callable[[Update], None] | None = None
        self.listener: StepListener | None = None
        self.closed = False
        self.missing_batches = 0  # How many of the latest update's batches no process had.
        self._announced: list[Any] = []  # The micro-batches of the next batch.
        self._buffers: BufferGuard | None = None
        self._unconfirmed: _Unconfirmed | None = None
        self._needs_closure = setup.needs_closure
        self._splits = any(
            hooks.split is not None and not (isinstance(hooks, InternalHooks) and hooks.keeps_batches_whole)
            for _, hooks in claims.hooks
        )
        if self.policy.in_backward and self.sync.in_lockstep:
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

    def adopt(self, claims: Claims) -> None:
        """Go on with what a budget has added. The window, the scaler and the counts stay."""
        self._parts, self._states = claims.parts, claims.states
        self.policy.adopt(claims.parts)
        self.forward.adopt(claims)

    @property
    def is_between_updates(self) -> bool:
        return not self.backward.window.batches

    def __call__(self, batch: Any) -> Tensor:
        if self.closed:
            raise ConfigError(
                "This runner's `with lowmem.apply(...)` block has ended, so its strategies are off. "
                "Call step inside the block."
            )
        self.confirm()
        self._setup.objective.lightning.count_batch(self.policy.updates)
        if self.listener is None:
            return self._step(batch)
        try:
            self.listener.begin_batch(batch)
            loss = self._step(batch)
            self.listener.finish_batch()
        finally:
            self.listener.end_batch()
        return loss

    def _step(self, batch: Any) -> Tensor:
        if self.is_between_updates and self._sums_in_buckets:
            self.sync.open_buckets(self.policy.parameters())
        with self._stepping():
            announced, self._announced = self._announced, []
            passes = self.sync.passes(announced or self.micro_batches(batch))
            if self._needs_closure:
                return self._update_with_closure(batch, passes)
            loss = self._accumulate(batch, passes)
        if self.backward.window.batches >= self.batches_per_update:
            self.update()
        else:
            _with_open_window.add(self)
        return loss

    @property
    def _sums_in_buckets(self) -> bool:
        """Buckets need an update with no other collectives in it, and memory that a budget does not count."""
        is_apart = self.sync.in_lockstep or self.policy.in_backward or self._needs_closure
        return self.sync.processes.count > 1 and not is_apart and self.listener is None

    def announce(self, batch: Any) -> int | None:
        """Split the next batch now if the other processes must know its number of passes, and return that."""
        if not self.sync.in_lockstep or self.listener is not None:  # A budget has yet to choose the split.
            return None
        self._announced = self.micro_batches(batch)
        return len(self._announced)

    def expect(self, counts: list[int], fills_window: bool) -> None:
        """Take what every process has announced, and whether the data is likely to last for an update."""
        self.sync.expect(counts, has_one_pass_each=fills_window and not self._splits)

    @contextmanager
    def keeping_up(self) -> Iterator[None]:
        """After an error inside, make the passes that the others wait in, so that they can hear of it."""
        try:
            yield
        except Exception as error:
            if self.sync.is_committed and not is_announced(error):
                with self._stepping():
                    for _ in range(self.batches_per_update - self.backward.window.batches):
                        self._accumulate(NO_BATCH, self.sync.passes([]))
            raise

    def micro_batches(self, batch: Any, parts: Hooks | None = None) -> list[Any]:
        split = (parts or self._parts).split
        if batch is NO_BATCH:
            return []
        micro_batches = [batch] if split is None else list(split(batch))
        if not micro_batches:
            raise ConfigError("The batch was split into no micro-batches. Make split_fn return at least one.")
        for micro_batch in micro_batches:
            self._setup.objective.check(micro_batch)
        return micro_batches

    def _accumulate(self, batch: Any, passes: list[tuple[Any, bool]]) -> Tensor:
        """Add one batch's gradients to the window, and return its loss."""
        if self.is_between_updates:
            self.policy.clear_gradients()
            self._buffers = BufferGuard(self._setup.modules) if self.policy.may_skip else None
        expected = len(passes) * self.batches_per_update * self.sync.processes.count
        device, shares, checks = device_of(self._setup.model), self.backward.shares, self._split_checks
        split = SplitBatch(batch, [micro_batch for micro_batch, _ in passes])
        of_batch, loss = RunningLoss(), _NO_LOSS
        closes_window = self.backward.window.batches + 1 >= self.batches_per_update
        try:
            for index, (micro_batch, counts) in enumerate(passes):
                with self.sync.around_pass(counts):
                    micro_batch = to_device(micro_batch, device)
                    counting = shares.watching_counts() if expected > 1 else nullcontext()
                    with checks.around_forward(split, micro_batch), counting:
                        outcome = self.forward.compute_loss(micro_batch)
                    opens_batch = expected > 1 and not index
                    if opens_batch and (verdict := checks.prove_once(split, shares.turn_to(outcome.loss))):
                        shares.learn(verdict)
                    is_last, probe = closes_window and index + 1 == len(passes), partial(checks.probe, split)
                    if counts:
                        loss = self.backward(outcome, micro_batch, of_batch, expected, probe, is_last)
                    else:
                        self.backward.run(outcome.loss, 0.0, True, expected, is_last)
                    del outcome  # The graph of one that was skipped must not last into the next forward.
        except BaseException:
            if of_batch.micro_batches:  # Part of a batch cannot be taken out of the gradients again.
                self._undo_window()
            raise
        self.backward.window.batches += 1
        self.backward.window.missing_batches += batch is NO_BATCH
        return of_batch.loss.to(loss.dtype) if len(passes) > 1 and of_batch.micro_batches else loss

    def update(self) -> None:
        """Update from the window, and start a new one. On a GPU, `confirm` may have to finish that."""
        window, policy, buffers, updated = self.backward.window, self.policy, self._buffers, False
        try:
            if self.listener is not None:
                self.listener.before_update()
            with self._stepping():
                if window.running.micro_batches and policy.skips_on_device:
                    self.backward.shares.check_precision(window.running.micro_batches, policy.parameters())
                    policy.queue_update(window.gradient_factor, window.running.loss)
                    self._unconfirmed = window, buffers
                    return
                # fp16 gradients may overflow as they are joined, so their norm is taken afterwards.
                with_norm = policy.needs_norm and not self.backward.in_fp16
                window = self.sync.join(window.read(), policy.parameters(), with_norm, not policy.in_backward)
                self.missing_batches = window.missing_batches
                if not window.running.micro_batches:
                    policy.skip_as_masked()
                    return
                self.backward.shares.check_precision(window.running.micro_batches, policy.parameters())
                try:
                    postponed = self.backward.take_postponed(window)
                    factor, norm = window.gradient_factor, window.gradient_norm
                    updated = policy.update(factor, window.running.loss, postponed, norm)
                finally:
                    if not updated and buffers is not None:
                        buffers.restore()
        finally:
            self._discard_window()
        if updated:
            self._report(window)

    def confirm(self) -> None:
        """Learn whether the device made the update that was left to it, and count or undo the rest of it.

        This waits for backward, so it is put off until the next batch is ready or someone needs to know.
        """
        if self._unconfirmed is None:
            return
        (window, buffers), self._unconfirmed = self._unconfirmed, None
        if self.policy.confirm():
            self._report(window.read())
            return
        if buffers is not None:
            buffers.restore()
        if window.read().running.micro_batches:
            self.policy.skip_as_not_finite()
        else:
            self.policy.skip_as_masked()

    def flush(self) -> None:
        if not self.is_between_updates:
            self.update()
        self.confirm()

    def _update_with_closure(self, batch: Any, passes: list[tuple[Any, bool]]) -> Tensor:
        windows: list[AccumulationWindow] = []

        def closure() -> Tensor:
            self.backward.window = AccumulationWindow()
            loss = self._accumulate(batch, passes)
            windows.append(window := self.sync.join(self.backward.window.read(), self.policy.parameters()))
            if not window.running.micro_batches:
                return loss
            self.policy.finish_gradients(window.gradient_factor)
            return window.running.loss

        buffers, updated = BufferGuard(self._setup.modules), False
        try:
            updated = self.policy.update_with(closure)
        finally:
            self._discard_window()
            if not updated:
                buffers.restore()
        if updated:
            self._report(windows[0])
        return windows[0].running.loss

    def _report(self, window: AccumulationWindow) -> None:
        if self.policy.in_backward:  # At the join, backward had yet to read them.
            self.sync.share_buffers(running_averages=False)
        if self.on_update is not None:
            scalars = {name: total / count for name, (total, count) in window.scalars.items()}
            self.on_update(Update(window.running.loss, window.samples, scalars))

    def _discard_window(self) -> None:
        self.backward.reset()
        self.sync.close_window()
        self._buffers = None
        _with_open_window.discard(self)

    def drop_unfinished_update(self) -> None:
        self.confirm()
        if not self.is_between_updates or self._buffers is not None:
            self._undo_window()

    def _undo_window(self) -> None:
        """Its batches may come again, and running statistics must not count them twice."""
        if self._buffers is not None:
            self._buffers.restore()
        self._discard_window()

    def state_dict(self) -> dict[str, Any]:
        self.confirm()
        parameters = [] if self.is_between_updates else self.policy.parameters()
        states = runner_state.by_saved_name(self._states)
        saved = runner_state.RunnerState(
            version=runner_state.VERSION,
            updates=self.policy.updates,
            scaler=self.policy.scaler.state_dict() if self.policy.scaler else None,
            strategies={name: state.state_dict() for name, state in states.items()},
            window=runner_state.saved_window(self.backward.window),
            gradients=[None if p.grad is None else p.grad.detach().cpu().clone() for p in parameters],
        )
        if self.sync.processes.count > 1:
            saved["bucket_unit"] = self.sync.bucket_unit
        return dict(saved)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, scaler = runner_state.require_runner_state(state), self.policy.scaler
        window = runner_state.loaded_window(saved["window"])
        if window.batches:
            same_scaling = bool(scaler) == bool(saved["scaler"])
            runner_state.load_gradients(saved["gradients"], self.policy.parameters(), same_scaling)
            _with_open_window.add(self)
        self.backward.window, self._buffers = window, None
        self.policy.updates, self.sync.bucket_unit = saved["updates"], saved.get("bucket_unit", 1.0)
        if scaler and saved["scaler"]:
            scaler.load_state_dict(saved["scaler"])
        runner_state.load_strategy_states(saved["strategies"], self._states)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Keep a generator's backward out of the gradients that its discriminator is accumulating."""
        others = [other for other in _with_open_window if other is not self]
        own = set(self.policy.parameters()) if others else set()
        held = [(p, p.grad) for other in others for p in other.policy.parameters() if p not in own]
        for parameter, _ in held:
            parameter.grad = None
        try:
            with activity.stepping():
                yield
        finally:
            for parameter, gradient in held:
                parameter.grad = gradient
