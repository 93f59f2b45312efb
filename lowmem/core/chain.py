"""A record's blocks in a row, with the bytes and seconds of any run of them."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from lowmem.base.units import holds_units, lie_apart
from lowmem.core.options import NamedSpan, Option, Situation, StepCosts
from lowmem.core.record import CallRecord, RecordedCall

# Beyond 8, a run's length grows by about a third, which keeps the options of a deep model few.
_RUN_LENGTHS = frozenset([*range(1, 9), *(factor * 2**power for power in range(2, 6) for factor in (3, 4))])


class Chain:
    """A record's blocks with their bytes, from which offers calculate their options.

    Attributes:
        kept: What each block keeps for backward.
        carried: What the forward's code holds as each block begins.
        flowing: The gradients and other temporaries that are there as each block's backward begins.
    """

    def __init__(self, record: CallRecord, situation: Situation, step: StepCosts) -> None:
        self.record, self.situation, timeline = record, situation, record.timeline
        self._held_output, self._unseen = (
            record.output_bytes * each for each in (step.holds_output, step.unseen_outputs)
        )
        lean, plain = map(self._curve, timeline.lives)
        self._lean, self._plain = self._peaks(lean), self._peaks(plain)
        self.carried = lean[timeline.forward_starts[:-1]].tolist()
        self.flowing = lean[timeline.backward_starts].tolist()
        saved = timeline.owners >= 0
        owners, sizes, largest = timeline.owners[saved], record.sizes[saved], np.zeros(timeline.blocks)
        np.maximum.at(largest, owners, np.where(np.flatnonzero(saved) == timeline.unseen_loss[1], 0, sizes))
        self.kept, self._largest = np.bincount(owners, sizes, timeline.blocks).tolist(), largest.tolist()
        self._kept_before = [*accumulate(self.kept, initial=0.0)]
        work = record.work
        self._operators = [*accumulate(work.operators.tolist(), initial=0)]
        self._busy = [*accumulate((work.growing + work.fixed).tolist(), initial=0.0)]
        begun = np.zeros(timeline.blocks)
        for gradient in timeline.gradients:
            begun[gradient.begun] += gradient.bytes
        self._gradients = [*accumulate(begun.tolist(), initial=0.0)]
        self.spans = list(_spans(timeline.calls))

    def plain(self, start: int, end: int, span: NamedSpan | None = None) -> Option:
        """The option that changes nothing."""
        before, base = self._kept_before, self._kept_before[start]
        forward, backward = (
            max(before[index] + peaks[index] for index in range(start, end)) - base for peaks in self._plain
        )
        return Option(start, end, before[end] - base, forward, backward, span=span)

    def lean_peaks(self, start: int, end: int) -> tuple[float, float]:
        """The peaks of forward and backward if each saved tensor is there only while a node reads it."""
        return max(self._lean[0][start:end]), max(self._lean[1][start:end])

    def arriving(self, start: int, end: int) -> float:
        """What is there as the blocks' backward begins, without any tensor that their forward made."""
        timeline = self.record.timeline
        index, first, last = timeline.lives[0].T
        tick, made = timeline.backward_starts[end - 1], timeline.made_in[index]
        is_own = (
            (first <= tick) & (tick <= last) & (start <= made) & (made < end) & (timeline.owners[index] >= 0)
        )
        return self.flowing[end - 1] - float(self.record.sizes[index[is_own]].sum())

    def largest_saved(self, start: int, end: int) -> float:
        return max(self._largest[start:end])

    def inputs(self, start: int, end: int) -> list[int]:
        """The buffers that the blocks take from earlier ones. The batch is none."""
        return self.record.timeline.edges(start, end)[0]

    def outputs(self, start: int, end: int) -> list[int]:
        return self.record.timeline.edges(start, end)[1]

    def bytes_of(self, buffers: Iterable[int]) -> float:
        return float(sum(map(self.record.sizes.__getitem__, buffers)))

    def unsaved_bytes(self, buffers: Iterable[int]) -> float:
        return self.bytes_of(index for index in buffers if not self.record.timeline.buffers[index].savers)

    def gradient_bytes(self, start: int, end: int) -> float:
        """Those of the parameters whose gradient these blocks begin."""
        return self._gradients[end] - self._gradients[start]

    def saves(self, start: int, end: int) -> int:
        """How many times the blocks save an activation."""
        return int(self.record.timeline.saves[start:end].sum())

    def operators(self, start: int, end: int) -> int:
        return self._operators[end] - self._operators[start]

    def busy_seconds(self, start: int, end: int) -> float:
        """The device's time for the blocks' forward."""
        return self._busy[end] - self._busy[start]

    def seconds(self, start: int, end: int) -> float:
        """The time of the blocks' forward, with their launches."""
        return self.situation.together(
            self.operators(start, end) * self.situation.launch_seconds, self.busy_seconds(start, end)
        )

    def added_seconds(self, start: int, end: int, host: float, busy: float) -> float:
        """What this much more work for the host and the device adds to the blocks' forward and backward."""
        launches, own = (
            3 * self.operators(start, end) * self.situation.launch_seconds,
            3 * self.busy_seconds(start, end),
        )
        return self.situation.together(launches + host, own + busy) - self.situation.together(launches, own)

    def _curve(self, lives: np.ndarray) -> np.ndarray:
        curve = self.record.curve(lives)
        curve[self.record.timeline.forward_starts[-1] :] += self._held_output
        return curve + self._unseen

    def _peaks(self, curve: np.ndarray) -> tuple[list[float], list[float]]:
        timeline = self.record.timeline
        peaks = np.maximum.reduceat(curve, [*timeline.forward_starts[:-1], *timeline.backward_starts[::-1]])
        return peaks[: timeline.blocks].tolist(), peaks[timeline.blocks :][::-1].tolist()


def _spans(calls: list[RecordedCall]) -> Iterator[NamedSpan]:
    for first in calls:
        if first.end == first.start or holds_units(first.module):
            continue
        yield NamedSpan(first.name, (first,), first.start, first.end)
        run = [first]
        while not first.is_shared and (last := run[-1].following) and len(run) < max(_RUN_LENGTHS):
            if holds_units(last.module) or lie_apart(run[-1].module, last.module):
                break
            run.append(last)
            if len(run) in _RUN_LENGTHS or last.following is None:
                yield NamedSpan(
                    f"{first.name}..{last.name.rpartition('.')[2]}", tuple(run), first.start, last.end
                )
