"""Finds out on three samples whether a program can be tiled: no sample's result may depend on another."""

from collections.abc import Hashable, Iterator
from itertools import combinations, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowmem._torch.modes import has_values
from lowmem._torch.tensors import is_streamed, is_weight
from lowmem.base.devices import is_out_of_memory, without_tf32
from lowmem.base.nested import leaves_of
from lowmem.base.samples import count_rows
from lowmem.base.tensors import size_in_bytes, storage_of
from lowmem.strategies.tiles.norms import Moments
from lowmem.strategies.tiles.program import Program, Slot, Untileable, slots_in
from lowmem.strategies.tiles.sandbox import Sandbox
from lowmem.strategies.tiles.splitting import Cut, Samples, rows_of
from lowmem.strategies.tiles.trial import Trial, run_trial

MOST_TILES = 32
TILE_SHARE = 1 / 8  # A tile's memory, as a share of the inputs, outputs and parameters, which stay whole.
_MIXES = "it mixes the samples in another way than BatchNorm does, or its first dimension is not the batch"
_MOST_GUESSES = 8
MOST_REMEMBERED = 1024
_NEAR_ZERO = 1e-3
# The tolerances between two trials. Kernels round differently on other shapes.
_SAME_SHAPES, _OTHER_SHAPES, _OTHER_SHAPES_IN_16_BITS = 1e-5, 1e-2, 1e-1


class SampleLayout(NamedTuple):
    """Which of a program's tensors hold samples, and how few it can run on."""

    shared: frozenset[Slot]  # The inputs that every tile gets whole, and the results that all tiles agree on.
    smallest: int


class TensorSpec(NamedTuple):
    """A tensor without its values or shape. `bytes` are those of one unit's part."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    bytes: int


class ProgramFacts:
    """What the passes over tiles must know of a program, for inputs of one shape. Sizes are for one unit.

    Args:
        trial: A run on this many `units`.

    Attributes:
        stages: The ranges of consecutive norms that do not depend on each other, and share a pass.
        verified: Whether a backward has yet been seen to compute what its forward did.
    """

    def __init__(self, trial: Trial, units: int, cut: Cut) -> None:
        self.cut, self.shared = cut, cut.shared
        self.result, self.changed, self.norms = trial.result, trial.changed, trial.norms
        self.draws, self.verified = bool(trial.draws), False
        self.saved_bytes = trial.saved_bytes // units
        self.product_bytes = [size // units for size in trial.product_bytes]
        self.specs = {
            slot: TensorSpec(each.dtype, each.device, each.requires_grad, size_in_bytes(each) // units)
            for slot, each in trial.values.items()
        }
        self.stages: list[range] = []
        for index, norm in enumerate(self.norms):
            joins = bool(self.stages) and norm.after < self.stages[-1].start
            self.stages.append(range(self.stages.pop().start if joins else index, index + 1))

    def bytes_of(self, slots: Any) -> int:
        return sum(self.specs[slot].bytes for slot in slots if slot not in self.shared)

    def tile_size(self, inputs: tuple[Slot, ...], parameter_bytes: int) -> int:
        """A size at which a tile is small beside what stays whole, and each kernel is worth its launch."""
        samples = self.cut.units
        whole = samples * self.bytes_of({*inputs, *slots_in(self.result)}) + parameter_bytes
        size = int(TILE_SHARE * whole / max(1, self.saved_bytes))
        return min(max(size, -(-samples // MOST_TILES)), -(-samples // 2))


class SampleExaminer:
    """Examines each kind of call once, and remembers the result. Inputs of a new size cost one more trial."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, SampleLayout | str] = {}

    def __call__(self, program: Program, inputs: list[Tensor]) -> ProgramFacts:
        samples = count_rows(inputs)
        if samples < 2:
            raise Untileable("none of its arguments has several samples along its first dimension")
        kinds = tuple(
            (each.ndim, each.dtype, each.requires_grad, _rows_each(each, samples)) for each in inputs
        )
        kind = tuple(step.signature for step in program.steps), kinds
        if len(self._layouts) > MOST_REMEMBERED:
            self._layouts = {}
        if kind not in self._layouts:
            self._layouts[kind] = _find_layout(program, inputs)
        if isinstance(layout := self._layouts[kind], str):
            raise Untileable(layout)
        trial = _Trials(program, inputs, layout.shared).run([0, 1, 2])
        shapes = {
            slot: (*(rows // (1 if slot in layout.shared else 3) for rows in each.shape[:1]), *each.shape[1:])
            for slot, each in trial.values.items()
        }
        return ProgramFacts(trial, 3, Samples(samples, shapes, *layout))


def is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) or not has_values(tensor)
    return plain and tensor.layout == torch.strided and not tensor.is_nested


def _rows_each(tensor: Tensor, samples: int) -> int:
    """How many rows each sample would have in this tensor: none, one, or 2 for several."""
    if not tensor.ndim or is_weight(tensor) or tensor.shape[0] % samples:
        return 0
    return min(2, tensor.shape[0] // samples)


def _find_layout(program: Program, inputs: list[Tensor]) -> SampleLayout | str:
    """The first guess that holds, or why the likeliest one does not."""
    reasons = []
    for shared in islice(_guesses(program, inputs), _MOST_GUESSES):
        try:
            with without_tf32(inputs[0].device):
                return _Trials(program, inputs, shared).check()
        except Untileable as reason:
            reasons.append(str(reason))
    return reasons[0]


def _guesses(program: Program, inputs: list[Tensor]) -> Iterator[frozenset[Slot]]:
    """The sets of inputs that may be shared, likeliest first. A mask may match the batch's size by chance."""
    samples = count_rows(inputs)
    rows = {slot: _rows_each(tensor, samples) for slot, tensor in zip(program.inputs, inputs, strict=True)}
    likeliest = frozenset(slot for slot in rows if rows[slot] != 1)
    first = next(slot for slot in rows if rows[slot] == 1)
    doubtful = [slot for slot in rows if rows[slot] and slot != first]
    for count in range(len(doubtful) + 1):
        yield from map(likeliest.symmetric_difference, combinations(doubtful, count))


class _Trials:
    """The trials of one guess at which inputs all samples share."""

    def __init__(self, program: Program, inputs: list[Tensor], shared: frozenset[Slot]) -> None:
        self._program, self._inputs, self._shared = program, inputs, shared
        self._samples, self._sandbox = count_rows(inputs), Sandbox(program, inputs)
        self._moments: list[Moments] = []
        self._near_zero: dict[int, bool] = {}
        self._numeric = all(map(has_values, (*inputs, *self._sandbox.weights)))

    def check(self) -> SampleLayout:
        """Raise Untileable unless each sample's result stays as it is when the others change."""
        three, two = self.run([0, 1, 2]), self.run([1, 2])
        slots = [*slots_in(three.result), *three.changed]
        self._check_structure(three, two, slots)
        common = {slot for slot in slots if three.values[slot].shape == two.values[slot].shape}
        if not self._shared.isdisjoint(three.changed):
            raise Untileable("it writes in place into an input that all samples share")
        if not all(_divides(three.values[slot], two.values[slot]) for slot in set(slots) - common):
            raise Untileable("the first dimension of its output is not the batch")
        if self._numeric:
            narrow = any(step.autocast.enabled for step in self._program.steps) or any(
                tensor.is_floating_point() and tensor.element_size() < 4 for tensor in three.values.values()
            )
            tolerance = _OTHER_SHAPES_IN_16_BITS if narrow else _OTHER_SHAPES
            self._compare(three, two, common, {1: 0, 2: 1}, 2, tolerance)
            del two
            self._compare(three, self.run([1, 1, 1], altered=(0, 2)), common, {1: 1}, 3, _SAME_SHAPES)
            self._compare(three, self.run([0, 0, 2], altered=(1,)), common, {0: 0, 2: 2}, 3, _SAME_SHAPES)
        return SampleLayout(
            frozenset(self._shared | common), 1 if self._runs_alone(three, slots, common) else 2
        )

    def run(self, rows: list[int], altered: tuple[int, ...] = ()) -> Trial:
        """Run on these samples. Those at the positions in `altered` get other values."""

        def pick(slot: Slot, whole: Tensor) -> Tensor:
            tensor = whole.detach()
            if slot not in self._shared:
                parts = [rows_of(tensor, self._samples, _only(row % self._samples)) for row in rows]
                if tensor.is_floating_point():
                    for index in altered:  # Data only shrinks, since it may hold indices.
                        parts[index] = parts[index] * 2.5 + 1 if whole.requires_grad else parts[index] * 0.5
                tensor = torch.cat(parts)
            return (
                nn.Parameter(tensor, whole.requires_grad)
                if is_weight(whole)
                else tensor.requires_grad_(whole.requires_grad)
            )

        inputs = list(map(pick, self._program.inputs, self._inputs))
        try:
            return run_trial(self._program, self._sandbox, inputs, self._moments, self._nonzero)
        except Exception as error:
            if isinstance(error, Untileable) or is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}"
            raise Untileable(f"it fails on the first rows of its inputs ({cause})") from error

    def _nonzero(self, index: int, weight: Tensor) -> Tensor:
        """Replace a parameter near zero, since a branch that it scales would hide what it mixes."""
        if index not in self._near_zero:
            readable = self._numeric and weight.is_floating_point()
            readable = readable and (type(weight) is nn.Parameter or is_streamed(weight))
            self._near_zero[index] = (
                readable
                and bool(weight.numel())
                and bool(torch.linalg.vector_norm(weight.detach(), torch.inf) < _NEAR_ZERO)
            )
        return nn.Parameter(torch.full_like(weight, 0.1)) if self._near_zero[index] else weight

    def _check_structure(self, three: Trial, two: Trial, slots: list[Slot]) -> None:
        if not all(is_ordinary(three.values[slot]) for slot in slots):
            raise Untileable("it returns a sparse, nested or otherwise special tensor")
        if not agree(leaves_of(three.result), leaves_of(two.result), 0.0) or three.changed != two.changed:
            raise Untileable("what it returns depends on the number of samples")
        if three.lengths != two.lengths:
            raise Untileable("its first dimension is the time of a layer with batch_first=False")
        if [2 * norm.count for norm in three.norms] != [3 * norm.count for norm in two.norms]:
            raise Untileable("it has a BatchNorm that does not run over the samples")
        if [2 * size for size in three.draws] != [3 * size for size in two.draws]:
            raise Untileable("it makes a random draw that all samples share")

    def _compare(
        self,
        first: Trial,
        other: Trial,
        common: set[Slot],
        rows: dict[int, int],
        count: int,
        tolerance: float,
    ) -> None:
        """`rows` maps samples of the first trial to where they are in the other, which has `count`."""
        for slot in (*slots_in(first.result), *first.changed):
            ours, theirs = [first.values[slot]], [other.values.get(slot)]
            if slot not in common and theirs[0] is not None:
                ours = [rows_of(ours[0], 3, _only(row)) for row in rows]
                theirs = [rows_of(theirs[0], count, _only(row)) for row in rows.values()]
            if not agree(ours, theirs, tolerance):
                raise Untileable(_MIXES)
        if not agree(first.state, other.state, tolerance):
            raise Untileable("it keeps something of its samples in a buffer or an attribute")

    def _runs_alone(self, three: Trial, slots: list[Slot], common: set[Slot]) -> bool:
        """Whether a tile may have one sample. A squeeze() would remove its first dimension."""
        try:
            one = self.run([1])
        except Untileable:
            return False
        return all(
            slot in one.values and one.values[slot].shape == rows_of(three.values[slot], 3, _only(0)).shape
            for slot in set(slots) - common
        )


def _only(row: int) -> range:
    return range(row, row + 1)


def _divides(of_three: Tensor, of_two: Tensor) -> bool:
    both = of_three.ndim and of_two.ndim and of_three.shape[1:] == of_two.shape[1:]
    return bool(both) and 2 * of_three.shape[0] == 3 * of_two.shape[0]


@torch.no_grad()
def agree(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    return len(ours) == len(theirs) and all(
        _close(*pair, tolerance) for pair in zip(ours, theirs, strict=True)
    )


def _close(ours: Any, theirs: Any, tolerance: float) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        comparable = isinstance(ours, int | float | str | torch.Size)
        return type(ours) is type(theirs) and (not comparable or ours is theirs or ours == theirs)
    if ours.shape != theirs.shape:
        return False
    if storage_of(ours) is storage_of(theirs) or not (is_ordinary(ours) and has_values(ours)):
        return True
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, theirs)
    wide = torch.promote_types(ours.dtype, torch.float32)
    # Masks hold huge values, which would hide any difference in the rest.
    ours, theirs = (each.to(wide).nan_to_num(0.0, 0.0, 0.0) for each in (ours, theirs))
    scale = ours.where(ours.abs() < 1e15, 0).norm()
    return bool((ours - theirs).norm() <= tolerance * scale)
