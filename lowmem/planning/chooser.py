"""Chooses a plan that fits and that works: the solver's, with what real steps and trials have taught."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from lowmem.base.devices import is_out_of_memory
from lowmem.base.findings import NoSaving
from lowmem.base.sizes import format_size
from lowmem.core.claims import Claims
from lowmem.core.options import Offer, Reluctance, Setting, Situation, StepCosts
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Context, Strategy
from lowmem.errors import BlockRefused, BudgetError, LowmemError
from lowmem.planning.minimum import near_the_minimum
from lowmem.planning.observation import Observed
from lowmem.planning.recording.rehearsal import Rehearser, Scene
from lowmem.planning.solver import RuledOut, Solution, Solver

Limit = int | Literal["min"]
_MARGIN, _MARGIN_ONCE_OBSERVED = 0.08, 0.03
_CERTAIN_SHARE = 0.8  # A real step takes at least this share of the activations that were calculated.
# For a step that has not been seen whole: how many such calls to leave room for, and how large a loss.
_CAUTIONS = ((4.0, 3.0), (2.0, 1.0))
_USUAL_LOSS = 2  # Beyond the record, an everyday loss takes up to this many times the model's output.
_MORE_IF_WHOLE = 2  # Run whole, a loss also holds the values that it drops early when it runs in parts.
_SECOND_GRAPH = 16  # Differentiating a model twice saves about this many times what its forward does.


class Problem(NamedTuple):
    """What there is to plan for.

    Attributes:
        fixed: If it is too late to change more than the forward, the other settings that are in use.
    """

    situation: Situation
    step: StepCosts
    fixed: Mapping[Offer, Setting] | None = None

    @property
    def size(self) -> float:
        return max(1.0, sum(record.size * record.repeats for record in self.situation.records))


@dataclass(frozen=True)
class Corrections:
    """What real steps took beyond the record, in bytes, for a problem of this `size`.

    Attributes:
        loss_working: What the loss takes for a moment, if it runs whole.
        loss_saved: What it saves for backward.
        ahead: What the step holds before it calls the model, such as a teacher's output.
        excess: What is left unexplained.
        loss_shrinks: Whether the loss has been run in parts, so that a smaller batch is known to take less.
    """

    size: float = 1.0
    loss_working: float = 0.0
    loss_saved: float = 0.0
    ahead: float = 0.0
    excess: float = 0.0
    loss_shrinks: bool = False

    def at(self, size: float) -> "Corrections":
        """They grow with a larger batch. Nothing shows that they would shrink with a smaller one."""
        factor = max(1.0, size / self.size)
        figures = self.loss_working, self.loss_saved, self.ahead, self.excess
        working, saved, ahead, excess = (factor * each for each in figures)
        return Corrections(max(size, self.size), working, saved, ahead, excess, self.loss_shrinks)


class Choice(NamedTuple):
    """A solution, and what was assumed for it.

    Attributes:
        repeats: How many times the problem's calls it leaves room for.
        is_cautious: Whether it leaves room for more than has been seen.
        is_cramped: Whether it lacks room even for an everyday loss, which has not been seen yet.
        spent: What earlier calls of the same forward keep.
        key: What the planner keeps it under, if it does.
        generation: The planner's, when it was made.
    """

    solution: Solution
    problem: Problem
    assumed: Corrections
    repeats: float = 1.0
    is_cautious: bool = False
    is_cramped: bool = False
    spent: float = 0.0
    key: Hashable = None
    generation: int = -1

    def kept_by(self, record: CallRecord) -> float:
        """What one call like this keeps under the plan."""
        planned = (
            self.problem.size
            * self.repeats
            / (self.solution.step.passes if self.problem.fixed is None else 1)
        )
        return self.solution.kept * record.size / planned


class Chooser:
    """Solves one job's problems.

    Attributes:
        corrections: They are None until a real step has been observed.
    """

    def __init__(self, given: Sequence[Strategy]) -> None:
        self.given, self.ruled_out = list(given), RuledOut()
        self.corrections: Corrections | None = None
        self._passed: set[Hashable] = set()

    def solver(self, problem: Problem, assumed: Corrections, repeats: float = 1.0) -> Solver:
        situation, step = problem.situation, problem.step
        records = [replace(each, repeats=each.repeats * repeats) for each in situation.records]
        share, more = 1.0, 0.0
        if assumed.loss_shrinks:
            share = min(1.0, problem.size / assumed.size)
            more = _MORE_IF_WHOLE * (share * assumed.loss_working + records[-1].output_bytes)
        records[-1] = records[-1].with_loss(assumed.loss_working, assumed.loss_saved, share, more)
        step = replace(step, held=step.holding("other", step.held["other"] + assumed.ahead + assumed.excess))
        margin = _MARGIN if self.corrections is None else _MARGIN_ONCE_OBSERVED
        return Solver(
            replace(situation, records=records), step, self.given, self.ruled_out, margin, problem.fixed
        )

    def known_for(self, problem: Problem) -> Corrections:
        return (self.corrections or Corrections()).at(problem.size)

    def choose(self, problem: Problem, limit: Limit, *, repeats: float | None = None) -> Choice:
        """The fastest plan that fits, or else the smallest.

        With `repeats`, the rest of the step is unknown, and may have at least that many such calls.
        """
        is_unseen = repeats or (problem.situation.has_users_loss and not self.corrections)
        if limit == "min" or not is_unseen:
            return self.nominal(problem, limit)
        return self._that_combines(lambda: self._cautious(self.nominal(problem, limit), limit, repeats))

    def nominal(self, problem: Problem, limit: Limit) -> Choice:
        """The same, with no room for what has not been seen."""

        def solve() -> Choice:
            solver = self.solver(problem, assumed := self._assumed_for(problem))
            if limit != "min":
                return Choice(solver.fastest(limit) or solver.smallest(), problem, assumed)
            return Choice(near_the_minimum(solver), problem, assumed)

        return self._that_combines(solve)

    def smallest(self, problem: Problem, assumed: Corrections | None = None) -> Choice:
        known = assumed or self._assumed_for(problem)
        return self._that_combines(lambda: Choice(self.solver(problem, known).smallest(), problem, known))

    def _assumed_for(self, problem: Problem) -> Corrections:
        if self.corrections is not None or not problem.situation.is_differentiated:
            return self.known_for(problem)
        return Corrections(problem.size, loss_saved=_SECOND_GRAPH * problem.situation.records[-1].saved_bytes)

    def _that_combines(self, solve: Callable[[], Choice]) -> Choice:
        while not self._combines(choice := solve()):
            pass
        return choice

    def _cautious(self, nominal: Choice, limit: int, calls: float | None) -> Choice:
        """As frugal as it takes to leave room for what may come, in ways that change no bit if it can."""
        if nominal.solution.peak > limit:
            return nominal
        problem, known = (
            nominal.problem._replace(fixed={**(nominal.problem.fixed or {}), **nominal.solution.of_step}),
            nominal.assumed,
        )
        last = problem.situation.records[-1]
        working = 0 if self.corrections else _largest_bytes(last) * 3 + last.output_bytes
        solver = self.solver(problem, known)
        for level in (Reluctance.COARSE, Reluctance.DOUBTFUL, Reluctance.LAST_RESORT):
            for repeats, loss in _CAUTIONS:
                assumed = replace(known, loss_working=known.loss_working + loss * working)
                repeats = max(repeats, calls * repeats / _CAUTIONS[0][0]) if calls else 1.0
                if found := self.solver(problem, assumed, repeats).fastest(limit, level):
                    return Choice(found, nominal.problem, assumed, repeats, is_cautious=True)
            if (frugal := solver.smallest(level)).peak <= limit:
                break
        if self.corrections or last.timeline.sees_loss:
            return Choice(frugal, nominal.problem, known, is_cautious=True)
        # Rather than exceed the budget with an everyday loss, the step itself may change, as by a split.
        assumed = replace(known, loss_working=known.loss_working + _USUAL_LOSS * last.output_bytes)
        for each in (problem, nominal.problem):
            if found := self.solver(each, assumed).fastest(limit):
                return Choice(found, nominal.problem, assumed, is_cautious=True)
        return Choice(frugal, nominal.problem, known, is_cautious=True, is_cramped=True)

    def _combines(self, choice: Choice) -> bool:
        """Whether the strategies accept the model and each other. If not, the one at fault is ruled out."""
        uses, strategies, context = (
            choice.solution.uses,
            choice.solution.strategies,
            choice.problem.situation.context,
        )
        if (kinds := frozenset(map(type, strategies))) in self._passed or not kinds:
            return True
        try:
            Claims([*self.given, *strategies], context)
        except LowmemError as error:
            fails = (
                offer
                for count, (offer, _) in enumerate(uses, 1)
                if not self._accept(strategies[:count], context)
            )
            self.ruled_out.add(next(fails, uses[-1][0]), error)
            return False
        for offer, setting in uses:
            if setting is not None and setting.check is not None and offer not in self._passed:
                (self._passed if setting.check() else self.ruled_out).add(offer)
                if offer not in self._passed:
                    return False
        self._passed.add(kinds)
        return True

    def _accept(self, strategies: Sequence[Strategy], context: Context) -> bool:
        with suppress(LowmemError):
            return bool(Claims([*self.given, *strategies], context))
        return False

    def passes_trials(self, solution: Solution, scene: Callable[[], Scene], rehearser: Rehearser) -> bool:
        """Rehearse what may not suit the model, once. If it fails, it is ruled out."""
        planned = zip(solution.uses, solution.strategies, strict=True)
        pairs = [(use, use[0].for_trial(strategy)) for use, strategy in planned if use[0].needs_trial]
        for (offer, setting), strategy in sorted(pairs, key=lambda pair: pair[0][1] is None):
            names = [each.span.name for each in solution.options if each.span and offer in each.offers]
            keys = {(offer, scene().module, name) for name in names or [""]}
            if not keys <= self._passed:
                try:
                    if setting is None:
                        rehearser.try_on(scene(), [each for _, each in pairs])
                    elif any(
                        _is_useless(each, strategy) for each in rehearser.record(scene(), [strategy])[1]
                    ):
                        self.ruled_out.add(offer)
                        return False
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    self.blame(offer, solution, error)
                    return False
                self._passed |= keys
        return True

    def forget_trials(self) -> None:
        self._passed = {each for each in self._passed if not isinstance(each, tuple)}

    def blame(self, offer: Offer, solution: Solution, error: Exception) -> None:
        """Rule out the block that was refused and those of its class, or else the whole offer."""
        calls = [
            call
            for each in solution.options
            if each.span and offer in each.offers
            for call in each.span.calls
        ]
        if not (isinstance(error, BlockRefused) and any(call.module is error.block for call in calls)):
            self.ruled_out.add(offer, error)
            return
        is_alike = type(error.block).__module__.partition(".")[0] != "torch"
        for call in calls:
            if call.module is error.block or (is_alike and type(call.module) is type(error.block)):
                self.ruled_out.add((offer, call.module))

    def learn(self, choice: Choice, observed: Observed, peak: float, size: float) -> None:
        """`peak` is the step's whole, and `size` that of all its calls."""
        solution, assumed, known = (
            choice.solution,
            choice.assumed,
            (self.corrections or Corrections()).at(size),
        )
        passes, (offloaded, covers_loss) = solution.step.passes, solution.offloaded
        # The rise that the record alone explains, and what the loss saved where offloading shows that.
        of_loss = solution.loss_share * assumed.loss_working + assumed.loss_saved * (not covers_loss)
        explained = solution.loss_rise - of_loss / passes
        # If a setting has turned out not to work, the loss may have run whole.
        has_failed = any(offer in self.ruled_out.entries for offer in solution.settings)
        share = 1.0 if has_failed else solution.loss_share
        saved = known.loss_saved
        if covers_loss and choice.problem.situation.is_differentiated:
            saved = max(saved, passes * (observed.offloaded - offloaded) + assumed.loss_saved)
        working = max(
            known.loss_working,
            (passes * (observed.loss_rise - explained) - saved * (not covers_loss)) / share,
        )
        ahead = max(known.ahead, observed.ahead)
        found = share * (working - known.loss_working) / passes + ahead - known.ahead
        excess = known.excess + max(0.0, peak - solution.pass_peak - found)
        self.corrections = Corrections(
            known.size, working, saved, ahead, excess, known.loss_shrinks or share < 1
        )

    def add_excess(self, problem: Problem, size: float) -> None:
        known = self.known_for(problem)
        self.corrections = replace(known, excess=known.excess + size)

    def too_small(self, solution: Solution, limit: int, minimum: int, more: str = "") -> BudgetError:
        strategies = [*self.given, *solution.strategies]
        message = (
            f"No plan fits in {format_size(limit)}. The smallest needs {format_size(minimum)}: "
            f"{describe_breakdown(solution.breakdown)}. It has {strategies or 'no strategies'}. "
            f"{more}Raise the budget, or use {_what_to_shrink(solution)}."
        )
        if self.ruled_out.failure:
            message += f" Other plans might have fitted, but could not run: {self.ruled_out.failure}"
        return BudgetError(message, minimum)


def _what_to_shrink(solution: Solution) -> str:
    if solution.samples != 1:
        return "smaller batches or a smaller model"
    if 3 * (solution.breakdown["activations"] + solution.breakdown["batch"]) < solution.peak:
        return "a smaller model"
    return (
        "shorter sequences or smaller crops, since the batch is one sample already. Autocast() may help too"
    )


def is_hopeless(solution: Solution, limit: int) -> bool:
    """Whether the plan exceeds the limit by more than the calculation can be wrong."""
    held = sum(solution.step.held.values())
    return max(solution.floor, held + _CERTAIN_SHARE * (solution.pass_peak - held)) > limit


def describe_breakdown(breakdown: dict[str, int]) -> str:
    largest = sorted(breakdown.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {format_size(size)}" for name, size in largest if 100 * size >= largest[0][1])


def _largest_bytes(record: CallRecord) -> float:
    return float(record.sizes[record.timeline.grows].max(initial=0.0))


def _is_useless(finding: object, strategy: Strategy) -> bool:
    return isinstance(finding, NoSaving) and finding.strategy == strategy
