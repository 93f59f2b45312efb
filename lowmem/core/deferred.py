"""Outputs whose values are computed only if they are read. A strategy may return them from a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from lowmem.base.nested import map_tensors

_expected: ContextVar[bool] = ContextVar("deferred_expected", default=False)


class Deferred(Tensor):
    """A tensor whose values are computed only if they are read."""

    def computed(self) -> Tensor:
        """The ordinary tensor that this stands for."""
        raise NotImplementedError

    def with_graph(self, start: Callable[[Tensor], Tensor]) -> Tensor:
        """Like `start(self)`, for a function that only gives a tensor a new graph, but still deferred."""
        raise NotImplementedError


def computed(value: Any) -> Any:
    """`value` with ordinary tensors in place of deferred ones."""
    return map_tensors(lambda tensor: tensor.computed() if isinstance(tensor, Deferred) else tensor, value)


def are_expected() -> bool:
    return _expected.get()


@contextmanager
def expecting() -> Iterator[None]:
    """Allow deferred outputs without a graph, for a caller that is done with them before any update."""
    token = _expected.set(True)
    try:
        yield
    finally:
        _expected.reset(token)
