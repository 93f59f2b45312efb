"""Cuts a chain of layers into spans, each with its own treatment, for a low peak at little extra work.

While backward is in a segment, memory holds the inputs kept by all earlier segments, what this
segment has saved up to the current layer, that layer's gradients, and the parameters' gradients so far.
The last segment is not recomputed, since backward needs it at once.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from lowmem._torch.modules import Convolution
from lowmem.model.chain import Layer
from lowmem.model.trace import Activation

_PRECISION = 0.002


class Treatment(Enum):
    """What is done with the tensors that a span of layers saves for backward."""

    PLAIN = auto()
    CHECKPOINTED = auto()
    TILED = auto()
    NESTED = auto()  # Each layer is tiled, and one checkpoint around them drops the inputs between them.


class Span(NamedTuple):
    """One way to run `layers[start:end]`, and its cost."""

    treatment: Treatment
    start: int
    end: int
    kept: int  # The bytes that stay until backward reaches it.
    peak: int  # The most bytes while backward is in it. The search adds what earlier spans keep.
    passes: float  # The extra work, in forward passes.
    takes_glue: bool = False  # Whether the functions after its last layer are tiled with it.


class _Path(NamedTuple):
    """A series of spans from the first layer on, with their totals."""

    kept: int
    work: float
    spans: tuple[Span, ...]


def choose_cuts(layers: list[Layer], segments: int | None = None) -> list[Span]:
    """Among the checkpoints with the lowest peak, those that recompute the fewest layers."""
    if segments is not None:  # The count would be out of reach, and the fences cut the segments in any case.
        layers = [replace(layer, follows_fence=False) for layer in layers]
    costs = SegmentCosts(layers)
    search = CutSearch(costs, [1] * len(layers), segments)
    low = high = max(1, *(next(costs.of_segments_from(start)).peak for start in range(len(layers))))
    while not search.within(high):
        low, high = high, 2 * high
    return search.within(search.lowest_peak(low, high, _PRECISION))


class CutSearch:
    """Finds the spans with the least work within a peak, among checkpoints and any others that are allowed.

    Args:
        work: The cost of each layer's forward, in any unit.
        count: How many spans there must be, if that is given.
    """

    def __init__(self, costs: "SegmentCosts", work: Sequence[int], count: int | None = None) -> None:
        self._costs, self._count = costs, count
        self._work = list(accumulate(work, initial=0))
        self._others: list[list[Span]] = [[] for _ in work]

    def allow(self, *sources: Callable[[int], Iterable[Span]]) -> None:
        """Set the other options. Each source gives the spans that begin at a layer."""
        self._others = [
            [span for each in sources for span in each(start)] for start in range(len(self._others))
        ]

    def lowest_peak(self, low: int, high: int, precision: float) -> int:
        """Bisect between a peak that is too low and one that can be reached."""
        while high - low > max(1, precision * high):
            middle = (low + high) // 2
            low, high = (low, middle) if self.within(middle) else (middle, high)
        return high

    def within(self, limit: int, width: int = 1) -> list[Span]:
        """The spans, or none if `limit` is too low. The search goes on from `width` paths at each layer."""
        # reached[n][layer] has the paths of n spans that end before that layer. Without a count, n stays 0.
        reached: list[dict[int, list[_Path]]] = [defaultdict(list) for _ in range((self._count or 0) + 1)]
        reached[0][0].append(_Path(0, 0.0, ()))
        for before, after in pairwise(reached) if self._count else [(reached[0], reached[0])]:
            for start in range(len(self._others)):
                if paths := _best(before.pop(start, []), width):
                    self._extend(paths, start, limit, after)
        whole = reached[-1][len(self._others)]
        return list(min(whole, key=lambda path: path.work).spans) if whole else []

    def _extend(self, paths: list[_Path], start: int, limit: int, reached: dict[int, list[_Path]]) -> None:
        room = limit - paths[0].kept
        checkpoints = takewhile(lambda span: span.peak <= room, self._costs.of_segments_from(start))
        for span in (*self._others[start], *checkpoints):
            extra, rivals = span.passes * (self._work[span.end] - self._work[start]), reached[span.end]
            for path in paths:
                kept, work, peak = path.kept + span.kept, path.work + extra, path.kept + span.peak
                if peak <= limit and not (rivals and rivals[-1].kept <= kept and rivals[-1].work <= work):
                    rivals.append(_Path(kept, work, (*path.spans, span._replace(peak=peak))))


def _best(paths: list[_Path], most: int) -> list[_Path]:
    """An even spread of the paths that no other beats in both memory and work, least memory first."""
    front: list[_Path] = []
    for path in sorted(paths, key=lambda path: (path.kept, path.work)):
        if not front or path.work < front[-1].work:
            front.append(path)
    if len(front) <= most:
        return front
    return [front[index * (len(front) - 1) // max(1, most - 1)] for index in range(most)]


class SegmentCosts:
    """The cost of each possible segment, worked out only as far as the search asks.

    `working` replaces `working_bytes` for each layer.
    """

    def __init__(self, layers: list[Layer], working: list[int] | None = None) -> None:
        self._layers = layers
        self.later_gradients = [*accumulate(layer.gradient_bytes for layer in reversed(layers))][::-1]
        self._made_by: dict[Activation, int] = {}
        self._read_by: dict[Activation, list[int]] = {}
        for index, layer in enumerate(layers):
            for activation in layer.inputs:
                self._made_by.setdefault(activation, index - 1)
                self._read_by.setdefault(activation, []).append(index)
            for activation in (*layer.saved, *layer.outputs):
                self._made_by.setdefault(activation, index)
        self._working = working or list(map(working_bytes, layers))
        self._rows = [([], self._grow(start)) for start in range(len(layers))]  # type: ignore[var-annotated]

    def of_segments_from(self, start: int) -> Iterator[Span]:
        known, more = self._rows[start]
        yield from known
        for cost in more:
            known.append(cost)
            yield cost

    def _grow(self, start: int) -> Iterator[Span]:
        seen: set[Activation] = set()
        inputs = saved = highest = never_dropped = 0
        for index in range(start, len(self._layers)):
            layer = self._layers[index]
            if layer.follows_fence and index > start:
                return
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
            highest = max(highest, saved + self._working[index] + self.later_gradients[index])
            is_last = layer is self._layers[-1]
            treatment, passes = (Treatment.PLAIN, 0) if is_last else (Treatment.CHECKPOINTED, 1)
            yield Span(treatment, start, index + 1, inputs + never_dropped, inputs + highest, passes)


def working_bytes(layer: Layer) -> int:
    """The gradients that flow in and out of a layer, or of the largest step inside it."""
    flowing = sum(activation.size for activation in (*layer.inputs, *layer.outputs))
    inner = [a.size for a in layer.saved if a not in layer.inputs and a not in layer.outputs]
    # A convolution also copies both into the layout that its kernel wants.
    return max(flowing * (2 if isinstance(layer.call.module, Convolution) else 1), 2 * max(inner, default=0))
