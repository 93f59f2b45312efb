"""Goes through the choices from the fastest, and takes the first that fits.

The order does not depend on the budget, so a tighter one never gives a higher peak. Most choices are never
tried: a lower bound, from a trial of a weaker one, shows that they cannot fit.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from lowmem.loss.probe import Adding
from lowmem.loss.split_proof import prove_split
from lowmem.planning.budgets import available_bytes
from lowmem.planning.choices import Choice, ChoiceSpace
from lowmem.planning.costs import Costs
from lowmem.planning.memory_curve import MemoryCurve
from lowmem.planning.predictor import PLAIN, Predictor
from lowmem.strategies.logits.heads import find_heads, find_table
from lowmem.trials.job import Job
from lowmem.trials.step_memory import StepMemory

_WORTHWHILE = 0.985  # A strategy that leaves more of the peak than this is not added.
# How long trials may take is modelled too, so that the same job gets the same ones.
_SECONDS_OF_TRIALS, _STEPS_OF_TRIALS, _SECONDS_FOR_AN_OPERATION = 18, 3, 5e-4
_FEWEST_TRIALS, _MOST_TRIALS = 2, 40
_LOGS = 2**12  # The losses that a Trainer holds for its history.
# CUDA's allocator rounds scalars up, and may hand out a cached block up to 1 MiB larger than was asked.
_SCALARS_ON_CUDA, _SLACK_ON_CUDA = 2**16, 0.01


class Search:
    """The search for one job's plans, which keeps its trials from one budget to the next."""

    def __init__(self, job: Job, lossy: bool) -> None:
        self.job, self.space = job, ChoiceSpace(job, lossy)
        self.predictor = predictor = Predictor(job, self.space)
        self.costs = Costs(job, self.space, predictor.plain, predictor.work, predictor.share)
        seconds = _SECONDS_OF_TRIALS + _STEPS_OF_TRIALS * self.costs.plain_seconds
        affordable = int(seconds / (_SECONDS_FOR_AN_OPERATION * self.costs.all_operations))
        self._allowance = min(max(affordable, _FEWEST_TRIALS), _MOST_TRIALS)
        self._excluded: set[Choice] = set()

    @property
    def is_slow(self) -> bool:
        """Whether a trial takes so long that only what helps most is tried."""
        return self._allowance <= 2 * _FEWEST_TRIALS

    def fitting(self, budget: int) -> Iterator[MemoryCurve]:
        """Predictions that fit, the fastest first."""
        known: list[MemoryCurve] = []
        if self.predictor.plain.peak <= budget and PLAIN not in self._excluded:
            yield self.predictor.plain
        misses = 0
        for choice in self._choices:
            if misses < self._allowance and self._bound(choice, known, budget) <= budget:
                curve = self._try(choice, known)
                if curve is not None and curve.peak <= budget:
                    yield curve
                misses += 1

    def confirmed(self, budget: int) -> MemoryCurve | None:
        """The fastest choice whose real step fits."""
        shortfall = 0  # What predictions have turned out to miss.
        for tried, curve in enumerate(self.fitting(budget)):
            if tried > 1 and curve.peak + shortfall > budget:
                continue
            if curve.peak > available_bytes(self.job):  # The system might kill a process that tried it.
                return curve
            if (real := self.measure(curve.choice)) is not None and self.peak_of(real) <= budget:
                return real
            if self.predictor.ran_out:  # The device has less than the budget says.
                self.predictor.ran_out = False
                return self.confirmed(int(0.8 * curve.peak))
            shortfall = 0 if real is None else self.peak_of(real) - curve.peak
        return None

    def fitting_by_compiling(self, budget: int) -> MemoryCurve | None:
        """The step as it is, if compiling makes it fit. Predictions run uncompiled, so it is really run."""
        if not (
            self.space.compilation.is_used and budget < self.predictor.plain.peak <= available_bytes(self.job)
        ):
            return None
        if self.predictor.plain.bound(PLAIN, dropped=1.0) > budget:  # Not even without activations.
            return None
        real, self.predictor.ran_out = self.predictor.measure(PLAIN), False
        return real if real is not None and self.peak_of(real) <= budget else None

    def measure(self, choice: Choice) -> MemoryCurve | None:
        real = self.predictor.measure(choice)
        if real is None or self.predictor.is_useless(choice):
            self._excluded.add(choice)
            return None
        return real

    def failures_within(self, budget: int) -> list[str]:
        """The errors of the choices that were predicted to fit, and whose real step raised."""
        predicted = (
            (self.predictor.predict(each), text) for each, text in list(self.predictor.failures.items())
        )
        return [text for curve, text in predicted if curve is not None and curve.peak <= budget]

    def exclude(self, choice: Choice) -> None:
        """Leave the choice out from now on."""
        self._excluded.add(choice)

    def peak_of(self, curve: MemoryCurve) -> int:
        """The curve's peak, with room for what training holds beside the step."""
        if self.job.device.type == "cuda":
            return curve.peak + _SCALARS_ON_CUDA + int(_SLACK_ON_CUDA * (curve.peak - curve.overhead))
        return curve.peak + _LOGS

    def smallest(self) -> MemoryCurve:
        """The lowest predicted peak that can be found."""
        known: list[MemoryCurve] = []
        best, untried = self.predictor.plain, [each for each in self._choices if each.effort == 1]
        # Offloading leaves the least of a deep model.
        if self.is_slow and any(each.pack for each in untried):
            untried = [each for each in untried if not each.recompute]
        for _ in range(1 if self.is_slow else max(_FEWEST_TRIALS, self._allowance // 3)):
            enough = _WORTHWHILE * best.peak
            bounds = {choice: self._bound(choice, known, enough) for choice in untried}
            if not (untried := [choice for choice in untried if bounds[choice] < enough]):
                break
            untried.remove(choice := min(untried, key=bounds.__getitem__))
            curve = self._try(choice, known)
            while curve is None and (name := self.predictor.useless_field(choice)):
                choice = choice.without(name)
                curve = None if choice in self._excluded else self._try(choice, known)
            if curve is not None and curve.peak < best.peak:
                best = curve
        return best

    def _try(self, choice: Choice, known: list[MemoryCurve]) -> MemoryCurve | None:
        if (curve := self.predictor.predict(choice)) is None:
            return None
        known.append(curve)
        return None if self.predictor.is_useless(choice) else curve

    def _bound(self, choice: Choice, known: list[MemoryCurve], enough: float) -> float:
        """The least that the choice could need. Once that is over `enough`, no more is found out."""
        plain = self.predictor.plain
        if choice in self._excluded or (choice.piece and not self._may_split):
            return math.inf
        drops_activations = choice.recompute or choice.pack or choice.chunk
        if (crude := plain.bound(choice, 1.0 if drops_activations else 0.0)) > enough:
            return crude
        if drops_activations and crude > _WORTHWHILE * plain.bound(choice):
            return math.inf
        if (base := self.predictor.predict(choice.base)) is None or self.predictor.is_useless(choice.base):
            return math.inf
        own = base.bound(choice)
        if any(own > _WORTHWHILE * base.bound(weaker) for weaker in self.space.weaker(choice)):
            return math.inf
        if choice.pack or choice.recompute:
            without = self.predictor.predict(choice.base.without("pack" if choice.pack else "recompute"))
            if without is not None and own > _WORTHWHILE * without.bound(choice):
                return math.inf
            if without is not None and choice.blocks:
                dropped = min(
                    0.99, self._kept_by_blocks[choice.blocks] / max(1, without.highest("activations"))
                )
                own = max(own, without.bound(choice, dropped))
        return max([own, *(each.bound(choice) for each in known if choice.extends(each.choice))])

    @cached_property
    def _may_split(self) -> bool:
        """Whether the operators prove that micro-batches are exact. If not, tiles have to serve."""
        if self.costs.has_batch_norm:
            return False
        return isinstance(prove_split(self.job.setup.model, self.job.setup.objective, self.job.batch), Adding)

    @cached_property
    def _choices(self) -> list[Choice]:
        choices = [each for each in self.space.choices(self._has_large_logits()) if each != PLAIN]
        if self.is_slow or not self.costs.has_batch_norm:  # Without it, tiles cost what checkpoints do.
            choices = [each for each in choices if each.effort == 1]
        if self.is_slow:
            recompute = "tiles" if self.costs.has_batch_norm else "sequential"
            choices = [
                each
                for each in choices
                if (each.recompute, each.pack) in (("", ""), (recompute, ""), ("", "offload"))
            ]
        return sorted(choices, key=self.costs.slowdown)

    @cached_property
    def _calls(self) -> dict[str, tuple[int, int]]:
        """For each module of the plain step: the bytes that it keeps, and its output's numbers."""
        found: dict[str, tuple[int, int]] = {}
        for call in StepMemory(self.predictor.plain_events).modules:
            kept, outputs = found.get(call.name, (0, 0))
            scale = round(1 / self.predictor.share)
            found[call.name] = (
                kept + scale * call.kept_bytes,
                outputs + scale * math.prod(call.output_shape or ()),
            )
        return found

    @cached_property
    def _kept_by_blocks(self) -> list[int]:
        """The bytes that the first n blocks keep for backward, for each n."""
        kept = (
            sum(self._calls.get(name, (0, 0))[0] for name in names) for names in self.space.blocks.values()
        )
        return list(accumulate(kept, initial=0))

    def _has_large_logits(self) -> bool:
        model, chunked = self.job.setup.model, Choice(chunk=True)
        heads = set(find_heads(model))
        logits = sum(
            self._calls.get(name, (0, 0))[1] for name, module in model.named_modules() if module in heads
        )
        # A model with an embedding may make its logits with that, and have no output layer.
        may_be_tied = find_table(model, list(heads)) is not None
        plain = self.predictor.plain.for_samples
        if not (may_be_tied or 4 * logits > 0.02 * plain) or not self.space.allows(chunked):
            return False
        curve = self.predictor.predict(chunked)
        helps = curve is not None and curve.for_samples < _WORTHWHILE * plain
        return helps and not self.predictor.is_useless(chunked)
