"""Chooses what to tile, what to checkpoint and what to leave plain.

Tiling BatchNorm costs more time than checkpointing it, so the lowest peak is not worth its last few
bytes. The choice is the one with the least extra work among those that come near that peak.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from lowmem.strategies.checkpoint.cuts import SegmentCosts
from lowmem.strategies.tiles.candidates import Candidates, Stretch, Treatment
from lowmem.strategies.tiles.flow import bytes_of, deep_working_bytes

_SLACK = 0.15  # Of the lowest peak of the whole step.
_MOST_SLACK = 0.25  # Of what tiles could save beyond checkpoints.
_ENOUGH = 0.75  # Of checkpointing's peak. Tiles that cannot get below it are put inside checkpoints too.
_PRECISION = 0.005
_MOST_RIVALS = 6


class Part(NamedTuple):
    start: int
    end: int
    treatment: Treatment
    peak: int  # With all that earlier parts keep.


class _Path(NamedTuple):
    kept: int
    work: float
    parts: tuple[Part, ...]


def choose_parts(candidates: Candidates, fixed_bytes: int, effort: float) -> list[Part]:
    """`fixed_bytes` is what no choice changes: the weights, the optimizer's state and the batch."""
    search = _Search(candidates)
    checkpointed = search.lowest_peak(search.plain_peak)
    search.allow(candidates.tiled_from)
    lowest = search.lowest_peak(checkpointed)
    if lowest > _ENOUGH * checkpointed:
        search.allow(candidates.nested_from)
        lowest = search.lowest_peak(lowest)
    slack = min(_SLACK * (lowest + fixed_bytes), _MOST_SLACK * (checkpointed - lowest))
    slack = max(slack, (1 - effort) * (checkpointed - lowest))
    return list(search.within(lowest + int(slack), _MOST_RIVALS))


class _Search:
    def __init__(self, candidates: Candidates) -> None:
        layers = candidates.layers
        working = [
            deep_working_bytes(each) + size for each, size in zip(layers, candidates.waiting, strict=True)
        ]
        self._saved = [bytes_of(set(layer.saved)) for layer in layers]
        self._length, self._costs = len(layers), SegmentCosts(layers, working)
        self._allowed: list[list[Stretch]] = [[] for _ in layers]
        # Bytes stand in for time.
        sizes = (1 + sum(each.size for each in {*layer.saved, *layer.outputs}) for layer in layers)
        self._work = list(accumulate(sizes, initial=0))
        *_, whole = self._costs.of_segments_from(0)
        self.plain_peak = whole.peak

    def allow(self, stretches_from: Callable[[int], Iterable[Stretch]]) -> None:
        for start, allowed in enumerate(self._allowed):
            allowed += stretches_from(start)

    def lowest_peak(self, feasible: int) -> int:
        low, high = 0, feasible
        while high - low > max(1, _PRECISION * high):
            middle = (low + high) // 2
            low, high = (low, middle) if self.within(middle, rivals=1) else (middle, high)
        return high

    def within(self, limit: int, rivals: int) -> tuple[Part, ...]:
        """The parts with the least work that stay within `limit`, if there are any."""
        reached: list[list[_Path]] = [[] for _ in range(self._length + 1)]
        reached[0].append(_Path(0, 0.0, ()))
        for start in range(self._length):
            paths, reached[start] = _best(reached[start], rivals), []
            for stretch in self._stretches(start, limit - paths[0].kept) if paths else ():
                work = stretch.passes * (self._work[stretch.end] - self._work[start])
                for path in paths:
                    if path.kept + stretch.peak <= limit:
                        part = Part(start, stretch.end, stretch.treatment, path.kept + stretch.peak)
                        longer = _Path(path.kept + stretch.kept, path.work + work, (*path.parts, part))
                        reached[stretch.end].append(longer)
        return min(reached[-1], key=lambda path: path.work).parts if reached[-1] else ()

    def _stretches(self, start: int, room: int) -> Iterator[Stretch]:
        yield from self._allowed[start]
        for cost in self._costs.of_segments_from(start):
            if cost.peak > room:
                return
            if cost.end == start + 1 < self._length:
                yield Stretch(Treatment.PLAIN, cost.end, self._saved[start], cost.peak, passes=0.0)
            if cost.end < self._length:
                yield Stretch(Treatment.CHECKPOINTED, cost.end, cost.kept, cost.peak, passes=1.0)
            else:  # Backward needs the last segment at once, so recomputing it would save nothing.
                yield Stretch(Treatment.PLAIN, cost.end, cost.kept, cost.peak, passes=0.0)


def _best(paths: list[_Path], most: int) -> list[_Path]:
    """A spread of those that no other beats in both memory and work, from the one that keeps least."""
    front: list[_Path] = []
    for path in sorted(paths, key=lambda path: (path.kept, path.work)):
        if not front or path.work < front[-1].work:
            front.append(path)
    if len(front) <= most:
        return front
    return [front[index * (len(front) - 1) // max(1, most - 1)] for index in range(most)]
