"""The calls of the model that one forward makes, and those that the next is expected to make."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from lowmem.core.record import CallRecord
from lowmem.planning.recording.recordings import MOST_GROWTH, InputSize, Recordings

_TOLERANCE = 1.1  # Sizes are rounded when they are scaled.


def _weight(record: CallRecord) -> float:
    """A frozen module makes the same tensors as one that trains, and saves fewer."""
    return record.size + record.saved_bytes


@dataclass
class Calls:
    """For each module, its largest call, whose `repeats` stand for all of them."""

    records: dict[nn.Module, CallRecord] = field(default_factory=dict)

    def add(self, module: nn.Module, record: CallRecord) -> None:
        earlier = self.records.get(module, replace(record, repeats=0.0))
        largest = max(earlier, record, key=_weight)
        total = earlier.size * earlier.repeats + record.size * record.repeats
        self.records[module] = replace(largest, repeats=total / largest.size if largest.size else 1.0)

    def covers(self, other: "Calls") -> bool:
        return all(
            (ours := self.records.get(module)) is not None
            and theirs.size <= _TOLERANCE * ours.size
            and theirs.saved_bytes <= _TOLERANCE * ours.saved_bytes
            and theirs.size * theirs.repeats <= _TOLERANCE * ours.size * ours.repeats
            for module, theirs in other.records.items()
        )

    def with_room_for(self, other: "Calls") -> "Calls":
        larger = {key: each for key, each in other.records.items() if not self.covers(Calls({key: each}))}
        for module in larger.keys() & self.records.keys():
            ours, theirs = self.records[module], larger[module]
            largest = max(ours, theirs, key=_weight)
            total = max(each.size * each.repeats for each in (ours, theirs))
            larger[module] = replace(largest, repeats=total / largest.size)
        return Calls(self.records | larger)


@dataclass(frozen=True)
class Expectation:
    """The calls that earlier forwards made, for an input of this size."""

    size: InputSize
    calls: Calls

    def at(self, size: InputSize, recordings: Recordings) -> Calls | None:
        """None if the input is too much larger to tell."""
        if (growth := self.size.growth_to(size))[0] > MOST_GROWTH:
            return None
        return Calls(
            {module: recordings.scaled(each, *growth) for module, each in self.calls.records.items()}
        )


class GraphWatch:
    """A hook for the nodes of a call's outputs. It lives as long as their graph does."""

    lowmem_observer = True

    def __init__(self, forward: "Pass") -> None:
        self._forward = weakref.ref(forward)

    def __call__(self, _: Any) -> None:
        if (forward := self._forward()) is not None:
            forward.on_backward()


@dataclass(eq=False)
class Pass:
    """One forward of the loop, from its first call of the model until backward.

    Attributes:
        allowed: The calls that the plan has room for.
        kept: What the calls so far are calculated to keep.
        was_foreseen: Whether the plan that it began with had room for all its calls.
    """

    size: InputSize
    allowed: Calls
    on_backward: Any
    made: Calls = field(default_factory=Calls)
    count: int = 0
    kept: float = 0.0
    was_foreseen: bool = True
    has_reached_backward: bool = False
    is_differentiated: bool = False
    differentiates_inputs: bool = False
    outputs: list[weakref.ref[Tensor]] = field(default_factory=list)
    watches: "weakref.WeakSet[GraphWatch]" = field(default_factory=weakref.WeakSet)

    @property
    def is_over(self) -> bool:
        """A graph that is dropped without a backward ends it too, unless a second graph was made from it."""
        return self.has_reached_backward or (
            self.count > 0 and not self.watches and not self.is_differentiated
        )
