"""What GradientAccumulation, Autocast and Half offer to a budget."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from lowmem.base.devices import fast_low_precision
from lowmem.core.options import Offer, Reluctance, Setting, Situation, StepCosts, offered
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Strategy
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.optimizer.options import in_chunks
from lowmem.strategies.precision import Autocast, Half

_PASS_SECONDS = 5e-4  # Python's time for each micro-batch.


@offered
class Splitting(Offer):
    """Runs the batch as 2, 3, 4, 6, 8, 12 or more micro-batches, where the operators prove that exact."""

    kind, rank = GradientAccumulation, 10

    def settings(self, situation: Situation) -> Iterator[Setting]:
        samples, timelines = situation.samples, [record.timeline for record in situation.records]
        if any(call.norms for timeline in timelines for call in timeline.calls):
            return
        counts = [factor * 2**power for power in range(samples.bit_length()) for factor in (2, 3)]
        for size in sorted({-(-samples // count) for count in counts} - {samples}, reverse=True):
            passes = -(-samples // size)
            share = -(-samples // passes) / samples
            yield Setting(
                GradientAccumulation(micro_batch_size=size),
                step=partial(_in_passes, passes, situation.moved_bytes * (1 - share)),
                record=partial(CallRecord.scaled, growth=share),
                # Each further one adds into all the gradients.
                seconds=passes * _PASS_SECONDS
                + 3 * (passes - 1) * situation.weight_bytes / situation.bandwidth,
                check=situation.can_split,
                # The proof runs the loss on tensors without values, which the plain loop would not.
                reluctance=Reluctance.NONE if situation.may_try_loss else Reluctance.LAST_RESORT,
            )

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting:
        """The record is that of one micro-batch already."""
        return Setting(strategy, step=partial(replace, accumulates=True))


def _in_passes(passes: int, left_on_host: float, step: StepCosts) -> StepCosts:
    held = step.holding("batch", step.held["batch"] - left_on_host)
    return replace(step, passes=passes, accumulates=True, held=held)


@offered
class Casting(Offer):
    """Halves the activations, and with Half also the weights, their gradients and their state."""

    kind, rank = Half, 70

    def settings(self, situation: Situation) -> Iterator[Setting]:
        context = situation.context
        if situation.lossy and all(each.dtype == torch.float32 for each in context.model.parameters()):
            halved = partial(_in_16_bits, situation.time_in_16_bits)
            yield Setting(Autocast(), step=partial(_with_cast_copies, situation), record=halved)
            yield Setting(
                Half(fast_low_precision(context.device)), step=partial(_halved, situation), record=halved
            )

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting:
        """The weights are cast already."""
        return Setting(strategy, step=partial(in_chunks, situation))


def _in_16_bits(time: float, record: CallRecord) -> CallRecord:
    """Norms and losses stay in fp32, so a little more than half is left."""
    is_wide = [each.dtype == torch.float32 for each in record.timeline.buffers]
    work = record.work._replace(growing=record.work.growing * time)
    return replace(record, sizes=record.sizes * np.where(is_wide, 0.6, 1.0), work=work)


def _with_cast_copies(situation: Situation, step: StepCosts) -> StepCosts:
    return replace(step, held=step.holding("other", step.held["other"] + situation.weight_bytes / 2))


def _halved(situation: Situation, step: StepCosts) -> StepCosts:
    held = {**step.held, **{name: step.held[name] / 2 for name in ("weights", "optimizer")}}
    return replace(in_chunks(situation, step, offloads=True), held=held, gradient_share=0.5)
