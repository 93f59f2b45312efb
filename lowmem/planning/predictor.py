"""Finds the memory of a choice: by a dry run, by real steps on a few samples, or by one real step."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from lowmem._torch.compiling import is_refusal_to_compile
from lowmem.base.devices import is_out_of_memory, without_autotuning
from lowmem.base.findings import NoSaving, collecting_findings
from lowmem.base.nested import map_tensors
from lowmem.base.samples import count_samples, split_evenly
from lowmem.errors import DiskError
from lowmem.model.compiling import all_eager
from lowmem.planning.choices import Choice, ChoiceSpace
from lowmem.planning.costs import WorkCounter
from lowmem.planning.memory_curve import MemoryCurve
from lowmem.strategies.precision import Half
from lowmem.trials.job import Job
from lowmem.trials.recording import FirstUpdate, Untraceable, record_dry, record_real, shortened
from lowmem.trials.stand_ins import borrowing, real_copy

PLAIN = Choice()


class Predictor:
    """The trials of one job, each made once and remembered.

    Attributes:
        traceable: Whether dry runs work for this model.
        plain_events: The log of the step with only the user's strategies.
        work: The work of that step, which ran on `share` of the samples.
        refused_by_compiler: Whether torch.compile has raised for a choice.
        ran_out: Whether a trial has run out of memory.
        failures: For each choice whose trial raised, other than for memory, the error's type and text.
        disk_failure: The text of the latest error from a disk, or else "".
    """

    def __init__(self, job: Job, space: ChoiceSpace) -> None:
        self._job, self._space = job, space
        self._predicted: dict[Choice, MemoryCurve | None] = {}
        self._measured: dict[Choice, MemoryCurve | None] = {}
        self._useless: dict[Choice, list[object]] = {}  # The strategies that saved nothing.
        self._smallest = 1
        self.failures: dict[Choice, str] = {}
        self.disk_failure = ""
        self.traceable, self.share, self.refused_by_compiler = True, 1.0, False
        self.plain_events: list[Any] = []
        self.work = WorkCounter()
        with collecting_findings() as caught:
            self.plain = self._predicted[PLAIN] = self._predict_plain()
        self._useless_already = [each.strategy for each in caught if isinstance(each, NoSaving)]
        self.ran_out = False

    def predict(self, choice: Choice) -> MemoryCurve | None:
        """The expected curve, or None if the choice does not work for this model."""
        if choice not in self._predicted:
            self._predicted[choice] = self._attempt(choice, self._predict)
        return self._predicted[choice]

    def measure(self, choice: Choice) -> MemoryCurve | None:
        """The curve of one real step, or None if that fails or runs out of memory."""
        if choice not in self._measured:
            self._measured[choice] = self._attempt(choice, partial(self._run, self._job.batch, real=True))
        return self._measured[choice]

    def is_useless(self, choice: Choice) -> bool:
        """Whether one of its strategies has said that it saves nothing, as it would again in training."""
        return bool(self._useless.get(choice))

    def useless_field(self, choice: Choice) -> str | None:
        """The name of a field of the choice whose strategy saves nothing."""
        pairs = zip(choice.in_use, self._space.strategies(choice), strict=True)
        return next((name for name, strategy in pairs if strategy in self._useless.get(choice, ())), None)

    def job_for(self, choice: Choice, batch: Any) -> Job:
        strategies = (*self._job.strategies, *self._space.strategies(choice))
        return replace(self._job, batch=batch, strategies=strategies)

    def slice_of(self, samples: int) -> Any:
        """The first samples, with memory of their own."""
        if samples >= self._space.samples:
            return self._job.batch
        accumulation = self._job.accumulation
        split = accumulation.split_fn if accumulation and accumulation.split_fn else split_evenly
        return map_tensors(real_copy, next(iter(split(self._job.batch, samples))))

    def _predict_plain(self) -> MemoryCurve:
        try:
            return self._predict(PLAIN)
        except Untraceable:
            self.traceable = False
        self._job.require_values()
        # BatchNorm cannot train on one sample, and some batches cannot be cut at all.
        for self._smallest in (1, 2):
            try:
                return self._extrapolated(PLAIN)
            except Exception as error:
                if is_out_of_memory(error):
                    error.add_note(
                        "This model cannot be traced, so planning needs a plain step on one sample."
                    )
                    raise
        self._smallest = self._space.samples
        return self._extrapolated(PLAIN)

    def _attempt(self, choice: Choice, read: Callable[[Choice], MemoryCurve]) -> MemoryCurve | None:
        with collecting_findings() as caught:
            try:
                curve = read(choice)
            except Exception as error:
                if is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error):
                    self.ran_out = True
                    return None
                if choice == PLAIN:  # Any other choice may just not suit the model.
                    raise
                self.failures[choice] = "".join(traceback.format_exception_only(error)).strip()
                self.refused_by_compiler |= is_refusal_to_compile(error)
                if isinstance(error, DiskError):
                    self.disk_failure = str(error)
                return None
        if choice != PLAIN:
            self._useless.setdefault(choice, []).extend(
                each.strategy
                for each in caught
                if isinstance(each, NoSaving) and each.strategy not in self._useless_already
            )
        return curve

    def _predict(self, choice: Choice) -> MemoryCurve:
        if self.traceable:
            return self._run(self._job.batch, choice, real=False)
        return self._extrapolated(choice)

    def _run(self, batch: Any, choice: Choice, *, real: bool) -> MemoryCurve:
        """The first plain step also has its work counted and its modules marked."""
        job, samples = self.job_for(choice, batch), count_samples(batch)
        counts, work = choice == PLAIN and not self.plain_events, WorkCounter()
        first = FirstUpdate(with_modules=counts, around=work if counts else nullcontext())
        events = self._record_real(job, first) if real else record_dry(job, first)
        if counts:
            self.plain_events, self.work, self.share = events, work, samples / self._space.samples
        return MemoryCurve.of(choice, events, choice.piece or samples)

    def _record_real(self, job: Job, first: FirstUpdate) -> list[Any]:
        # A cast frees nothing that is borrowed.
        casts = any(isinstance(each, Half) for each in job.strategies)
        lender: AbstractContextManager[Any] = nullcontext((real_copy, {})) if casts else borrowing(job.device)
        with lender as (make, borrowed), without_autotuning():
            return record_real(shortened(job) if self.traceable else job, first, make, borrowed)

    def _extrapolated(self, choice: Choice) -> MemoryCurve:
        wanted = choice.piece or self._space.samples
        # Checkpoints and tiles need a few samples to show what they save.
        telling = max(2, wanted // 16) if choice.recompute else wanted // 64
        small = min(max(self._smallest, telling), wanted)
        sizes = [small, 2 * small] if wanted >= 8 * small else [small]
        count = 2 if choice.piece else 1
        with all_eager():  # Each size would be compiled anew, and leave the model with dynamic shapes.
            *earlier, last = (
                self._run(
                    self.slice_of(count * size), replace(choice, piece=choice.piece and size), real=True
                )
                for size in sizes
            )
        fixed = 0.0
        if earlier and last.samples > earlier[0].samples:
            slope = max(0, last.for_samples - earlier[0].for_samples) / (last.samples - earlier[0].samples)
            fixed = max(0.0, last.for_samples - slope * last.samples)
        expected = fixed + (last.for_samples - fixed) * wanted / last.samples
        grown = last.grown(
            expected / max(1, last.for_samples), self._space.samples / (count * last.samples), wanted
        )
        return replace(grown, choice=choice)
