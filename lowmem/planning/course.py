"""The ways through a record's blocks, with one option for each, and the fastest of them under a limit."""

from typing import NamedTuple

import numpy as np

from lowmem.core.chain import Chain
from lowmem.core.options import Option, StepCosts
from lowmem.core.record import CallRecord

# How many paths go on from each block. A model with few options can afford more.
_FEWEST_PATHS, _MOST_PATHS, _STEPS_OF_A_WALK = 8, 96, 20_000
_PRECISION = 0.005


class Move(NamedTuple):
    """An option, with the gradients in its peak. `lasting` bytes count at every block, also earlier ones."""

    end: int
    kept: float
    lasting: float
    peak: float
    gradients: float
    option: Option


class Walk(NamedTuple):
    """The moves up to some block, as a linked list, with their totals."""

    kept: float
    lasting: float
    peak: float
    seconds: float
    reserve: float
    move: Move | None
    before: "Walk | None"


class Course:
    """The blocks of all calls in a row, with the moves that begin at each."""

    def __init__(self, chains: list[Chain], options: list[list[Option]], step: StepCosts) -> None:
        self.moves: list[list[Move]] = []
        sizes = [
            {
                each.name: each.bytes
                for each in chain.record.timeline.gradients
                if each.name not in step.parked
            }
            for chain in chains
        ]
        self.gradients = step.gradient_share * sum({k: v for each in sizes for k, v in each.items()}.values())
        for index, (chain, of_chain) in enumerate(zip(chains, options, strict=True)):
            later = {name: size for each in sizes[index + 1 :] for name, size in each.items()}
            held, first = _GradientsHeld(chain.record, later, step), len(self.moves)
            self.moves += [[] for _ in range(chain.record.timeline.blocks)]
            for option in of_chain:
                gradients = self.gradients * step.accumulates + held(option)
                backward = option.backward_peak + gradients + step.update_bytes * step.frees_gradients
                forward = option.forward_peak + self.gradients * step.accumulates
                # A backward that only measures frees nothing.
                kept = option.kept * (step.backwards == 1)
                lasting = option.kept * chain.record.repeats - kept
                at_peak = gradients if backward > forward else self.gradients * step.accumulates
                move = Move(first + option.end, kept, lasting, max(forward, backward), at_peak, option)
                self.moves[first + option.start].append(move)

    def fastest(self, room: float, width: int | None = None) -> Walk | None:
        width = width or min(max(_STEPS_OF_A_WALK // sum(map(len, self.moves)), _FEWEST_PATHS), _MOST_PATHS)
        reached: list[list[Walk]] = [[] for _ in range(len(self.moves) + 1)]
        reached[0].append(Walk(0.0, 0.0, 0.0, 0.0, 0.0, None, None))
        for start, moves in enumerate(self.moves):
            paths, reached[start] = _front(reached[start], width), []
            for move in moves if paths else ():
                option, onward = move.option, reached[move.end]
                for path in paths:
                    peak = max(path.peak, path.kept + move.peak)
                    lasting = path.lasting + move.lasting + max(0.0, option.reserve - path.reserve)
                    if peak + lasting <= room:
                        seconds, reserve = path.seconds + option.seconds, max(path.reserve, option.reserve)
                        onward.append(
                            Walk(path.kept + move.kept, lasting, peak, seconds, reserve, move, path)
                        )
        return min(reached[-1], key=lambda path: path.seconds, default=None)

    def plain(self) -> Walk:
        """Each block's first move is the one that adds no strategy."""
        path = Walk(0.0, 0.0, 0.0, 0.0, 0.0, None, None)
        for move, *_ in self.moves:
            reserve, peak = max(path.reserve, move.option.reserve), max(path.peak, path.kept + move.peak)
            lasting, seconds = path.lasting + move.lasting + reserve - path.reserve, move.option.seconds
            path = Walk(path.kept + move.kept, lasting, peak, path.seconds + seconds, reserve, move, path)
        return path

    def lowest(self) -> Walk:
        best, low = self.plain(), 0.0
        while (high := best.peak + best.lasting) - low > max(1.0, _PRECISION * high):
            found = self.fastest(middle := (low + high) / 2, width=2)
            best, low = (best, middle) if found is None else (found, low)
        return best


def _front(paths: list[Walk], width: int) -> list[Walk]:
    """An even spread of the paths that no other beats, and the one with the most room below its peak."""
    front: list[Walk] = []
    for path in sorted(paths, key=lambda path: (path.kept + path.lasting, path.seconds)):
        if not front or path.seconds < front[-1].seconds:
            front.append(path)
    if len(front) > width:
        front = [front[index * (len(front) - 1) // (width - 1)] for index in range(width)]
    roomiest = min(paths, key=lambda path: (path.peak + path.lasting, path.kept), default=None)
    return front if roomiest is None or any(each is roomiest for each in front) else [*front, roomiest]


class _GradientsHeld:
    """The parameters' gradients during an option's backward, beyond those of earlier micro-batches.

    Autograd sums the parts that several calls give a parameter before it adds them to an earlier gradient.
    """

    def __init__(self, record: CallRecord, of_later_calls: dict[str, int], step: StepCosts) -> None:
        self._step, blocks = step, record.timeline.blocks
        # A gradient is there from the block that begins it, down to the first block or until it is used.
        self._whole, self._chunked = np.zeros((2, blocks + 1)), np.zeros((2, blocks + 1))
        self._largest, names = np.zeros(blocks), {each.name for each in record.timeline.gradients}
        unadded = (size for name, size in of_later_calls.items() if name in names or not step.accumulates)
        self._base = 0.0 if step.frees_gradients else sum(unadded)
        by_rows = step.never_whole - (record.whole_gradients - step.parked)
        for each in record.timeline.gradients:
            if each.name in step.never_formed:
                continue
            is_repeated = record.repeats > 1 or each.name in of_later_calls
            is_freed = step.frees_gradients or each.name in step.parked
            is_added = step.accumulates and each.name not in step.parked
            if is_added or is_repeated:  # A new part is made whole before it is added.
                self._largest[each.begun] = max(self._largest[each.begun], each.bytes)
            if (each.name in of_later_calls and not is_freed) or (is_added and not is_repeated):
                continue
            is_chunked = each.name in by_rows and each.begun == each.complete and not is_repeated
            totals = self._chunked if is_chunked else self._whole
            totals[0, each.complete + 1 if is_freed and not is_repeated else 0] += each.bytes
            totals[1, blocks - 1 if is_repeated else each.begun + 1] += each.bytes
        self._whole, self._chunked = (
            np.cumsum(each, axis=1).tolist() for each in (self._whole, self._chunked)
        )

    def __call__(self, option: Option) -> float:
        held = float(self._largest[option.start : option.end].max())
        # A strategy that runs a block again hands over all of the block's gradients at once.
        for lasting, begun in (self._whole, *[self._chunked] * bool(option.offers)):
            held += lasting[option.end] - begun[option.start]
        return (held + self._base) * self._step.gradient_share
