"""Keeps a plan for each size of batch that a run has met."""

import dataclasses
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lowmem.base.findings import collecting_findings
from lowmem.base.nested import tensors_in
from lowmem.base.samples import count_samples, split_evenly
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Strategy
from lowmem.distributed.processes import Processes
from lowmem.errors import BudgetError
from lowmem.model.buffers import BufferGuard
from lowmem.planning.budgets import Budget, available_bytes, parse_budget
from lowmem.planning.choices import Choice, ChoiceSpace
from lowmem.planning.planner import plan_job
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.step.setup import Setup
from lowmem.storage.store import is_offloaded
from lowmem.trials.job import Job
from lowmem.trials.runs import account_of

_AFTER_RUNNING_OUT, _ROOM_IN_EVALUATION = 0.8, 0.9


class BatchSize(NamedTuple):
    """How large a batch is, in the ways that memory grows with."""

    samples: int
    numbers: int
    largest_tensor: int
    longest_side: int
    sides: tuple[int, ...] = ()  # Of each tensor, unless the batch is a list of samples.

    @classmethod
    def of(cls, batch: Any) -> "BatchSize":
        tensors = [] if batch is NO_BATCH else list(tensors_in(batch))
        samples, sizes = count_samples(batch) if tensors else 0, [tensor.numel() for tensor in tensors]
        sides = [side for tensor in tensors if not tensor.is_nested for side in tensor.shape[1:]]
        stacked = [each for each in tensors if not each.is_nested and each.shape[:1] == (samples,)]
        each_side = tuple(side for tensor in stacked for side in tensor.shape[1:])
        return cls(samples, sum(sizes), max(sizes, default=0), max(sides, default=0), each_side)

    def growth_to(self, other: "BatchSize") -> float:
        pairs = list(zip(self[:-1], other[:-1], strict=True))
        if len(self.sides) == len(other.sides):
            pairs += zip(self.sides, other.sides, strict=True)
        return max(theirs / max(1, ours) for ours, theirs in pairs)


class _Known(NamedTuple):
    extents: list[BatchSize]  # Of the batches that it was made for, one from each process.
    choice: Choice
    peak: int
    slowdown: float


class Budgeting:
    """Attributes:
    added: The strategies of the plan in use, beside the user's.
    """

    def __init__(
        self, budget: Any, example: Any, setup: Setup, device: torch.device, processes: Processes
    ) -> None:
        self._asked: Budget = parse_budget(budget)
        self._example, self._device, self._processes = example, device, processes
        self._setup = dataclasses.replace(setup, scheduler=None)
        self._limit: Budget = self._asked
        self._made_for: list[str] = []
        self._known: list[_Known] = []
        self._current: _Known | None = None
        self._evaluated: dict[
            tuple[int, BatchSize], int
        ] = {}  # How many samples fit at once, by limit and batch.
        self._extents: list[BatchSize] = []  # Of each process's present batch.
        self.added: list[Strategy] = []

    def added_to(self, given: list[Strategy]) -> list[Strategy]:
        """Nothing, if the plans were made beside other strategies."""
        return list(self.added) if self._signature(given) == self._made_for else []

    def is_ready_for(self, batch: Any, given: list[Strategy]) -> bool:
        """Whether the plan in use is the one for this batch. Every process must make the call."""
        if (signature := self._signature(given)) != self._made_for:
            self._made_for, self._known, self._limit, self.added = signature, [], self._asked, []
        self._extents = self._processes.exchange(BatchSize.of(batch))
        return self._current is not None and self._best_known() is self._current

    def choose(self, batch: Any, given: list[Strategy]) -> None:
        """After `is_ready_for`, with no strategies on the model."""
        if self._example is not None and not self._known:
            self._plan(self._example, given, self._processes.exchange(BatchSize.of(self._example)))
        if self._best_known() is None:
            self._plan(batch, given, self._extents)
        self._use(self._best_known() or self._known[-1], batch, given)

    def tighten(self, batch: Any, given: list[Strategy]) -> bool:
        """After running out of memory. False if no plan needs less."""
        assert self._current is not None
        failed, self._known = self._current, []
        self._limit = int(_AFTER_RUNNING_OUT * failed.peak)
        self._plan(batch, given, self._extents)
        self._use(self._known[-1], batch, given)
        return self._known[-1].peak < failed.peak

    def split_to_fit(self, batch: Any) -> list[Any]:
        """For evaluation, which checkpoints and tiles do nothing for."""
        limit = self._limit if isinstance(self._limit, int) else self._current and self._current.peak
        extent = BatchSize.of(batch)
        with suppress(Exception):  # It cannot be traced or cut, and runs whole.
            if limit and (limit, extent) not in self._evaluated:
                roomy = (
                    known
                    for (at, known), size in self._evaluated.items()
                    if at <= limit and size >= known.samples
                )
                fits = any(known.growth_to(extent) <= 1 for known in roomy)
                self._evaluated[limit, extent] = extent.samples
                if not fits:
                    self._evaluated[limit, extent] = self._samples_in_evaluation(batch, limit)
            if limit and self._evaluated[limit, extent] < extent.samples:
                return split_evenly(batch, self._evaluated[limit, extent])
        return [batch]

    def _samples_in_evaluation(self, batch: Any, limit: int) -> int:
        with collecting_findings():
            found = account_of(Job(self._setup, batch, (), self._device, inference=True), real=False)
        state = tensors_in(list(self._setup.optimizer.state.values()) if self._setup.optimizer else [])
        peak = found.peak
        held = peak.breakdown["weights"] + peak.breakdown["batch"] + found.overhead
        # Training has left its optimizer's state, and for backward's thread as much overhead again.
        room = limit - held - found.overhead - sum(each.nbytes for each in state if not is_offloaded(each))
        return max(1, int(count_samples(batch) * _ROOM_IN_EVALUATION * room / max(1, peak.bytes - held)))

    def state_dict(self) -> dict[str, Any]:
        known = [
            (list(map(tuple, each.extents)), dataclasses.asdict(each.choice), *each[2:])
            for each in self._known
        ]
        return {"made_for": self._made_for, "known": known}

    def load_state_dict(self, state: dict[str, Any], given: list[Strategy]) -> None:
        """The same plans give the same rounding, which a resumed run needs to be the same bit for bit."""
        if state["made_for"] == self._signature(given):
            self._made_for, self._limit, self._current = state["made_for"], self._asked, None
            self._known = [
                _Known([BatchSize(*each) for each in extents], Choice(**choice), *rest)
                for extents, choice, *rest in state["known"]
            ]
            if self._known:
                self.added = ChoiceSpace(self._job(None, given), lossy=False).strategies(
                    self._known[-1].choice
                )

    def _signature(self, given: list[Strategy]) -> list[str]:
        """What a plan holds for, apart from the batch."""
        trained = "".join("01"[weight.requires_grad] for weight in self._setup.weights)
        return [str(self._asked), self._device.type, trained, *sorted(map(repr, given))]

    def _best_known(self) -> _Known | None:
        # Offloaded state stays offloaded, since fetching it back for each small batch would cost far more.
        usable = [each for each in self._known if each.choice.state == self._known[-1].choice.state]
        covering = [each for each in usable if all(self._covers(each, extent) for extent in self._extents)]
        return min(covering, key=lambda each: each.slowdown, default=None)

    def _covers(self, known: _Known, extent: BatchSize) -> bool:
        growth = min(each.growth_to(extent) for each in known.extents)
        # Attention grows with the square of a side, and nothing usual grows faster.
        return growth <= 1 or (isinstance(self._limit, int) and known.peak * growth**2 <= self._limit)

    def _plan(self, batch: Any, given: list[Strategy], extents: list[BatchSize]) -> None:
        """The process with the largest batch plans for all, since they must use the same strategies."""
        planner, found = extents.index(max(extents, key=lambda each: each.numbers)), None
        if self._processes.rank == planner:
            found = self._plan_here(self._job(batch, given))
        self._known.append(_Known(extents, *self._processes.exchange(found)[planner]))

    def _plan_here(self, job: Job) -> tuple[Choice, int, float]:
        # The earlier batches of an update are kept, in case it must be repeated.
        earlier = ((job.accumulation and job.accumulation.steps) or 1) - 1
        kept = earlier * sum(
            size_in_bytes(each) for each in tensors_in(job.batch) if each.device == job.device
        )
        # So are the buffers, once for that and once for an update that is skipped.
        kept += 2 * BufferGuard.size_for(job.setup.modules)
        allowed = available_bytes(job) if self._asked == "auto" else self._asked
        limit = self._limit if isinstance(self._limit, int) else allowed
        try:
            plan = plan_job(job, limit if limit == "min" else limit - kept)
        except BudgetError as error:
            # A limit that was lowered after running out is only a guess, and gives way to the user's own.
            if limit == allowed or (allowed != "min" and error.minimum_bytes + kept > allowed):
                raise BudgetError(str(error), error.minimum_bytes + kept) from None
            plan = plan_job(job, "min")
        if self._limit == "auto" and self._processes.count == 1:
            self._limit = allowed
        return plan._choice, plan.peak_bytes + kept, plan.slowdown

    def _use(self, known: _Known, batch: Any, given: list[Strategy]) -> None:
        self._current = known
        self.added = ChoiceSpace(self._job(batch, given), lossy=False).strategies(known.choice)

    def _job(self, batch: Any, given: list[Strategy]) -> Job:
        setup, objective = self._setup, self._setup.objective
        if batch is None or batch is NO_BATCH:
            return Job(setup, (), tuple(given), self._device)
        options = objective.loss_fn, objective.forward_fn, setup.optimizer, setup.max_grad_norm, self._device
        return Job.of(setup.model, batch, given, *options)
