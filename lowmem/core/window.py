"""The pieces that make one update, weighted so that they equal one large batch."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowmem.core import gradients
from lowmem.core.coupling import couples_samples
from lowmem.core.denominators import Term, read_terms
from lowmem.core.errors import ConfigError, WarnOnce

EXACT_ALTERNATIVE = (
    "For the whole batch's gradients, pass the whole batch and save memory with "
    "CheckpointSequential() or CheckpointBlocks()."
)
_GIVE_WEIGHT_FN = "Pass weight_fn=lambda batch: ... to GradientAccumulation, to give the loss's denominator."


@dataclass
class Tally:
    """A running loss over pieces, equal to the loss of the pieces joined."""

    weighted_sum: Any = 0.0
    total_weight: float = 0.0
    constant: float | None = None  # The denominator, as long as it may be the same for any batch size.
    pieces: int = 0

    def add(self, loss: Tensor, weight: float, counted: bool) -> None:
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


class Weigher:
    """Finds each piece's weight, and warns where no weight could make the pieces add up."""

    def __init__(self, weight_fn: Callable[[Any], float | Tensor] | None) -> None:
        self._weight_fn = weight_fn
        self._warn = WarnOnce()
        self._first: list[float] = []
        self._checked_coupling = False

    def weigh(self, loss: Tensor, piece: Any, samples: int, window: Window) -> tuple[float, bool]:
        """The loss's denominator, and whether it is known to grow with the batch."""
        if self._weight_fn is not None and self._checked_coupling:
            return self._given_weight(self._weight_fn(piece)), True
        terms = read_terms(loss, piece, samples)
        if not self._checked_coupling:
            self._checked_coupling = samples > 1 or self._weight_fn is not None
            self._check_coupling(terms, samples)
        if self._weight_fn is not None:
            return self._given_weight(self._weight_fn(piece)), True
        self._check_terms(terms, samples, window)
        # Where terms disagree, follow the one with the most items, such as tokens over sentences.
        lead = self._first.index(max(self._first)) if len(self._first) == len(terms) else 0
        term = terms[lead] if terms[lead].denominator else max(terms, key=lambda term: term.denominator)
        return term.denominator, term.counted

    def check_precision(self, window: Window, parameters: list[Tensor]) -> None:
        pieces = window.tally.pieces
        if pieces <= 32 or "rounding" in self._warn.given:
            return
        for dtype in {gradient.dtype for gradient in gradients.gradients_of(parameters)}:
            if pieces * torch.finfo(dtype).eps > 0.25:
                self._warn(
                    "rounding",
                    f"{pieces} pieces are summed into {dtype} gradients, whose rounding loses more of each "
                    "piece as the sum grows. Use fewer, larger pieces, or fp32 weights with Autocast().",
                )

    @staticmethod
    def _given_weight(given: Any) -> float:
        try:
            weight = float(given)
        except (TypeError, ValueError, RuntimeError):
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise ConfigError(
                f"weight_fn returned {given!r}, which cannot be a denominator. "
                "Return one number from 0 up, such as the count of labelled tokens."
            )
        return weight

    def _check_coupling(self, terms: list[Term], samples: int) -> None:
        if any(couples_samples(term, samples) for term in terms):
            self._warn(
                "loss",
                "The loss mixes the samples of a batch, as contrastive and Dice losses do, so accumulating "
                f"over pieces trains on a different loss. {EXACT_ALTERNATIVE}",
            )

    def _check_terms(self, terms: list[Term], samples: int, window: Window) -> None:
        denominators = [term.denominator for term in terms]
        if window.tally.pieces == 0:
            self._first = denominators
        if not all(term.understood for term in terms):
            self._warn(
                "loss",
                "lowmem cannot read the loss as a mean or a sum, so it weights each piece by its samples. "
                f"That is exact only for a mean over samples. {_GIVE_WEIGHT_FN} {EXACT_ALTERNATIVE}",
            )
        elif not _in_proportion(terms, self._first):
            self._warn(
                "loss",
                "The loss adds terms with different denominators, such as tokens and sentences, or a mean "
                "and a sum, so no one weight for each piece gives the whole batch's gradients. "
                f"Reduce all terms alike. {EXACT_ALTERNATIVE}",
            )
        elif window.tally.constant and _may_be_count(terms[0], samples, window.tally.constant):
            self._warn(
                "loss",
                f"The loss is a sum divided by the Python number {window.tally.constant:g} in each piece, "
                "which lowmem takes for a constant. If it is a count, divide by a tensor instead. "
                f"Otherwise ignore this. {_GIVE_WEIGHT_FN}",
            )


def _in_proportion(terms: list[Term], first: list[float]) -> bool:
    if len({term.counted for term in terms}) > 1:
        return False
    if len(terms) != len(first):  # One term for each time step, say.
        return len({term.denominator for term in terms}) == 1
    now = [term.denominator for term in terms]
    return all(
        math.isclose(a * sum(first), b * sum(now), rel_tol=1e-4) for a, b in zip(now, first, strict=True)
    )


def _may_be_count(term: Term, samples: int, constant: float) -> bool:
    return not term.counted and term.denominator == constant and max(3, samples) <= constant <= term.items
