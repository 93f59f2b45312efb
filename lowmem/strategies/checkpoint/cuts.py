"""Chooses the cuts of a chain that give the lowest peak.

While backward is in a segment, memory holds the inputs kept by all earlier segments, what this
segment has saved up to the current layer, that layer's gradients, and the weight gradients so far.
The last segment is not recomputed, since backward needs it at once.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from lowmem.model.chain import Layer
from lowmem.model.trace import Activation

_PRECISION = 0.002


class _Cost(NamedTuple):
    end: int
    kept: int  # Stays until backward reaches this segment.
    peak: int


def choose_cuts(layers: list[Layer], segments: int | None = None) -> list[int]:
    """Each segment's first layer. Among plans with the lowest peak, the one that recomputes least."""
    costs = SegmentCosts(layers)
    low = high = max(1, *(next(costs.of_segments_from(start)).peak for start in range(len(layers))))
    while (best := _cuts_within(costs, high, segments)) is None:
        low, high = high, 2 * high
    while high - low > max(1, _PRECISION * high):
        middle = (low + high) // 2
        cuts = _cuts_within(costs, middle, segments)
        if cuts is None:
            low = middle
        else:
            high, best = middle, cuts
    return best


def _cuts_within(costs: "SegmentCosts", limit: int, segments: int | None) -> list[int] | None:
    """Cuts that stay within `limit`, with the longest last segment."""
    length, step = costs.length, 0 if segments is None else 1
    # reached[layer][segments so far] is the least that they keep, and where the last of them started.
    reached: list[dict[int, tuple[int, int]]] = [{} for _ in range(length)]
    reached[0][0] = (0, 0)
    for start, states in enumerate(reached):
        if not states:
            continue
        least = min(kept for kept, _ in states.values())
        for cost in costs.of_segments_from(start):
            if least + cost.peak > limit:
                break
            for count, (kept, _) in states.items():
                is_last = segments is None or count + 1 == segments
                if kept + cost.peak > limit:
                    continue
                if cost.end == length:
                    if is_last:
                        return _walk_back(reached, start, count, step)
                elif segments is None or not is_last:
                    rival = reached[cost.end].get(count + step)
                    if rival is None or kept + cost.kept < rival[0]:
                        reached[cost.end][count + step] = (kept + cost.kept, start)
    return None


def _walk_back(reached: list[dict[int, tuple[int, int]]], start: int, count: int, step: int) -> list[int]:
    cuts = [start]
    while cuts[-1]:
        cuts.append(reached[cuts[-1]][count][1])
        count -= step
    return cuts[::-1]


class SegmentCosts:
    """The cost of each possible segment, worked out only as far as the search asks.

    `working` replaces `working_bytes` for each layer.
    """

    def __init__(self, layers: list[Layer], working: list[int] | None = None) -> None:
        self._layers, self.length = layers, len(layers)
        self._later_gradients = [*accumulate(layer.gradient_bytes for layer in reversed(layers))][::-1]
        self._made_by: dict[Activation, int] = {}
        self._read_by: dict[Activation, list[int]] = {}
        for index, layer in enumerate(layers):
            for activation in layer.inputs:
                self._made_by.setdefault(activation, index - 1)
                self._read_by.setdefault(activation, []).append(index)
            for activation in (*layer.saved, *layer.outputs):
                self._made_by.setdefault(activation, index)
        self._working = working or list(map(working_bytes, layers))
        self._rows = [([], self._grow(start)) for start in range(self.length)]  # type: ignore[var-annotated]

    def of_segments_from(self, start: int) -> Iterator[_Cost]:
        known, more = self._rows[start]
        yield from known
        for cost in more:
            known.append(cost)
            yield cost

    def _grow(self, start: int) -> Iterator[_Cost]:
        seen: set[Activation] = set()
        inputs = saved = highest = never_dropped = 0
        for index in range(start, self.length):
            layer = self._layers[index]
            for activation in (*layer.inputs, *layer.saved):
                if activation not in seen and self._made_by[activation] < start:
                    seen.add(activation)
                    # What many layers read, like a mask, has been kept by an earlier segment.
                    if bisect_left(self._read_by.get(activation, []), start) < 2:
                        inputs += activation.size
            for activation in layer.saved:
                if activation not in seen:
                    seen.add(activation)
                    saved += activation.size
                    never_dropped += 0 if layer.eligible else activation.size
            highest = max(highest, saved + self._working[index] + self._later_gradients[index])
            yield _Cost(index + 1, inputs + never_dropped, inputs + highest)


def working_bytes(layer: Layer) -> int:
    """The gradients that flow in and out of a layer, or of the largest step inside it."""
    flowing = sum(activation.size for activation in (*layer.inputs, *layer.outputs))
    inner = [a.size for a in layer.saved if a not in layer.inputs and a not in layer.outputs]
    # A convolution also copies both into the layout that its kernel wants.
    return max(flowing * (2 if layer.has_workspace else 1), 2 * max(inner, default=0))
