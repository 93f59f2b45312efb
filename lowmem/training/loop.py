"""One call of `fit`: epochs, updates, validation and callbacks, in that order of nesting."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lowmem.base.findings import warn
from lowmem.errors import ConfigError
from lowmem.training.budgeted_runner import BudgetedRunner
from lowmem.training.data.data_sharding import END
from lowmem.training.data.feed import Feed
from lowmem.training.progress import Bar
from lowmem.training.run_state import RunState


@dataclass(frozen=True)
class Length:
    """A run's totals, over all calls of `fit`."""

    epochs: int | None
    max_steps: int | None

    def is_reached(self, run: RunState) -> bool:
        return (self.epochs is not None and run.epoch >= self.epochs) or (
            self.max_steps is not None and run.step >= self.max_steps
        )

    def is_over(self, run: RunState) -> bool:
        """Asked before any training, so that it warns."""
        if self.is_reached(run):
            warn(
                f"fit did nothing: the run is already at epoch {run.epoch} and update {run.step}, and "
                "`epochs` and `max_steps` are totals over all calls. Pass a larger total to train on."
            )
        return self.is_reached(run)

    def completed(self, run: RunState, feed: Feed) -> "Length":
        if self.epochs is None and self.max_steps is None:
            # An epoch that `max_steps` left with no batches to go is closed on the way.
            return Length(run.epoch + (2 if feed.peek() is END else 1), None)
        if self.epochs is not None and isinstance(feed.data, Iterator) and self.epochs > run.epoch + 1:
            raise ConfigError(
                "train_data is an iterator, which can be read only once, so it cannot fill several epochs. "
                "Pass a DataLoader or a list."
            )
        return self


@dataclass
class Loop:
    """Attributes:
    notify: Calls a method of every callback, by name.
    is_watched: Whether any callback listens for updates.
    should_stop: Is asked by all processes at the same points, and gives them the same answer.
    """

    run: RunState
    feed: Feed
    stepping: BudgetedRunner
    length: Length
    bar: Bar
    epoch_scheduler: Any
    validate: Callable[[], dict[str, float]]
    notify: Callable[[str], None]
    should_stop: Callable[[], bool]
    is_watched: bool
    _clock: float = 0.0

    def __call__(self) -> None:
        while not (self.length.is_reached(self.run) or self.should_stop()):
            self._clock = time.perf_counter()
            if self._train_to_end_of_epoch():
                self._end_epoch()

    def _train_to_end_of_epoch(self) -> bool:
        feed = self.feed
        feed.peek()  # Its length is known once the epoch is open.
        self.bar.start_epoch(self.run.epoch, feed.position, feed.length)
        while feed.peek() is not END:
            step_before = self.run.step
            self.stepping.step(feed.peek())
            feed.advance()
            if self.is_watched or feed.may_read_the_run or self.run.step + 1 == self.length.max_steps:
                self.stepping.confirm()  # Otherwise the next batch is loaded first, while the device works.
            self.bar.advance(self.run.history)
            self._after_any_update(step_before)
            pausing = self.stepping.is_between_updates and (
                self.length.is_reached(self.run) or self.should_stop()
            )
            if pausing and not feed.is_used_up:
                return False
        step_before = self.run.step
        self.stepping.flush()
        self._after_any_update(step_before)
        return True

    def _after_any_update(self, step_before: int) -> None:
        self._count_time()
        if self.run.step > step_before:
            self.notify("on_update")

    def _end_epoch(self) -> None:
        run, scores = self.run, self.validate()
        self._count_time()
        run.history._add(
            {**{f"val_{name}": value for name, value in scores.items()}, "seconds": run.epoch_seconds}
        )
        run.epoch, run.epoch_seconds = run.epoch + 1, 0.0
        self.feed.restart()
        self.feed.epoch = run.epoch
        if isinstance(self.epoch_scheduler, ReduceLROnPlateau):
            if "loss" not in scores:
                raise ConfigError("ReduceLROnPlateau needs a validation loss. Return 'loss' from eval_fn.")
            self.epoch_scheduler.step(scores["loss"])
        elif self.epoch_scheduler is not None:
            self.epoch_scheduler.step()
        self.bar.end_epoch(run.epoch, run.history)
        self.notify("on_epoch_end")

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.run.epoch_seconds += self._clock - before
