"""Gives each step of a job its plan, by calculation. A plan is kept for all batches of about one size."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lowmem.base.findings import WarnOnce
from lowmem.core.claims import Claims
from lowmem.core.options import Offer, Setting
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Context, Placement, Strategy
from lowmem.model.footprint import bytes_on
from lowmem.planning.budgets import Budget, usable_bytes
from lowmem.planning.chooser import Choice, Chooser, Limit, Problem, is_hopeless
from lowmem.planning.minimum import slower_than_needed
from lowmem.planning.observation import can_observe
from lowmem.planning.problems import JobFacts, StepBatch
from lowmem.planning.recording.recordings import Recordings
from lowmem.planning.recording.rehearsal import Scene, scene_of_batch
from lowmem.step.setup import Setup

_MOST_CHOICES = 256
_FASTER = 0.97
_NOTICEABLE = 0.04  # A change of this share of the limit is worth a new calculation.


class Surroundings(NamedTuple):
    """What another library's loop has on the device as it calls the model."""

    batch_bytes: int
    other_bytes: int
    accumulates: bool


class StepPlanner:
    """The plans of one job under one budget.

    Attributes:
        lasting: The strategies in use that later plans must keep.
        is_differentiated: Whether the step may differentiate through the model's backward.
        updates: How many the job has made under this budget.
        called_beside: Modules outside the model that the loop has been seen to call.
        placement: Gives the one that is in use.
        generation: It counts the times that all plans were dropped.
        never_refuses: Whether to go on with the smallest plan where none fits.
        between_bytes: What another library's loop was seen to take before it called the model.
    """

    facts: JobFacts
    recordings: Recordings

    def __init__(self, setup: Setup, given: Sequence[Strategy], budget: Budget) -> None:
        self._setup, self._budget, self._warn = setup, budget, WarnOnce()
        self._limit: Limit | None = None if budget == "auto" else budget
        self._choices: dict[Hashable, Choice] = {}
        self._fitted: dict[Hashable, Choice] = {}  # Those whose real step has been seen to fit.
        self._is_set_up = False
        self._holds_output: bool | None = None
        self.chooser = Chooser(given)
        self.lasting: list[Strategy] = []
        self.is_differentiated = self.never_refuses = False
        self._lowered: int | None = None
        self.placement: Callable[[], Placement | None] = lambda: None
        self.called_beside: list[nn.Module] = []
        self.generation = self.updates = self.between_bytes = self._tried_kinds = 0

    def follow(self, context: Context) -> bool:
        """Start anew if the model has moved, or other parameters train. Return whether it has."""
        if self._is_set_up and self.facts.context.device == context.device and self.facts.is_current:
            return False
        if self._is_set_up and context.optimizer is None:
            context = replace(context, optimizer=self.facts.context.optimizer)
        limit = self._budget if isinstance(self._budget, int) else None
        self.facts, self.recordings = (
            JobFacts(
                self._setup, context, self.chooser.given, limit, self.called_beside, lambda: self.placement()
            ),
            Recordings(),
        )
        self._is_set_up, self._fitted = True, {}
        self.forget_plans()
        return True

    def forget_plans(self) -> None:
        self._choices.clear()
        self.generation += 1

    def note_second_graph(self) -> None:
        """What was learned from steps without one no longer holds."""
        self.is_differentiated, self.chooser.corrections, self._fitted = True, None, {}
        self.forget_plans()

    def lower(self, limit: int) -> None:
        """Aim for less than the budget, since the device has run out of memory."""
        self._lowered, self._fitted = limit, {}
        self.forget_plans()

    def keep(self, lasting: list[Strategy]) -> None:
        """Drop the plans that lack these strategies."""
        self.lasting = lasting
        self._choices = {
            key: each for key, each in self._choices.items() if set(lasting) <= set(each.solution.strategies)
        }

    def note_output(self, *, is_held: bool) -> None:
        """A loop that has once held the model's output through backward is taken to do so again."""
        if self._holds_output not in (True, is_held):
            self._holds_output = is_held
            self._choices = {
                key: each for key, each in self._choices.items() if each.problem.situation.runs_backward
            }

    def limit(self, problem: Problem | None = None) -> Limit:
        """The budget as a number. "auto" is what was there for the job when it first asked."""
        if self._limit is None:
            facts, device = self.facts, self.facts.context.device
            now: float = facts.weight_bytes_now + facts.state_bytes_now
            if problem is not None:
                now += problem.step.held["batch"] - problem.situation.moved_bytes
            if device.type == "cuda" and (problem is None or not problem.situation.runs_backward):
                now = torch.cuda.memory_allocated(device)
            self._limit = usable_bytes(device) + int(now)
        return self._limit

    def problem_in_step(self, batch: StepBatch, records: Sequence[CallRecord], **known: Any) -> Problem:
        return self.facts.problem_in_step(records, batch, **self._known(records), **known)

    def problem_in_loop(self, around: Surroundings, records: Sequence[CallRecord]) -> Problem:
        problem = self.facts.problem(records, around.batch_bytes, around.other_bytes, **self._known(records))
        # A CPU's allocator cannot be asked for the last step's output, or for this one's target.
        holds = self._holds_output is not False
        unseen = int(
            self.facts.context.device.type != "cuda" and (holds or not records[-1].timeline.sees_loss)
        )
        step = replace(
            problem.step,
            accumulates=around.accumulates,
            holds_output=holds,
            unseen_outputs=unseen,
            between_bytes=self.between_bytes,
        )
        return problem._replace(step=step)

    def surroundings(self, inputs: Any, batch_bytes: int | None = None) -> Surroundings:
        """On CUDA everything on the device counts, since nothing tells what belongs to another's loop."""
        facts, device = self.facts, self.facts.context.device
        batch, gradients = (
            bytes_on(device, inputs) if batch_bytes is None else batch_bytes,
            facts.gradient_bytes_now,
        )
        if device.type != "cuda":
            return Surroundings(batch, 0, bool(gradients))
        if is_first := not gradients and not self.updates:
            # cuBLAS then has the workspace for forward, so at most that for backward is still to come.
            torch.mm(*[torch.ones(8, 8, device=device)] * 2)
        other = (
            torch.cuda.memory_allocated(device)
            - facts.weight_bytes_now
            - facts.state_bytes_now
            - gradients
            - batch
        )
        return Surroundings(batch, max(0, other) + facts.workspace_to_come * is_first, bool(gradients))

    def for_known_call(self, batch: StepBatch, scene: Scene) -> Choice:
        """For a step that is one call of the model, which can be rehearsed before the step begins."""
        exactly = False
        while True:
            record = self.recordings.record_of(scene, self.facts.rehearser, exactly=exactly)
            choice = self.for_batch(batch, [record])
            if not (exactly or self.fits(choice)):  # A scaled record is a little too large.
                exactly = True
            elif self.passes_trials(self.checked(choice), partial(self._first_scene, choice, batch)):
                return choice

    def for_batch(self, batch: StepBatch, records: Sequence[CallRecord], **known: Any) -> Choice:
        key = *records, batch.samples
        return self._choices.get(key) or self._chosen(key, self.problem_in_step(batch, records, **known))

    def for_loop(self, around: Surroundings, records: Sequence[CallRecord]) -> Choice:
        problem, key = self.problem_in_loop(around, records), (*records, around.accumulates)
        if (known := self._choices.get(key)) is not None and self._still_serves(known, problem):
            return known
        return self._chosen(key, problem)

    def note_real_peak(self, choice: Choice, peak: float) -> None:
        """Drop the plans, which the step has corrected."""
        if (limit := self._aim(choice.problem)) != "min" and peak <= limit:
            self._fitted[choice.key] = choice
        else:
            self._fitted.pop(choice.key, None)
        self.forget_plans()

    def for_unforeseen(
        self, problem: Problem, kept: float, fixed: Mapping[Offer, Setting] | None, calls: int
    ) -> Choice:
        """For a call that no plan has room for. What the earlier ones keep is spent, and more may follow."""
        step = replace(problem.step, held=problem.step.holding("other", problem.step.held["other"] + kept))
        # The call is of a micro-batch already.
        fixed = (
            None
            if fixed is None
            else {offer: replace(each, record=None) if each.step else each for offer, each in fixed.items()}
        )
        return self.chooser.choose(Problem(problem.situation, step, fixed), self._aim(problem), repeats=calls)

    def passes_trials(self, choice: Choice, scene: Callable[[], Scene]) -> bool:
        if self._tried_kinds != self.recordings.kinds:
            self._tried_kinds = self.recordings.kinds
            self.chooser.forget_trials()
        if not (passes := self.chooser.passes_trials(choice.solution, scene, self.facts.rehearser)):
            self.forget_plans()
        return passes

    def fits(self, choice: Choice) -> bool:
        return (limit := self.limit(choice.problem)) == "min" or choice.solution.peak <= limit

    def is_hopeless(self, choice: Choice) -> bool:
        """Whether it is known not to fit. A plan that is just over is run, if it can be stopped in time."""
        if (limit := self.limit(choice.problem)) == "min" or choice.solution.peak <= limit:
            return False
        solution = choice.solution
        can_stop = can_observe(self.facts.context.device) and not solution.step.frees_gradients
        return is_hopeless(solution, limit) or (not (can_stop or self.updates) and solution.pass_peak > limit)

    def checked(self, choice: Choice) -> Choice:
        if self.is_hopeless(choice) and not self.never_refuses:
            raise self.too_small(choice, choice.solution.peak)
        return choice

    def too_small(self, choice: Choice, minimum: int) -> Exception:
        limit = self.limit(choice.problem)
        assert limit != "min"
        return self.chooser.too_small(choice.solution, limit, minimum)

    def _still_serves(self, choice: Choice, problem: Problem) -> bool:
        """Whether it has room for what is held now, and is not much more frugal than that needs."""
        if not set(self.lasting) <= set(choice.solution.strategies):
            return False
        more = sum(problem.step.held.values()) - sum(choice.problem.step.held.values())
        limit = self._aim(problem)
        return limit == "min" or -_NOTICEABLE * limit < more <= max(0, limit - choice.solution.peak)

    def _aim(self, problem: Problem) -> Limit:
        return self._lowered or self.limit(problem)

    def _known(self, records: Sequence[CallRecord]) -> dict[str, Any]:
        is_differentiated = self.is_differentiated or any(each.timeline.is_differentiated for each in records)
        return {
            "lasting": tuple(self.lasting),
            "is_differentiated": is_differentiated,
            "drops_output": self._holds_output is False,
        }

    def _chosen(self, key: Hashable, problem: Problem) -> Choice:
        if len(self._choices) > _MOST_CHOICES:
            self.forget_plans()
            self._fitted.clear()
        choice, fitted = self.chooser.choose(problem, aim := self._aim(problem)), self._fitted.get(key)
        # A change of plan costs trials and an observation, so it must be worth something.
        if (
            fitted
            and self._still_serves(fitted, problem)
            and choice.solution.seconds > _FASTER * fitted.solution.seconds
        ):
            choice = fitted
        choice = self._choices[key] = choice._replace(key=key, generation=self.generation)
        if aim == "min" and not self.never_refuses:
            solver = self.chooser.solver(choice.problem, choice.assumed)
            if advice := slower_than_needed(solver, choice.solution):
                self._warn("slow", advice)
        return choice

    def _first_scene(self, choice: Choice, batch: StepBatch) -> Scene:
        """That of the plan's first micro-batch."""
        splitting = [each.strategy for each in choice.solution.of_step.values() if each.record]
        split = Claims(splitting, self.facts.context).parts.split
        scene = scene_of_batch(self._setup, batch.first if split is None else next(iter(split(batch.first))))
        assert scene is not None
        return scene
