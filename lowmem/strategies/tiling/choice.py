"""Chooses what to tile, what to checkpoint and what to leave plain.

Tiling BatchNorm costs more time than checkpointing it, so the lowest peak is not worth its last few
bytes. The choice is the one with the least extra work among those that come near that peak.
"""

from collections.abc import Iterator
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from lowmem.strategies.layout.cuts import Costs
from lowmem.strategies.tiling.candidates import Candidates

_SLACK = 0.15  # Of the lowest peak of the whole step.
_MOST_SLACK = 0.25  # Of what could be saved.
_PRECISION = 0.005
_MOST_RIVALS = 6

Treatment = Enum("Treatment", ["TILED", "CHECKPOINTED", "PLAIN"])


class Part(NamedTuple):
    start: int
    end: int
    treatment: Treatment
    peak: int  # With all that earlier parts keep.


class _Path(NamedTuple):
    kept: int
    work: float
    parts: tuple[Part, ...]


def choose_parts(candidates: Candidates, fixed_bytes: int) -> list[Part]:
    """`fixed_bytes` is what no choice changes: the weights, the optimizer's state and the batch."""
    search = _Search(candidates)
    low, high = 0, search.plain_peak
    while high - low > max(1, _PRECISION * high):
        middle = (low + high) // 2
        low, high = (low, middle) if search.within(middle, rivals=1) else (middle, high)
    limit = high + int(min(_SLACK * (high + fixed_bytes), _MOST_SLACK * (search.plain_peak - high)))
    return list(search.within(limit, _MOST_RIVALS))


class _Search:
    def __init__(self, candidates: Candidates) -> None:
        layers = candidates.layers
        self._length, self._costs = len(layers), Costs(layers)
        self._tiled = [list(candidates.starting_at(start)) for start in range(len(layers))]
        # Bytes stand in for time.
        sizes = (1 + sum(each.size for each in {*layer.saved, *layer.outputs}) for layer in layers)
        self._work = list(accumulate(sizes, initial=0))
        *_, whole = self._costs.of_segments_from(0)
        self.plain_peak = whole.peak

    def within(self, limit: int, rivals: int) -> tuple[Part, ...]:
        """The parts with the least work that stay within `limit`, if there are any."""
        reached: list[list[_Path]] = [[] for _ in range(self._length + 1)]
        reached[0].append(_Path(0, 0.0, ()))
        for start in range(self._length):
            paths, reached[start] = _best(reached[start], rivals), []
            for end, kept, peak, passes, treatment in (
                self._options(start, limit - paths[0].kept) if paths else ()
            ):
                work = passes * (self._work[end] - self._work[start])
                for path in paths:
                    if path.kept + peak <= limit:
                        part = Part(start, end, treatment, path.kept + peak)
                        reached[end].append(_Path(path.kept + kept, path.work + work, (*path.parts, part)))
        return min(reached[-1], key=lambda path: path.work).parts if reached[-1] else ()

    def _options(self, start: int, room: int) -> Iterator[tuple[int, int, int, float, Treatment]]:
        for stretch in self._tiled[start]:
            yield *stretch, Treatment.TILED
        for cost in self._costs.of_segments_from(start):
            if cost.peak > room:
                return
            # Backward needs the last segment at once, so recomputing it would save nothing.
            yield (
                (*cost, 0.0, Treatment.PLAIN)
                if cost.end == self._length
                else (*cost, 1.0, Treatment.CHECKPOINTED)
            )


def _best(paths: list[_Path], most: int) -> list[_Path]:
    """A spread of those that no other beats in both memory and work, from the one that keeps least."""
    front: list[_Path] = []
    for path in sorted(paths, key=lambda path: (path.kept, path.work)):
        if not front or path.work < front[-1].work:
            front.append(path)
    if len(front) <= most:
        return front
    return [front[index * (len(front) - 1) // max(1, most - 1)] for index in range(most)]
