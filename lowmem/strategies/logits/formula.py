"""Logits written as a formula, from which any few of their rows can be computed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lowmem._torch.modes import is_fake
from lowmem._torch.tensors import is_streamed
from lowmem.base.tensors import is_plain
from lowmem.strategies.logits.arithmetic import Arithmetic, Product, RowStep, with_present_autocast

_MOST_STEPS = 128  # A longer formula is no loss but a loop, which would be computed again for each use.


class Stacked(NamedTuple):
    """The dimension that `torch.stack` has added. A chunk is then (rows, size, classes)."""

    dim: int
    size: int


@dataclass(frozen=True, eq=False)
class Formula:
    """A row-wise function of one or several output layers, and of other tensors.

    Whatever rearranges the logits' rows is done to the tensors that go by row instead, such as a layer's
    hidden states. So each has the logits' shape, except at `axis`, where the logits have their classes.
    """

    tensors: tuple[Tensor, ...]
    arithmetic: Arithmetic
    axis: int
    classes: int
    dtype: torch.dtype
    stacked: Stacked | None = None

    @property
    def hidden(self) -> Tensor:
        """The input of the first output layer."""
        return self.tensors[0]

    @property
    def weight(self) -> Tensor:
        return self.tensors[1]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.shape_with(self.classes))
        if self.stacked is not None:
            shape.insert(*self.stacked)
        return tuple(shape)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape_with()

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    def shape_with(self, *at_axis: int) -> tuple[int, ...]:
        return (*self.hidden.shape[: self.axis], *at_axis, *self.hidden.shape[self.axis + 1 :])

    def is_class_axis(self, dim: Any) -> bool:
        return type(dim) is int and dim in (self.axis, self.axis - self.hidden.ndim)

    def as_rows(self, tensor: Tensor) -> Tensor:
        """A tensor that is laid out like the logits, as a matrix."""
        return tensor.movedim(self.axis, -1).reshape(self.rows, tensor.shape[self.axis])

    def from_rows(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(*self.row_shape, matrix.shape[1]).movedim(-1, self.axis)

    def matrices(self) -> list[Tensor]:
        """The tensors as a pass takes them."""
        by_row = self.arithmetic.by_row
        return [self.as_rows(each) if number in by_row else each for number, each in enumerate(self.tensors)]

    @property
    def by_row(self) -> list[Tensor]:
        return [self.tensors[number] for number in sorted(self.arithmetic.by_row)]

    def rearranged(self, by_row: Sequence[Tensor], axis: int) -> Self:
        new = dict(zip(sorted(self.arithmetic.by_row), by_row, strict=True))
        tensors = tuple(new.get(number, each) for number, each in enumerate(self.tensors))
        return replace(self, tensors=tensors, axis=axis)

    def takes(self, operand: "Formula | Tensor") -> bool:
        """Whether the operand lines up with these logits, row by row."""
        if isinstance(operand, Formula):
            steps = {*self.arithmetic.steps, *operand.arithmetic.steps}
            layouts = {(each.shape, each.axis, each.hidden.device, each.stacked) for each in (self, operand)}
            return len(layouts) == 1 and self.stacked is None and len(steps) < _MOST_STEPS
        is_ordinary = is_plain(operand) or is_fake(operand) or is_streamed(operand)
        if not is_ordinary or operand.is_complex() or operand.ndim > self.hidden.ndim:
            return False
        sizes = zip(reversed(operand.shape), reversed(self.shape), strict=False)
        is_near = operand.device == self.hidden.device or not operand.ndim
        return is_near and all(size in (1, own) for size, own in sizes)

    def then(self, function: Callable[..., Tensor], *operands: "Formula | Tensor") -> Self:
        """A formula for `function(*operands)`, or of these logits alone. It must take each operand."""
        operands = operands or (self,)
        changed = self.finished(function, *operands)
        with torch.no_grad():
            sample = function(*map(self._sample_of, operands))
        through_fp16 = changed.arithmetic.through_fp16 or sample.dtype == torch.float16
        arithmetic = replace(changed.arithmetic, through_fp16=through_fp16)
        changed = replace(changed, arithmetic=arithmetic, classes=sample.shape[-1], dtype=sample.dtype)
        return changed if sample.is_floating_point() else changed.detached()

    def finished(self, function: Callable[..., Tensor], *operands: "Formula | Tensor | Laid") -> Self:
        """The same for a last step, whose result may have any shape for each row."""
        merged = _Merger(self)
        inputs = [merged.operand(each) for each in operands or (self,)]
        merged.step(with_present_autocast(self.hidden.device, function), *inputs)
        parts = [self.arithmetic, *(each.arithmetic for each in operands if isinstance(each, Formula))]
        arithmetic = Arithmetic(
            tuple(merged.steps),
            frozenset(merged.by_row),
            min(each.chunk_size for each in parts),
            any(each.through_fp16 for each in parts),
        )
        return replace(self, tensors=tuple(merged.tensors), arithmetic=arithmetic, stacked=None)

    def _sample_of(self, operand: "Formula | Tensor") -> Tensor:
        if isinstance(operand, Formula):
            layers = () if operand.stacked is None else (operand.stacked.size,)
            return self.hidden.new_zeros((1, *layers, operand.classes), dtype=operand.dtype)
        shape = (1, _width(self, operand))
        return self.hidden.new_zeros(shape, dtype=operand.dtype) if operand.ndim else operand

    def cast(self, dtype: torch.dtype) -> Self:
        changed = self.then(lambda chunk: chunk.to(dtype))
        is_bare = self.arithmetic.is_bare and dtype.itemsize > self.dtype.itemsize
        return replace(changed, arithmetic=replace(changed.arithmetic, is_bare=is_bare))

    def detached(self) -> Self:
        # The others keep their identity, by which a product is known to be the same.
        return replace(self, tensors=tuple(t.detach() if t.requires_grad else t for t in self.tensors))

    def with_graph(self, start: Callable[[Tensor], Tensor]) -> Self:
        """A formula whose graph begins with `start` of each layer's hidden states."""
        tensors, steps = list(self.detached().tensors), list(self.arithmetic.steps)
        for index, (function, inputs) in enumerate(steps):
            if isinstance(function, Product):
                tensors[inputs[0]] = start(self.tensors[inputs[0]])
                steps[index] = RowStep(replace(function, hidden_learns=True), inputs)
        return replace(self, tensors=tuple(tensors), arithmetic=replace(self.arithmetic, steps=tuple(steps)))


class Laid(NamedTuple):
    """An operand that is not broadcast: one that goes by row with any width, or one that all rows share."""

    tensor: Tensor
    by_row: bool


class _Merger:
    """Joins formulas of one shape. What they have in common is computed once."""

    def __init__(self, lead: Formula) -> None:
        self._lead = lead
        self.tensors: list[Tensor] = []
        self.by_row: set[int] = set()
        self.steps: dict[RowStep, int] = {}
        self._numbers: dict[tuple[int, bool], int] = {}
        self.operand(lead)

    def operand(self, operand: Formula | Tensor | Laid) -> int:
        if isinstance(operand, Laid):
            return self._tensor(*operand)
        if isinstance(operand, Tensor):
            return self._broadcast(operand)
        by_row, steps = operand.arithmetic.by_row, operand.arithmetic.steps
        new = {number: self._tensor(each, number in by_row) for number, each in enumerate(operand.tensors)}
        for index, (function, inputs) in enumerate(steps):
            new[~index] = self.step(function, *(new[number] for number in inputs))
        return new[~(len(steps) - 1)]

    def step(self, function: Callable[..., Tensor] | Product, *inputs: int) -> int:
        return self.steps.setdefault(RowStep(function, inputs), ~len(self.steps))

    def _tensor(self, tensor: Tensor, by_row: bool) -> int:
        number = self._numbers.setdefault((id(tensor), by_row), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(tensor)
        if by_row:
            self.by_row.add(number)
        return number

    def _broadcast(self, tensor: Tensor) -> int:
        lead = self._lead
        if not tensor.ndim:
            return self._tensor(tensor, by_row=False)
        width = _width(lead, tensor)
        if tensor.numel() == width and tensor.shape != lead.shape:
            return self._tensor(tensor.reshape(-1), by_row=False)
        whole = tensor.expand(lead.shape_with(width))
        if width == 1 or lead.rows <= 1 or whole.requires_grad:
            return self._tensor(whole, by_row=True)
        # A mask or a reshape would copy a tensor as large as the logits, so only its rows' coordinates move.
        ranges = [torch.arange(size, device=tensor.device) for size in lead.row_shape]
        coordinates = torch.stack(torch.meshgrid(ranges, indexing="ij"), lead.axis)
        source = self._tensor(whole.movedim(lead.axis, -1), by_row=False)
        return self.step(_rows_at, source, self._tensor(coordinates, by_row=True))


def _width(formula: Formula, tensor: Tensor) -> int:
    """The size of a broadcast tensor along the classes."""
    return (*[1] * (formula.hidden.ndim - tensor.ndim), *tensor.shape)[formula.axis]


def _rows_at(source: Tensor, coordinates: Tensor) -> Tensor:
    return source[coordinates.unbind(1)]
