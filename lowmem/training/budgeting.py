"""Keeps a plan for each size of batch that a run has met."""

import dataclasses
from typing import Any, NamedTuple

import torch

from lowmem.analysis.job import Job
from lowmem.core.batches import tensors_in
from lowmem.core.errors import BudgetError
from lowmem.core.processes import Processes
from lowmem.core.samples import count_samples
from lowmem.core.setup import Setup
from lowmem.core.strategy import Strategy
from lowmem.core.team import NO_BATCH
from lowmem.planning.budgets import Budget, parse_budget
from lowmem.planning.choices import Choice, Levers
from lowmem.planning.planner import plan_job

_AFTER_RUNNING_OUT = 0.8


class Extent(NamedTuple):
    """How large a batch is, in the ways that memory grows with."""

    samples: int
    numbers: int
    largest_tensor: int
    longest_side: int

    @classmethod
    def of(cls, batch: Any) -> "Extent":
        tensors = [] if batch is NO_BATCH else list(tensors_in(batch))
        sizes = [tensor.numel() for tensor in tensors]
        sides = [side for tensor in tensors if not tensor.is_nested for side in tensor.shape[1:]]
        return cls(
            count_samples(batch) if tensors else 0, sum(sizes), max(sizes, default=0), max(sides, default=0)
        )

    def growth_to(self, other: "Extent") -> float:
        return max(theirs / max(1, ours) for ours, theirs in zip(self, other, strict=True))


class _Known(NamedTuple):
    extent: Extent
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
        self._extents: list[Extent] = []  # Of each process's present batch.
        self.added: list[Strategy] = []

    def added_to(self, given: list[Strategy]) -> list[Strategy]:
        """Nothing, if the plans were made beside other strategies."""
        return list(self.added) if self._signature(given) == self._made_for else []

    def is_ready_for(self, batch: Any, given: list[Strategy]) -> bool:
        """Whether the plan in use is the one for this batch. Every process must make the call."""
        if (signature := self._signature(given)) != self._made_for:
            self._made_for, self._known, self._limit, self.added = signature, [], self._asked, []
        self._extents = self._processes.exchange(Extent.of(batch))
        return self._current is not None and self._best_known() is self._current

    def choose(self, batch: Any, given: list[Strategy]) -> None:
        """After `is_ready_for`, with no strategies on the model."""
        if self._example is not None and not self._known:
            self._plan(self._example, given, self._processes.exchange(Extent.of(self._example)))
        if self._best_known() is None:
            self._plan(batch, given, self._extents)
        self._use(self._best_known() or self._known[-1], batch, given)

    def tighten(self, batch: Any, given: list[Strategy]) -> bool:
        """After running out of memory. False if no plan needs less."""
        assert self._current is not None
        failed, self._known = self._current, []
        self._limit = int(_AFTER_RUNNING_OUT * failed.peak)
        try:
            self._plan(batch, given, self._extents)
        except BudgetError as error:
            if error.minimum_bytes >= failed.peak:
                return False
            self._limit = error.minimum_bytes
            self._plan(batch, given, self._extents)
        self._use(self._known[-1], batch, given)
        return self._known[-1].choice != failed.choice

    def state_dict(self) -> dict[str, Any]:
        known = [(tuple(each.extent), dataclasses.asdict(each.choice), *each[2:]) for each in self._known]
        return {"made_for": self._made_for, "limit": self._limit, "known": known}

    def load_state_dict(self, state: dict[str, Any], given: list[Strategy]) -> None:
        """The same plans give the same rounding, which a resumed run needs to be the same bit for bit."""
        if state["made_for"] == self._signature(given):
            self._made_for, self._limit, self._current = state["made_for"], state["limit"], None
            self._known = [
                _Known(Extent(*extent), Choice(**choice), *rest) for extent, choice, *rest in state["known"]
            ]
            if self._known:
                self.added = Levers(self._job(None, given), lossy=False).strategies(self._known[-1].choice)

    def _signature(self, given: list[Strategy]) -> list[str]:
        return [str(self._asked), self._device.type, *sorted(map(repr, given))]

    def _best_known(self) -> _Known | None:
        # Offloaded state stays offloaded, since fetching it back for each small batch would cost far more.
        usable = [each for each in self._known if each.choice.state == self._known[-1].choice.state]
        covering = [each for each in usable if all(self._covers(each, extent) for extent in self._extents)]
        return min(covering, key=lambda each: each.slowdown, default=None)

    def _covers(self, known: _Known, extent: Extent) -> bool:
        growth = known.extent.growth_to(extent)
        # Attention grows with the square of a side, and nothing usual grows faster.
        return growth <= 1 or (isinstance(self._limit, int) and known.peak * growth**2 <= self._limit)

    def _plan(self, batch: Any, given: list[Strategy], extents: list[Extent]) -> None:
        """The process with the largest batch plans for all, since they must use the same strategies."""
        planner, found = extents.index(largest := max(extents, key=lambda each: each.numbers)), None
        if self._processes.rank == planner:
            plan = plan_job(self._job(batch, given), self._limit)
            found = plan._reading.choice, plan.peak_bytes, plan.slowdown, plan.budget_bytes
        choice, peak, slowdown, limit = self._processes.exchange(found)[planner]
        self._limit = limit if self._limit == "auto" else self._limit
        whole = Extent(*map(max, zip(largest, *extents, strict=True)))
        self._known.append(_Known(whole, choice, peak, slowdown))

    def _use(self, known: _Known, batch: Any, given: list[Strategy]) -> None:
        self._current = known
        self.added = Levers(self._job(batch, given), lossy=False).strategies(known.choice)

    def _job(self, batch: Any, given: list[Strategy]) -> Job:
        setup, objective = self._setup, self._setup.objective
        if batch is None or batch is NO_BATCH:
            return Job(setup, (), tuple(given), self._device)
        options = objective.loss_fn, objective.forward_fn, setup.optimizer, setup.max_grad_norm, self._device
        return Job.of(setup.model, batch, given, *options)
