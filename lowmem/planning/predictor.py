"""Finds the memory of a choice: by a dry run, by real steps on a few samples, or by one real step."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.compiling import is_refusal_to_compile
from lowmem._torch.modules import is_persistent
from lowmem.base.constant_noise import ConstantNoise
from lowmem.base.devices import is_out_of_memory, without_autotuning, without_tf32
from lowmem.base.findings import Inexact, NoSaving, collecting_findings
from lowmem.base.nested import map_tensors
from lowmem.base.samples import count_samples, split_evenly
from lowmem.core.strategy import Context, Hooks, Strategy
from lowmem.measuring.allocation_log import Allocation
from lowmem.measuring.work import WorkCounter
from lowmem.model.compiling import all_eager
from lowmem.planning.choices import Choice, ChoiceSpace
from lowmem.planning.memory_curve import MemoryCurve
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.precision import Half
from lowmem.trials.borrowing import borrowing
from lowmem.trials.job import Job, staged, undisturbed
from lowmem.trials.recording import FirstStep, Untraceable, record_dry, record_real, shortened
from lowmem.trials.stand_ins import real_copy

PLAIN = Choice()


class Predictor:
    """Attributes:
    traceable: Whether dry runs work for this model.
    plain_events: The log of the step with only the user's strategies.
    refused_by_compiler: Whether torch.compile has raised for a choice.
    work: That step's, on `share` of the samples.
    """

    def __init__(self, job: Job, levers: ChoiceSpace) -> None:
        self._job, self._space = job, levers
        self._predicted: dict[Choice, MemoryCurve | None] = {}
        self._measured: dict[Choice, MemoryCurve | None] = {}
        self._complaints: dict[Choice, list[object]] = {}  # The strategies that saved nothing.
        self._smallest = 1
        self.traceable, self.share, self.refused_by_compiler = True, 1.0, False
        self.plain_events: list[Any] = []
        self.work = WorkCounter()
        with collecting_findings() as caught:
            self.plain = self._predicted[PLAIN] = self._read_plain()
        self._idle_already = [each.strategy for each in caught if isinstance(each, NoSaving)]
        self.ran_out = False

    def predict(self, choice: Choice) -> MemoryCurve | None:
        """None if it does not work for this model."""
        if choice not in self._predicted:
            self._predicted[choice] = self._attempt(
                choice, self._dry if self.traceable else self._extrapolated
            )
        return self._predicted[choice]

    def measure(self, choice: Choice) -> MemoryCurve | None:
        """By one real step. None if that fails, or runs out of memory."""
        if choice not in self._measured:
            self._measured[choice] = self._attempt(choice, partial(self._real, self._job.batch))
        return self._measured[choice]

    def is_useless(self, choice: Choice) -> bool:
        """Whether a strategy of it has said that it saves nothing, as it would again in training."""
        return bool(self._complaints.get(choice))

    def idle_lever(self, choice: Choice) -> str | None:
        """One whose strategy has said so."""
        pairs = zip(choice.pulled, self._space.strategies(choice), strict=True)
        return next(
            (lever for lever, strategy in pairs if strategy in self._complaints.get(choice, ())), None
        )

    def job_for(self, choice: Choice, batch: Any) -> Job:
        strategies = (*self._job.strategies, *self._space.strategies(choice))
        return dataclasses.replace(self._job, batch=batch, strategies=strategies)

    def slice_of(self, samples: int) -> Any:
        """The first samples, with memory of their own."""
        if samples >= self._space.samples:
            return self._job.batch
        accumulation = self._job.accumulation
        split = accumulation.split_fn if accumulation and accumulation.split_fn else split_evenly
        return map_tensors(real_copy, next(iter(split(self._job.batch, samples))))

    def _read_plain(self) -> MemoryCurve:
        try:
            return self._dry(PLAIN)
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
                reading = read(choice)
            except Exception as error:
                if is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error):
                    self.ran_out = True
                elif choice == PLAIN:  # Any other choice may just not suit the model.
                    raise
                elif is_refusal_to_compile(error):
                    self.refused_by_compiler = True
                return None
        if choice != PLAIN:
            self._complaints.setdefault(choice, []).extend(
                each.strategy
                for each in caught
                if isinstance(each, NoSaving) and each.strategy not in self._idle_already
            )
        return reading

    def _dry(self, choice: Choice) -> MemoryCurve:
        first = self._first_step(counting=choice == PLAIN)
        events = record_dry(self.job_for(choice, self._job.batch), first)
        return self._reading(choice, events, self._space.samples, first)

    def _real(self, batch: Any, choice: Choice) -> MemoryCurve:
        job = self.job_for(choice, batch)
        casts = any(
            isinstance(each, Half) for each in job.strategies
        )  # A cast frees nothing that is borrowed.
        lender: AbstractContextManager[Any] = nullcontext((real_copy, [])) if casts else borrowing(job.device)
        counting = choice == PLAIN and not self.plain_events
        first = self._first_step(counting)
        with lender as (make, borrowed), without_autotuning():
            events, _ = record_real(shortened(job) if self.traceable else job, first, make)
            resident = [Allocation(storage.data_ptr(), storage.nbytes()) for storage in borrowed]
        self.share = count_samples(batch) / self._space.samples if counting else self.share
        return self._reading(choice, resident + events, count_samples(batch), first)

    def _extrapolated(self, choice: Choice) -> MemoryCurve:
        wanted = choice.piece or self._space.samples
        # Tiles need a few samples to show what they save.
        small = min(max(self._smallest, 2 * (choice.recompute == "tiles")), wanted)
        sizes = [small, 2 * small] if wanted >= 8 * small else [small]
        pieces = 2 if choice.piece else 1
        with all_eager():  # Each size would be compiled anew, and leave the model with dynamic shapes.
            *earlier, last = (
                self._real(
                    self.slice_of(pieces * size),
                    dataclasses.replace(choice, piece=size if choice.piece else 0),
                )
                for size in sizes
            )
        fixed = 0.0
        if earlier and last.samples > earlier[0].samples:
            slope = max(0, last.moving - earlier[0].moving) / (last.samples - earlier[0].samples)
            fixed = max(0.0, last.moving - slope * last.samples)
        moving = fixed + (last.moving - fixed) * wanted / last.samples
        grown = last.grown(
            moving / max(1, last.moving), self._space.samples / (pieces * last.samples), wanted
        )
        return dataclasses.replace(grown, choice=choice)

    def _first_step(self, counting: bool) -> FirstStep:
        if counting:
            self.work = WorkCounter()
        return FirstStep(with_modules=counting, around=self.work if counting else nullcontext())

    def _reading(self, choice: Choice, events: list[Any], samples: int, first: FirstStep) -> MemoryCurve:
        if first.with_modules:
            self.plain_events = events
        return MemoryCurve.of(choice, events, choice.piece or samples)


_KEPT_NUMBERS = 512
_TOLERANCE, _LOSSY_TOLERANCE = 1e-3, 0.1


@dataclass(frozen=True, repr=False)
class _InPlaceOfUpdate(Strategy):
    observe: Callable[[float | Tensor], None]

    def hooks(self, context: Context) -> Hooks:
        return Hooks(update=self.observe)


def pieces_add_up(job: Job) -> bool:
    """`job` has a few samples, and no accumulation of its own."""
    context = Context(model=job.setup.model, device=job.device)
    kept = tuple(each for each in job.strategies if each.hooks(context).update is None)
    samples = count_samples(job.batch)
    # Unequal pieces where it can be, since equal ones would fit any weights.
    pieces = GradientAccumulation(micro_batch_size=max(1, 2 * samples // 5))
    with collecting_findings() as caught, all_eager(), without_tf32(job.device), without_autotuning():
        try:
            split = _outline(dataclasses.replace(job, strategies=(*kept, pieces)))
            if any(isinstance(each, Inexact) for each in caught):
                return False
            whole = _outline(dataclasses.replace(job, strategies=kept))
        except Exception:  # The batch cannot be cut, or the model insists on its size.
            return False
    is_narrow = any(weight.element_size() < 4 for weight in job.setup.weights if weight.requires_grad)
    tolerance = _LOSSY_TOLERANCE if is_narrow or not all(each.exact for each in kept) else _TOLERANCE
    return all(_agree(*pair, tolerance) for pair in zip(whole, split, strict=True))


def _agree(expected: list[Tensor], actual: list[Tensor], tolerance: float) -> bool:
    floor = 0.01 * sum(float(each.norm()) ** 2 for each in expected) ** 0.5
    return len(expected) == len(actual) and all(
        first.shape != second.shape or (first - second).norm() <= tolerance * max(float(first.norm()), floor)
        for first, second in zip(expected, actual, strict=True)
    )


def _outline(job: Job) -> tuple[list[Tensor], list[Tensor]]:
    gradients: list[Tensor] = []

    def observe(factor: float | Tensor) -> None:
        gradients[:] = [
            _sketch(each.grad) * float(factor) for each in job.setup.weights if each.grad is not None
        ]

    watched = dataclasses.replace(job, strategies=(*job.strategies, _InPlaceOfUpdate(observe)))
    with (
        borrowing(job.device) as (make, _),
        undisturbed(job),
        staged(watched, make=make) as stage,
        ConstantNoise(),
    ):
        stage.update()
        owners = [each for module in job.setup.modules for each in module.modules()]
        buffers = [
            _sketch(buffer).nan_to_num(0, 0, 0)
            for owner in owners
            for name, buffer in owner.named_buffers(recurse=False)
            if is_persistent(owner, name)
        ]
    return gradients, buffers


def _sketch(tensor: Tensor) -> Tensor:
    """Evenly spaced numbers of it, and its norm."""
    flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
    some = flat[:: len(flat) // _KEPT_NUMBERS | 1]
    if not (flat.is_floating_point() or flat.is_complex()):
        return some.cpu().double()
    return torch.cat(
        [(some.abs() if some.is_complex() else some).cpu().double(), flat.norm().cpu().double()[None]]
    )
