"""Steps a run, changes its strategies as a budget asks, and recovers from running out of memory."""

import dataclasses
import gc
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from lowmem.base.devices import is_out_of_memory, release_cache
from lowmem.base.findings import Finding, NoSaving, NotSplit, collecting_findings, warn, warning_only_if
from lowmem.base.randomness import RandomState
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Strategy
from lowmem.errors import is_repeatable
from lowmem.model.buffers import BufferGuard
from lowmem.model.modes import start_training
from lowmem.planning.planner import describe_breakdown
from lowmem.step.applied import AppliedStrategies
from lowmem.step.step import Update
from lowmem.training.budgeting import BatchSize, Budgeting
from lowmem.training.run_state import RunState
from lowmem.trials.job import Job
from lowmem.trials.runs import account_of


class BudgetedRunner:
    """A context manager, inside which the strategies are on the model."""

    def __init__(
        self,
        run: RunState,
        make_session: Callable[[], AppliedStrategies],
        given: list[Strategy],
        budgeting: Budgeting | None,
    ) -> None:
        self._run, self._make_session, self._given, self._budgeting = run, make_session, given, budgeting
        self._undo = ExitStack()
        self._window: list[tuple[Any, RandomState]] = []  # With a budget: what this update was made from.
        self._buffers: BufferGuard | None = None
        self._batch: Any = None

    def __enter__(self) -> "BudgetedRunner":
        self._open()
        for module in self._run.setup.modules:
            start_training(module)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._close()
        batch, self._batch, self._window = self._batch, None, []
        if error is not None and is_out_of_memory(error) and batch is not None:
            traceback.clear_frames(trace)
            error.add_note(self._explain(batch))

    @property
    def is_between_updates(self) -> bool:
        return self.session.step.is_between_updates

    def step(self, batch: Any) -> None:
        self.confirm()
        self._batch = batch
        if self._budgeting is None:
            self.session.step(batch)
        else:
            self._step_in_budget(self._budgeting, batch)
        self._batch = None

    def confirm(self) -> None:
        self.session.step.confirm()

    def flush(self) -> None:
        self.session.step.flush()
        self._window.clear()

    def _step_in_budget(self, budgeting: Budgeting, batch: Any) -> None:
        if not budgeting.is_ready_for(batch, self._given):
            unfinished = self.session.step.take_unfinished()
            self._close()
            budgeting.choose(batch, self._given)
            self._open()
            self.session.step.carry_on(unfinished)
        if self.is_between_updates:
            self._window, self._buffers = [], BufferGuard(self._run.setup.modules)
        self._window.append((batch, self._run.random_state()))
        # Only a repeat sets the generators, since cuDNN then stalls to seed its RNNs' dropout anew.
        pending: Sequence[tuple[Any, RandomState | None]] = [(batch, None)]
        while (error := self._attempt(pending)) is not None:
            self._recover(budgeting, error)
            pending = self._window
        if self.is_between_updates:
            self._window, self._buffers = [], None

    def _attempt(self, pending: Sequence[tuple[Any, RandomState | None]]) -> BaseException | None:
        """The error is returned, since its handler would keep the failed step's tensors alive."""
        try:
            with warning_only_if(self._concerns_the_user):
                for batch, random_state in pending:
                    if random_state is not None:
                        random_state.restore()
                    self.session.step(batch)
        except Exception as error:
            # Several processes stop together instead.
            if not (is_out_of_memory(error) and is_repeatable(error) and self._run.processes.count == 1):
                raise
            traceback.clear_frames(error.__traceback__)
            return error
        return None

    def _concerns_the_user(self, finding: Finding) -> bool:
        """What the plan added for the largest batch may well save nothing on this one."""
        added = self._budgeting.added if self._budgeting else ()
        return not (isinstance(finding, NoSaving | NotSplit) and finding.strategy in added)

    def _recover(self, budgeting: Budgeting, error: BaseException) -> None:
        self._close()
        if self._buffers is not None:
            self._buffers.restore()
        gc.collect()
        release_cache(self._run.device)
        if not budgeting.tighten(max((batch for batch, _ in self._window), key=BatchSize.of), self._given):
            raise error
        warn(
            f"Update {self._run.step + 1} ran out of memory, so the device has less than the budget. "
            f"It was undone, and is repeated with {[*self._given, *budgeting.added]}."
        )
        self._open()

    def _open(self) -> None:
        self.session = self._make_session()
        self._undo.enter_context(self.session.applied())
        self._undo.callback(self._keep_state)
        self.session.step.on_update = partial(_record, self._run)
        if self._run.runner is not None:
            self.session.step.load_state_dict(self._run.runner)

    def _close(self) -> None:
        self._undo.close()

    def _keep_state(self) -> None:
        self.session.step.drop_unfinished_update()
        self._run.runner = self.session.step.state_dict()

    def _explain(self, batch: Any) -> str:
        strategies = (*self._given, *(self._budgeting.added if self._budgeting else ()))
        filled = ""
        with suppress(Exception), collecting_findings():  # It cannot be traced.
            setup = dataclasses.replace(self._run.setup, scheduler=None, skips_non_finite=False)
            peak = account_of(Job(setup, batch, strategies, self._run.device), real=False).peak
            filled = (
                f"This step needs about {format_size(peak.bytes)}: {describe_breakdown(peak.breakdown)}. "
            )
        if self._budgeting is not None:
            return (
                f"lowmem: {filled}The device has less than the budget. Lower it, or free the device's memory."
            )
        return f'lowmem: {filled}To train the same in less memory, write Trainer(..., budget="auto").'


def _record(run: RunState, update: Update) -> None:
    run.step += 1
    run.history._add(update)
