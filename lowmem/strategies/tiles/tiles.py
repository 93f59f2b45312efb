"""A batch's tiles, each of which draws the same random numbers in every pass."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import accumulate, pairwise

from lowmem.base.randomness import RandomState


class Tiles:
    """Even tiles of at most `size` samples. That limit gives way where it would leave one below `smallest`.

    Args:
        dry: Whether this is a run without values, in which later tiles would only repeat the second.
    """

    def __init__(
        self, samples: int, size: int, smallest: int, random_state: Callable[[], RandomState], dry: bool
    ) -> None:
        self.count = count = max(1, min(-(-samples // size), samples // smallest))
        lengths = [samples // count + (index < samples % count) for index in range(count)]
        self._ranges = [
            range(*pair) for pair in pairwise(accumulate(lengths[: 2 if dry else None], initial=0))
        ]
        self._random_state = random_state
        self._starts = {self._ranges[0]: random_state()}

    def each(self, *, moves_on: bool = False, noting: bool = False) -> Iterator[range]:
        """Args:
        moves_on: Leave the generators where this pass ends.
        noting: Note where each tile's draws begin, for later passes that do not finish their tiles.
        """
        with nullcontext() if moves_on else self._random_state().rewound():
            for tile in self._ranges:
                if noting and tile not in self._starts:
                    self._starts[tile] = self._random_state()
                if tile in self._starts:  # Also just after noting, since restoring resets cuDNN's dropout.
                    self._starts[tile].restore()
                yield tile
