"""Plans for a batch that the user has handed over for trials: each plan is confirmed by one step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lowmem._torch.compiling import is_refusal_to_compile
from lowmem.base.devices import is_out_of_memory, without_autotuning
from lowmem.base.findings import NoSaving, collecting_findings
from lowmem.base.sizes import format_size
from lowmem.base.units import Division
from lowmem.core.options import StepCosts
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Strategy
from lowmem.errors import BlockRefused, BudgetError, ConfigError, DiskError
from lowmem.model.footprint import bytes_on
from lowmem.planning.budgets import Budget, opening_strategies, usable_bytes
from lowmem.planning.chooser import Chooser, Corrections, Problem, is_hopeless
from lowmem.planning.minimum import NEAR_THE_MINIMUM, is_much_faster
from lowmem.planning.problems import StepBatch, spare_bytes
from lowmem.planning.recording.recordings import InputSize
from lowmem.planning.recording.rehearsal import scene_of_batch, scene_with_loss
from lowmem.planning.running.governor import Governor
from lowmem.planning.solver import Solution, Solver
from lowmem.trials.job import Job
from lowmem.trials.recording import (
    FirstUpdate,
    Untraceable,
    dry_stage,
    explaining_dry_failures,
    record_dry,
    record_real,
    shortened,
)
from lowmem.trials.stage import Stage, staged
from lowmem.trials.stand_ins import borrowing, real_copy
from lowmem.trials.step_memory import CATEGORIES, BlockChange, Phase, overhead_in, with_blocks

_MOST_TRIALS = 8
_TOO_CAUTIOUS = (
    0.9  # A real step that takes less than this share of its figure leaves room for a faster plan.
)
_AFTER_RUNNING_OUT = 0.8
_UNSEEN_IN_DRY_RUNS = 0.06  # No real step will correct a sharded plan for the kernels' workspaces.


class Confirmed(NamedTuple):
    """A plan, with the bytes at its peak. They are measured, unless the device has too little for that."""

    solution: Solution
    breakdown: dict[str, int]
    peak: int
    is_measured: bool = False


class TrialSearch:
    """The solver's plans for one job, with the steps that have been made of them.

    Attributes:
        available: The bytes that the device has for the job.
        is_dry: Whether those are dry runs, since the job has no values or is sharded, or its GPU is assumed.
    """

    def __init__(self, job: Job, budget: Budget, lossy: bool) -> None:
        if job.assumes_cuda and budget == "auto":
            raise ConfigError(
                "The budget 'auto' is what the GPU has free, and this machine has no GPU. Give the size that "
                "you have in mind, such as '8GiB', or 'min'."
            )
        if job.setup.optimizer is None:
            raise ConfigError(
                "The model has no parameters, so there is no training to plan. Pass one that has."
            )
        self.job, self._lossy, self._refused_by_compiler = job, lossy, False
        self._was_blamed, self.is_dry = False, job.is_on_meta or job.assumes_cuda or bool(job.sharding)
        self._confirmed: dict[tuple[Strategy, ...], Confirmed | None] = {}
        with collecting_findings(), without_autotuning():
            self.chooser, self.problem, self.available = self._study(budget)
        if job.sharding is not None:
            self.chooser.given.insert(0, job.sharding.strategy)
        self.chooser.corrections = self.chooser.corrections or Corrections(self.problem.size)

    @property
    def solver(self) -> Solver:
        return self.chooser.solver(self.problem, self.chooser.known_for(self.problem))

    def within(self, limit: int) -> Confirmed:
        """The fastest plan that fits. Raises BudgetError if there is none."""
        plain, aim = self.solver.plain(), limit
        # A rehearsal runs uncompiled, and compiling may save memory.
        may_fit = plain.floor <= limit if self.problem.situation.compiled else not is_hopeless(plain, limit)
        if may_fit and (found := self._confirm(plain)) and found.peak <= limit:
            return found
        for _ in range(_MOST_TRIALS):
            if (solution := self.chooser.nominal(self.problem, aim).solution).peak > aim:
                break
            if (found := self._confirm(solution)) is None:
                aim = aim if self._was_blamed else int(_AFTER_RUNNING_OUT * solution.peak)
            elif found.peak <= limit:
                return self._faster(found, limit)
            else:
                aim = min(aim, solution.peak - (found.peak - limit))
        if (smallest := self.smallest()).peak > limit:
            raise self._too_small(smallest, limit)
        return self._faster(smallest, limit)

    def near_the_smallest(self) -> tuple[Confirmed, int]:
        """The fastest plan near the smallest peak, and the limit that this stands for."""
        solution = self.chooser.nominal(self.problem, "min").solution
        # A smallest plan that is many times slower is not worth a trial.
        is_preferred = is_much_faster(solution, self.chooser.smallest(self.problem).solution)
        if is_preferred and (found := self._confirm(solution)) is not None:
            return found, int(NEAR_THE_MINIMUM * found.peak)
        smallest = self.smallest()
        limit = int(NEAR_THE_MINIMUM * smallest.peak)
        # The trials may have ruled out a part of the first solution.
        near = self._confirm(self.chooser.nominal(self.problem, "min").solution)
        return (near if near is not None and near.peak <= limit else smallest), limit

    def smallest(self) -> Confirmed:
        for _ in range(_MOST_TRIALS):
            solution = self.chooser.smallest(self.problem).solution
            if (found := self._confirm(solution)) is not None:
                return found
            if not self._was_blamed:
                break
        cause = "ran out of memory. Free the device's memory, or use smaller batches."
        if self._was_blamed:
            cause = f"failed, and not for lack of memory: {self.chooser.ruled_out.failure}"
        raise BudgetError(
            f"No plan could be made to run. The smallest should need {format_size(solution.peak)}, but its "
            f"{'dry run' if self.is_dry else 'real step'} {cause}",
            solution.peak,
        )

    def _faster(self, found: Confirmed, limit: int) -> Confirmed:
        if found.peak > _TOO_CAUTIOUS * found.solution.peak:
            return found
        other = self.chooser.nominal(self.problem, limit + found.solution.peak - found.peak).solution
        better = self._confirm(other) if other.seconds < found.solution.seconds else None
        return better if better is not None and better.peak <= limit else found

    def _study(self, budget: Budget) -> tuple[Chooser, Problem, int]:
        """Record the job on its stand-ins. Returns the bytes that the device has for it too."""
        job = self.job
        with self._stage(budget) as stage:
            governor = Governor(stage.applied.setup, job.strategies, budget)
            planner, governor.planner.never_refuses = governor.planner, True
            with governor.governing(stage.applied, is_own_loop=True):
                batch = governor.step_batch(stage.batch)
                records = _records_of(stage, governor, batch, self.is_dry)
            planner.lasting, applied = [], stage.applied
            # The proof of a split runs later, when the stand-ins are gone.
            first = applied.step.micro_batches(job.batch, applied.given.parts)[0]
            users = StepBatch(job.setup, job.device, job.batch, first, 1)
            problem = planner.problem_in_step(
                batch,
                records,
                lossy=self._lossy,
                has_users_loss=False,
                may_try_loss=True,
                can_split=users.can_split,
            )
            batch.release()
        held = bytes_on(job.device, *job.setup.modules, job.batch) + planner.facts.state_bytes_now
        return planner.chooser, problem, usable_bytes(job.device) + held

    @contextmanager
    def _stage(self, budget: Budget) -> Iterator[Stage]:
        if self.is_dry:
            with explaining_dry_failures(), dry_stage(self.job) as stage:
                yield stage
        else:
            # The whole model may not fit the budget, or even the device.
            opening = opening_strategies(self.job.context, self.job.strategies, budget)
            job = replace(self.job, opening=tuple(opening))
            with self._lender(job) as (make, _), staged(job, make=make) as stage:
                yield stage

    def _lender(self, job: Job) -> AbstractContextManager[Any]:
        """A cast frees nothing that is borrowed."""
        return nullcontext((real_copy, {})) if job.casts_weights else borrowing(job.device)

    def _confirm(self, solution: Solution) -> Confirmed | None:
        """None if its real step fails. `_was_blamed` then tells a strategy's fault from a lack of memory."""
        if (
            solution.peak > self.available and not self.is_dry
        ):  # The system might kill a process that tried it.
            return Confirmed(solution, solution.breakdown, solution.peak)
        self._was_blamed = False
        if solution.strategies not in self._confirmed:
            self._confirmed[solution.strategies] = self._measure(solution)
        found = self._confirmed[solution.strategies]
        return found and found._replace(solution=solution)

    def _measure(self, solution: Solution) -> Confirmed | None:
        job = replace(self.job, strategies=(*self.job.strategies, *solution.strategies))
        with collecting_findings() as caught:
            try:
                events = self._first_update(job)
            except Exception as error:
                if not (is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error)):
                    self._blame(solution, error)
                return None
        useless = [each.strategy for each in caught if isinstance(each, NoSaving)]
        for offer, setting in solution.uses:
            if offer.needs_trial and setting is not None and setting.strategy in useless:
                self.chooser.ruled_out.add(offer)
                self._was_blamed = True
                return None
        breakdown = _at_the_peak(events, _division_of(job), solution.step)
        peak = sum(breakdown.values())
        peak += spare_bytes(job.device, peak - overhead_in(events))
        return Confirmed(solution, breakdown, peak, is_measured=not self.is_dry)

    def _first_update(self, job: Job) -> list[Any]:
        first = FirstUpdate(False, nullcontext())
        if self.is_dry:
            return record_dry(job, first)
        with self._lender(job) as (make, borrowed), without_autotuning():
            return record_real(shortened(job), first, make, borrowed)

    def _blame(self, solution: Solution, error: Exception) -> None:
        """Any added strategy may just not suit the model. The likeliest is one that needs a trial."""
        if not solution.uses:
            raise error
        self._refused_by_compiler |= is_refusal_to_compile(error)
        uses = list(solution.uses)
        if isinstance(error, Untraceable) and isinstance(error.__cause__, Exception):
            error = error.__cause__  # As a real step would have raised it.
        if isinstance(error.__cause__, DiskError):
            error = error.__cause__
        if isinstance(error, DiskError):
            uses = [each for each in uses if each[0].offloads] or uses
        elif isinstance(error, BlockRefused):
            uses = [each for each in uses if each[0].needs_trial and each[1] is None] or uses
        self.chooser.blame(max(uses, key=lambda each: each[0].needs_trial)[0], solution, error)
        self._was_blamed = True

    def _too_small(self, smallest: Confirmed, limit: int) -> BudgetError:
        more = ""
        if not self._lossy:
            lossy = self.problem._replace(situation=replace(self.problem.situation, lossy=True))
            peak = min(smallest.peak, self.chooser.smallest(lossy).solution.peak)
            more = f"lowmem.plan with lossy=True would reach about {format_size(peak)}. "
        if self._refused_by_compiler:
            more += "torch.compile refused smaller plans: leave out fullgraph=True, or compile each block. "
        return self.chooser.too_small(
            replace(smallest.solution, breakdown=smallest.breakdown), limit, smallest.peak, more
        )


def _records_of(stage: Stage, governor: Governor, batch: StepBatch, is_dry: bool) -> list[CallRecord]:
    """Only a real step shows which calls a function of the user's makes. A dry run records it whole."""
    planner, setup = governor.planner, stage.applied.setup
    if is_dry:
        return [planner.facts.rehearser.record(scene_with_loss(setup, batch.first))[0]]
    if scene_of_batch(setup, batch.first) is None:
        stage.applied.step.listener = governor
        stage.update()
    if (scene := scene_of_batch(setup, batch.first)) is not None:
        return [planner.recordings.record_of(scene, planner.facts.rehearser)]
    calls = governor.expectation and governor.expectation.at(InputSize.of(batch.first), planner.recordings)
    return list(calls.records.values()) if calls else [planner.facts.rehearser.record_of_nothing()]


def _division_of(job: Job) -> Division | None:
    if job.sharding is None:
        return None
    division, largest = (
        job.sharding.part.division(job.sharding.units),
        max(job.setup.weights, key=Tensor.numel),
    )
    return division.cast(2 / largest.element_size()) if job.casts_weights else division


def _at_the_peak(events: list[Any], division: Division | None, step: StepCosts) -> dict[str, int]:
    """Read a first update. The state that it leaves counts from the start, as in every later one."""
    held, rows = dict.fromkeys(CATEGORIES, 0), []
    has_begun = is_rising = False
    update = None  # The row at which it begins.
    for event in with_blocks(events):
        if isinstance(event, BlockChange):
            if has_begun and is_rising and event.size < 0:
                rows.append(list(held.values()))
            held[event.block.category] += event.size
            is_rising = event.size > 0
        elif isinstance(event, Phase):
            update = len(rows) if event.name == "update" and update is None else update
            rows.append(list(held.values()))
            if event.name == "end":
                break
            has_begun = True
    table = np.array(rows)
    table[:, CATEGORIES.index("optimizer")] = held["optimizer"]
    if division is not None:
        table = _in_one_process(table.astype(float), division, step, len(table) if update is None else update)
    found = dict(zip(CATEGORIES, map(int, table[table.sum(1).argmax()]), strict=True))
    return found | {"other": found["other"] + overhead_in(events)}


def _in_one_process(table: np.ndarray, division: Division, step: StepCosts, update: int) -> np.ndarray:
    """Turn the rows of an unsharded step into those of a sharded one."""
    columns = dict(zip(CATEGORIES, table.T, strict=True))
    columns["weights"][:] = [division.weights(each, step.window_bytes) for each in columns["weights"]]
    columns["weights"][:update] += division.gathered
    columns["activations"] *= 1 + _UNSEEN_IN_DRY_RUNS
    columns["gradients"] *= division.trained_share
    columns["optimizer"] *= division.trained_share
    if len(other := columns["other"][update:]) and not step.is_update_chunked:
        other -= (1 - division.trained_share) * np.maximum(0, other - other[0])
    return table
