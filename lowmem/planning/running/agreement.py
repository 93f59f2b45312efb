"""Makes all processes step under one plan, without a message for as long as nothing changes."""

from typing import NamedTuple

from lowmem.core.strategy import Strategy
from lowmem.distributed.processes import Processes


class Proposal(NamedTuple):
    """One process's plan for its own batch.

    Attributes:
        size: The number of elements in the batch.
        is_planned: False if the step's calls of the model will show only as it runs.
        generation: The planner's, when it made the plan.
    """

    size: int
    strategies: tuple[Strategy, ...]
    is_planned: bool
    generation: int


class Agreement:
    """All processes must update in the same way, so the one with the largest batch decides.

    Attributes:
        stands: Whether the next step repeats the latest plan. All processes must give it the same value.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._sent: Proposal | None = None
        self._agreed: Proposal | None = None
        self.stands = self._has_repeated = False

    def is_settled(self, generation: int) -> bool:
        """Whether this process has proposed the same twice in a row, and has learned nothing since."""
        return self._has_repeated and self._sent is not None and self._sent.generation == generation

    def reach(self, own: Proposal, processes: Processes) -> Proposal:
        self._has_repeated = own == self._sent and own.is_planned
        if self._agreed is None or not self.stands or processes.count == 1:
            self._sent, self._agreed = own, max(processes.exchange(own), key=lambda each: each.size)
        return self._agreed
