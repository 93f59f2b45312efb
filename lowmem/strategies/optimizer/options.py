"""What StepInBackward, OffloadOptimizer and QuantizeOptimizer offer to a budget."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch.optim import Optimizer

from lowmem.base.devices import free_host_bytes, kind_of
from lowmem.base.gradients import parameters_of
from lowmem.base.optimizers import members_of
from lowmem.chunked_update.footprint import (
    chunked_scratch_bytes,
    row_chunk_count,
    state_bytes,
    update_traffic,
)
from lowmem.chunked_update.known_optimizers import Granularity, beneath_accelerate, granularity, needs_closure
from lowmem.chunked_update.optimizer_step import chunk_limit
from lowmem.chunked_update.row_linear import large_layers
from lowmem.chunked_update.update import stepped_whole
from lowmem.core.options import Offer, Setting, Situation, StepCosts, offered
from lowmem.core.strategy import Strategy
from lowmem.errors import DiskError
from lowmem.storage.files import scratch_folder
from lowmem.strategies.optimizer.state import OffloadOptimizer, QuantizeOptimizer
from lowmem.strategies.optimizer.step_in_backward import StepInBackward

_CHUNK_SECONDS, _CHUNK_LAUNCHES = 1e-4, 10  # Python's time for each row chunk, and its operators.
_NOTICEABLE_SHARE = 0.02  # Of the weights and the activations.
_MOST_SHARES = 32
_QUANTIZED_SHARE = 0.26
_PINNED_SHARE = 0.6  # Of the free host memory. Slabs come in powers of two, and weights may follow.


def in_chunks(situation: Situation, step: StepCosts, *, offloads: bool = False) -> StepCosts:
    """The costs with the update made in row chunks, which several strategies share."""
    optimizer, device = situation.context.optimizer, situation.context.device
    if optimizer is None:
        return step
    each = _CHUNK_SECONDS + _CHUNK_LAUNCHES * situation.launch_seconds
    scratch, chunks = situation.once(
        (in_chunks, offloads, window := step.update_window),
        lambda: (
            chunked_scratch_bytes(optimizer, device, offloads=offloads, window=window),
            row_chunk_count(optimizer, device, window, offloads=offloads),
        ),
    )
    step = replace(step, update_traffic=update_traffic(optimizer, device, is_chunked=True))
    return replace(step, update_bytes=scratch, is_update_chunked=True, update_seconds=chunks * each)


def _noticeable_bytes(situation: Situation) -> float:
    return _NOTICEABLE_SHARE * (situation.weight_bytes + sum(each.saved_bytes for each in situation.records))


def _state_bytes(situation: Situation, optimizer: Optimizer, share: float) -> int:
    return situation.once((state_bytes, share), partial(state_bytes, optimizer, share))


def _folder_for(situation: Situation, size: float) -> str | None:
    """A folder for state that the host could not pin beside the weights, and otherwise None."""
    given = [each.directory for each in situation.lasting if isinstance(each, OffloadOptimizer)]
    if situation.context.device.type != "cuda" or any(given):
        return next(map(str, filter(None, given)), None)
    if size <= _PINNED_SHARE * situation.once(free_host_bytes, free_host_bytes):
        return None
    with suppress(DiskError):  # The strategy then names the lack of host memory.
        return str(scratch_folder(None))
    return None


@offered
class SteppingInBackward(Offer):
    """Frees each gradient as soon as it is complete."""

    kind, rank = StepInBackward, 50
    name, effect = "Stepping in backward", "Frees each gradient once it is used."

    def settings(self, situation: Situation) -> Iterator[Setting]:
        optimizer = situation.context.optimizer
        if (
            not situation.runs_backward
            or optimizer is None
            or stepped_whole(optimizer)
            or situation.is_one_graph
        ):
            return
        gradients = sum(each.bytes for record in situation.records for each in record.timeline.gradients)
        if gradients > _noticeable_bytes(situation) / 4:
            yield self.setting_for(StepInBackward(), situation)

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting:
        context = situation.context
        assert context.optimizer is not None
        layers = large_layers(context.model, chunk_limit(context.optimizer, context.device, 0))
        # Any other optimizer is given each gradient whole.
        members = map(beneath_accelerate, members_of(context.optimizer))
        by_rows = [each for each in members if granularity(each) is Granularity.ROWS]
        weights = {layer.weight for layer in layers} & {
            each for one in by_rows for each in parameters_of(one)
        }
        names = frozenset(name for name, each in context.model.named_parameters() if each in weights)
        operators = sum(int(record.work.operators.sum()) for record in situation.records)

        def change(step: StepCosts) -> StepCosts:
            step = in_chunks(situation, step)
            if step.is_update_guessed:  # A part of the update takes no more than the whole was seen to.
                seen = situation.seen_update_bytes.get(False, step.update_bytes)
                step = replace(step, update_bytes=min(step.update_bytes, seen))
            # It walks the graph before each backward.
            step = replace(step, host_seconds=4 * operators * situation.launch_seconds)
            return replace(step, frees_gradients=True, never_whole=names, backwards=1 + situation.clips)

        return Setting(strategy, step=change)


@offered
class Quantizing(Offer):
    """Keeps the optimizer's state in 8 bits."""

    kind, rank, lasts = QuantizeOptimizer, 60, True
    name, effect = "Quantizing", "Keeps the optimizer's state in 8 bits."

    def settings(self, situation: Situation) -> Iterator[Setting]:
        if (
            situation.lossy
            and (setting := self.setting_for(QuantizeOptimizer(), situation))
            and setting.seconds
        ):
            yield setting

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting | None:
        if (optimizer := situation.context.optimizer) is None:
            return None

        def change(step: StepCosts) -> StepCosts:
            held = step.holding("optimizer", _QUANTIZED_SHARE * step.held["optimizer"])
            return replace(in_chunks(situation, step, offloads=True), held=held)

        seconds = 12 * _state_bytes(situation, optimizer, 0.0) / situation.bandwidth
        return Setting(strategy, step=change, seconds=seconds)


@offered
class OffloadingState(Offer):
    """Keeps as much of the optimizer's state off the device as is needed."""

    kind, rank, lasts, offloads = OffloadOptimizer, 61, True, True
    name, effect = "Offloading", "Keeps the optimizer's state off the device."

    def settings(self, situation: Situation) -> Iterator[Setting]:
        if (optimizer := situation.context.optimizer) is None or any(
            map(needs_closure, members_of(optimizer))
        ):
            return
        least = max(
            (each.share for each in situation.lasting if isinstance(each, OffloadOptimizer)), default=0
        )
        whole = _state_bytes(situation, optimizer, 0.0)
        # Even the smallest share spares the optimizer's temporaries, as it steps in row chunks.
        count = min(_MOST_SHARES, int(4 * whole / max(1, _noticeable_bytes(situation))))
        shares = {round(step / count, 2) for step in range(1, count + 1)} | {least}
        for share in sorted(each for each in shares if each and each >= least):
            if setting := self.setting_for(
                OffloadOptimizer(_folder_for(situation, share * whole), share=share), situation
            ):
                yield setting

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting | None:
        if (optimizer := situation.context.optimizer) is None or not isinstance(strategy, OffloadOptimizer):
            return None
        whole, left = (_state_bytes(situation, optimizer, share) for share in (0.0, strategy.share))

        def change(step: StepCosts) -> StepCosts:
            held = step.holding("optimizer", step.held["optimizer"] * left / max(1, whole))
            return replace(in_chunks(situation, step, offloads=True), held=held)

        # It travels both ways at once from a GPU, and a file's pages are mostly in the system's cache.
        rate = situation.link * (1 if kind_of(situation.context.device) == "cuda" else 2)
        return Setting(strategy, step=change, seconds=(whole - left) / rate)
