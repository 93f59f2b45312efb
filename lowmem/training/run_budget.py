"""A Trainer's budget, which lasts from one call to the next and is saved with the run."""

import dataclasses
from contextlib import suppress
from typing import Any

import torch

from lowmem.base.nested import tensors_in
from lowmem.base.samples import split_evenly
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Context, Strategy
from lowmem.distributed.processes import Processes
from lowmem.errors import BudgetError, ConfigError
from lowmem.model.buffers import BufferGuard
from lowmem.planning.budgets import opening_strategies, parse_budget
from lowmem.planning.chooser import Corrections
from lowmem.planning.planner import plan_job
from lowmem.planning.recording.rehearsal import Scene
from lowmem.planning.running.governor import Governor
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.step.setup import Setup
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.weights.shard import Shard
from lowmem.training.known_plans import BatchSize, KnownPlan, loaded_strategies, saved_strategy
from lowmem.training.saving.format import SavedPlans
from lowmem.trials.job import Job
from lowmem.trials.recording import Untraceable
from lowmem.trials.unsharding import whole_on_meta

_MOST_SAVED = 64
# A batch's size, and whether its process would propose the same plan again for that size.
Announcement = tuple[BatchSize, bool]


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
        self._sizes: list[BatchSize] = []
        self._has_checked = self._has_plan = False

    def follow(self, given: list[Strategy]) -> None:
        """Drop all that was learned beside other strategies, or for other parameters."""
        if (signature := self._signature(given)) != self._made_for:
            self._made_for, self._given = signature, given
            self._start_anew()

    def to_begin_with(self, context: Context) -> list[Strategy]:
        """The latest plan's strategies, or those without which the model might not reach the device."""
        if self._has_plan or self._is_sharded(self._given):
            return self.added
        return opening_strategies(context, self._given, self._budget)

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
            with whole_on_meta(self._setup):
                self._job(batch)  # It refuses what cannot be planned for.
        if not self._known and (self._example is not None or changes_weights_for_good):
            tried = batch if self._example is None else self._example
            plan = self._shared_plan(tried, self._processes.exchange(BatchSize.of(tried)))
            self.added, self._has_plan = list(plan.strategies), True
        self._has_checked = True

    def _shared_plan(self, batch: Any, sizes: list[BatchSize]) -> KnownPlan:
        """All processes must use the same strategies, so the one with the largest batch plans."""
        planner, found = sizes.index(max(sizes, key=lambda each: each.elements)), None
        if self._processes.rank == planner:
            with whole_on_meta(self._setup):
                found = self._tried(self._job(batch))
        strategies, peak, slowdown = self._processes.exchange(found)[planner]
        self._known.append(KnownPlan(sizes, strategies, peak, slowdown, is_measured=True))
        return self._known[-1]

    def announce(self, batch: Any) -> Announcement:
        """What the other processes must know of this one before it steps on the batch."""
        is_settled = self.governor.agreement.is_settled(self.governor.planner.generation)
        return BatchSize.of(batch), is_settled and self._made_for[2] == self._trained()

    def before_step(self, batch: Any, announcements: list[Announcement] | None = None) -> None:
        """Every process must make the call. Unless it has their announcements, it asks for them."""
        announced, are_settled = zip(
            *announcements or self._processes.tell(self.announce(batch)), strict=True
        )
        sizes = [BatchSize(*each)._replace(sides=tuple(each[-1])) for each in announced]  # JSON has lists.
        self.governor.agreement.stands = all(are_settled) and sizes == self._sizes
        self._sizes = sizes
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
        if best is None and self._is_sharded(self._given):  # The governor cannot rehearse a sharded model.
            serving = (each for each in reversed(self._known) if each.serves(self._sizes, limit))
            best = next(serving, None) or self._shared_plan(batch, self._sizes)
        self.governor.pinned = best and (best.strategies, best.peak)

    def after_step(self, added: list[Strategy]) -> None:
        self.added, self._has_plan, choice = added, True, self.governor.choice
        if choice is not None and not choice.is_cautious and len(self._calculated) < _MOST_SAVED:
            plan = KnownPlan(self._sizes, tuple(added), choice.solution.peak, 1.0, is_measured=False)
            self._calculated[tuple(self._sizes)] = choice.generation, plan

    def split_for_inference(self, batch: Any, scene: Scene | None, keeps_outputs: bool = False) -> list[Any]:
        """Under Shard, no part is larger than a pass of training that has been planned for."""
        if not self._is_sharded(self._given):
            return self.governor.split_for_inference(batch, scene, keeps_outputs)
        # Each process predicts by itself, and they would wait for ever if their passes differed in number.
        if self._known and not keeps_outputs:
            size = BatchSize.of(batch)
            with suppress(ConfigError):
                return split_evenly(batch, max(self._samples_within(plan, size) for plan in self._known))
        return [batch]

    def _samples_within(self, plan: KnownPlan, size: BatchSize) -> int:
        planned = max(plan.sizes, key=lambda each: each.elements)
        splits = (each for each in (*self._given, *plan.strategies) if isinstance(each, GradientAccumulation))
        samples = min([planned.samples, *(each.micro_batch_size or planned.samples for each in splits)])
        growth = size.elements / max(1, size.samples) * planned.samples / max(1, planned.elements)
        return max(1, int(samples / max(1.0, growth) ** 2))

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
        devices = self._device.type + f" x {self._processes.count}" * self._is_sharded(given)
        return [str(self._budget), devices, self._trained(), *sorted(map(repr, given))]

    def _is_sharded(self, given: list[Strategy]) -> bool:
        return self._processes.count > 1 and any(isinstance(each, Shard) for each in given)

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
            with job.targeting():
                plan = plan_job(job, self._budget - kept if isinstance(self._budget, int) else self._budget)
        except BudgetError as error:
            raise BudgetError(str(error), error.minimum_bytes + kept) from None
        except Untraceable as error:
            if job.sharding is None:
                raise
            raise ConfigError(
                "Under Shard(), a budget is planned by the dry runs of estimate, since no process can run "
                f"the step alone. Leave the budget out and name the strategies yourself, since {error}"
            ) from error
        return tuple(plan.strategies[len(self._given) :]), plan.peak_bytes + kept, plan.slowdown

    def _job(self, batch: Any) -> Job:
        setup, objective = dataclasses.replace(self._setup, scheduler=None), self._setup.objective
        options = objective.loss_fn, objective.forward_fn, setup.optimizer, setup.max_grad_norm, self._device
        return Job.of(setup.model, batch, self._given, *options, may_shard=True)
