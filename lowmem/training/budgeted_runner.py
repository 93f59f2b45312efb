"""Steps a run, changes its strategies as a budget asks, and recovers from running out of memory."""

import dataclasses
import gc
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from lowmem.base.devices import is_out_of_memory, release_cache
from lowmem.base.findings import collecting_findings, warn
from lowmem.base.randomness import RandomState
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Strategy
from lowmem.errors import BudgetError, is_repeatable
from lowmem.model.buffers import BufferGuard
from lowmem.model.modes import start_training
from lowmem.planning.chooser import describe_breakdown
from lowmem.training.run_budget import Announcement, RunBudget
from lowmem.training.run_state import RunState
from lowmem.trials.job import Job
from lowmem.trials.recording import step_memory

_Batches = Sequence[tuple[Any, RandomState | None]]  # Each comes with the random state to step on it from.


class BudgetedRunner:
    """A context manager that keeps a run's strategies on its model, and trains it on one batch at a time."""

    def __init__(self, run: RunState, given: list[Strategy]) -> None:
        self._run, self._given, self._undo = run, given, ExitStack()
        # With a budget, these are kept until the update is made, so that it can be repeated.
        self._window: list[tuple[Any, RandomState]] = []
        self._buffers: BufferGuard | None = None
        self._batch: Any = None  # It stays set if its step fails.
        self._announcements: list[Announcement] | None = None

    def __enter__(self) -> "BudgetedRunner":
        self._open()
        for module in self._run.setup.modules:
            start_training(module)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._undo.close()
        batch, self._batch, self._window = self._batch, None, []
        if error is not None and is_out_of_memory(error) and batch is not None:
            traceback.clear_frames(trace)
            error.add_note(self._explain(batch))

    def announce(self, batch: Any) -> list[Any]:
        """What the other processes must know of the next batch. It joins a message that is due anyway."""
        budget = self._run.budget
        return [self.step.announce(batch), None if budget is None else budget.announce(batch)]

    def expect(self, announced: Sequence[list[Any]], fills_window: bool) -> None:
        """Take what every process has announced, and whether the data is likely to last for an update."""
        counts, self._announcements = map(list, zip(*announced, strict=True))
        if any(counts):
            self.step.expect(counts, fills_window)

    def train_on(self, batch: Any) -> None:
        self.step.confirm()
        self._batch = batch
        if self._run.budget is None:
            self.step(batch)
        else:
            self._step_in_budget(self._run.budget, batch)
        self._batch = None

    def flush(self) -> None:
        self.step.flush()
        self._window.clear()

    def reopen(self) -> None:
        """Apply the strategies anew, between two updates, to a model that has changed."""
        self._undo.close()
        self._open()

    def _step_in_budget(self, budget: RunBudget, batch: Any) -> None:
        if self.step.is_between_updates:
            self._window, self._buffers = [], BufferGuard(self._run.setup.modules)
        self._window.append((batch, self._run.random_state()))
        # Only a repeat sets the generators, since cuDNN then stalls to seed its RNNs' dropout anew.
        pending: _Batches = [(batch, None)]
        failure = None
        while (error := self._attempt(budget, pending)) is not None:
            failure, pending = self._recover(budget, error), self._window
        if failure is not None:
            warn(f"{failure} It was undone, and repeated with {[*self._given, *budget.added]}.")
        if self.step.is_between_updates:
            self._window, self._buffers = [], None

    def _attempt(self, budget: RunBudget, pending: _Batches) -> Exception | None:
        """Return an error to recover from, since its handler would keep the failed step's tensors alive."""
        try:
            for batch, random_state in pending:
                if random_state is not None:
                    random_state.restore()
                announcements, self._announcements = self._announcements, None
                budget.before_step(batch, announcements)
                self.step(batch)
                budget.after_step(self._applied.added)
        except Exception as error:
            is_curable = is_out_of_memory(error) or (
                isinstance(error, BudgetError) and budget.governor.may_retry
            )
            # Several processes stop together instead.
            if not (is_curable and is_repeatable(error) and self._run.processes.count == 1):
                raise
            traceback.clear_frames(error.__traceback__)
            return error
        return None

    def _recover(self, budget: RunBudget, error: Exception) -> str:
        """Undo the update so far, and return the words for what went wrong."""
        self.step.drop_unfinished_update()
        self.step.policy.clear_gradients()
        if self._buffers is not None:
            self._buffers.restore()
        gc.collect()
        release_cache(self._run.device)
        if isinstance(error, BudgetError):
            return (
                f"Update {self._run.step + 1} fits the budget only in micro-batches, which showed when its "
                "forward had begun. Pass example_batch=... to find that out before."
            )
        if not budget.tighten():
            raise error
        return f"Update {self._run.step + 1} ran out of memory, so the device has less than the budget."

    def _open(self) -> None:
        run = self._run
        self._applied = applied = run.resolve(self._given)
        self._undo.enter_context(run.applying(applied))
        self._undo.callback(self._keep_state)
        self.step = applied.step
        self.step.on_update = run.count_update
        if run.runner_state is not None:
            self.step.load_state_dict(run.runner_state)
        run.applied = applied

    def _keep_state(self) -> None:
        self._run.applied = None
        self.step.drop_unfinished_update()
        self._run.runner_state = self.step.state_dict()

    def _explain(self, batch: Any) -> str:
        run, needs = self._run, ""
        strategies = (*self._given, *(run.budget.added if run.budget else ()))
        with suppress(Exception), collecting_findings():  # Some steps cannot be traced.
            setup = dataclasses.replace(run.setup, scheduler=None, skips_non_finite=False)
            peak = step_memory(Job(setup, batch, (), run.device).under(strategies), real=False).peak
            needs = f"This step needs about {format_size(peak.bytes)}: {describe_breakdown(peak.breakdown)}. "
        if run.budget is None:
            return f'lowmem: {needs}To train the same in less memory, write Trainer(..., budget="auto").'
        return f"lowmem: {needs}The device has less than the budget. Lower it, or free the device's memory."
