"""The steps that compute a chunk of rows, apart from the tensors that they read."""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

EarlyGradients = MutableMapping[int, Any]

_CHUNKS, _MOST_CHUNKS = 8, 256
_FEWEST_ROWS, _MOST_ROWS = 128, 1024  # Products are slow with fewer rows, and gain little from more.
_FEWEST_LOGITS = 2**18


def rows_per_chunk(given: int | None, rows: int, classes: int) -> int:
    if given is not None:
        return int(given)
    fewest = max(_FEWEST_ROWS, _FEWEST_LOGITS // classes, -(-rows // _MOST_CHUNKS))
    return max(min(-(-rows // _CHUNKS), _MOST_ROWS), fewest)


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


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class RowStep(NamedTuple):
    """A function that treats each row by itself, and changes none of its inputs.

    An input `n` is the formula's tensor `n`, and `~n` is the result of step `n`.
    """

    function: "Callable[..., Tensor] | Product"
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Product:
    """An output layer, as a step's function.

    Attributes:
        dtype: What it multiplies in.
        hidden_learns: Whether anything before it wants a gradient.
        early_gradients: Gradients that were computed with a loss and wait for backward, by the weight's id.
    """

    dtype: torch.dtype
    hidden_learns: bool
    early_gradients: EarlyGradients


@dataclass(frozen=True)
class Arithmetic:
    """All of a formula but its tensors, which a graph must hold only as saved tensors.

    Attributes:
        steps: The first is a product, and the last gives the result.
        by_row: The tensors that have a row for each row of the logits. All rows share the others.
        chunk_size: How many rows are computed at once.
        through_fp16: Whether gradients pass through fp16, and so underflow until the loss is scaled.
        is_bare: Whether the steps after the first only cast to a wider dtype.
    """

    steps: tuple[RowStep, ...]
    by_row: frozenset[int]
    chunk_size: int
    through_fp16: bool
    is_bare: bool = False

    @property
    def products(self) -> list[tuple[Product, tuple[int, ...]]]:
        """Each one with the numbers of its hidden states, its weight and any bias."""
        return [(function, inputs) for function, inputs in self.steps if isinstance(function, Product)]

    def wanted(self, needed: Sequence[bool]) -> list[bool]:
        """Which tensors get a gradient. Hidden states seem to need one whenever their layer does."""
        idle = {inputs[0] for product, inputs in self.products if not product.hidden_learns}
        return [needs and number not in idle for number, needs in enumerate(needed)]

    def evaluate(
        self, tensors: Sequence[Tensor], multiply: Callable[[Product, tuple[int, ...]], Tensor]
    ) -> Tensor:
        """The result for one chunk's tensors. Each value is dropped after its last use."""
        values = dict(enumerate(tensors))
        last_use = {number: index for index, step in enumerate(self.steps) for number in step.inputs}
        for index, (function, inputs) in enumerate(self.steps):
            if isinstance(function, Product):
                values[~index] = multiply(function, inputs)
            else:
                values[~index] = function(*(values[number] for number in inputs))
            for number in set(inputs):
                if last_use[number] == index:
                    del values[number]
        return values[~(len(self.steps) - 1)]
