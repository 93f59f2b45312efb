"""The memory of one step at each allocation, and what further levers could make of it at best."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lowmem.planning.choices import Choice
from lowmem.trials.recording import Phase
from lowmem.trials.step_memory import CATEGORIES, Change, overhead_in, with_blocks

_WEIGHTS, _GRADIENTS, _OPTIMIZER, _ACTIVATIONS, _BATCH, _OTHER = range(len(CATEGORIES))


@dataclass(frozen=True)
class MemoryCurve:
    """Attributes:
    passes: A row of bytes by category for each high point of forward and backward.
    update: The same for the update.
    samples: How many ran at once.
    overhead: What no lever changes. The rows leave it out.
    """

    choice: Choice
    passes: np.ndarray
    update: np.ndarray
    samples: int
    overhead: int = 0
    _bounds: dict[Any, int] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, choice: Choice, events: list[Any], samples: int) -> "MemoryCurve":
        """From a first step. The state that it leaves is counted from the start, as in every later one."""
        held, rows = dict.fromkeys(CATEGORIES, 0), {True: [[0] * 6], False: [[0] * 6]}
        phase, rising = None, False
        for event in with_blocks(events):
            if isinstance(event, Change):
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
    def moving(self) -> int:
        """The most that forward and backward hold for the samples."""
        return int((self.passes[:, _ACTIVATIONS] + self.passes[:, _OTHER]).max())

    def grown(self, moving: float, batch: float, samples: int) -> "MemoryCurve":
        """For more samples, given the factors by which activations and the batch grow."""
        passes, update = self.passes * [1, 1, 1, moving, batch, moving], self.update * [1, 1, 1, 1, batch, 1]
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
        if _is_piecewise(choice) and not _is_piecewise(own):
            update[:, _OTHER] = 0
        return int(max(passes.sum(1).max(), update.sum(1).max())) + self.overhead


def _is_piecewise(choice: Choice) -> bool:
    return bool(choice.in_backward or choice.state or choice.precision == "half")
