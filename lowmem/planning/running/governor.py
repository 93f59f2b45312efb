"""Keeps a running loop within its budget, by switching its strategies as each forward needs.

Where lowmem runs the step and knows its one call of the model, it plans before the step. Anywhere else it
plans for the calls that earlier forwards made, and plans anew at a call that those leave no room for.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from lowmem.base.findings import Finding, NoSaving, NotSplit, WarnOnce, warning_only_if
from lowmem.base.nested import tensors_in
from lowmem.base.optimizers import as_one_optimizer, members_of, parameters_of
from lowmem.core.options import OFFERS
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Strategy
from lowmem.errors import BudgetError
from lowmem.planning.budgets import Budget
from lowmem.planning.chooser import Choice
from lowmem.planning.observation import BACKWARD, ENTER, LEAVE
from lowmem.planning.problems import StepBatch
from lowmem.planning.recording.recordings import InputSize
from lowmem.planning.recording.rehearsal import Scene, scene_of_batch
from lowmem.planning.running.agreement import Agreement, Proposal
from lowmem.planning.running.calls import Calls, Expectation, GraphWatch, Pass
from lowmem.planning.running.gates import Gates
from lowmem.planning.running.inference import InferenceBudget
from lowmem.planning.running.step_planner import StepPlanner, Surroundings
from lowmem.planning.running.step_watch import StepWatch
from lowmem.step.applied import AppliedStrategies
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.step.setup import Setup

_AFTER_RUNNING_OUT = 0.8
_PROVISIONAL_UPDATES = 2


class Governor:
    """The budget of one job. It outlives the strategies that it governs, so what it has learned stays.

    Attributes:
        choice: The plan of the latest forward, if it was calculated here.
        pinned: While it is set, a step runs under these strategies, which are known to need this peak.
        expectation: The calls that forwards have made so far.
        may_retry: Whether the step that has just been refused might fit if its batch were split.
    """

    def __init__(self, setup: Setup, given: Sequence[Strategy], budget: Budget) -> None:
        self._setup, self._warn = setup, WarnOnce()
        self.planner = StepPlanner(setup, given, budget)
        self._watch, self.agreement = StepWatch(self.planner), Agreement()
        self.choice: Choice | None = None
        self.pinned: tuple[Sequence[Strategy], int] | None = None
        self.expectation: Expectation | None = None
        self._ever_added: set[Strategy] = set()
        self._batch: StepBatch | None = None  # It is set while lowmem runs a step.
        self._expected: Calls | None = Calls()  # It is None if that step's plan cannot change.
        self._pass: Pass | None = None
        self._around = Surroundings(0, 0, False)
        self._latest_size = 0.0
        self._inference = InferenceBudget(self.planner)
        self.may_retry = self._is_retry = self._awaits_second_graph = False

    @contextmanager
    def governing(self, applied: AppliedStrategies, *, is_own_loop: bool = False) -> Iterator[None]:
        """Enter it while the strategies are applied."""
        self._applied, self._is_own_loop = applied, is_own_loop
        self.planner.placement = lambda: applied.parts.placement
        try:
            with (
                Gates(self._setup.model, applied, self).installed(),
                warning_only_if(self._concerns_the_user),
            ):
                yield
        finally:
            self.end_batch()

    def begin_batch(self, batch: Any) -> None:
        """Plan the whole step, as far as that is possible before its forward begins."""
        self.end_batch()
        self.choice, self._expected = None, None
        self.may_retry, self._is_retry = False, self.may_retry
        if self.pinned is not None:
            self.agreement.forget()
            self._use(self.pinned[0])
            return
        if batch is not NO_BATCH:
            self._batch = self.step_batch(batch)
            self.choice = self._choice_before(self._batch)
        own = _until_planned(self._applied.added) if self.choice is None else self.choice.solution.strategies
        size = 0 if self._batch is None else sum(InputSize.of(self._batch.first).elements)
        proposal = Proposal(size, tuple(own), self.choice is not None, self.planner.generation)
        _, strategies, is_planned, _ = self.agreement.reach(proposal, self._applied.sync.processes)
        if strategies != tuple(own) or not is_planned:
            self.choice, self._expected = None, None if is_planned else Calls()
        self._use(strategies)
        if self._batch is not None and (self.choice is not None or self._expected is not None):
            self._watch.begin(self.choice)

    def step_batch(self, batch: Any) -> StepBatch:
        self._follow()
        applied, step = self._applied, self._applied.step
        first = step.micro_batches(batch, applied.given.parts)[0]
        return StepBatch(self._setup, applied.context.device, batch, first, step.batches_per_update)

    def before_update(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """`optimizer` is one that another loop is about to step. Its state is made by this very step."""
        planner = self.planner
        if optimizer is None and self._applied.step.policy.in_backward:
            return
        self._watch.finish_gap()
        self._end_pass()
        if optimizer is not None and self.expectation is None:
            self._warn("uncalled", _never_called(self._setup.model))
            return
        if optimizer is not None and optimizer not in (known := members_of(planner.facts.context.optimizer)):
            # One for the same parameters has been replaced, and its state must be freed.
            trained = set(parameters_of(optimizer))
            known = [each for each in known if trained.isdisjoint(parameters_of(each))]
            planner.facts.with_optimizer(as_one_optimizer([*known, optimizer]) or optimizer)
            planner.forget_plans()
        try:
            self._watch.finish(self.choice, self._latest_size)
        except BudgetError:
            # Its forward had begun when it was planned. Later steps can still be split.
            if self._batch is None or not self._fits_if_split(self._batch):
                raise
        if optimizer is not None and self.expectation is not None and not self._has_planned_update(optimizer):
            around = planner.surroundings(None, self._around.batch_bytes)
            around = around._replace(accumulates=self._around.accumulates)
            self.choice = planner.checked(
                planner.for_loop(around, list(self.expectation.calls.records.values()))
            )
            self._use(self.choice.solution.strategies)
        self._watch.begin_update(self.choice)
        planner.updates += 1

    def after_update(self) -> None:
        self._watch.finish_update()
        if self._batch is None and not self._is_own_loop:
            self._watch.begin_gap(self.choice)

    def finish_batch(self) -> None:
        self._watch.finish_update()
        self._end_pass()
        self.planner.updates += self._applied.step.policy.in_backward
        self._watch.finish(self.choice, self._latest_size)

    def end_batch(self) -> None:
        """Also after an error."""
        self._watch.abandon()
        self._applied.step.forward.stop_packing()
        if self._batch is not None:
            self._batch.release()
        self._batch, self._pass, self._expected = None, None, Calls()

    def before_call(self, scene: Scene) -> None:
        self._watch.finish_gap()
        if self._pass is not None and self._pass.is_over:
            self._end_pass()
            if self._batch is None:
                self._watch.finish(self.choice, self._latest_size)
        if self._expected is not None:
            self._plan_call(scene)
        elif self._pass is None:
            self._pass = Pass(InputSize(1, ()), Calls(), self._on_backward)
        self._watch.mark(ENTER)

    def after_call(self, output: Any) -> Callable[[Any], None] | None:
        self._watch.mark(LEAVE)
        if self._pass is None:
            return None
        self._pass.outputs += [weakref.ref(each) for each in tensors_in(output) if each.numel() > 1]
        self._pass.watches.add(hook := GraphWatch(self._pass))
        return hook

    def before_inference(self, scene: Scene) -> None:
        """A call that is no larger than those of training, or lies inside a step, needs no check."""
        self._watch.finish_gap()
        if self._applied.parts.shard is not None:  # The other processes would not join a rehearsal.
            return
        is_in_step = self._batch is not None or self._expected is None
        if is_in_step or (self._pass is not None and not self._pass.is_over):
            return
        if (
            not self._is_own_loop
            and self.expectation
            and self.expectation.size.growth_to(InputSize.of(scene.inputs))[0] <= 1
        ):
            return
        self._follow()
        if (limit := self.planner.limit()) == "min":
            return
        if strategies := self._inference.strategies_for(scene, limit, self._is_own_loop):
            self._use([*_lasting(self._applied.added), *strategies])

    def split_for_inference(self, batch: Any, scene: Scene | None, keeps_outputs: bool = False) -> list[Any]:
        """Without a scene, a function of the user's is taken to call the model as it did in training."""
        self._follow()
        if (limit := self.planner.limit()) == "min":
            if self.choice is None:
                return [batch]
            limit = self.choice.solution.peak
        records: list[CallRecord] = []
        if scene is not None:
            records += filter(None, [self._inference.record_of(scene)])
        elif self.expectation is not None:
            growth = self.expectation.size.growth_to(InputSize.of(batch))
            records += [each.scaled(*growth) for each in self.expectation.calls.records.values()]
        return self._inference.parts_of(batch, records, limit, keeps_outputs) if records else [batch]

    def tighten(self) -> bool:
        """Plan for less after running out of memory. Return False if no plan needs less."""
        planner, choice = self.planner, self.choice
        if (failed := self.pinned[1] if self.pinned else choice and choice.solution.peak) is None:
            return False
        was_pinned, self.pinned = self.pinned, None
        planner.lower(int(_AFTER_RUNNING_OUT * failed))
        if was_pinned or choice is None:
            return True
        problem = choice.problem._replace(fixed=None)
        return planner.chooser.smallest(problem, choice.assumed).solution.peak < failed

    def _follow(self) -> None:
        if self.planner.follow(self._applied.context):
            self.expectation = None

    def _has_planned_update(self, optimizer: torch.optim.Optimizer) -> bool:
        planned_for = self.choice and self.choice.problem.situation.context.optimizer
        return self.choice is not None and optimizer in members_of(planned_for) and self.planner.updates > 0

    def _choice_before(self, batch: StepBatch) -> Choice | None:
        """None if the step's calls of the model will show only as it runs."""
        planner = self.planner
        if (scene := scene_of_batch(self._setup, batch.first)) is not None:
            return planner.for_known_call(batch, scene)
        self._expected = Calls()
        if (calls := self._calls_at(InputSize.of(batch.first))) is None:
            return None
        choice = planner.for_batch(batch, list(calls.records.values()))
        if planner.is_hopeless(planner.checked(choice) if self._is_retry else choice):
            return None
        share = math.ceil(batch.samples / choice.solution.step.passes) / batch.samples
        self._expected = Calls(
            {key: planner.recordings.scaled(each, share) for key, each in calls.records.items()}
        )
        return choice

    def _fits_if_split(self, batch: StepBatch) -> bool:
        """Whether micro-batches, which must be chosen before the step begins, would fit."""
        if (calls := self._calls_at(InputSize.of(batch.first))) is None:
            return False
        choice = self.planner.for_batch(batch, list(calls.records.values()))
        return choice.solution.step.passes > 1 and self.planner.fits(choice)

    def _calls_at(self, size: InputSize) -> Calls | None:
        return self.expectation.at(size, self.planner.recordings) if self.expectation else None

    def _plan_call(self, scene: Scene) -> None:
        planner, is_first = self.planner, self._pass is None
        if is_first and self._batch is None:
            self._follow()
        if scene.differentiates_inputs:
            self._note_second_graph()
        record = planner.recordings.record_of(scene, planner.facts.rehearser)
        forward = self._pass = self._pass or self._begin_pass(scene)
        forward.differentiates_inputs |= scene.differentiates_inputs
        forward.made.add(scene.module, record)
        while not (
            self.choice is not None
            and forward.allowed.covers(forward.made)
            and planner.passes_trials(self.choice, lambda: scene)
        ):
            self._plan_unforeseen(forward, scene, record)
        self._use(self.choice.solution.strategies)
        if planner.is_differentiated and self._batch is None:  # The loop builds a second graph.
            self._applied.step.forward.pack_beyond_the_call()
        forward.kept += self.choice.kept_by(record)
        forward.count += 1
        if is_first and self._batch is None:
            self._watch.begin(self.choice)

    def _note_second_graph(self) -> None:
        if self.planner.is_differentiated or self.expectation is None:
            self.planner.is_differentiated = True
            return
        # It has begun in the middle of the run, as a lazy gradient penalty does.
        self.planner.note_second_graph()
        self._watch.start_anew()
        self._expected, self._awaits_second_graph = self._expected and Calls(), True
        if self._pass is not None:
            self._pass.allowed = Calls()

    def _begin_pass(self, scene: Scene) -> Pass:
        if self._batch is not None:
            return Pass(InputSize.of(self._batch.first), self._expected or Calls(), self._on_backward)
        size, self.choice = InputSize.of(scene.inputs), None
        self._around = self.planner.surroundings(scene.inputs)
        if (calls := self._calls_at(size)) is not None and scene.module in calls.records:
            choice = self.planner.for_loop(self._around, list(calls.records.values()))
            if not self.planner.is_hopeless(choice):
                self.choice = choice
                return Pass(size, calls, self._on_backward)
        return Pass(size, Calls(), self._on_backward)

    def _plan_unforeseen(self, forward: Pass, scene: Scene, record: CallRecord) -> None:
        planner, has_begun = self.planner, forward.count or self._batch is not None
        fixed = None
        if self.choice is not None and has_begun:
            fixed = self.choice.solution.settings if forward.count else self.choice.solution.of_step
        for is_exact in (False, True):
            if is_exact:  # A scaled record is a little too large.
                record = planner.recordings.record_of(scene, planner.facts.rehearser, exactly=True)
            if self._batch is None:
                problem = planner.problem_in_loop(self._around, [record])
            else:
                is_alone = self._applied.sync.processes.count == 1
                problem = planner.problem_in_step(self._batch, [record], samples=0, runs_backward=is_alone)
            if planner.fits(
                choice := planner.for_unforeseen(problem, forward.kept, fixed, 1 + forward.count)
            ):
                break
        if (
            self._batch is not None
            and not forward.count
            and not self._is_retry
            and (choice.is_cramped or not planner.fits(choice))
        ):
            self.expectation = Expectation(forward.size, Calls({scene.module: record}))
            can_split = self._batch.samples > 1 and not planner.never_refuses
            self.may_retry = can_split and (planner.is_hopeless(choice) or self._fits_if_split(self._batch))
            if self.may_retry:
                raise planner.too_small(choice, choice.solution.peak)
        self.choice, forward.was_foreseen = planner.checked(choice._replace(spent=forward.kept)), False
        forward.allowed = Calls(dict(forward.made.records))
        forward.allowed.add(scene.module, replace(record, repeats=choice.repeats - 1))

    def _end_pass(self) -> None:
        forward, self._pass = self._pass, None
        self._applied.step.forward.stop_packing()
        if forward is None:
            return
        if self._awaits_second_graph and not (forward.differentiates_inputs or forward.is_differentiated):
            self._watch.pass_over()
        passes = self.choice.solution.step.passes if self.choice else 1
        self._latest_size = passes * sum(each.size * each.repeats for each in forward.made.records.values())
        if forward.was_foreseen:
            return
        made = Calls({module: each.scaled(passes) for module, each in forward.made.records.items()})
        earlier = self._calls_at(forward.size)
        self.expectation = Expectation(forward.size, earlier.with_room_for(made) if earlier else made)

    def _on_backward(self) -> None:
        if self._pass is None:
            return
        if torch.is_grad_enabled():
            self._note_second_graph()
            self._pass.is_differentiated = True
        elif not self._pass.has_reached_backward:
            self._pass.has_reached_backward = True
            self._watch.mark(BACKWARD)
            self.planner.note_output(is_held=any(each() is not None for each in self._pass.outputs))

    def _use(self, strategies: Sequence[Strategy]) -> None:
        if list(strategies) != self._applied.added:
            self._applied.add(strategies)
        self._ever_added.update(strategies)
        # The first plans are made before a step has been seen, and may offload more than is needed.
        if self.pinned or self.planner.updates >= _PROVISIONAL_UPDATES:
            self.note_in_use(strategies)

    def note_in_use(self, strategies: Sequence[Strategy]) -> None:
        if (lasting := _lasting(strategies)) and lasting != self.planner.lasting:
            self.planner.keep(lasting)

    def _concerns_the_user(self, finding: Finding) -> bool:
        """What a plan adds may well save little by itself. A setting that saves nothing is not used again."""
        if not (
            isinstance(finding, NoSaving | NotSplit)
            and any(finding.strategy == each for each in self._ever_added)
        ):
            return True
        for offer, setting in self.choice.solution.uses if self.choice else ():
            if offer.needs_trial and setting is not None and setting.strategy == finding.strategy:
                self.planner.chooser.ruled_out.add(offer)
                self.planner.forget_plans()
        return False


def _lasting(strategies: Sequence[Strategy]) -> list[Strategy]:
    return [each for each in strategies if any(o.lasts and isinstance(each, o.kind) for o in OFFERS)]


def _until_planned(strategies: Sequence[Strategy]) -> list[Strategy]:
    kinds = tuple(offer.kind for offer in OFFERS if offer.lasts or offer.precedes_model)
    return [each for each in strategies if isinstance(each, kinds)]


def _never_called(model: object) -> str:
    return (
        f"The budget did nothing in this step: it acts on calls of the {type(model).__name__} given to "
        "lowmem.apply, or of its parts, and the loop trained it without any. Give lowmem.apply the module "
        "that the loop calls."
    )
