"""The pieces that make one update, weighted so that they equal one large batch."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from lowmem.core import gradients


@dataclass
class Tally:
    """A running loss over pieces, equal to the loss of the pieces joined."""

    weighted_sum: Any = 0.0
    total_weight: float = 0.0
    constant: float | None = None  # The denominator, as long as it may be the same for any batch size.
    pieces: int = 0

    def add(self, loss: Tensor | float, weight: float, counted: bool) -> None:
        still_constant = not counted and (self.pieces == 0 or self.constant == weight)
        self.constant = weight if still_constant else None
        self.weighted_sum = self.weighted_sum + loss * weight
        self.total_weight += weight
        self.pieces += 1

    @property
    def denominator(self) -> float:
        return self.constant or self.total_weight

    @property
    def loss(self) -> Tensor:
        return self.weighted_sum / self.denominator


@dataclass
class Window:
    """What has been gathered towards the next update.

    The gradients hold the sum of `weight * loss / unit` over the pieces. `unit` is a guess at the
    final denominator, so that they have their true size from the start, which fp16 needs.
    """

    tally: Tally = field(default_factory=Tally)
    batches: int = 0
    samples: int = 0
    unit: float = 0.0
    scalars: dict[str, list[Any]] = field(default_factory=dict)  # Each name's sum and sample count.

    def share(self, weight: float, counted: bool, expected_pieces: int, parameters: list[Tensor]) -> float:
        """What to multiply the next piece's loss by."""
        if not self.unit:
            self.unit = weight * (expected_pieces if counted else 1)
        if weight > self.unit:
            growth = 2.0 ** math.ceil(math.log2(weight / self.unit))  # A power of two is free of rounding.
            gradients.multiply(parameters, 1 / growth)
            self.unit *= growth
        return weight / self.unit

    @property
    def gradient_factor(self) -> float:
        return self.unit / self.tally.denominator

    def log(self, scalars: dict[str, Tensor | float], samples: int) -> None:
        self.samples += samples
        for name, value in scalars.items():
            total, count = self.scalars.get(name, (0.0, 0))
            self.scalars[name] = [total + value * samples, count + samples]

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Window":
        return cls(**{**state, "tally": Tally(**state["tally"]), "scalars": dict(state["scalars"])})
