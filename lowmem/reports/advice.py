"""Ranks the remedies that strategies offer by the bytes that the solver calculates them to save."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from lowmem.base.findings import Inexact, collecting_findings, warn
from lowmem.base.sizes import format_size
from lowmem.core.options import Remedy
from lowmem.core.strategy import Strategy
from lowmem.errors import LowmemError
from lowmem.model.compiling import all_eager
from lowmem.planning.solver import Solution
from lowmem.reports.recorded_job import RecordedJob
from lowmem.reports.verification import verify_job
from lowmem.trials.job import Job
from lowmem.trials.recording import FirstUpdate, record_dry, record_real, shortened
from lowmem.trials.step_memory import StepMemory

_HELPFUL_SHARE = 0.05
_NEGLIGIBLE_SHARE = 0.01
_STOPS_COMPILING = "It turns torch.compile off."
_SAMPLES_VERIFIED = 8


@dataclass(frozen=True, repr=False)
class Advice:
    """One change to the job, and what it would save.

    Attributes:
        code: The line to paste.
        saves_bytes: How much lower the peak would be.
        helps: Whether that is at least 5% of the peak.
        exact: Whether training would stay the same.
        reason: What it does, or why it does not help.
    """

    code: str
    saves_bytes: int
    helps: bool
    exact: bool
    reason: str

    def __repr__(self) -> str:
        if not self.helps:
            return f"{self.code} will not help. {self.reason}"
        kind = "exact" if self.exact else "not exact"
        return f"{self.code} saves {format_size(self.saves_bytes)}, {kind}. {self.reason}"


def advise(job: Job, memory: StepMemory, measured: bool) -> list[Advice]:
    """The job is recorded on fake tensors, so that nothing can run out of memory, unless it needs values."""
    found = list(_fused_optimizer(job, memory))
    try:
        with collecting_findings():
            recorded = _record(job, memory, measured)
    except Exception as error:  # The rest of the report is still worth printing.
        warn(
            f"The report advises on no strategies, since its rehearsal of the forward failed ({error!r}). "
            "Use lowmem.compare to try some."
        )
        return found
    with collecting_findings():
        found += _Adviser(job, memory, recorded, measured).advice()
    return sorted(found, key=lambda advice: -advice.saves_bytes)


def _record(job: Job, memory: StepMemory, measured: bool) -> RecordedJob:
    try:
        return RecordedJob(job, memory, is_dry=True)
    except Exception:
        if not measured:
            raise
    return RecordedJob(job, memory, is_dry=False)


def _fused_optimizer(job: Job, memory: StepMemory) -> Iterator[Advice]:
    """It takes the update's temporaries away, and the report's own timeline shows what is then left."""
    optimizer = job.setup.optimizer
    if optimizer is None or job.inference or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return
    left = max(
        each.bytes - (each.breakdown["other"] - memory.overhead) * (each.event == "peak")
        if each.phase == "update"
        else each.bytes
        for each in memory.timeline
    )
    saves = memory.peak.bytes - left
    if saves >= _HELPFUL_SHARE * memory.peak.bytes and not optimizer.defaults["fused"]:
        name, rate = type(optimizer).__name__, float(optimizer.defaults["lr"])
        code = f"optimizer=torch.optim.{name}(model.parameters(), lr={rate:g}, fused=True)"
        yield Advice(code, saves, True, True, "Updates without temporary copies. Keep your other settings.")


class _Forecast(NamedTuple):
    """The job under some remedies. Its strategies include the user's, and its peak is a corrected one."""

    strategies: list[Strategy]
    peak: int
    solution: Solution


class _Adviser:
    """Turns the solver's figures for one job into advice."""

    def __init__(self, job: Job, memory: StepMemory, recorded: RecordedJob, measured: bool) -> None:
        self._job, self._recorded, self._measured = job, recorded, measured
        self._now, self._peak = memory.peak, memory.peak.bytes
        self._forecast = cache(self._calculate)

    def advice(self) -> list[Advice]:
        alone = {each: advice for each in self._recorded.remedies if (advice := self._advice_on(each))}
        ranked = sorted(alone, key=lambda remedy: -alone[remedy].saves_bytes)
        exact = [
            each for each in ranked if alone[each].exact and (alone[each].helps or not _is_doubtful(each))
        ]
        lossy = [each for each in ranked if each in exact or not (each.strategy or each.offer.kind).exact]
        found = list(alone.values())
        for remedies in dict.fromkeys(map(self._combined, (exact, lossy))):
            if len(remedies) < 2 or (together := self._forecast(remedies)) is None:
                continue
            saves, best = self._peak - together.peak, max(alone[each].saves_bytes for each in remedies)
            if self._helps(saves) and saves - best > _HELPFUL_SHARE * (self._peak - best):
                reason = _sentences("These work together.", _note_on_compiling(remedies))
                is_exact = all(alone[each].exact for each in remedies)
                found.append(Advice(f"strategies={together.strategies}", saves, True, is_exact, reason))
        return found

    def _helps(self, saves: int) -> bool:
        return saves >= _HELPFUL_SHARE * self._peak

    def _advice_on(self, remedy: Remedy) -> Advice | None:
        if (forecast := self._forecast((remedy,))) is None:
            return None
        saves, inexact = self._peak - forecast.peak, remedy.inexact
        if saves < 0 and remedy.shrinks_state and forecast.solution.step.is_update_guessed:
            return None  # The rise may be due to that guess alone.
        if self._helps(saves) and _is_doubtful(remedy) and not inexact:
            if (found := self._why_inexact(remedy, forecast.strategies)) is None:
                return None
            inexact = found
        if self._helps(saves):
            reason = _sentences(remedy.effect, _note_on_compiling([remedy]), inexact)
        else:
            reason = self._why_not(remedy, forecast)
        exact = all(each.exact for each in forecast.strategies if each not in self._job.strategies)
        return Advice(
            f"strategies={forecast.strategies}", saves, self._helps(saves), exact and not inexact, reason
        )

    def _calculate(self, remedies: tuple[Remedy, ...]) -> _Forecast | None:
        """None if they do not suit the job or each other, or have nothing to choose."""
        if (solution := self._recorded.lowest_with(remedies)) is None:
            return None
        strategies = [each for each in self._job.strategies if not any(each is r.replaces for r in remedies)]
        for remedy in remedies:
            pairs = zip(solution.uses, solution.strategies, strict=True)
            chosen = [strategy for (offer, _), strategy in pairs if offer is remedy.offer]
            if not (added := [remedy.strategy] if remedy.strategy else chosen):
                return None
            strategies += added
        try:
            self._job.under(strategies)
        except LowmemError:
            return None
        return _Forecast(strategies, self._corrected(solution, remedies), solution)

    def _corrected(self, solution: Solution, remedies: Sequence[Remedy]) -> int:
        """Only the proportion carries over, so that a bias in the record, or compiling's effect, cancels."""
        if any(each.stops_compiling for each in remedies):
            return solution.peak
        return solution.peak * self._peak // max(1, self._recorded.plain.peak)

    def _combined(self, ranked: list[Remedy]) -> tuple[Remedy, ...]:
        """All that go together, less those that add little. Some help only once another has."""
        chosen: tuple[Remedy, ...] = ()
        lowest = self._peak
        for remedy in ranked:
            # Those that choose blocks would compete for the same ones.
            if any(each.offer is remedy.offer or not (each.setting or remedy.setting) for each in chosen):
                continue
            if (more := self._forecast((*chosen, remedy))) is not None and more.peak <= self._near(lowest):
                chosen, lowest = (*chosen, remedy), min(lowest, more.peak)
        for remedy in reversed(chosen):
            others = tuple(each for each in chosen if each is not remedy)
            if (fewer := self._forecast(others)) is not None and fewer.peak <= self._near(lowest):
                chosen = others
        return chosen

    def _near(self, peak: int) -> float:
        return peak + max(_HELPFUL_SHARE * peak, _NEGLIGIBLE_SHARE * self._peak)

    def _why_inexact(self, remedy: Remedy, strategies: list[Strategy]) -> str | None:
        """Without a proof, a trial looks for a cause. None if that shows that the remedy cannot run."""
        assert remedy.setting is not None
        if remedy.setting.check is None or remedy.setting.check():
            return ""
        job, first = replace(self._job, strategies=tuple(strategies)), FirstUpdate(False, nullcontext())
        with collecting_findings() as caught, all_eager():
            try:
                record_dry(job, first) if self._recorded.is_dry else record_real(shortened(job), first)
            except Exception:  # The model may insist on its batch size.
                return None
        if cause := next((each.cause for each in caught if isinstance(each, Inexact)), ""):
            return cause
        if job.inference or not self._measured:
            return ""
        try:  # Only real values show some ways in which a model or loss mixes samples.
            verdict = verify_job(job.under([remedy.setting.strategy]), most_samples=_SAMPLES_VERIFIED)
        except Exception:
            return "It could not be verified on a few samples."
        return "" if verdict.ok else verdict.reason

    def _why_not(self, remedy: Remedy, forecast: _Forecast) -> str:
        if remedy.stops_compiling:
            return f"{_STOPS_COMPILING} The step would then need {format_size(forecast.peak)}."
        if (rise := forecast.peak - self._peak) > _HELPFUL_SHARE * self._peak:
            return f"{remedy.name} would raise the peak by {format_size(rise)}, through its own copies."
        now, lead = self._now, f"{remedy.name} saves almost nothing here:"
        parts, total = now.breakdown, max(1, self._peak)
        for_samples = parts["activations"] + parts["batch"]
        if 2 * for_samples > total:
            place = f" in {now.module}" if now.module else ""
            return (
                f"{lead} the peak would still hold {format_size(for_samples)} of activations and batch, "
                f"during {now.phase}{place}."
            )
        if remedy.shrinks_state:
            return f"{lead} its own update needs {format_size(int(forecast.solution.step.update_bytes))}."
        optimizer = type(self._job.setup.optimizer).__name__
        fixed = "weights" if self._job.inference else f"weights, gradients and {optimizer}'s state"
        in_update = now.phase == "update"
        share = (total - for_samples - parts["other"] * (not in_update)) / total
        scratch = " with its temporaries" * (in_update and parts["other"] > _NEGLIGIBLE_SHARE * total)
        return f"{lead} it shrinks only activations, and {fixed}{scratch} are {share:.0%} of the peak."


def _is_doubtful(remedy: Remedy) -> bool:
    """Whether it is exact only for some jobs."""
    return remedy.setting is not None and remedy.setting.check is not None


def _note_on_compiling(remedies: Sequence[Remedy]) -> str:
    return _STOPS_COMPILING if any(each.stops_compiling for each in remedies) else ""


def _sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))
