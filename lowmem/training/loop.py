"""One call of `fit`: its epochs and updates, validation and callbacks."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lowmem.base.findings import warn
from lowmem.base.randomness import RandomState, global_generators
from lowmem.core.claims import as_strategies
from lowmem.errors import ConfigError
from lowmem.loss.lightning_steps import RunPosition
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.step.step import Step
from lowmem.training.budgeted_runner import BudgetedRunner
from lowmem.training.callbacks import Event, SaveState, check_monitors, listen_for_updates
from lowmem.training.data.data_sharding import END
from lowmem.training.data.feed import Feed
from lowmem.training.progress import ProgressBar, progress_bar
from lowmem.training.resuming import settings
from lowmem.training.resuming.resumption import Resumption
from lowmem.training.resuming.script import NO_LIMITS, has_reached
from lowmem.training.run_state import RunState

if TYPE_CHECKING:
    from lowmem.training.trainer import Trainer


@dataclass
class Loop:
    """Trains a run until it has `epochs` epochs or `max_steps` updates, over all calls of `fit`."""

    trainer: "Trainer"  # It is handed to the callbacks, and validates.
    run: RunState
    val_data: Iterable[Any] | None
    epochs: int | None
    max_steps: int | None
    progress: bool | None
    _clock: float = 0.0

    def warn_if_done(self) -> bool:
        if self._is_done():
            warn(
                f"fit did nothing: the run is already at epoch {self.run.epoch} and update {self.run.step}, "
                "and `epochs` and `max_steps` are totals over all calls. Pass a larger total to train on."
            )
        return self._is_done()

    def fit(self, feed: Feed) -> None:
        run, log, counts, has_returned = self.run, self.run.call_log, (self.run.epoch, self.run.step), False
        run.follow_model()
        is_new = log.begin((self.epochs, self.max_steps), settings.settings_of(run.setup), *counts)
        try:
            if is_new and run.saved_script is None and log.previous_call_looks_unfinished():
                self._notify("_on_later_call")
            self._prepare(feed)
            self._resume_and_train(feed)
            run.switch_optimizer(training=False)
            self._notify("on_fit_end")
            has_returned = True
        except BaseException:
            feed.rewind()  # The gradients of an unfinished update are gone, so its batches must come again.
            raise
        finally:
            if is_new and not has_returned and counts == (run.epoch, run.step):
                log.forget_latest()
            else:
                run.last_settings = settings.settings_of(run.setup)
                random = run.random_state(*feed.generators)
                is_finished = has_returned and not run.stop.signals
                log.end(run.last_settings, run.epoch, run.step, random, is_finished=is_finished)

    def _prepare(self, feed: Feed) -> None:
        run, savers = self.run, [each for each in self.run.callbacks if isinstance(each, SaveState)]
        run.switch_optimizer(training=True)  # Strategies and plans try its step.
        applied = run.resolve(given := as_strategies(self.trainer.strategies))
        # Bad data and a budget that is too small must show before the weights change for good.
        if applied.changes_weights_for_good and feed.peek() is not END:
            applied.step.micro_batches(feed.peek())
            if not run.callbacks:  # One of them may yet load a later epoch.
                self._check_repeatable(feed)
        if not any(each.resume for each in savers):
            self._plan_first_batch(feed)
        (applied if run.budget is None else run.resolve(given)).prepare()
        if self.val_data is None:
            check_monitors(run.callbacks)
        self._notify("on_fit_start")
        run.follow_model()
        if savers:
            run.users_state()  # State that cannot be saved must show now, and not at the first save.

    def _resume_and_train(self, feed: Feed) -> None:
        run, call = self.run, self.run.call_log.calls[-1]
        resumption = Resumption(run, as_strategies(self.trainer.strategies))
        is_due = resumption.catch_up(feed)
        self._notify("_on_catch_up")
        if not is_due:
            if run.saved_script is not None and run.saved_script.is_loaded:
                self.warn_if_done()
            return
        if resumption.script is not None:
            if resumption.script.has_ended_an_epoch_in_its_call:
                self._notify("_on_resume")
            if self._is_done() and feed.is_used_up:  # The save came just before the last validation.
                self.epochs, self.max_steps = run.epoch + 1, None
        if call["limits"] == NO_LIMITS:
            # An epoch that `max_steps` left with no batches to go is closed on the way.
            self.epochs = call["last_epoch"] or run.epoch + (2 if feed.peek() is END else 1)
            call["last_epoch"] = self.epochs
        if not self.warn_if_done():
            self._check_repeatable(feed)
            run.switch_optimizer(training=True)
            self._plan_first_batch(feed)
            self._train(feed, resumption.modes)

    def _train(self, feed: Feed, modes: dict[nn.Module, bool]) -> None:
        run = self.run
        with (
            BudgetedRunner(run, as_strategies(self.trainer.strategies)) as runner,
            progress_bar(run.processes.is_main and self.progress, run.device, run.log) as bar,
        ):
            for module, training in modes.items():
                module.training = training
            while not self._should_stop():
                self._clock = time.perf_counter()
                if run.follow_model():
                    runner.reopen()
                run.switch_optimizer(training=True)
                with runner.step.keeping_up():
                    has_ended = self._train_to_end_of_epoch(feed, runner, bar)
                if has_ended:
                    self._end_epoch(feed, bar)
        runner.step.sync.share_buffers(running_averages=True)

    def _train_to_end_of_epoch(self, feed: Feed, runner: BudgetedRunner, bar: ProgressBar | None) -> bool:
        """Return False if it stopped before the end."""
        run, is_watched = self.run, listen_for_updates(self.run.callbacks)
        feed.peek()  # Its length is known once the epoch is open.
        if bar:
            bar.start_epoch(run.epoch, feed.position, feed.length)
        run.processes.tell()  # The next chance to hear of a failure may be the end of an update.
        while self._next_batch(feed, runner.step) is not END:
            step_before = run.step
            run.setup.objective.lightning.position = RunPosition(run.epoch, run.step, feed.position)
            runner.train_on(feed.peek())
            feed.advance()
            if runner.step.is_between_updates:
                feed.end_before(runner.step.missing_batches)
                feed.mark()
            if is_watched or feed.may_read_the_run or run.step + 1 == self.max_steps:
                run.confirm()  # Otherwise the next batch is loaded first, while the device works.
            if bar and feed.position <= (feed.length or feed.position):
                bar.advance()
            self._after_any_update(step_before)
            if (
                runner.step.is_between_updates
                and self._stops_before_update(feed, runner)
                and not feed.is_used_up
            ):
                return False
        step_before = run.step
        runner.flush()
        feed.mark()
        self._after_any_update(step_before)
        return True

    def _after_any_update(self, step_before: int) -> None:
        self._count_time()
        if self.run.step > step_before:
            self._notify("on_update")

    def _end_epoch(self, feed: Feed, bar: ProgressBar | None) -> None:
        run = self.run
        if self.val_data is not None or run.callbacks:
            run.switch_optimizer(training=False)
        scores = {} if self.val_data is None else self.trainer.evaluate(self.val_data)
        self._count_time()
        figures = {f"val_{name}": value for name, value in scores.items()}
        run.log.end_epoch({**figures, "seconds": run.epoch_seconds})
        run.epoch, run.epoch_seconds = run.epoch + 1, 0.0
        feed.restart()
        feed.epoch = run.epoch
        if isinstance(run.scheduler, ReduceLROnPlateau):
            if "loss" not in scores:
                raise ConfigError("ReduceLROnPlateau needs a validation loss. Return 'loss' from eval_fn.")
            run.scheduler.step(scores["loss"])
        elif run.scheduler is not run.setup.scheduler:
            run.scheduler.step()
        if bar:
            bar.end_epoch(run.epoch)
        self._notify("on_epoch_end")

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.run.epoch_seconds += self._clock - before

    def _notify(self, event: Event) -> None:
        for callback in self.run.callbacks:
            if (method := getattr(callback, event)) is not None:
                method(self.trainer)

    def _is_done(self) -> bool:
        return has_reached((self.epochs, self.max_steps), self.run.epoch, self.run.step)

    def _should_stop(self) -> bool:
        """All processes must ask at the same points, and they get the same answer."""
        return self._is_done() or self.run.stop.share(self.run.processes)[0]

    def _next_batch(self, feed: Feed, step: Step) -> Any:
        """Within an update the processes do not ask each other. If the data ends, NO_BATCH fills it."""
        run = self.run
        if run.processes.count > 1 and not step.is_between_updates and run.budget is None:
            feed.settle(is_over=False)
        return feed.peek()

    def _stops_before_update(self, feed: Feed, runner: BudgetedRunner) -> bool:
        """As `_should_stop`. The same message says who has a next batch, and what that batch needs."""
        run = self.run
        if run.processes.count == 1 or self._is_done() or feed.is_settled or not feed.should_last_for(1):
            return self._should_stop()
        undrawn, note = RandomState([run.device], [*global_generators(), *feed.generators]), None
        if not run.stop.is_made:
            note = [feed.draw() is not NO_BATCH, runner.announce(feed.draw())]
        stops, notes = run.stop.share(run.processes, note)
        if stops:
            if note is not None:  # This process has drawn before it knew.
                feed.put_back(undrawn, RandomState([run.device], [*global_generators(), *feed.generators]))
            return True
        have_batches, announced = zip(*notes, strict=True)
        feed.settle(is_over=not any(have_batches))
        if any(have_batches):
            runner.expect(announced, feed.should_last_for(runner.step.batches_per_update))
        return False

    def _check_repeatable(self, feed: Feed) -> None:
        if self.epochs is not None and isinstance(feed.data, Iterator) and self.epochs > self.run.epoch + 1:
            raise ConfigError(
                "train_data is an iterator, which can be read only once, so it cannot fill several epochs. "
                "Pass a DataLoader or a list."
            )

    def _plan_first_batch(self, feed: Feed) -> None:
        run = self.run
        if run.budget is not None and run.to_resume is None and feed.peek() is not END:
            applied = run.resolve(as_strategies(self.trainer.strategies))
            run.budget.check(feed.peek(), applied.changes_weights_for_good and not run.step)
