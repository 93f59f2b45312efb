"""What the passes over tiles need to know of a program, for inputs of one shape."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.tensors import is_weight
from lowmem.base.tensors import size_in_bytes
from lowmem.strategies.tiles.program import Slot, slots_in
from lowmem.strategies.tiles.trial import NormFacts, Trial

MOST_TILES = 32
TILE_SHARE = 1 / 8  # Of the inputs, outputs and weights, which stay whole whatever the tile.


@dataclass(frozen=True)
class Division:
    """How a program's tensors divide into samples.

    Attributes:
        shared: The inputs that every tile gets whole, and the results that all tiles agree on.
        smallest: The fewest samples that it can run on.
    """

    shared: frozenset[Slot]
    smallest: int


@dataclass(frozen=True)
class Form:
    """A tensor without its values. Unless it is shared, `shape` is that of one sample's part."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    bytes: int


@dataclass(eq=False)
class Anatomy:
    """Sizes are for one sample.

    Attributes:
        result: The last step's result, with slots for its tensors.
        changed: The inputs that the program writes in place.
        stages: Consecutive BatchNorm calls that do not depend on each other, and so share a pass.
        product_bytes: The output of each convolution and matrix product, in order.
        verified: Whether a backward has yet been seen to compute what its forward did.
    """

    division: Division
    result: Any
    forms: dict[Slot, Form]
    changed: list[Slot]
    norms: list[NormFacts]
    draws: bool
    saved_bytes: int
    product_bytes: list[int]
    stages: list[range] = field(init=False)
    verified: bool = False

    def __post_init__(self) -> None:
        self.stages = []
        for index, norm in enumerate(self.norms):
            joins = bool(self.stages) and norm.after < self.stages[-1].start
            self.stages.append(range(self.stages.pop().start if joins else index, index + 1))

    @classmethod
    def of(cls, trial: Trial, samples: int, division: Division) -> "Anatomy":
        def form(slot: Slot, tensor: Tensor) -> Form:
            parts = 1 if slot in division.shared else samples
            shape = (*(length // parts for length in tensor.shape[:1]), *tensor.shape[1:])
            return Form(
                shape, tensor.dtype, tensor.device, tensor.requires_grad, size_in_bytes(tensor) // parts
            )

        forms = {slot: form(slot, tensor) for slot, tensor in trial.values.items()}
        products = [size // samples for size in trial.product_bytes]
        saved = trial.saved_bytes // samples
        return cls(
            division, trial.result, forms, trial.changed, trial.norms, bool(trial.draws), saved, products
        )

    def shape_of(self, slot: Slot, samples: int) -> tuple[int, ...]:
        shape = self.forms[slot].shape
        return (
            shape if slot in self.division.shared else (*(samples * rows for rows in shape[:1]), *shape[1:])
        )

    def bytes_of(self, slots: Any) -> int:
        return sum(self.forms[slot].bytes for slot in slots if slot not in self.division.shared)

    def tile_size(self, inputs: tuple[Slot, ...], samples: int, weight_bytes: int) -> int:
        """Tiles small beside what stays whole, in a number that keeps each kernel worth its launch."""
        whole = samples * self.bytes_of({*inputs, *slots_in(self.result)}) + weight_bytes
        size = int(TILE_SHARE * whole / max(1, self.saved_bytes))
        return min(max(size, -(-samples // MOST_TILES)), -(-samples // 2))


def count_rows(tensors: list[Tensor]) -> int:
    """The number of samples: the first dimension of the first tensor that has several rows."""
    lengths = (
        tensor.shape[0] for tensor in tensors if tensor.ndim and not (tensor.is_nested or is_weight(tensor))
    )
    return next((length for length in lengths if length > 1), 1)


def rows_of(tensor: Tensor, samples: int, tile: range) -> Tensor:
    """A sample may take several rows, as in a mask with one for each attention head."""
    each = tensor.shape[0] // samples
    return tensor[tile.start * each : tile.stop * each]
