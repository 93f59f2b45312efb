"""Decides which real steps to observe, and corrects the planner from them."""

from dataclasses import replace
from typing import NamedTuple

import torch

from lowmem.base.findings import WarnOnce
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Strategy
from lowmem.planning.chooser import Choice
from lowmem.planning.observation import Observation, can_observe
from lowmem.planning.running.step_planner import StepPlanner

_WORTH_OBSERVING = 0.5  # A step that is calculated to need less of the limit than this is safe.
_LARGER = 1.3
_UNROUNDED = 0.9  # Less than a tenth of the planned state is room for the allocator's rounding.
_MOST_OBSERVATIONS = 8  # Each costs about as much host time as a step.
_PASSED_OVER = 0.8  # A penalty that comes every 16 steps is then still seen.


class _Start(NamedTuple):
    """What the job held as an observed step began."""

    gradient_bytes: int
    state_bytes: int
    visiting_bytes: int


class StepWatch:
    """Observes the first step of each plan. On CUDA, the allocator's peak is read around all others."""

    def __init__(self, planner: StepPlanner) -> None:
        self._planner, self._warn = planner, WarnOnce()
        self._observed: dict[tuple[Strategy, ...], float] = {}
        self._count = 0.0
        self._observation: Observation | None = None
        self._of_update: tuple[Observation, Choice] | None = None
        self._of_gap: tuple[Observation, Choice, int] | None = None
        self._counters: tuple[int, int] | None = None
        self._start = _Start(0, 0, 0)

    def begin(self, choice: Choice | None) -> None:
        """`choice` is None if the step will be planned as it runs."""
        self.abandon()
        facts = self._planner.facts
        self._start = self._start._replace(visiting_bytes=facts.visiting_bytes)
        if self._is_due(choice) and can_observe(facts.context.device):
            self._start = _Start(facts.gradient_bytes_now, facts.state_bytes_now, facts.visiting_bytes)
            self._observation, self._count = Observation(facts.context.device), self._count + 1
        if facts.context.device.type == "cuda" and self._planner.updates:
            self._counters = _counters(facts.context.device)

    def mark(self, note: str) -> None:
        if self._observation is not None:
            self._observation.mark(note)

    def abandon(self) -> None:
        observation, self._observation, self._counters = self._observation, None, None
        others, self._of_update, self._of_gap = (self._of_update, self._of_gap), None, None
        for each in filter(None, (observation, *(other[0] for other in others if other))):
            each.abandon()

    def start_anew(self) -> None:
        self.abandon()
        self._observed, self._count = {}, 0

    def pass_over(self) -> None:
        """Learn nothing from a step that lacks the costly part of others. It counts for little."""
        self._count -= _PASSED_OVER * (self._observation is not None)
        self.abandon()

    def finish(self, choice: Choice | None, size: float) -> None:
        """Raise if the step has shown that no plan fits, as long as no update has been made.

        `size` is that of the calls that it made, which may be more than the plan was for.
        """
        observation, counters, self._observation, self._counters = (
            self._observation,
            self._counters,
            None,
            None,
        )
        planner, observed = self._planner, observation and observation.finish()
        if choice is None or not (observed or counters):
            return
        solution, problem, size = choice.solution, choice.problem, max(size, choice.problem.size)
        held = sum(solution.step.held.values()) - choice.assumed.ahead - choice.assumed.excess - choice.spent
        held -= solution.step.window_bytes - self._start.visiting_bytes  # The rest arrived within the step.
        # The plan counts the batch as held, though it is moved within the step.
        moved = problem.situation.moved_bytes + solution.step.held["batch"] - problem.step.held["batch"]
        if observed:
            made = max(0, planner.facts.state_bytes_now - self._start.state_bytes)
            peak = held - moved + self._start.gradient_bytes + observed.peak - made
            if counters and not made:
                peak = self._at_most(peak, counters[0] + observed.peak, choice)
            planner.chooser.learn(
                choice, observed._replace(ahead=max(0, observed.ahead - int(moved))), peak, size
            )
            self._observed[solution.strategies] = size
        else:
            assert counters is not None
            highest = _counters(planner.facts.context.device)[1]
            if highest == counters[1]:
                return
            peak = self._at_most(held - moved + highest - counters[0], highest, choice)
            if peak <= solution.peak:
                return
            planner.chooser.add_excess(problem, peak - solution.peak)
        planner.note_real_peak(choice, peak)
        if (limit := planner.limit(problem)) != "min" and peak > limit and not planner.never_refuses:
            self._report(choice, int(peak), limit)

    def begin_update(self, choice: Choice | None) -> None:
        """An unknown optimizer's temporaries show in its second step, when its state has been made."""
        if choice is None or not (choice.solution.step.is_update_guessed and self._planner.updates):
            return
        device = self._planner.facts.context.device
        if can_observe(device) and self._is_tight(choice) and self._count < 2 * _MOST_OBSERVATIONS:
            self._of_update, self._count = (Observation(device), choice), self._count + 1

    def finish_update(self) -> None:
        observing, self._of_update, planner = self._of_update, None, self._planner
        if observing is None or (observed := observing[0].finish()) is None:
            return
        solution = (choice := observing[1]).solution
        planner.facts.seen_update_bytes[solution.step.is_update_chunked] = observed.peak
        planner.forget_plans()
        if (limit := planner.limit(choice.problem)) != "min" and solution.floor + observed.peak > limit:
            self._report(choice, int(solution.floor + observed.peak), limit)

    def begin_gap(self, choice: Choice | None) -> None:
        """Another library's loop may run a teacher or an encoder before it calls the model again."""
        if choice is None or self._planner.updates != 1:
            return
        facts = self._planner.facts
        if can_observe(facts.context.device):
            self._of_gap = Observation(facts.context.device), choice, facts.gradient_bytes_now

    def finish_gap(self) -> None:
        observing, self._of_gap, planner = self._of_gap, None, self._planner
        if observing is None or (observed := observing[0].finish()) is None:
            return
        _, choice, gradients = observing
        # Only CUDA's log shows the gradients being freed, which hides as much of the peak.
        peak = observed.peak + gradients * (planner.facts.context.device.type == "cuda")
        planner.between_bytes = max(0, int(peak - choice.problem.step.held["batch"]))
        needed = int(sum(choice.solution.step.held.values()) + planner.between_bytes)
        if (limit := planner.limit(choice.problem)) != "min" and needed > limit:
            planner.note_real_peak(choice, needed)
            step = replace(choice.problem.step, between_bytes=planner.between_bytes)
            self._report(choice._replace(problem=choice.problem._replace(step=step)), needed, limit)

    def _at_most(self, peak: float, allocated: int, choice: Choice) -> float:
        """What a plan holds errs high. Once the optimizer's state is there, the allocator knows better."""
        planned = choice.solution.step.held["optimizer"]
        return min(peak, allocated) if self._planner.facts.state_bytes_now >= _UNROUNDED * planned else peak

    def _report(self, choice: Choice, peak: int, limit: int) -> None:
        planner = self._planner
        smallest = planner.chooser.nominal(choice.problem._replace(fixed=None), limit)
        if smallest.solution.peak <= limit:
            return
        if not planner.updates:
            is_same = smallest.solution.strategies == choice.solution.strategies
            raise planner.too_small(smallest, peak if is_same else smallest.solution.peak)
        self._warn(
            "over",
            f"A step took {format_size(peak)}, which is over the budget of {format_size(limit)}, and no plan "
            "needs less than the budget. Raise it, or use smaller batches.",
        )

    def _is_due(self, choice: Choice | None) -> bool:
        if self._count >= _MOST_OBSERVATIONS:
            return False
        if choice is None or (
            choice.problem.situation.has_users_loss and not self._planner.chooser.corrections
        ):
            return True
        known = self._observed.get(choice.solution.strategies, 0.0)
        return self._is_tight(choice) and choice.problem.size > _LARGER * known

    def _is_tight(self, choice: Choice) -> bool:
        limit = self._planner.limit(choice.problem)
        return limit == "min" or choice.solution.peak > _WORTH_OBSERVING * limit


def _counters(device: torch.device) -> tuple[int, int]:
    """What is allocated now, and the most so far. The user's peak is never reset."""
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"]
