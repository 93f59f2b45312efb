"""Finds out on three samples whether a program can be tiled: no sample's result may depend on another."""

from collections.abc import Hashable, Iterator
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modes import has_values
from lowmem._torch.tensors import is_weight
from lowmem.base.devices import is_out_of_memory, without_tf32
from lowmem.base.tensors import storage_of
from lowmem.strategies.tiles.anatomy import Anatomy, Division, count_rows, rows_of
from lowmem.strategies.tiles.program import Program, Slot, Untileable, leaves_of, slots_in
from lowmem.strategies.tiles.sandbox import Sandbox
from lowmem.strategies.tiles.statistics import Moments
from lowmem.strategies.tiles.trial import Trial, run_trial

_MIXES = "it mixes the samples in another way than BatchNorm does, or its first dimension is not the batch"
_MOST_READINGS = 8
_MOST_REMEMBERED = 1024
_CLOSED_GATE = 1e-3
_SAME_SHAPES, _OTHER_SHAPES, _OTHER_SHAPES_IN_16_BITS = 1e-5, 1e-2, 1e-1  # Tolerances.


class Examiner:
    """Examines each kind of call once. Inputs of a new size cost one more trial."""

    def __init__(self) -> None:
        self._divisions: dict[Hashable, Division | str] = {}
        self._anatomies: dict[Hashable, Anatomy] = {}

    def __call__(self, program: Program, inputs: list[Tensor]) -> Anatomy:
        if not all(map(_is_ordinary, inputs)):
            raise Untileable("it takes a sparse, nested or otherwise special tensor")
        samples = count_rows(inputs)
        if samples < 2:
            raise Untileable("none of its arguments has several samples along its first dimension")
        kinds = tuple(
            (each.ndim, each.dtype, each.requires_grad, _rows_each(each, samples)) for each in inputs
        )
        kind = tuple(step.signature for step in program.steps), kinds
        sized = kind, tuple((each.device, each.shape) for each in inputs)
        if sized in self._anatomies:
            return self._anatomies[sized]
        if len(self._anatomies) + len(self._divisions) > _MOST_REMEMBERED:
            self._anatomies, self._divisions = {}, {}
        if kind not in self._divisions:
            self._divisions[kind] = _divide(program, inputs)
        if isinstance(division := self._divisions[kind], str):
            raise Untileable(division)
        trial = _Trials(program, inputs, division.shared).run([0, 1, 2])
        self._anatomies[sized] = Anatomy.of(trial, 3, division)
        return self._anatomies[sized]


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) or not has_values(tensor)
    return plain and tensor.layout == torch.strided and not tensor.is_nested


def _rows_each(tensor: Tensor, samples: int) -> int:
    """How many rows each sample would have in this tensor: none, one, or 2 for several."""
    if not tensor.ndim or is_weight(tensor) or tensor.shape[0] % samples:
        return 0
    return min(2, tensor.shape[0] // samples)


def _divide(program: Program, inputs: list[Tensor]) -> Division | str:
    """A division that holds, or why the likeliest one does not."""
    reasons = []
    for shared in islice(_readings(program, inputs), _MOST_READINGS):
        try:
            with without_tf32(inputs[0].device):
                return _Trials(program, inputs, shared).check()
        except Untileable as reason:
            reasons.append(str(reason))
    return reasons[0]


def _readings(program: Program, inputs: list[Tensor]) -> Iterator[frozenset[Slot]]:
    """The inputs that may be shared. A mask over positions can be as long as the batch by chance."""
    samples = count_rows(inputs)
    rows = {slot: _rows_each(tensor, samples) for slot, tensor in zip(program.inputs, inputs, strict=True)}
    likeliest = frozenset(slot for slot in rows if rows[slot] != 1)
    first = next(slot for slot in rows if rows[slot] == 1)
    doubtful = [slot for slot in rows if rows[slot] and slot != first]
    for count in range(len(doubtful) + 1):
        yield from map(likeliest.symmetric_difference, combinations(doubtful, count))


class _Trials:
    def __init__(self, program: Program, inputs: list[Tensor], shared: frozenset[Slot]) -> None:
        self._program, self._inputs, self._shared = program, inputs, shared
        self._samples, self._sandbox = count_rows(inputs), Sandbox(program, inputs)
        self._moments: list[Moments] = []
        self._closed: dict[int, bool] = {}
        self._numeric = all(map(has_values, (*inputs, *self._sandbox.weights)))

    def check(self) -> Division:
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
        return Division(frozenset(self._shared | common), 1 if self._runs_alone(three, slots, common) else 2)

    def run(self, rows: list[int], altered: tuple[int, ...] = ()) -> Trial:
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
            return run_trial(self._program, self._sandbox, inputs, self._moments, self._opened)
        except Exception as error:
            if isinstance(error, Untileable) or is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}"
            raise Untileable(f"it fails on the first rows of its inputs ({cause})") from error

    def _opened(self, index: int, weight: Tensor) -> Tensor:
        """A branch that starts at zero would hide what it mixes until training has opened it."""
        if index not in self._closed:
            readable = self._numeric and type(weight) is nn.Parameter and weight.is_floating_point()
            self._closed[index] = (
                readable
                and bool(weight.numel())
                and bool(torch.linalg.vector_norm(weight.detach(), torch.inf) < _CLOSED_GATE)
            )
        return nn.Parameter(torch.full_like(weight, 0.1)) if self._closed[index] else weight

    def _check_structure(self, three: Trial, two: Trial, slots: list[Slot]) -> None:
        if not all(_is_ordinary(three.values[slot]) for slot in slots):
            raise Untileable("it returns a sparse, nested or otherwise special tensor")
        if not _agree(leaves_of(three.result), leaves_of(two.result), 0.0) or three.changed != two.changed:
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
            if not _agree(ours, theirs, tolerance):
                raise Untileable(_MIXES)
        if not _agree(first.state, other.state, tolerance):
            raise Untileable("it keeps something of its samples in a buffer or an attribute")

    def _runs_alone(self, three: Trial, slots: list[Slot], common: set[Slot]) -> bool:
        """A squeeze() takes the batch's dimension from a lone sample."""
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
def _agree(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    return len(ours) == len(theirs) and all(
        _close(*pair, tolerance) for pair in zip(ours, theirs, strict=True)
    )


def _close(ours: Any, theirs: Any, tolerance: float) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        comparable = isinstance(ours, int | float | str | torch.Size)
        return type(ours) is type(theirs) and (not comparable or ours is theirs or ours == theirs)
    if ours.shape != theirs.shape:
        return False
    if storage_of(ours) is storage_of(theirs) or not (_is_ordinary(ours) and has_values(ours)):
        return True
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, theirs)
    wide = torch.promote_types(ours.dtype, torch.float32)
    # Masks hold huge values, which would hide any difference in the rest.
    ours, theirs = (each.to(wide).nan_to_num(0.0, 0.0, 0.0) for each in (ours, theirs))
    scale = ours.where(ours.abs() < 1e15, 0).norm()
    return bool((ours - theirs).norm() <= tolerance * scale)
