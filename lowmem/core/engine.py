"""An `update` part that several strategies build together. It is not public, so it may still change."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from lowmem.distributed.processes import Processes


class Sweep(ABC):
    """A backward pass that is yet to run, and that keeps no gradient."""

    @abstractmethod
    def norm(self) -> Tensor:
        """The total norm of the gradients, from a pass that changes nothing."""

    @abstractmethod
    def update(self, factor: float | Tensor, check: Callable[[Tensor], None] | None) -> None:
        """Run it, and update with the gradients times `factor`. `check` may repair each one first."""


class Engine(ABC):
    """Attributes:
    observer: Is shown a weight, some of its rows and their true gradient, as they are about to be used.
    """

    observer: Callable[[Tensor, slice | None, Tensor], None] | None = None

    @abstractmethod
    def __call__(self, factor: float | Tensor) -> None:
        """Update with `.grad` times `factor`."""

    @abstractmethod
    def joined(self, other: object) -> "Engine | None":
        """One that does the work of both, or None if they exclude each other."""

    @abstractmethod
    def check(self) -> None:
        """Raise if it cannot work, before anything has changed."""

    @abstractmethod
    def settle(self, weight: Tensor) -> None:
        """Bring a weight's optimizer state into the form and place that this keeps it in."""

    @property
    @abstractmethod
    def in_backward(self) -> bool:
        """Whether updates go through `sweep`."""

    @abstractmethod
    def sweep(self, loss: Tensor | None, processes: Processes) -> Sweep:
        """`loss` is None in a process that has no batch."""
