"""What GradientAccumulation, Autocast and Half offer to a budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from lowmem.base.devices import fast_low_precision
from lowmem.core.chain import Chain
from lowmem.core.options import (
    Offer,
    Option,
    Reluctance,
    Remedy,
    Setting,
    Situation,
    StepCosts,
    offered,
)
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Strategy
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.optimizer.options import in_chunks
from lowmem.strategies.precision import Autocast, Half

_PASS_SECONDS = 5e-4  # Python's time for each micro-batch.
_ADVISED_PASSES = 8  # More save little more, and cost time.


@offered
class Splitting(Offer):
    """Runs the batch as 2, 3, 4, 6, 8, 12 or more micro-batches, where the operators prove that exact."""

    kind, rank = GradientAccumulation, 10
    helps_inference, effect = True, "Runs the batch as micro-batches."

    def settings(self, situation: Situation) -> Iterator[Setting]:
        if _takes_statistics(situation):
            return
        samples = situation.samples
        counts = [factor * 2**power for power in range(samples.bit_length()) for factor in (2, 3)]
        for size in sorted({-(-samples // count) for count in counts} - {samples}, reverse=True):
            yield _in_micro_batches(situation, size)

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting:
        """The record is that of one micro-batch already."""
        return Setting(strategy, step=partial(replace, accumulates=True))

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterator[Remedy]:
        """Unlike a plan, a report also tells of micro-batches that are not exact."""
        is_coupled = _takes_statistics(situation)
        # BatchNorm cannot take the statistics of a single sample.
        if (size := max(-(-situation.samples // _ADVISED_PASSES), 1 + is_coupled)) >= situation.samples:
            return
        setting = _in_micro_batches(situation, size)
        if present := next((each for each in given if isinstance(each, GradientAccumulation)), None):
            setting = replace(setting, strategy=replace(present, micro_batch_size=size))
            if present.split_fn or present.weight_fn:  # The proof knows nothing of these.
                setting = replace(setting, check=lambda: False)
        inexact = "BatchNorm takes its statistics from each micro-batch, not the whole batch." * is_coupled
        yield Remedy(self, "Splitting the batch", self.effect, setting, replaces=present, inexact=inexact)


def _takes_statistics(situation: Situation) -> bool:
    return any(call.norms for record in situation.records for call in record.timeline.calls)


def _in_micro_batches(situation: Situation, size: int) -> Setting:
    passes = -(-situation.samples // size)
    share = -(-situation.samples // passes) / situation.samples
    return Setting(
        GradientAccumulation(micro_batch_size=size),
        step=partial(_in_passes, passes, situation.moved_bytes * (1 - share)),
        record=partial(CallRecord.scaled, growth=share),
        # Each further one adds into all the gradients.
        seconds=passes * _PASS_SECONDS + 3 * (passes - 1) * situation.weight_bytes / situation.bandwidth,
        check=situation.can_split,
        # The proof runs the loss on tensors without values, which the plain loop would not.
        reluctance=Reluctance.NONE if situation.may_try_loss else Reluctance.LAST_RESORT,
    )


def _in_passes(passes: int, left_on_host: float, step: StepCosts) -> StepCosts:
    held = step.holding("batch", step.held["batch"] - left_on_host)
    return replace(step, passes=passes, accumulates=True, held=held)


@offered
class Casting(Offer):
    """Halves the activations, and with Half also the weights, their gradients and their state."""

    kind, rank, helps_inference = Half, 70, True

    def settings(self, situation: Situation) -> Iterator[Setting]:
        context = situation.context
        if situation.lossy and all(each.dtype == torch.float32 for each in context.model.parameters()):
            halved = partial(_in_16_bits, situation.time_in_16_bits)
            yield Setting(Autocast(), partial(_with_frozen_copies, situation), halved, _with_cast_copies)
            yield Setting(
                Half(fast_low_precision(context.device)), step=partial(_halved, situation), record=halved
            )

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting:
        """The weights are cast already."""
        return Setting(strategy, step=partial(in_chunks, situation))

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterator[Remedy]:
        for setting in self.settings(situation):
            if isinstance(setting.strategy, Half):
                effect = "Keeps weights, state and activations in 16 bits."
                yield Remedy(self, "Half", effect, setting, shrinks_state=True)
            else:
                yield Remedy(self, "Autocast", "Keeps activations in 16 bits.", setting)


def _in_16_bits(time: float, record: CallRecord) -> CallRecord:
    """The loss stays in fp32. So do norms, which leaves a little more than half of the rest."""
    timeline, buffers = record.timeline, record.timeline.buffers
    last = max((call.end for call in timeline.calls), default=0)
    after_the_model = range(timeline.forward_starts[last], timeline.backward_starts[last - 1])
    # A model may compute cross-entropy itself, whose tensors are as large as its log-probabilities.
    logits = [each for each in buffers if any(kind == "LogSoftmax" for _, _, kind in each.savers)]
    of_loss = {(math.prod(each.shape), each.shape[-1:]) for each in logits}
    is_wide = [
        each.dtype == torch.float32
        and each.first not in after_the_model
        and (math.prod(each.shape), each.shape[-1:]) not in of_loss
        for each in buffers
    ]
    work = record.work._replace(growing=record.work.growing * time)
    return replace(record, sizes=record.sizes * np.where(is_wide, 0.6, 1.0), work=work)


def _with_cast_copies(chain: Chain, option: Option) -> Option:
    """A weight's copy lasts from its block's forward until its backward, and so is gone by the update."""
    copies = chain.gradient_bytes(option.start, option.end) / 2
    return option._replace(
        kept=option.kept + copies,
        forward_peak=option.forward_peak + copies,
        backward_peak=option.backward_peak + copies,
        unsaved=option.unsaved + copies,
    )


def _with_frozen_copies(situation: Situation, step: StepCosts) -> StepCosts:
    """A record does not say which block reads a weight that has no gradient."""
    trained = {each.name: each.bytes for record in situation.records for each in record.timeline.gradients}
    copies = max(0, situation.weight_bytes - sum(trained.values())) / 2
    return replace(step, held=step.holding("other", step.held["other"] + copies))


def _halved(situation: Situation, step: StepCosts) -> StepCosts:
    held = {**step.held, **{name: step.held[name] / 2 for name in ("weights", "optimizer")}}
    return replace(in_chunks(situation, step, offloads=True), held=held, gradient_share=0.5)
