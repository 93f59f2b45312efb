"""The processes of one run, and the small messages by which they stay in step."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from lowmem import errors
from lowmem.errors import LowmemError

_ANNOUNCED = "_lowmem_announced"


class Processes:
    """The processes of a run, as one of them sees them. By default there is only this one.

    Attributes:
        host_group: Carries messages and CPU tensors, so that they never wait for a GPU.
    """

    def __init__(self, rank: int = 0, count: int = 1, host_group: Any = None) -> None:
        self.rank, self.count, self.host_group = rank, count, host_group

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def exchange(self, message: Any = None) -> list[Any]:
        """Every process's message, in the order of their ranks. Raises if one of them has failed."""
        if self.count == 1:
            return [message]
        replies = self._gather(message, failure=None)
        for rank, (_, failure) in enumerate(replies):
            if failure is not None:
                name, text = failure
                kind: Any = getattr(errors, name, None)
                known = isinstance(kind, type) and issubclass(kind, LowmemError)
                error = (kind if known else LowmemError)(f"Process {rank} failed with {name}: {text}")
                raise announced(error)
        return [reply for reply, _ in replies]

    def from_main(self, message: Any) -> Any:
        return self.exchange(message if self.is_main else None)[0]

    def any(self, flag: bool) -> bool:
        return any(self.exchange(flag))

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one process fails inside, all raise: the failure takes the place of its next message."""
        try:
            yield
        except Exception as error:
            if self.count > 1 and not getattr(error, _ANNOUNCED, False):
                with suppress(RuntimeError):  # The others may be gone already.
                    self._gather(None, failure=(type(announced(error)).__name__, str(error)))
            raise
        self.exchange()

    def _gather(self, message: Any, failure: tuple[str, str] | None) -> list[Any]:
        replies: list[Any] = [None] * self.count
        dist.all_gather_object(replies, (message, failure), group=self.host_group)
        return replies


def announced(error: BaseException) -> BaseException:
    """Marks an error that the other processes know of, or cannot be told of."""
    setattr(error, _ANNOUNCED, True)
    return error


ALONE = Processes()
