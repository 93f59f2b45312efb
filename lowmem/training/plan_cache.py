"""The plans that a Trainer makes for its budget."""

import dataclasses
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lowmem.base.findings import Finding, NoSaving, NotSplit, collecting_findings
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
from lowmem.training.saving.format import SavedChoice, SavedPlan, SavedPlans
from lowmem.trials.job import Job
from lowmem.trials.recording import step_memory

_AFTER_RUNNING_OUT, _ROOM_IN_EVALUATION = 0.8, 0.9


class BatchSize(NamedTuple):
    """How large a batch is, in the ways that memory grows with."""

    samples: int
    elements: int
    largest_tensor: int
    longest_side: int
    sides: tuple[int, ...] = ()  # These are each tensor's, unless the batch is a list of samples.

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


class _CachedPlan(NamedTuple):
    """A plan, with the size of each process's batch that it was made for."""

    sizes: list[BatchSize]
    choice: Choice
    peak: int
    slowdown: float


class PlanCache:
    """Keeps a run within its budget, with a plan for each size of batch that the run has met."""

    def __init__(
        self, budget: Any, example: Any, setup: Setup, device: torch.device, processes: Processes
    ) -> None:
        self._asked: Budget = parse_budget(budget)
        self._example, self._device, self._processes = example, device, processes
        self._setup = dataclasses.replace(setup, scheduler=None)
        self._limit: Budget = self._asked
        self._given: list[Strategy] = []  # The user's own strategies.
        self._made_for: list[str] = []
        self._plans: list[_CachedPlan] = []
        self._current: _CachedPlan | None = None
        self._sizes: list[BatchSize] = []  # The size of each process's present batch.
        self._evaluated: dict[tuple[int, BatchSize], int] = {}  # How many samples fit at once in each limit.
        self.added: list[Strategy] = []  # The strategies that the current plan adds to the user's.

    def added_to(self, given: list[Strategy]) -> list[Strategy]:
        """Return `added`, or nothing if the plans were made beside other strategies."""
        return list(self.added) if self._signature(given) == self._made_for else []

    def forget(self) -> None:
        """Drop the plans, which were made for a model with other parameters."""
        self._made_for, self._evaluated = [], {}

    def concerns_the_user(self, finding: Finding) -> bool:
        """What a plan added for the largest batch may well save nothing on a smaller one."""
        return not (isinstance(finding, NoSaving | NotSplit) and finding.strategy in self.added)

    def is_ready_for(self, batch: Any, given: list[Strategy]) -> bool:
        """Return whether the current plan is the one for this batch. Every process must make the call."""
        if (signature := self._signature(given)) != self._made_for:
            self._made_for, self._plans, self._limit, self.added = signature, [], self._asked, []
        self._given, self._sizes = given, self._processes.exchange(BatchSize.of(batch))
        return self._current is not None and self._best_known() is self._current

    def choose(self, batch: Any) -> None:
        """Find or make the plan for a batch that `is_ready_for` refused. No strategy may be on the model."""
        if self._example is not None and not self._plans:
            self._plan(self._example, self._processes.exchange(BatchSize.of(self._example)))
        if self._best_known() is None:
            self._plan(batch, self._sizes)
        self._current = self._best_known() or self._plans[-1]
        self.added = self._strategies_of(self._current)

    def tighten(self, batch: Any) -> bool:
        """Plan anew after running out of memory. Return False if no plan needs less."""
        assert self._current is not None
        failed, self._plans = self._current, []
        self._limit = int(_AFTER_RUNNING_OUT * failed.peak)
        self._plan(batch, self._sizes)
        self._current, self.added = self._plans[-1], self._strategies_of(self._plans[-1])
        return self._current.peak < failed.peak

    def split_to_fit(self, batch: Any) -> list[Any]:
        """Split a batch for evaluation, which checkpoints and tiles do nothing for."""
        limit = self._limit if isinstance(self._limit, int) else self._current and self._current.peak
        size = BatchSize.of(batch)
        with suppress(Exception):  # A batch that cannot be traced or cut runs whole.
            if limit and (limit, size) not in self._evaluated:
                fits = any(
                    at <= limit and samples >= known.samples and known.growth_to(size) <= 1
                    for (at, known), samples in self._evaluated.items()
                )
                self._evaluated[limit, size] = size.samples
                if not fits:
                    self._evaluated[limit, size] = self._samples_in_evaluation(batch, limit)
            if limit and self._evaluated[limit, size] < size.samples:
                return split_evenly(batch, self._evaluated[limit, size])
        return [batch]

    def _samples_in_evaluation(self, batch: Any, limit: int) -> int:
        with collecting_findings():
            found = step_memory(Job(self._setup, batch, (), self._device, inference=True), real=False)
        state = tensors_in(list(self._setup.optimizer.state.values()) if self._setup.optimizer else [])
        peak = found.peak
        held = peak.breakdown["weights"] + peak.breakdown["batch"] + found.overhead
        # Training has left its optimizer's state, and for backward's thread as much overhead again.
        room = limit - held - found.overhead - sum(each.nbytes for each in state if not is_offloaded(each))
        return max(1, int(count_samples(batch) * _ROOM_IN_EVALUATION * room / max(1, peak.bytes - held)))

    def state_dict(self) -> SavedPlans:
        known: list[SavedPlan] = [
            ([size[:] for size in sizes], _saved_choice(choice), peak, slowdown)
            for sizes, choice, peak, slowdown in self._plans
        ]
        return SavedPlans(made_for=self._made_for, known=known)

    def load_state_dict(self, state: SavedPlans, given: list[Strategy]) -> None:
        """The same plans give the same rounding, which a resumed run needs to be the same bit for bit."""
        if state["made_for"] == self._signature(given):
            self._made_for, self._limit, self._current = state["made_for"], self._asked, None
            self._plans = [
                _CachedPlan([BatchSize(*size) for size in sizes], _loaded_choice(choice), peak, slowdown)
                for sizes, choice, peak, slowdown in state["known"]
            ]
            if self._plans:
                self.added = self._strategies_of(self._plans[-1])

    def _signature(self, given: list[Strategy]) -> list[str]:
        """Describe all that a plan depends on, apart from the batch."""
        trained = "".join("01"[parameter.requires_grad] for parameter in self._setup.weights)
        return [str(self._asked), self._device.type, trained, *sorted(map(repr, given))]

    def _best_known(self) -> _CachedPlan | None:
        # Offloaded state stays offloaded, since fetching it back for each small batch would cost far more.
        usable = [each for each in self._plans if each.choice.state == self._plans[-1].choice.state]
        covering = [each for each in usable if all(self._covers(each, size) for size in self._sizes)]
        return min(covering, key=lambda each: each.slowdown, default=None)

    def _covers(self, plan: _CachedPlan, size: BatchSize) -> bool:
        growth = min(each.growth_to(size) for each in plan.sizes)
        # Attention grows with the square of a side, and nothing usual grows faster.
        return growth <= 1 or (isinstance(self._limit, int) and plan.peak * growth**2 <= self._limit)

    def _plan(self, batch: Any, sizes: list[BatchSize]) -> None:
        """The process with the largest batch plans for all, since they must use the same strategies."""
        planner = sizes.index(max(sizes, key=lambda each: each.elements))
        found = self._plan_here(self._job(batch)) if self._processes.rank == planner else None
        self._plans.append(_CachedPlan(sizes, *self._processes.exchange(found)[planner]))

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

    def _strategies_of(self, plan: _CachedPlan) -> list[Strategy]:
        return ChoiceSpace(self._job(NO_BATCH), lossy=False).strategies(plan.choice)

    def _job(self, batch: Any) -> Job:
        setup, objective = self._setup, self._setup.objective
        if batch is NO_BATCH:
            return Job(setup, (), tuple(self._given), self._device)
        options = objective.loss_fn, objective.forward_fn, setup.optimizer, setup.max_grad_norm, self._device
        return Job.of(setup.model, batch, self._given, *options)


def _saved_choice(choice: Choice) -> SavedChoice:
    return SavedChoice(
        recompute=choice.recompute,
        pack=choice.pack,
        chunk=choice.chunk,
        precision=choice.precision,
        blocks=choice.blocks,
        piece=choice.piece,
        in_backward=choice.in_backward,
        state=choice.state,
        effort=choice.effort,
    )


def _loaded_choice(saved: SavedChoice) -> Choice:
    return Choice(
        recompute=saved["recompute"],
        pack=saved["pack"],
        chunk=saved["chunk"],
        precision=saved["precision"],
        blocks=saved["blocks"],
        piece=saved["piece"],
        in_backward=saved["in_backward"],
        state=saved["state"],
        effort=saved["effort"],
    )
