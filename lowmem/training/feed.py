"""The position in the training data, which lasts from one call of `fit` to the next."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from lowmem.core.batches import describe
from lowmem.core.errors import ConfigError, require_instance

END: Any = object()


def check_data(name: str, data: Any) -> None:
    require_instance(name, data)
    is_samples = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if is_samples or isinstance(data, Tensor | Mapping | str) or not iterable:
        raise ConfigError(
            f"{name} is {describe(data)}, not an iterable of batches. "
            "Wrap a dataset in a DataLoader, and a single batch in a list."
        )


def no_batches(name: str) -> ConfigError:
    return ConfigError(
        f"{name} is empty: it gave no batches. Check that it has samples, and at least a batch of them if "
        "it drops the last. A generator can be read only once, so to repeat it pass a DataLoader or a list."
    )


class Feed:
    """One epoch after another of the same data."""

    def __init__(self, data: Iterable[Any]) -> None:
        check_data("train_data", data)
        self.data = data
        self.position = 0
        self._batches: Iterator[Any] | None = None
        self._ahead: list[Any] = []

    @property
    def length(self) -> int | None:
        try:
            return len(self.data) if isinstance(self.data, Sized) else None
        except TypeError:  # A DataLoader has __len__ even over a dataset that has none.
            return None

    def peek(self) -> Any:
        """The next batch, or END, without using it up."""
        if not self._ahead:
            if self._batches is None:
                self._batches = iter(self.data)
            self._ahead.append(next(self._batches, END))
        if self._ahead[0] is END and self.position == 0:
            self.restart()
            raise no_batches("train_data")
        return self._ahead[0]

    def advance(self) -> None:
        self._ahead.clear()
        self.position += 1

    def restart(self) -> None:
        self._batches, self._ahead, self.position = None, [], 0
