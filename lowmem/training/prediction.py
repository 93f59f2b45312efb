"""`Trainer.predict` for one batch, in micro-batches where a budget needs that and they give the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowmem.base.nested import map_tensors, tensors_in, to_device
from lowmem.base.samples import count_samples
from lowmem.core import deferred
from lowmem.loss.objective import Objective, call_model
from lowmem.loss.probe import Adding
from lowmem.loss.split_proof import prove_split
from lowmem.planning.recording.rehearsal import Batch, Scene
from lowmem.planning.running.inference import is_by_samples
from lowmem.step.applied import AppliedStrategies
from lowmem.training.run_state import RunState

_ADVICE = "A batch for predict is all input: drop the targets, or pass forward_fn(model, batch)."


class Predictor:
    """Gives the model's output for each batch, on the CPU."""

    def __init__(self, run: RunState, forward_fn: Callable[[Any, Any], Any] | None) -> None:
        self._run, self._model, self._forward_fn = run, run.setup.model, forward_fn
        self._may_split: bool | None = None

    def __call__(self, applied: AppliedStrategies, batch: Any) -> Any:
        first, *others = self._parts_of(batch)
        outputs = [self._output_for(applied, first)]
        if not others:
            return outputs[0]
        if not is_by_samples(outputs[0], count_samples(first)):
            self._may_split = False
            return self._output_for(applied, batch)
        outputs += [self._output_for(applied, each) for each in others]
        joined = map(torch.cat, zip(*map(tensors_in, outputs), strict=True))
        return map_tensors(lambda _: next(joined), outputs[0])

    def _parts_of(self, batch: Any) -> list[Any]:
        if self._run.budget is None or self._forward_fn is not None or self._may_split is False:
            return [batch]
        scene = Scene(self._model, lambda moved: call_model(self._model, moved.value, _ADVICE), Batch(batch))
        parts = self._run.budget.split_for_inference(batch, scene, keeps_outputs=True)
        if len(parts) > 1 and self._may_split is None:
            verdict = prove_split(self._model, Objective(forward_fn=_sum_of_outputs), batch, training=False)
            self._may_split = verdict is Adding.AS_A_SUM
        return parts if self._may_split else [batch]

    def _output_for(self, applied: AppliedStrategies, batch: Any) -> Any:
        batch = to_device(batch, self._run.device)
        if self._forward_fn is None:
            output = call_model(self._model, batch, _ADVICE)
        else:
            output = applied.run(self._forward_fn, self._model, batch)
        return map_tensors(lambda tensor: tensor.detach().cpu(), deferred.computed(output))


def _sum_of_outputs(model: nn.Module, batch: Any) -> Tensor:
    """It is a sum over the samples only if no sample's output depends on another."""
    first, *others = (each.sum() for each in tensors_in(call_model(model, batch, _ADVICE)))
    return sum(others, first)
