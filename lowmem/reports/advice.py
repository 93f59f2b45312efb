"""Tries each remedy on the job, and ranks them by the bytes they save."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from lowmem._torch.modules import BatchNorm
from lowmem.base.devices import fast_low_precision, is_out_of_memory
from lowmem.base.findings import Inexact, collecting_findings
from lowmem.base.samples import count_samples
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Strategy
from lowmem.errors import LowmemError
from lowmem.model.compiling import all_eager, has_compiled_parts
from lowmem.reports.verification import verify_job
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.activations.compress_activations import CompressActivations
from lowmem.strategies.activations.offload_activations import OffloadActivations
from lowmem.strategies.checkpoint.checkpoint_blocks import CheckpointBlocks
from lowmem.strategies.checkpoint.checkpoint_sequential import CheckpointSequential
from lowmem.strategies.logits.chunked_loss import ChunkedLoss
from lowmem.strategies.logits.heads import find_heads
from lowmem.strategies.optimizer.state import OffloadOptimizer, QuantizeOptimizer
from lowmem.strategies.optimizer.step_in_backward import StepInBackward
from lowmem.strategies.precision import Autocast, Half
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.trials.compiled import Compilation
from lowmem.trials.job import Job
from lowmem.trials.recording import Untraceable, step_memory
from lowmem.trials.step_memory import StepMemory

_HELPFUL_SHARE, _PROMISING_SHARE = 0.05, 0.15
# These all shrink the same activations, so advice combines at most one with the rest.
_ALTERNATIVES = (
    CheckpointBlocks,
    CheckpointSequential,
    CheckpointTiles,
    CompressActivations,
    OffloadActivations,
)
_STOPS_COMPILING = "It turns torch.compile off."
_MICRO_BATCHES = 8
_SAMPLES_VERIFIED = 8


@dataclass(frozen=True, repr=False)
class Advice:
    """One change that was tried on the job, and what it would save.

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


class _Remedy(NamedTuple):
    """Strategies to try, with the words that describe them."""

    strategies: tuple[Strategy, ...]
    name: str
    effect: str
    shrinks_weights: bool = False
    only_for: str | None = None  # A category. Unless that is large, the remedy is not worth a trial.


_FOR_TRAINING = (
    _Remedy((CheckpointTiles(),), "Tiling", "Runs blocks on a few samples at a time.", False, "activations"),
    _Remedy((ChunkedLoss(),), "Chunking the loss", "Never holds the whole logits.", False, "activations"),
    _Remedy((CompressActivations(),), "Compressing", "Keeps only what backward reads.", False, "activations"),
    _Remedy((OffloadActivations(),), "Offloading", "Keeps activations off the device.", False, "activations"),
    _Remedy(
        (StepInBackward(),), "Stepping in backward", "Frees each gradient once it is used.", True, "gradients"
    ),
    _Remedy(
        (OffloadOptimizer(),), "Offloading", "Keeps the optimizer's state off the device.", True, "optimizer"
    ),
    _Remedy(
        (QuantizeOptimizer(),), "Quantizing", "Keeps the optimizer's state in 8 bits.", True, "optimizer"
    ),
)


def remedies(job: Job) -> Iterator[_Remedy]:
    """Every strategy that can lower a step's peak has an entry here."""
    samples = max(job.micro_batch_sizes) if job.accumulation else count_samples(job.batch)
    if not job.inference:
        yield _Remedy((CheckpointSequential(),), "Checkpointing", "Recomputes activations in backward.")
        yield _Remedy((CheckpointBlocks(),), "Checkpointing", "Recomputes the repeated blocks in backward.")
    if samples > 1:
        size, present = -(-samples // _MICRO_BATCHES), job.accumulation
        splitting = (
            dataclasses.replace(present, micro_batch_size=size)
            if present
            else GradientAccumulation(micro_batch_size=size)
        )
        yield _Remedy((splitting,), "Splitting the batch", "Runs the batch as micro-batches.")
    if not job.inference:
        yield from (
            each for each in _FOR_TRAINING if type(each.strategies[0]) not in map(type, job.strategies)
        )
    yield _Remedy((Autocast(),), "Autocast", "Keeps activations in 16 bits.")
    half = Half(fast_low_precision(job.device))
    yield _Remedy((half,), "Half", "Keeps weights, state and activations in 16 bits.", shrinks_weights=True)


def _added(job: Job, strategies: tuple[Strategy, ...]) -> list[Strategy]:
    """The job's strategies with more. Smaller micro-batches take the place of the present ones."""
    replaced = (
        job.accumulation if any(isinstance(each, GradientAccumulation) for each in strategies) else None
    )
    return [*(each for each in job.strategies if each is not replaced), *strategies]


def advise(job: Job, memory: StepMemory, measured: bool) -> list[Advice]:
    """Remedies are estimated, so that none can run out of memory, unless the model needs real values."""
    with collecting_findings():
        try:
            baseline = step_memory(job, real=False) if measured else memory
            adviser = _Adviser(job, memory, baseline, real=False, measured=measured)
        except Untraceable:
            with all_eager():
                baseline = step_memory(job, real=True) if has_compiled_parts(job.setup.model) else memory
            adviser = _Adviser(job, memory, baseline, real=True, measured=measured)
    promising = [remedy for remedy in remedies(job) if _is_promising(remedy, job, memory)]
    tried = {remedy: advice for remedy in promising if (advice := adviser.try_remedy(remedy))}
    found = [*tried.values(), adviser.try_fused_optimizer()]
    helpful = sorted((r for r in tried if tried[r].helps), key=lambda remedy: -tried[remedy].saves_bytes)
    exact = _compatible(job, [remedy for remedy in helpful if tried[remedy].exact])
    with_lossy = _compatible(
        job, [remedy for remedy in helpful if tried[remedy].exact or not remedy.strategies[0].exact]
    )
    for strategies in dict.fromkeys((exact, with_lossy)):
        together = (
            adviser.try_remedy(_Remedy(strategies, "This", "Combines the above."))
            if len(strategies) > 1
            else None
        )
        alone = max((tried[r].saves_bytes for r in helpful if r.strategies[0] in strategies), default=0)
        if together and together.saves_bytes - alone > _HELPFUL_SHARE * (memory.peak.bytes - alone):
            found.append(dataclasses.replace(together, reason="These work together."))
    return sorted(filter(None, found), key=lambda advice: -advice.saves_bytes)


def _is_promising(remedy: _Remedy, job: Job, memory: StepMemory) -> bool:
    """Whether the remedy is worth a trial, which takes as long as an estimate or longer."""
    if remedy.only_for is None:
        return True
    model, (strategy,) = job.setup.model, remedy.strategies
    if isinstance(strategy, CheckpointTiles):  # Without BatchNorm, micro-batches do the same more simply.
        if not any(isinstance(module, BatchNorm) for module in model.modules()):
            return False
    elif isinstance(strategy, ChunkedLoss):
        heads = set(find_heads(model))
        names = {name for name, module in model.named_modules() if module in heads}
        logits = sum(math.prod(call.output_shape or ()) for call in memory.modules if call.name in names)
        return 8 * logits > _HELPFUL_SHARE * memory.peak.bytes
    return memory.highest[remedy.only_for] > _PROMISING_SHARE * memory.peak.bytes


def _compatible(job: Job, ranked: list[_Remedy]) -> tuple[Strategy, ...]:
    chosen: tuple[Strategy, ...] = ()
    for remedy in ranked:
        if sum(isinstance(each, _ALTERNATIVES) for each in chosen + remedy.strategies) > 1:
            continue
        try:
            job.under(_added(job, chosen + remedy.strategies))
        except LowmemError:
            continue
        chosen += remedy.strategies
    return chosen


@dataclass
class _Adviser:
    """The job that remedies are tried on, and its memory without them."""

    job: Job
    memory: StepMemory
    baseline: StepMemory  # It is found the same way as the trials', so that an estimate's bias cancels.
    real: bool
    measured: bool

    @cached_property
    def _compilation(self) -> Compilation:
        return Compilation(self.job.setup.model)

    def try_remedy(self, remedy: _Remedy) -> Advice | None:
        strategies = _added(self.job, remedy.strategies)
        if self._compilation.defeats(*strategies) and not self._compilation.defeats(*self.job.strategies):
            return None
        outcome = self._try(dataclasses.replace(self.job, strategies=tuple(strategies)))
        if outcome is None:
            return None
        saves, trial, inexact = outcome
        if self._compilation.is_stopped_by(*remedy.strategies):
            saves = self.memory.peak.bytes - trial.peak.bytes
            remedy = remedy._replace(effect=f"{remedy.effect} {_STOPS_COMPILING}")
        elif self._compilation.is_used:  # Trials run uncompiled, so only their proportion carries over.
            saves = saves * self.memory.peak.bytes // max(1, self.baseline.peak.bytes)
        helps = saves >= _HELPFUL_SHARE * self.memory.peak.bytes
        splits = [each for each in remedy.strategies if isinstance(each, GradientAccumulation)]
        if helps and splits and self.measured and not inexact and not self.job.inference:
            inexact = self._why_inexact(splits[0])
        reason = f"{remedy.effect} {inexact}".strip() if helps else self._why_not(remedy, trial, saves)
        exact = all(strategy.exact for strategy in remedy.strategies) and not inexact
        return Advice(f"strategies={strategies}", saves, helps, exact, reason)

    def try_fused_optimizer(self) -> Advice | None:
        optimizer = self.job.setup.optimizer
        fusable = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not self.job.inference
        if (
            optimizer is None
            or not fusable
            or self.memory.peak.phase != "update"
            or optimizer.defaults["fused"]
        ):
            return None
        outcome = self._try(
            dataclasses.replace(self.job, optimizer_settings={"fused": True, "foreach": None})
        )
        if outcome is None or outcome[0] < _HELPFUL_SHARE * self.memory.peak.bytes:
            return None
        name, rate = type(optimizer).__name__, float(optimizer.defaults["lr"])
        code = f"optimizer=torch.optim.{name}(model.parameters(), lr={rate:g}, fused=True)"
        return Advice(
            code, outcome[0], True, True, "Updates without temporary copies. Keep your other settings."
        )

    def _try(self, job: Job) -> tuple[int, StepMemory, str] | None:
        """The bytes saved, the step's memory, and why it is not exact. None if it does not apply."""
        with collecting_findings() as caught, all_eager():
            try:
                trial = step_memory(job, real=self.real)
            except Exception as error:
                # With real steps, a model may also refuse a small batch or a low precision in its own way.
                if isinstance(error, LowmemError) or is_out_of_memory(error) or self.real:
                    return None
                raise
        inexact = next((each.cause for each in caught if isinstance(each, Inexact)), "")
        return self.baseline.peak.bytes - trial.peak.bytes, trial, inexact

    def _why_inexact(self, splitting: Strategy) -> str:
        """Why splitting is not exact, if so. Only real values show a model or loss that mixes samples."""
        try:
            verdict = verify_job(self.job.under([splitting]), most_samples=_SAMPLES_VERIFIED)
        except Exception:  # The model may insist on its batch size.
            return "It could not be verified on a few samples."
        return "" if verdict.ok else verdict.reason

    def _why_not(self, remedy: _Remedy, trial: StepMemory, saves: int) -> str:
        if self._compilation.is_stopped_by(*remedy.strategies):
            return f"{_STOPS_COMPILING} The step would then need {format_size(trial.peak.bytes)}."
        if saves < -_HELPFUL_SHARE * self.memory.peak.bytes:
            return f"{remedy.name} would raise the peak by {format_size(-saves)}, through its own copies."
        parts, total = trial.peak.breakdown, max(1, trial.peak.bytes)
        for_samples = parts["activations"] + parts["batch"]
        if remedy.shrinks_weights and 2 * for_samples <= total:
            needed = format_size(parts["other"])
            return f"{remedy.name} saves almost nothing here: its own update needs {needed}."
        if 2 * for_samples > total:
            place = f" in {trial.peak.module}" if trial.peak.module else ""
            return (
                f"{remedy.name} saves almost nothing here: the peak would still hold "
                f"{format_size(for_samples)} of activations and batch, during {trial.peak.phase}{place}."
            )
        optimizer = self.job.setup.optimizer
        fixed = (
            "weights" if self.job.inference else f"weights, gradients and {type(optimizer).__name__}'s state"
        )
        share = (total - for_samples - (0 if trial.peak.phase == "update" else parts["other"])) / total
        scratch = (
            " with its temporaries" if trial.peak.phase == "update" and parts["other"] > 0.01 * total else ""
        )
        return (
            f"{remedy.name} saves almost nothing here: it shrinks only activations, and {fixed}{scratch} "
            f"are {share:.0%} of the peak."
        )
