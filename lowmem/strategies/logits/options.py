"""What ChunkedLoss offers to a budget, if the record shows large logits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import nn

from lowmem.base.devices import kind_of
from lowmem.base.tensors import size_in_bytes
from lowmem.core.options import Offer, Reluctance, Setting, Situation, offered
from lowmem.core.record import CallRecord, Timeline
from lowmem.core.strategy import Context, Strategy
from lowmem.model.compiling import has_compiled_parts
from lowmem.strategies.logits.arithmetic import rows_per_chunk
from lowmem.strategies.logits.chunked_loss import ChunkedLoss
from lowmem.strategies.logits.heads import classes_of, find_heads, find_table, find_teachers

_NOTICEABLE_SHARE = 0.02  # Of all that is saved for backward.
_CHUNK_SECONDS = 3e-4
_FEW_CHUNKS = (2, 4)
_LARGE_VOCABULARY = 1024
# The logits, their log-probabilities, and the gradients of both.
_IN_CROSS_ENTROPY, _AT_ONCE_IN_PLAIN_BACKWARD = 4, 3


class _Logits(NamedTuple):
    """The logits of a record, and the buffers that are made from them and are as large."""

    rows: int
    classes: int
    family: np.ndarray
    summed: list[int]  # The sum of a tied weight's two gradients, which chunks let autograd form in place.
    is_bare: bool  # Whether cross-entropy reads them as they are, which needs one buffer.
    gradient_bytes: int  # Those of the output layer, which chunks add up while the loss runs.
    has_teacher: bool  # Whether the model runs a second such layer without gradients.


@offered
class Chunking(Offer):
    """Shrinks the logits, and all that the loss makes of them, to one chunk."""

    kind, rank, needs_trial, precedes_model = ChunkedLoss, 30, True, True
    name, effect = "Chunking the loss", "Never holds the whole logits."

    def opening(self, context: Context, limit: int | None) -> Strategy | None:
        """`forward_fn` may call a teacher first, whose logits would otherwise be whole before any plan."""
        is_due = context.forward_fn is not None and classes_of(context.model) >= _LARGE_VOCABULARY
        return (
            ChunkedLoss()
            if is_due and not has_compiled_parts(context.model) and find_teachers(context)
            else None
        )

    def for_trial(self, strategy: Strategy) -> Strategy:
        return ChunkedLoss()

    def settings(self, situation: Situation) -> Iterator[Setting]:
        model = situation.context.model
        table = find_table(model, heads := find_heads(model))
        heads = [each for each in heads if each.weight.is_floating_point()]  # Packed ones have own kernels.
        found = {each.timeline: _find_logits(each, heads, table) for each in situation.records}
        weights = {each.weight for each in heads}
        names = frozenset(name for name, each in model.named_parameters() if each in weights)
        large = [
            (round(logits.rows * record.growth), logits.classes)
            for record in situation.records
            if (logits := found[record.timeline]) is not None
            and record.sizes[logits.family].max() > _NOTICEABLE_SHARE * record.saved_bytes
        ]
        # A loss that lowmem has not seen may read the logits whole.
        is_unread = situation.drops_output and all(each.timeline.sees_loss for each in situation.records)
        # One with a teacher takes so many copies of them that even its first step may need chunks.
        distils = any(each and each.has_teacher for each in found.values())
        is_sure = is_unread or not situation.has_users_loss or distils
        for size in [*_larger_sizes(situation, large), None]:
            if chunks := sum(math.ceil(rows / rows_per_chunk(size, rows, each)) - 1 for rows, each in large):
                is_doubtful = situation.compiled or not (is_sure or find_teachers(situation.context))
                yield Setting(
                    ChunkedLoss(size),
                    record=partial(_chunked, found, names, size),
                    seconds=chunks * _CHUNK_SECONDS,
                    reluctance=Reluctance.DOUBTFUL if is_doubtful else Reluctance.NONE,
                )


def _larger_sizes(situation: Situation, logits: list[tuple[int, int]]) -> list[int]:
    """A GPU is faster with few chunks. Powers of two stay the same for batches of similar sizes."""
    if kind_of(situation.context.device) != "cuda" or not len(logits) == len(situation.records) == 1:
        return []
    if not situation.records[0].timeline.sees_loss:  # What such a loss takes is only estimated.
        return []
    rows, classes = logits[0]
    sizes = (2 ** math.ceil(math.log2(rows / count)) for count in _FEW_CHUNKS)
    return [size for size in sizes if rows_per_chunk(None, rows, classes) < size < rows]


def _find_logits(record: CallRecord, heads: list[nn.Linear], table: tuple[int, ...] | None) -> _Logits | None:
    timeline = record.timeline
    widths = {id(head): head.out_features for head in heads}
    called = [(widths[id(call.module)], call.start) for call in timeline.calls if id(call.module) in widths]
    if table is None and not called:
        return None
    classes, start = (table[0], 0) if table is not None else max(called, key=lambda pair: pair[0])
    is_like = [each.grows and each.block >= start and classes in each.shape for each in timeline.buffers]
    if (
        first := next((each for each, like in zip(timeline.buffers, is_like, strict=True) if like), None)
    ) is None:
        return None
    size = math.prod(first.shape)
    is_large = [2 * math.prod(each.shape) >= size for each in timeline.buffers]
    family = np.logical_and(is_like, is_large)
    turn = timeline.forward_starts[-1]
    parts = [
        index
        for index, each in enumerate(timeline.buffers)
        if each.first > turn
        and each.bytes
        and not each.grows
        and each.shape[:1] == (classes,)
        and each.shape[1:]
    ]
    is_bare = first.dtype.itemsize >= 4 and family.sum() <= _IN_CROSS_ENTROPY
    calls = [call for call in timeline.calls if widths.get(id(call.module)) == classes]
    learning = [each.weight for each in heads if each.out_features == classes and each.weight.requires_grad]
    gradient_bytes = max(map(size_in_bytes, learning), default=0)
    has_teacher = len({call.is_opaque for call in calls}) > 1
    return _Logits(size // classes, classes, family, parts[1:2], is_bare, gradient_bytes, has_teacher)


def _chunked(
    found: dict[Timeline, _Logits | None], names: frozenset[str], size: int | None, record: CallRecord
) -> CallRecord:
    if (logits := found.get(record.timeline)) is None:
        return record
    rows = max(1, round(logits.rows * record.growth))
    if (share := rows_per_chunk(size, rows, logits.classes) / rows) >= 1:
        return record
    if record.timeline.sees_loss and logits.is_bare:
        share /= _AT_ONCE_IN_PLAIN_BACKWARD
    shares = np.where(record.timeline.is_output, 0.0, share)  # The model returns a stand-in.
    sizes = np.where(logits.family, shares * record.sizes, record.sizes)
    sizes[logits.summed] = 0
    if record.timeline.sees_loss:
        sizes = _beside_the_gradient(record.timeline, sizes, logits.family)
        return replace(record, sizes=sizes, whole_gradients=names)
    working = record.timeline.unseen_loss[0]
    sizes[working] = share * (1 - record.loss_doubt) * sizes[working] + logits.gradient_bytes
    return replace(record, sizes=sizes, loss_share=share * record.loss_share, loss_doubt=0.0)


def _beside_the_gradient(timeline: Timeline, sizes: np.ndarray, family: np.ndarray) -> np.ndarray:
    """Chunks hold the output layer's gradient while they run, so their memory must be counted beside it.

    It all goes to the logits' gradient, which a plain backward holds as it forms that of the layer.
    """
    index, first, last = timeline.lives[0][family[timeline.lives[0][:, 0]]].T
    if first.max() <= timeline.forward_starts[-1]:
        return sizes
    at_once = max(sizes[index[(first <= tick) & (tick <= last)]].sum() for tick in first)
    sizes = np.where(family, 0.0, sizes)
    sizes[index[first.argmax()]] = at_once
    return sizes
