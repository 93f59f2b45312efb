"""Records a report's job once, so that the solver can calculate what any remedies would make of it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lowmem.base.devices import is_out_of_memory
from lowmem.base.findings import NoSaving
from lowmem.core.options import OFFERS, Remedy, Situation
from lowmem.planning.chooser import Problem
from lowmem.planning.problems import JobFacts, StepBatch
from lowmem.planning.recording.rehearsal import Rehearser, Scene, scene_with_loss
from lowmem.planning.solver import RuledOut, Solution, Solver
from lowmem.trials.job import Job
from lowmem.trials.recording import dry_stage
from lowmem.trials.stage import staged
from lowmem.trials.step_memory import StepMemory


class RecordedJob:
    """A job as the solver sees it, from a rehearsal of its forward and loss.

    Attributes:
        is_dry: Whether that ran on fake tensors.
        remedies: What the offers have for it.
        plain: Its calculated step as it is.
    """

    def __init__(self, job: Job, memory: StepMemory, *, is_dry: bool) -> None:
        self._job, self.is_dry = job, is_dry
        with dry_stage(job) if is_dry else staged(job) as stage, torch.set_grad_enabled(not job.inference):
            applied = stage.applied
            first = next(iter(applied.split(stage.batch)))
            batch = StepBatch(applied.setup, job.device, stage.batch, first, stage.batches_per_update)
            # A limit of zero leaves no room to time a GPU, whose rates have no bearing on memory.
            facts = JobFacts(applied.setup, applied.context, job.strategies, 0, [])
            rehearser = facts.rehearser
            scene = scene_with_loss(applied.setup, first, job.inference)
            self._problem = facts.problem_in_step(
                [rehearser.record(scene)[0]],
                batch,
                lossy=True,
                has_users_loss=False,
                may_try_loss=True,
                can_split=self._can_split,
            )
            self.remedies = [
                each for each in _remedies(job, self._problem.situation) if _suits(each, scene, rehearser)
            ]
        self._adopt(memory, facts)
        self.plain = self._solver(()).plain()

    def lowest_with(self, remedies: Sequence[Remedy]) -> Solution | None:
        """The step with the lowest peak under these remedies. None if they cannot go together."""
        solver = self._solver(remedies)
        try:
            plain = solver.plain()
        except StopIteration:  # The solver has no combination with all these settings.
            return None
        return plain if all(each.setting for each in remedies) else solver.smallest()

    def _adopt(self, memory: StepMemory, facts: JobFacts) -> None:
        """The report has seen which modules are called, and what an unknown optimizer takes."""
        (situation, step, _), plain = self._problem, self._solver(()).plain()
        held, seen = dict(step.held), memory.timeline[0].breakdown
        # The user's strategies shrink these in proportion. A window for weights may still be empty.
        for name in ("optimizer",) if plain.step.window_bytes else ("weights", "optimizer"):
            calculated = plain.step.held[name]
            held[name] = held[name] * seen[name] / calculated if calculated else held[name] or seen[name]
        updates = [each.breakdown["other"] for each in memory.timeline if each.phase == "update"]
        if updates and step.is_update_guessed:
            facts.seen_update_bytes[plain.step.is_update_chunked] = max(updates) - memory.overhead
        self._problem = Problem(situation, replace(step, held=held))

    def _solver(self, remedies: Sequence[Remedy]) -> Solver:
        offers = [each.offer for each in remedies]
        return Solver(
            self._problem.situation,
            self._problem.step,
            self._job.strategies,
            RuledOut({each for each in OFFERS if each not in offers}),
            fixed={each.offer: each.setting for each in remedies if each.setting},
            more=[each for each in offers if each not in OFFERS],
        )

    def _can_split(self) -> bool:
        job = self._job
        return not job.inference and StepBatch(job.setup, job.device, job.batch, job.batch, 1).can_split()


def _remedies(job: Job, situation: Situation) -> list[Remedy]:
    offers = (each for each in OFFERS if each.helps_inference or not job.inference)
    present = set(map(type, job.strategies))
    return [
        remedy
        for offer in sorted(offers, key=lambda each: each.rank)
        for remedy in offer.remedies(situation, job.strategies)
        if remedy.replaces or type(remedy.strategy) not in present
    ]


def _suits(remedy: Remedy, scene: Scene, rehearser: Rehearser) -> bool:
    """A setting that may not suit the model is rehearsed, as it is before a plan uses it."""
    if remedy.setting is None or not remedy.offer.needs_trial:
        return True
    try:
        findings = rehearser.record(scene, [remedy.setting.strategy])[1]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    return not any(isinstance(each, NoSaving) and each.strategy == remedy.strategy for each in findings)
