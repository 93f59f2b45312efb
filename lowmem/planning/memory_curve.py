"""The memory of one step over time, and the least that a stronger choice could bring it to."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lowmem.planning.choices import Choice
from lowmem.trials.step_memory import CATEGORIES, BlockChange, Phase, overhead_in, with_blocks

_WEIGHTS, _GRADIENTS, _OPTIMIZER, _ACTIVATIONS, _BATCH, _OTHER = range(len(CATEGORIES))


@dataclass(frozen=True)
class MemoryCurve:
    """The memory of a step under one choice, at each of its high points.

    Attributes:
        passes: The bytes at each high point of forward and backward, of shape (points, categories).
        update: The same for the update.
        samples: How many samples ran at once.
        overhead: The bytes that no choice changes. The rows leave them out.
    """

    choice: Choice
    passes: np.ndarray
    update: np.ndarray
    samples: int
    overhead: int = 0
    _bounds: dict[Any, int] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, choice: Choice, events: list[Any], samples: int) -> "MemoryCurve":
        """Read a first update. The state that it leaves counts from the start, as in every later one."""
        held, rows = dict.fromkeys(CATEGORIES, 0), {True: [[0] * 6], False: [[0] * 6]}
        phase, rising = None, False
        for event in with_blocks(events):
            if isinstance(event, BlockChange):
                if rising and event.size < 0 and phase:
                    rows[phase == "update"].append(list(held.values()))
                held[event.block.category] += event.size
                rising = event.size > 0
            elif isinstance(event, Phase):
                rows[phase == "update"].append(list(held.values()))
                if (phase := event.name) == "end":
                    break
        passes, update = (np.array(rows[each], dtype=np.float64) for each in (False, True))
        passes[:, _OPTIMIZER] = update[:, _OPTIMIZER] = held["optimizer"]
        return cls(choice, passes, update, samples, overhead_in(events))

    @property
    def peak(self) -> int:
        return sum(self.breakdown.values())

    @property
    def breakdown(self) -> dict[str, int]:
        rows = np.concatenate([self.passes, self.update])
        found = dict(zip(CATEGORIES, map(int, rows[rows.sum(1).argmax()]), strict=True))
        return found | {"other": found["other"] + self.overhead}

    def highest(self, category: str) -> int:
        return int(max(rows[:, CATEGORIES.index(category)].max() for rows in (self.passes, self.update)))

    @property
    def for_samples(self) -> int:
        """The most that forward and backward hold for the samples."""
        return int((self.passes[:, _ACTIVATIONS] + self.passes[:, _OTHER]).max())

    def grown(self, factor: float, batch: float, samples: int) -> "MemoryCurve":
        """The curve for more samples, given the factors by which activations and the batch grow."""
        passes, update = self.passes * [1, 1, 1, factor, batch, factor], self.update * [1, 1, 1, 1, batch, 1]
        return replace(self, passes=passes, update=update, samples=samples)

    def bound(self, choice: Choice, dropped: float = 0.0) -> int:
        """The least that `choice` could need, if it also drops this share of the activations."""
        key = choice.piece, choice.in_backward, choice.state, choice.precision, dropped
        if key not in self._bounds:
            self._bounds[key] = self._bound(choice, dropped)
        return self._bounds[key]

    def _bound(self, choice: Choice, dropped: float) -> int:
        own, passes, update = self.choice, self.passes.copy(), self.update.copy()
        lost = dropped * passes[:, _ACTIVATIONS].max()
        passes[:, _ACTIVATIONS] = np.maximum(passes[:, _ACTIVATIONS] - lost, 0)
        if dropped == 1:
            passes[:, _OTHER] = 0  # Tiles shrink the kernels' workspaces too.
        if choice.piece:
            passes[:, [_ACTIVATIONS, _OTHER]] *= min(1, choice.piece / self.samples)
            passes[:, _GRADIENTS] = np.maximum(passes[:, _GRADIENTS], update[:, _GRADIENTS].max())
        for rows in (passes, update):
            if choice.in_backward and not own.in_backward:
                rows[:, _GRADIENTS] = 0
            if choice.state != own.state:
                rows[:, _OPTIMIZER] *= 0.25 if choice.state == "quantize" else 0
            if choice.precision != own.precision:
                rows[:, [_ACTIVATIONS, _OTHER] if choice.precision == "autocast" else slice(None)] *= 0.5
        if _updates_in_chunks(choice) and not _updates_in_chunks(own):
            update[:, _OTHER] = 0
        return int(max(passes.sum(1).max(), update.sum(1).max())) + self.overhead


def _updates_in_chunks(choice: Choice) -> bool:
    return bool(choice.in_backward or choice.state or choice.precision == "half")
