"""The record of one call of a model, from which the memory and time of any plan are calculated.

Time is counted in ticks: one for each operator of forward, and then one for each node of backward. The ticks
are grouped into blocks, which are the model's innermost named parts and the functions between them. The last
block stands for whatever the caller does with the output.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

_MANY_READERS = 3


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one tensor and its views.

    Attributes:
        grows: Whether its size follows the input's, unlike that of a weight's copy.
        first: The tick at which it is made.
        last: The last tick at which the code holds it, or None if that is beyond the call.
        is_output: Whether only the caller holds it beyond the call.
        savers: The block, the tick in backward and the kind of each node that saves it.
        costly: The kind of costly operator that made it, if nothing has overwritten it since.
        seconds: That operator's time.
    """

    bytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    grows: bool
    block: int
    first: int
    last: int | None = None
    is_output: bool = False
    readers: list[int] = field(default_factory=list)  # The later blocks that read it.
    savers: list[tuple[int, int, str]] = field(default_factory=list)
    costly: str = ""
    seconds: float = 0.0


@dataclass(eq=False)
class RecordedCall:
    """A call of a module, which made the blocks from `start` up to `end`.

    Attributes:
        following: The call that came next, if it is of the next sibling.
        is_shared: Whether the module is called more than once.
        is_opaque: Whether some of it runs under a checkpoint that the plan does not own.
        norms: How many BatchNorm calls in it take the batch's statistics.
    """

    name: str
    module: nn.Module
    start: int
    end: int = 0
    following: "RecordedCall | None" = None
    is_shared: bool = False
    is_opaque: bool = False
    overwrites_input: bool = False
    draws_noise: bool = False
    norms: int = 0
    input_bytes: int = 0
    input_shape: tuple[int, ...] = ()  # That of its first tensor.
    rows: int = 1  # The first dimension of its input, if its outputs have that too.


@dataclass
class Locality:
    """A guess at how a block's operators treat the positions or pixels of a sample.

    Attributes:
        is_local: Whether each result depends only on nearby positions, apart from norms' statistics.
        overlap: The share of the input by which slabs would have to overlap.
        can_join: Whether it only concatenates, pools or rectifies, as a tiled run can between two modules.
    """

    is_local: bool = True
    overlap: float = 0.0
    group_norms: int = 0
    convolves: bool = False
    can_join: bool = True


class Gradient(NamedTuple):
    """A parameter's gradient, which backward begins in the block `begun` and completes in `complete`."""

    name: str
    bytes: int
    begun: int
    complete: int


class Work(NamedTuple):
    """For each block's forward: its operators, and the device's seconds that do and do not grow."""

    operators: np.ndarray
    growing: np.ndarray
    fixed: np.ndarray


@dataclass(eq=False)
class Timeline:
    """What a call did and when. It holds for any size of input.

    Attributes:
        forward_starts: The first tick of each block's forward, and then the first of backward.
        backward_starts: The first tick of each block's backward. The last block's is the earliest.
        unseen_loss: The buffers that stand for what the caller's loss takes for a moment, and what it saves.
        score_sides: The sides of the square products, which are attention's scores.
        sees_loss: Whether the call returned the loss itself.
        is_differentiated: Whether the call differentiated through itself.
    """

    buffers: list[Buffer]
    calls: list[RecordedCall]
    gradients: list[Gradient]
    forward_starts: list[int]
    backward_starts: list[int]
    ticks: int
    unseen_loss: tuple[int, int]
    score_sides: set[int]
    sees_loss: bool
    is_differentiated: bool
    localities: list[Locality]

    def __post_init__(self) -> None:
        self.blocks = len(self.backward_starts)
        self.grows = np.array([each.grows for each in self.buffers])
        self.is_output = np.array([each.is_output for each in self.buffers])
        self.is_square = np.array([_is_square(each, self.score_sides) for each in self.buffers])
        self.made_in = np.array([each.block for each in self.buffers])
        self.owners = np.array(list(map(_owner, self.buffers)))
        savers = [block for each in self.buffers for block, _, _ in each.savers]
        self.saves = np.bincount(savers, minlength=self.blocks)
        self._read_in: defaultdict[int, list[int]] = defaultdict(list)
        self._handed_on_by: defaultdict[int, list[int]] = defaultdict(list)
        self._made_by: defaultdict[int, list[int]] = defaultdict(list)
        for index, buffer in enumerate(self.buffers):
            if buffer.costly or buffer.savers:
                self._made_by[buffer.block].append(index)
            for block in buffer.readers:
                self._read_in[block].append(index)
            if buffer.readers or buffer.last is None:
                self._handed_on_by[buffer.block].append(index)
        self._edges: dict[tuple[int, int], tuple[list[int], list[int]]] = {}
        self._results: dict[tuple[int, int], list[int]] = {}

    def edges(self, start: int, end: int) -> tuple[list[int], list[int]]:
        """The buffers that these blocks take in, and those that they hand on."""
        if (start, end) not in self._edges:
            blocks, buffers = range(start, end), self.buffers
            read = {index for block in blocks for index in self._read_in[block]}
            made = (index for block in blocks for index in self._handed_on_by[block])
            self._edges[start, end] = (
                [index for index in read if _is_input(buffers[index], start)],
                [index for index in made if buffers[index].last is None or buffers[index].readers[-1] >= end],
            )
        return self._edges[start, end]

    def replayed_results(self, start: int, end: int) -> list[int]:
        """The results of costly operators that these blocks make up to their last save, and then free."""
        if (start, end) not in self._results:
            made = {
                index: self.buffers[index] for block in range(start, end) for index in self._made_by[block]
            }
            last_saved = max((each.first for each in made.values() if each.savers), default=-1)
            self._results[start, end] = [
                index
                for index, each in made.items()
                if each.costly
                and each.first <= last_saved
                and (each.last or self.ticks) < self.forward_starts[end]
            ]
        return self._results[start, end]

    @cached_property
    def lives(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows of (buffer, first tick, last tick): with nothing kept, and with each block keeping its own."""
        lean, plain, turn = [], [], self.forward_starts[-1]
        for index, (buffer, owner) in enumerate(zip(self.buffers, self.owners.tolist(), strict=True)):
            last = (
                buffer.last if buffer.last is not None else turn - 1 if buffer.is_output else self.ticks - 1
            )
            if index == self.unseen_loss[1]:  # It stands for many tensors, so it is never there whole.
                plain.append((index, buffer.first, buffer.savers[0][1]))
                continue
            lean.append((index, buffer.first, last))
            if owner < 0:
                plain.append(lean[-1])
                continue
            ticks = [tick for _, tick, _ in buffer.savers]
            lean.append((index, min(ticks), max(ticks)))
            plain.append((index, buffer.first, max(last, self.forward_starts[owner + 1] - 1)))
            plain.append((index, min(self.backward_starts[owner], *ticks), max(ticks)))
        return np.array(lean), np.array(plain)


def _is_square(buffer: Buffer, score_sides: set[int]) -> bool:
    """Attention's scores and masks grow with the square of a length."""
    if not (buffer.grows and len(shape := buffer.shape) > 2 and shape[-1] == shape[-2]):
        return False
    return shape[-1] in score_sides or shape[-3] == 1


def _owner(buffer: Buffer) -> int:
    """The block that is charged for keeping it, or -1. Until its last saver, the code holds it anyway."""
    if not buffer.savers or (buffer.last is None and not buffer.is_output):
        return -1
    return max(block for block, _, _ in buffer.savers)


def _is_input(buffer: Buffer, start: int) -> bool:
    """What many blocks read, like a mask, is charged to the first of them."""
    is_charged = len(buffer.readers) > _MANY_READERS and buffer.readers[_MANY_READERS - 1] < start
    return buffer.block < start and not is_charged


@dataclass(frozen=True, eq=False)
class CallRecord:
    """A call's timeline, with the sizes and times for one input.

    Attributes:
        sizes: The bytes of each buffer.
        growth: The input's size, against that of the call that was recorded.
        more_rows: The same for its first dimension alone.
        repeats: How many such calls are made before one backward. Smaller ones count in part.
        loss_share: The part that is there at once of what the caller's loss was learned to take.
        loss_doubt: The part of that loss's buffer that is only a margin for running it whole.
        whole_gradients: The parameters whose gradient is formed whole, even for an update by rows.
    """

    timeline: Timeline
    sizes: np.ndarray
    work: Work
    growth: float = 1.0
    more_rows: float = 1.0
    repeats: float = 1.0
    loss_share: float = 1.0
    loss_doubt: float = 0.0
    whole_gradients: frozenset[str] = frozenset()

    def scaled(self, growth: float, longer: float = 1.0) -> "CallRecord":
        """For an input that is `growth` times as large, and whose samples are each `longer` times as long."""
        timeline = self.timeline
        factors = np.where(timeline.grows, growth, 1.0) * np.where(timeline.is_square, max(1.0, longer), 1.0)
        work = self.work._replace(growing=self.work.growing * growth)
        more_rows = self.more_rows * growth / longer
        return replace(
            self, sizes=self.sizes * factors, work=work, growth=self.growth * growth, more_rows=more_rows
        )

    def with_loss(
        self, working: float, saved: float, share: float = 1.0, margin: float = 0.0
    ) -> "CallRecord":
        """With these bytes more for a loss that the record has not seen."""
        sizes = self.sizes.copy()
        sizes[list(self.timeline.unseen_loss)] = share * working + margin, saved
        return replace(
            self, sizes=sizes, loss_share=share, loss_doubt=margin and margin / (share * working + margin)
        )

    def curve(self, lives: np.ndarray) -> np.ndarray:
        """The bytes at each tick."""
        sizes, ticks = self.sizes[lives[:, 0]], self.timeline.ticks
        made, freed = (np.bincount(each, sizes, ticks + 1) for each in (lives[:, 1], lives[:, 2] + 1))
        return np.cumsum(made - freed)[:ticks]

    @property
    def lean_bytes(self) -> float:
        """The peak of a forward that keeps nothing."""
        return float(self.curve(self.timeline.lives[0]).max(initial=0.0, where=self._in_forward))

    @property
    def _in_forward(self) -> np.ndarray:
        return np.arange(self.timeline.ticks) < self.timeline.forward_starts[-1]

    @cached_property
    def size(self) -> float:
        """All the bytes that the call makes, by which two inputs are compared."""
        return float(self.sizes.sum())

    @cached_property
    def saved_bytes(self) -> float:
        return float(self.sizes[self.timeline.owners >= 0].sum())

    @property
    def samples(self) -> int:
        """The first dimension of the call's input."""
        shapes = (call.input_shape for call in self.timeline.calls if call.input_shape)
        return round(next(shapes, (0,))[0] * self.more_rows)

    @property
    def output_bytes(self) -> float:
        return float(self.sizes[self.timeline.is_output].sum())
