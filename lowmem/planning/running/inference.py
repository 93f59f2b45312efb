"""Keeps calls without gradients to a budget. Their batch is split, and then their samples are."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from lowmem.base.findings import WarnOnce
from lowmem.base.nested import held_tensors, leaves_of, tensors_in
from lowmem.base.samples import count_samples, split_evenly
from lowmem.base.sizes import format_size
from lowmem.base.tensors import size_in_bytes
from lowmem.core.options import StepCosts
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError
from lowmem.model.footprint import bytes_on
from lowmem.planning.chooser import Chooser, Corrections, Problem
from lowmem.planning.recording.rehearsal import Scene
from lowmem.planning.running.step_planner import StepPlanner
from lowmem.planning.solver import Solution

_USABLE_SHARE, _USUAL_LOSS = 0.9, 2
_PLANNED_SHARE = 0.8  # No real call corrects such a plan, as a step corrects one for training.


class InferenceBudget:
    """Calculates from a rehearsal what a call without gradients takes."""

    def __init__(self, planner: StepPlanner) -> None:
        self._planner, self._warn = planner, WarnOnce()
        # Each comes with the bytes beside the call that it leaves room for.
        self._solutions: WeakKeyDictionary[CallRecord, tuple[float, Solution]] = WeakKeyDictionary()

    def record_of(self, scene: Scene) -> CallRecord | None:
        """The real call reports any error."""
        with suppress(Exception):
            return self._planner.recordings.record_of(scene, self._planner.facts.rehearser)
        return None

    def parts_of(
        self, batch: Any, records: list[CallRecord], limit: int, keeps_outputs: bool = False
    ) -> list[Any]:
        """The micro-batches that fit, as far as the batch can be split."""
        device = self._planner.facts.context.device
        moved = sum(size_in_bytes(each) for each in held_tensors(batch) if each.device != device)
        needed = moved + max(each.lean_bytes for each in records)
        room = limit - self._held() - bytes_on(device, batch)
        if needed <= _USABLE_SHARE * room:
            return [batch]
        if keeps_outputs and device.type == "cpu":  # The parts are joined at the end.
            room -= 2 * sum(each.output_bytes for each in records)
        with suppress(ConfigError):
            return split_evenly(batch, max(1, int(count_samples(batch) * _USABLE_SHARE * room / needed)))
        return [batch]

    def strategies_for(self, scene: Scene, limit: int, is_own_loop: bool) -> list[Strategy]:
        """What the call needs in order to fit. It warns if that is not enough."""
        if (record := self.record_of(scene)) is None:
            return []
        around = self._planner.surroundings(scene.inputs)
        held = self._held() + around.other_bytes * (not is_own_loop) + around.batch_bytes
        if held + record.lean_bytes <= limit:
            return []
        if record not in self._solutions or self._solutions[record][0] < held:
            self._solutions[record] = held, self._solve(scene, record, held, limit)
        if (solution := self._solutions[record][1]).peak > limit:
            self._warn_of(solution.peak, limit, is_own_loop)
        return list(solution.strategies)

    def _solve(self, scene: Scene, record: CallRecord, held: float, limit: int) -> Solution:
        facts, chooser = self._planner.facts, Chooser(self._planner.chooser.given)
        situation = facts.problem([record], 0, 0, infers=True).situation
        problem = Problem(situation, StepCosts({"weights": held, "batch": 0, "other": 0}))
        # A loss or a metric may follow.
        chooser.corrections = Corrections(problem.size, loss_working=_USUAL_LOSS * record.output_bytes)
        while True:
            solution = chooser.nominal(problem, int(held + _PLANNED_SHARE * (limit - held))).solution
            if chooser.passes_trials(solution, lambda: scene, facts.rehearser):
                return solution

    def _warn_of(self, needed: float, limit: int, is_own_loop: bool) -> None:
        cause = (
            "Its batch is one sample, or cannot be split with the same result"
            if is_own_loop
            else "lowmem cannot split a batch in a loop that it does not run"
        )
        self._warn(
            "over",
            f"A call of the model without gradients needs about {format_size(int(needed))}, which is over "
            f"the budget of {format_size(limit)}. {cause}. Use smaller inputs for validation and "
            "prediction, or raise the budget.",
        )

    def _held(self) -> float:
        facts = self._planner.facts
        return (
            facts.weight_bytes_now
            + facts.state_bytes_now
            + facts.gradient_bytes_now
            + 2 * facts.workspace_bytes
        )


def is_by_samples(output: Any, samples: int) -> bool:
    """Whether the outputs of several micro-batches can be joined along their first dimension."""
    leaves = [each for each in leaves_of(output) if each is not None]
    is_dense = all(isinstance(each, Tensor) and not each.is_nested for each in leaves)
    return (
        is_dense
        and len(leaves) == len(list(tensors_in(output)))
        and all(each.shape[:1] == (samples,) for each in leaves)
    )
