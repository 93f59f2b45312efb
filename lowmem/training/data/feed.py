"""The position in the data, which lasts from one call of `fit` to the next, and through a save."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lowmem.base.findings import warn
from lowmem.base.nested import describe
from lowmem.base.randomness import RandomState, global_generators
from lowmem.distributed.processes import Processes
from lowmem.errors import ConfigError, require_instance
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.training.data.data_sharding import END, DataSharder, generators_in, parts_of
from lowmem.training.saving.format import SavedPosition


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


def length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader has __len__ even over a dataset that has none.
        return None


def _loads_apart(data: Any) -> bool:
    """Return whether it is a loader that only looks samples up, or whose workers have their own copy."""
    return isinstance(data, DataLoader) and (
        data.num_workers > 0 or not isinstance(data.dataset, IterableDataset)
    )


class Feed:
    """Gives the batches of some data, one epoch after another, to all processes in step.

    Attributes:
        epoch: The number that samplers with `set_epoch` are given. None leaves them alone.
        may_read_the_run: Whether making a batch may use the model or the step count, as a generator may.
    """

    def __init__(self, data: Iterable[Any], name: str, processes: Processes, *, training: bool) -> None:
        check_data(name, data)
        self.data, self._name, self._processes = data, name, processes
        self.epoch: int | None = None
        self.may_read_the_run = not (isinstance(data, Sequence) or _loads_apart(data))
        self._sharder = DataSharder(data, processes, each_sample_once=not training)
        self.generators = generators_in(parts_of(data))
        self._used = 0  # Batches of this epoch, counted over all processes, as `_total` is.
        self._total: int | None = None
        self._batches: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._epoch_start: tuple[RandomState, bool] | None = None
        self._mark: tuple[int, RandomState | None] = 0, None
        self._has_failed = False
        # An iterator cannot be opened again, so its batches are kept from the mark on.
        self._is_iterator = isinstance(data, Iterator)
        self._since_mark: list[Any] = []
        self._drawn: list[Any] = []  # These come before any that the data has yet to give.
        self._after_drawing: RandomState | None = None

    @property
    def position(self) -> int:
        return -(-self._used // self._processes.count)

    @property
    def length(self) -> int | None:
        return None if self._total is None else -(-self._total // self._processes.count)

    def should_last_for(self, batches: int) -> bool:
        """Whether some process has that many more, as far as the data's length tells."""
        return self._total is None or self._used + (batches - 1) * self._processes.count < self._total

    @property
    def is_used_up(self) -> bool:
        """Only data with a length shows that it has ended without another batch being drawn."""
        return (self.is_settled or not self.should_last_for(1)) and self.peek() is END

    @property
    def is_settled(self) -> bool:
        """Whether `peek` has its answer already."""
        return bool(self._ahead)

    def draw(self) -> Any:
        """Return this process's next batch, or NO_BATCH. It becomes that of `peek` through `settle`."""
        if not self._drawn:
            self._drawn.append(self._draw())
        elif self._after_drawing is not None:
            self._after_drawing.restore()
        self._after_drawing = None
        return self._drawn[0]

    def put_back(self, before: RandomState, after: RandomState) -> None:
        """Keep the drawn batch for later. Until then the generators are as before, which a save needs."""
        self._after_drawing = after
        before.restore()

    def settle(self, is_over: bool) -> None:
        """Take in whether the data of all processes has ended."""
        self.draw()
        batch = self._drawn.pop(0)
        self._ahead.append(END if is_over else batch)

    def end_before(self, batches: int) -> None:
        """Take in that no process had the latest so many batches, which were settled without asking."""
        if batches:
            self._used, self._ahead = self._used - batches * self._processes.count, [END]

    def peek(self) -> Any:
        """Return the next batch without using it up, or NO_BATCH if only other processes have one, or END."""
        if not self._ahead:
            self.settle(is_over=not self._processes.any(self.draw() is not NO_BATCH))
        if self._ahead[0] is END and self._used == 0:
            self.restart()
            raise no_batches(self._name)
        return self._ahead[0]

    def advance(self) -> None:
        if self._is_iterator and self.epoch is not None:
            self._since_mark += self._ahead
        self._ahead.clear()
        self._used += self._processes.count

    def mark(self) -> None:
        """Note that every batch used so far is part of a finished update."""
        self._mark = self._used, RandomState((), self.generators) if self.generators else None
        self._since_mark.clear()

    def rewind(self) -> None:
        """Go back to the mark, after an error. Data that must be opened again is left until it is needed."""
        (used, generators), is_at_end = self._mark, bool(self._ahead) and self._ahead[0] is END
        # One of several processes cannot know how far the others came, and all must open the data together.
        if used == self._used and (is_at_end or not (self._has_failed or self._processes.count > 1)):
            return
        if self._is_iterator:
            self._drawn[:0] = [*self._since_mark, *([] if is_at_end else self._ahead)]
        elif used:
            self._batches, self._drawn = None, []
            if generators is not None:
                generators.restore()
        else:
            if self._epoch_start is not None:
                self._epoch_start[0].restore()
                self._sharder.set_live_workers(self._epoch_start[1])
            self.restart()
        self._used, self._ahead, self._since_mark = used, [], []

    def restart(self) -> None:
        self._batches, self._ahead, self._used, self._epoch_start = None, [], 0, None
        self._mark, self._since_mark, self._drawn = (0, None), [], []

    def state_dict(self) -> SavedPosition:
        start, had_workers = self._epoch_start or (None, self._sharder.has_live_workers)
        ended = bool(self._ahead) and self._ahead[0] is END
        return SavedPosition(
            used=self._used,
            total=self._total,
            divided=self._sharder.is_divided,
            ended=ended,
            live_workers=self._sharder.has_live_workers if ended else had_workers,
            epoch_start=start.state_dict() if start else None,
            generators=RandomState((), self.generators).state_dict(),
        )

    def load_state_dict(self, state: SavedPosition) -> None:
        """Shuffle as that epoch did and pass over what it used. This draws from the global generators."""
        if self._is_iterator and self._batches is not None:
            while self._used < state["used"] and self.peek() is not END:
                self.advance()
                self.mark()
            return
        self.restart()
        self._sharder.set_live_workers(state["live_workers"])
        if state["ended"]:
            self._ahead, self._used, self._total = [END], state["used"], state["total"]
        elif state["epoch_start"] is not None:
            self._used = self._in_own_batches(state["used"], state["total"], state["divided"])
            self._random_state().load_state_dict(state["epoch_start"]).restore()
            self._open()
        RandomState((), self.generators).load_state_dict(state["generators"]).restore()
        self.mark()

    def _in_own_batches(self, used: int, saved_total: int | None, divided: bool) -> int:
        """Return the position at the same share of the epoch, which another batch size would shift."""
        total = self._count_batches(divided)
        if not (saved_total and total) or total == saved_total:
            return used
        if used * total % saved_total:
            warn(
                f"The saved epoch had {saved_total} batches and this data has {total}, so the run "
                "resumes at the same share of the epoch, and a few samples may repeat or be left out."
            )
        return round(used * total / saved_total)

    def _random_state(self) -> RandomState:
        return RandomState((), [*global_generators(), *self.generators])

    def _draw(self) -> Any:
        had_failed, self._has_failed = self._has_failed, True
        batch = next(self._reopen() if self._batches is None else self._batches, NO_BATCH)
        if had_failed and self._is_iterator:
            cause = f"{self._name} is an iterator that raised an error, and it cannot be read again"
            if batch is NO_BATCH:
                raise ConfigError(f"{cause}. Pass a new one, or a DataLoader or list, which can.")
            warn(f"{cause}, so the batch that failed may be left out. Pass a DataLoader or a list.")
        self._has_failed = False
        return batch

    def _reopen(self) -> Iterator[Any]:
        """Open the epoch, in the same order as before if an error has closed it."""
        if self._epoch_start is None:
            return self._open()
        start, had_workers = self._epoch_start
        with self._random_state().rewound():
            self._sharder.set_live_workers(had_workers)
            start.restore()
            return self._open()

    def _open(self) -> Iterator[Any]:
        for part in parts_of(self.data) if self.epoch is not None else ():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(self.epoch)
        self._epoch_start = self._random_state(), self._sharder.has_live_workers
        self._batches = self._sharder.open(self._used)
        self._total = self._count_batches(self._sharder.is_divided)
        return self._batches

    def _count_batches(self, divided: bool) -> int | None:
        lengths = self._processes.tell(length_of(self.data))
        return None if None in lengths else max(lengths) * (len(lengths) if divided else 1)
