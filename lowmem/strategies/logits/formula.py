"""Logits written as a formula, from which any few of their rows can be computed."""

import math
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

# Changes a chunk of shape (rows, classes), each row by itself. It is also handed those rows' extra
# features, and the formula's operands.
RowStep = Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor]
EarlyGradients = MutableMapping[int, Any]

_CHUNKS = 8
_FEWEST_ROWS, _MOST_ROWS = 128, 1024  # Products are slow with fewer rows, and gain little from more.
_FEWEST_LOGITS = 2**18


def rows_per_chunk(given: int | None, rows: int, classes: int) -> int:
    if given is not None:
        return int(given)
    return max(min(-(-rows // _CHUNKS), _MOST_ROWS), _FEWEST_ROWS, _FEWEST_LOGITS // classes)


def with_present_autocast(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be run later in the precision that it would run in now."""
    if not torch.amp.is_autocast_available(device.type):
        return function
    dtype, enabled = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def call(*args: Any) -> Any:
        needed = enabled or torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, dtype, enabled, cache_enabled=False) if needed else nullcontext():
            return function(*args)

    return call


@dataclass(frozen=True)
class Arithmetic:
    """All of a formula but its tensors, which a graph must hold only as saved tensors.

    Attributes:
        chunk_size: How many rows are computed at once.
        product_dtype: What the output layer multiplies in.
        hidden_learns: Whether anything before the output layer wants a gradient.
        through_fp16: Whether gradients pass through fp16, and so underflow until the loss is scaled.
        early_gradients: Gradients that were computed with a loss and wait for backward, by the weight's id.
        steps: What is done to the layer's output.
        widening_steps: How many of them only cast it to a wider dtype.
    """

    chunk_size: int
    product_dtype: torch.dtype
    hidden_learns: bool
    through_fp16: bool
    early_gradients: EarlyGradients
    steps: tuple[RowStep, ...] = ()
    widening_steps: int = 0


@dataclass(frozen=True, eq=False)
class Formula:
    """Logits written as `steps(linear(hidden, weight, bias))`.

    Whatever rearranges the logits' rows is done to `hidden` instead. So it has the logits' shape,
    except at `axis`, where it has its features and they have their classes. Features beyond those that
    `weight` takes are extra: the input of another layer, such as an adapter, which a step adds in.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    axis: int
    classes: int
    dtype: torch.dtype
    arithmetic: Arithmetic
    operands: tuple[Tensor, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_with(self.classes)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape_with()

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def extra_features(self) -> int:
        return self.hidden.shape[self.axis] - self.weight.shape[1]

    def shape_with(self, *at_axis: int) -> tuple[int, ...]:
        return (*self.hidden.shape[: self.axis], *at_axis, *self.hidden.shape[self.axis + 1 :])

    def is_class_axis(self, dim: Any) -> bool:
        return type(dim) is int and dim in (self.axis, self.axis - self.hidden.ndim)

    def as_rows(self, tensor: Tensor) -> Tensor:
        """A tensor that is laid out like the logits, as a matrix."""
        return tensor.movedim(self.axis, -1).reshape(self.rows, tensor.shape[self.axis])

    def from_rows(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(*self.row_shape, matrix.shape[1]).movedim(-1, self.axis)

    def then(self, step: RowStep, operands: Sequence[Tensor] = ()) -> Self:
        """This formula with one more step, whose `operands` follow the present ones."""
        step, operands = with_present_autocast(self.hidden.device, step), (*self.operands, *operands)
        with torch.no_grad():
            row = self.hidden.new_zeros((1, self.classes), dtype=self.dtype)
            sample = step(row, self.hidden.new_zeros((1, self.extra_features)), operands)
        arithmetic = replace(
            self.arithmetic,
            steps=(*self.arithmetic.steps, step),
            through_fp16=self.arithmetic.through_fp16 or sample.dtype == torch.float16,
        )
        return replace(
            self, classes=sample.shape[1], dtype=sample.dtype, arithmetic=arithmetic, operands=operands
        )

    def cast(self, dtype: torch.dtype) -> Self:
        changed = self.then(lambda chunk, *_: chunk.to(dtype))
        count = self.arithmetic.widening_steps + (dtype.itemsize > self.dtype.itemsize)
        return replace(changed, arithmetic=replace(changed.arithmetic, widening_steps=count))

    def detached(self) -> Self:
        return replace(
            self,
            hidden=self.hidden.detach(),
            weight=self.weight.detach(),
            bias=None if self.bias is None else self.bias.detach(),
            operands=tuple(operand.detach() for operand in self.operands),
        )
