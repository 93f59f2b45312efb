"""What OffloadWeights offers to a budget, and what Shard does to the costs of a step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from lowmem._torch.tensors import is_streamed
from lowmem.base.units import units_of
from lowmem.core.options import Offer, Reluctance, Setting, Situation, StepCosts, offered
from lowmem.core.record import Buffer, CallRecord
from lowmem.core.strategy import Context, Strategy
from lowmem.distributed.launching import launched_count
from lowmem.model.blocks import BlockName
from lowmem.model.compiling import has_compiled_parts
from lowmem.model.footprint import bytes_on, memory_of
from lowmem.storage.window import PARTS
from lowmem.strategies.optimizer.options import in_chunks
from lowmem.strategies.weights.offload_weights import OffloadWeights, window_size
from lowmem.strategies.weights.selection import (
    SMALLEST_WINDOW,
    Weight,
    candidates,
    first_share,
    largest_block_bytes,
    usual_window,
)
from lowmem.strategies.weights.shard import Shard
from lowmem.strategies.weights.units import division_of

_SHARES, _SMALLEST_WINDOW_SHARE, _SMALLER = 16, 1 / 64, 0.7
_NOTICEABLE_SHARE = 0.02  # Of the weights and the activations.
_LEAST_BYTES = 2**20
_FETCH_SECONDS, _FETCH_LAUNCHES = 6e-5, 2  # Python's time for each read of a streamed tensor.
_ROOM_FOR_WEIGHTS, _OPENING_WINDOW = 0.75, 1 / 8  # Both are shares of the budget.


@offered
class Streaming(Offer):
    """Keeps ever more of the weights off the device, and then uses an ever smaller window."""

    kind, rank, lasts, offloads, helps_inference = OffloadWeights, 45, True, True, True
    name, effect = "Offloading the weights", "Keeps weights and their gradients off the device."

    def opening(self, context: Context, limit: int | None) -> Strategy | None:
        tensors = memory_of(context.model)
        elsewhere = sum(
            each.numel() * each.element_size() for each in tensors if each.device != context.device
        )
        size = elsewhere + bytes_on(context.device, context.model)
        is_too_large = size > _LEAST_BYTES and (
            elsewhere if limit is None else size > _ROOM_FOR_WEIGHTS * limit
        )
        if not (is_too_large or any(map(is_streamed, tensors))) or _rules_out(context, runs_backward=True):
            return None
        if not (weights := candidates(context)):
            return None
        window = (
            usual_window(weights) if limit is None else min(usual_window(weights), _OPENING_WINDOW * limit)
        )
        return OffloadWeights(window=_as_size(window))

    def settings(self, situation: Situation) -> Iterator[Setting]:
        weights = _candidates(situation)
        total = sum(each.bytes for each in weights)
        frozen = sum(each.bytes for each in weights if not each.parameter.requires_grad)
        activations = sum(each.saved_bytes for each in situation.records)
        noticeable = _NOTICEABLE_SHARE * (situation.weight_bytes + activations)
        earlier = next((each for each in situation.lasting if isinstance(each, OffloadWeights)), None)
        if _rules_out(situation.context, situation.runs_backward):
            return
        if earlier is None and total < max(noticeable, _LEAST_BYTES):
            return
        # A few trained weights, such as adapters, would cost more time than they save memory.
        most = 1.0 if total - frozen > noticeable else math.floor(1000 * frozen / total) / 1000 or 1.0
        count = max(1, min(_SHARES, int(total / max(1.0, noticeable))))
        ladder = [OffloadWeights(share=round(most * step / count, 3)) for step in range(1, count)]
        ladder += [OffloadWeights(share=most, window=each) for each in _windows(first_share(weights, most))]
        if earlier is not None:
            ladder = ladder[ladder.index(earlier) :] if earlier in ladder else [earlier, ladder[-1]]
        for strategy in ladder:
            yield self.setting_for(strategy, situation)

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting:
        assert isinstance(strategy, OffloadWeights)
        weights = first_share(_candidates(situation, strategy.blocks), strategy.share)
        window = window_size(strategy, weights)
        large = [each for each in weights if each.bytes > window // PARTS]
        trained = [each for each in weights if each.parameter.requires_grad]
        never_formed = [each for each in large if each.parameter.requires_grad and each.has_gradient_by_rows]
        room = window + max((each.bytes for each in large if not each.comes_by_rows), default=0) * 3 // 4
        costs = {
            "parked": frozenset(each.name for each in trained),
            "never_formed": frozenset(each.name for each in never_formed),
            "window_bytes": room,
            "update_window": window * bool(trained),
        }
        moved, (travel, python) = sum(each.bytes for each in weights), _seconds(situation, weights, window)

        def change(step: StepCosts) -> StepCosts:
            held = step.holding("weights", step.held["weights"] - moved + room)
            step = replace(step, held=held, streaming_seconds=travel, **costs)  # type: ignore[arg-type]
            return in_chunks(situation, step) if trained else step

        sizes = frozenset(each.parameter.numel() for each in never_formed)
        casts = _casts_in(situation.records)
        cast = casts & {tuple(sorted(each.parameter.shape)) for each in weights if not each.is_quantized}
        share = round(moved / sum(each.bytes for each in _candidates(situation)), 1) if cast else 0.0
        return Setting(
            strategy,
            step=change,
            record=_without_copies(sizes, cast, share) if sizes or cast else None,
            seconds=python,
            reluctance=Reluctance.DOUBTFUL,
            comes_last=any(not each.is_table for each in trained),
        )


@offered
class Dividing(Offer):
    """Accounts for a Shard that the user gave. No plan adds one, since it is never undone."""

    kind, rank = Shard, 80

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting | None:
        if (units := units_of(situation.context.model)) is None:
            return None
        plain = division_of(situation.context.model, units, launched_count())
        cast = min(1.0, situation.weight_bytes / max(1, plain.divided + plain.whole))

        def change(step: StepCosts) -> StepCosts:
            division, share = plain.cast(cast * step.gradient_share), plain.trained_share
            weights = division.weights(step.held["weights"], step.window_bytes) + division.gathered
            return replace(
                step,
                held={**step.held, "weights": weights, "optimizer": share * step.held["optimizer"]},
                gradient_share=share * step.gradient_share,
                update_bytes=step.update_bytes * (1 if step.is_update_chunked else share),
            )

        return Setting(strategy, step=change)


def _candidates(situation: Situation, blocks: tuple[BlockName, ...] = ()) -> list[Weight]:
    key: Any = candidates, blocks
    return situation.once(key, partial(candidates, situation.context, blocks))


def _rules_out(context: Context, runs_backward: bool) -> bool:
    """Streamed weights would stop a compiled model, and a host's DDP would miss their gradients.

    Shards must leave the device as they are made, which may be before there is a plan.
    """
    if units_of(context.model) is not None:
        return True
    is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_wrapped = any(
        isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in context.model.modules()
    )
    return has_compiled_parts(context.model) or is_wrapped or (is_shared and not runs_backward)


def _windows(weights: Sequence[Weight]) -> Iterator[str | None]:
    yield None
    whole = max((each.bytes for each in weights if not each.comes_by_rows), default=0)
    size = usual_window(weights)
    smallest = max(_SMALLEST_WINDOW_SHARE * size, _LEAST_BYTES, whole)
    while (size := int(_SMALLER * size)) >= smallest:
        yield _as_size(size)


def _as_size(size: float) -> str:
    return f"{int(size) >> 20}MiB" if size >= 2**23 else f"{max(int(size), SMALLEST_WINDOW) >> 10}KiB"


def _seconds(situation: Situation, weights: Sequence[Weight], window: int) -> tuple[float, float]:
    """The time of the copies in one pass, and the host's time for asking for them."""
    # Without room for a block, its recomputation and its backward each fetch it.
    reads = 2 if largest_block_bytes(weights) <= window * (PARTS - 1) / PARTS else 3
    size = fetches = 0.0
    for weight in weights:
        # A trained one's gradient leaves, and returns for an update that fetches and stores the weight.
        trips = reads * (not weight.is_table) + 2 * weight.parameter.requires_grad
        size += trips * weight.bytes
        fetches += trips * (math.ceil(weight.bytes * PARTS / window) if weight.comes_by_rows else 1)
    return size / situation.link, fetches * (_FETCH_SECONDS + _FETCH_LAUNCHES * situation.launch_seconds)


def _is_cast(buffer: Buffer) -> bool:
    """Whether it may be autocast's copy of a weight."""
    return not buffer.grows and bool(buffer.savers) and buffer.dtype.itemsize == 2


def _casts_in(records: Sequence[CallRecord]) -> frozenset[tuple[int, ...]]:
    unchanging = (
        each.timeline.buffers[index] for each in records for index in np.flatnonzero(~each.timeline.grows)
    )
    return frozenset(tuple(sorted(each.shape)) for each in unchanging if _is_cast(each))


@lru_cache(maxsize=256)
def _without_copies(
    sizes: frozenset[int], cast: frozenset[tuple[int, ...]], share: float
) -> Callable[[CallRecord], CallRecord]:
    """Gradients of these sizes are streamed too, and so is this share of the casts of these shapes.

    The same arguments give the same function, so that the solver shares its work between settings.
    """

    def left_of(buffer: Buffer, turn: int) -> float:
        if not buffer.grows and buffer.first > turn and math.prod(buffer.shape) in sizes:
            return 0.0
        return 1 - share if _is_cast(buffer) and tuple(sorted(buffer.shape)) in cast else 1.0

    def change(record: CallRecord) -> CallRecord:
        turn = record.timeline.forward_starts[-1]
        return replace(record, sizes=record.sizes * [left_of(each, turn) for each in record.timeline.buffers])

    return change
