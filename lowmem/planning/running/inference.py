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
from lowmem.core.options import OFFERS
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError
from lowmem.model.footprint import bytes_on
from lowmem.planning.recording.rehearsal import Scene
from lowmem.planning.running.step_planner import StepPlanner

_USABLE_SHARE = 0.9


class InferenceBudget:
    """Calculates from a rehearsal what a call without gradients takes."""

    def __init__(self, planner: StepPlanner) -> None:
        self._planner, self._warn = planner, WarnOnce()
        self._helped: WeakKeyDictionary[CallRecord, tuple[list[Strategy], float]] = WeakKeyDictionary()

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
        if record not in self._helped:
            self._helped[record] = self._with_help(scene, record)
        strategies, lean_bytes = self._helped[record]
        if held + lean_bytes > limit:
            self._warn_of(held + lean_bytes, limit, is_own_loop)
        return strategies

    def _with_help(self, scene: Scene, record: CallRecord) -> tuple[list[Strategy], float]:
        strategies = [each for offer in OFFERS if (each := offer.for_inference()) is not None]
        with suppress(Exception):  # They may not suit the model, or the user's own strategies.
            lean_bytes = self._planner.facts.rehearser.record(scene, strategies)[0].lean_bytes
            if lean_bytes < _USABLE_SHARE * record.lean_bytes:
                return strategies, lean_bytes
        return [], record.lean_bytes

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
