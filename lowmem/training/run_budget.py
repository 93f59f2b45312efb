"""A Trainer's budget, which lasts from one call to the next and is saved with the run."""

import dataclasses
from typing import Any

import torch

from lowmem.base.nested import tensors_in
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Context, Strategy
from lowmem.distributed.processes import Processes
from lowmem.errors import BudgetError
from lowmem.model.buffers import BufferGuard
from lowmem.planning.budgets import opening_strategies, parse_budget
from lowmem.planning.chooser import Corrections
from lowmem.planning.planner import plan_job
from lowmem.planning.running.governor import Governor
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.step.setup import Setup
from lowmem.training.known_plans import BatchSize, KnownPlan, loaded_strategies, saved_strategy
from lowmem.training.saving.format import SavedPlans
from lowmem.trials.job import Job

_MOST_SAVED = 64


class RunBudget:
    """The governor of a run, and the plans that it need not calculate.

    Attributes:
        added: What the latest plan adds to the user's strategies.
    """

    def __init__(
        self, budget: Any, example: Any, setup: Setup, device: torch.device, processes: Processes
    ) -> None:
        self._budget, self._example = parse_budget(budget), example
        self._setup, self._device, self._processes = setup, device, processes
        self._made_for: list[str] = []
        self._given: list[Strategy] = []
        self._start_anew()

    def _start_anew(self) -> None:
        self.governor = Governor(self._setup, self._given, self._budget)
        self.added: list[Strategy] = []
        self._known: list[KnownPlan] = []
        self._calculated: dict[tuple[BatchSize, ...], tuple[int, KnownPlan]] = {}
        self._has_checked = self._has_plan = False

    def follow(self, given: list[Strategy]) -> None:
        """Drop all that was learned beside other strategies, or for other parameters."""
        if (signature := self._signature(given)) != self._made_for:
            self._made_for, self._given = signature, given
            self._start_anew()

    def to_begin_with(self, context: Context) -> list[Strategy]:
        """The latest plan's strategies, or those without which the model might not reach the device."""
        return self.added if self._has_plan else opening_strategies(context, self._given, self._budget)

    def added_to(self, given: list[Strategy]) -> list[Strategy]:
        """Return `added`, or nothing if the plans were made beside other strategies."""
        return list(self.added) if self._signature(given)[3:] == self._made_for[3:] and self._made_for else []

    def forget(self) -> None:
        """Drop the plans, which were made for a model with other parameters."""
        self._made_for = []

    def check(self, batch: Any, changes_weights_for_good: bool) -> None:
        """Try the example batch. Where an error would come too late, the first batch stands in for it."""
        if self._has_checked:
            return
        if batch is not NO_BATCH:
            self._job(batch)  # It refuses what cannot be planned for.
        if not self._known and (self._example is not None or changes_weights_for_good):
            tried = batch if self._example is None else self._example
            sizes = self._processes.exchange(BatchSize.of(tried))
            # All processes must use the same strategies, so the one with the largest batch plans.
            planner = sizes.index(max(sizes, key=lambda each: each.elements))
            found = self._tried(self._job(tried)) if self._processes.rank == planner else None
            strategies, peak, slowdown = self._processes.exchange(found)[planner]
            self._known.append(KnownPlan(sizes, strategies, peak, slowdown, is_measured=True))
            self.added, self._has_plan = list(self._known[-1].strategies), True
        self._has_checked = True

    def before_step(self, batch: Any) -> None:
        """Every process must make the call."""
        self._sizes = self._processes.exchange(BatchSize.of(batch))
        if self._made_for[2] != self._trained():
            self._made_for[2], self._known = self._trained(), []
        limit, lasting = (
            self._budget if isinstance(self._budget, int) else None,
            self.governor.planner.lasting,
        )
        # Offloaded state stays offloaded, since fetching it back for each small batch would cost far more.
        usable = (each for each in self._known if set(lasting) <= set(each.strategies))
        best = min(
            (each for each in usable if each.serves(self._sizes, limit)),
            key=lambda each: each.slowdown,
            default=None,
        )
        self.governor.pinned = best and (best.strategies, best.peak)

    def after_step(self, added: list[Strategy]) -> None:
        self.added, self._has_plan, choice = added, True, self.governor.choice
        if choice is not None and not choice.is_cautious and len(self._calculated) < _MOST_SAVED:
            plan = KnownPlan(self._sizes, tuple(added), choice.solution.peak, 1.0, is_measured=False)
            self._calculated[tuple(self._sizes)] = choice.generation, plan

    def tighten(self) -> bool:
        """Plan for less after running out of memory. Return False if no plan needs less."""
        self._known = []
        return self.governor.tighten()

    def state_dict(self) -> SavedPlans:
        """A plan from before the latest correction is left out, since the run would not use it again."""
        planner = self.governor.planner
        current = [plan for generation, plan in self._calculated.values() if generation == planner.generation]
        corrections = planner.chooser.corrections
        return SavedPlans(
            made_for=list(self._made_for),
            known=[plan.saved() for plan in (*self._known, *current)],
            added=list(map(saved_strategy, self.added)),
            corrections={name: float(size) for name, size in vars(corrections).items()}
            if corrections
            else None,
        )

    def load_state_dict(self, state: SavedPlans, given: list[Strategy]) -> None:
        """The same plans give the same rounding, which a resumed run needs to be the same bit for bit."""
        if state["made_for"] != self._signature(given):
            return
        self._made_for, self._given = list(state["made_for"]), given
        self._start_anew()
        self._known = list(
            filter(None, (KnownPlan.loaded(each, self._setup.model) for each in state["known"]))
        )
        latest = self._known[-1].strategies if self._known else ()
        self.added = list((loaded_strategies(state["added"]) if "added" in state else latest) or ())
        self._has_plan = bool(self.added)
        self.governor.note_in_use(self.added)
        if corrections := state.get("corrections"):
            figures: dict[str, Any] = {**corrections, "loss_shrinks": bool(corrections.get("loss_shrinks"))}
            self.governor.planner.chooser.corrections = Corrections(**figures)

    def _signature(self, given: list[Strategy]) -> list[str]:
        """Describe all that a plan depends on, apart from the batch."""
        return [str(self._budget), self._device.type, self._trained(), *sorted(map(repr, given))]

    def _trained(self) -> str:
        return "".join("01"[parameter.requires_grad] for parameter in self._setup.weights)

    def _tried(self, job: Job) -> tuple[tuple[Strategy, ...], int, float]:
        # The earlier batches of an update are kept, in case it must be repeated.
        earlier = ((job.accumulation and job.accumulation.steps) or 1) - 1
        kept = earlier * sum(
            size_in_bytes(each) for each in tensors_in(job.batch) if each.device == job.device
        )
        # So are the buffers, once for that and once for an update that is skipped.
        kept += 2 * BufferGuard.size_for(job.setup.modules)
        try:
            plan = plan_job(job, self._budget - kept if isinstance(self._budget, int) else self._budget)
        except BudgetError as error:
            raise BudgetError(str(error), error.minimum_bytes + kept) from None
        return tuple(plan.strategies[len(job.strategies) :]), plan.peak_bytes + kept, plan.slowdown

    def _job(self, batch: Any) -> Job:
        setup, objective = dataclasses.replace(self._setup, scheduler=None), self._setup.objective
        options = objective.loss_fn, objective.forward_fn, setup.optimizer, setup.max_grad_norm, self._device
        return Job.of(setup.model, batch, self._given, *options)
