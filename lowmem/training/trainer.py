"""The training loop."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import nn

from lowmem.base.devices import Device, choose_device, without_autotuning
from lowmem.base.findings import Finding, warning_only_if
from lowmem.base.nested import map_tensors, to_device
from lowmem.core.claims import as_strategies
from lowmem.core.strategy import Strategy
from lowmem.distributed import launching
from lowmem.distributed.processes import ALONE
from lowmem.errors import ConfigError, require_count, require_function
from lowmem.loss.objective import Objective, call_model
from lowmem.model.modes import evaluating
from lowmem.step.applied import AppliedStrategies
from lowmem.step.setup import Setup, check_scheduler, default_optimizer
from lowmem.training.arguments import callbacks_in_order, check_interval, check_validation
from lowmem.training.budgeted_runner import BudgetedRunner
from lowmem.training.budgeting import Budgeting
from lowmem.training.callbacks import Callback, listen_for_updates
from lowmem.training.data.data_sharding import END
from lowmem.training.data.feed import Feed, check_data
from lowmem.training.evaluation import Evaluator
from lowmem.training.history import History
from lowmem.training.loop import Length, Loop
from lowmem.training.progress import progress_bar
from lowmem.training.run_state import RunState
from lowmem.training.save_state import SaveState
from lowmem.training.saving import disk, series
from lowmem.training.saving.run import opened_run, save_run
from lowmem.training.signals import StopRequest, deferred_signals


class Trainer:
    """Trains a model under memory-saving strategies.

        Trainer(model, [CheckpointSequential()], train_data=loader, loss_fn=F.cross_entropy).fit()

    Args:
        model: Stays yours: the same modules and parameter objects, with no patch left after a call.
        strategies: In any order. They may be changed between calls.
        train_data: Any iterable of batches. By default, the model's `train_dataloader()`.
        val_data: Is evaluated at the end of each epoch.
        loss_fn: For batches of `(inputs, target)`; the loss is `loss_fn(model(inputs), target)`.
        forward_fn: For any other batch; the loss is `forward_fn(model, batch)`. With neither, the
            model is called on the batch and returns its own loss.
        eval_fn: `eval_fn(model, batch)` returns `(output, target)`, or a mapping of scalars.
        metrics: Maps names to `fn(output, target)`, or to torchmetrics-style objects.
        optimizer: By default, AdamW, which is fused on a GPU.
        scheduler: A learning-rate scheduler of that optimizer.
        scheduler_interval: When it steps, "update" or "epoch". ReduceLROnPlateau needs none.
        max_grad_norm: Clips the gradients' total norm, once for each update.
        budget: Such as "8GiB", "auto" or "min". Exact strategies are added until a step fits in it, and a
            step that still runs out of memory is undone and repeated with more.
        example_batch: The batch to plan for first. By default, the first of the data.
        callbacks: Such as EarlyStopping, SaveBest, SaveState and LogTo, or your own.
        device: By default, the best one available.
        progress: Whether to show a progress bar. By default, only on a terminal or in a notebook.
    """

    def __init__(
        self,
        model: nn.Module,
        strategies: Iterable[Strategy] = (),
        *,
        train_data: Iterable[Any] | None = None,
        val_data: Iterable[Any] | None = None,
        loss_fn: Callable[..., Any] | None = None,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        eval_fn: Callable[[Any, Any], Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        scheduler_interval: Literal["update", "epoch"] | None = None,
        max_grad_norm: float | None = None,
        budget: int | str | None = None,
        example_batch: Any = None,
        callbacks: Iterable[Callback] = (),
        device: Device = None,
        progress: bool | None = None,
    ) -> None:
        launching.refuse_launcher_settings()
        setup = Setup(model, Objective(loss_fn, forward_fn), optimizer, max_grad_norm=max_grad_norm)
        check_scheduler(scheduler, optimizer)
        check_interval(scheduler, scheduler_interval)
        self._device, self._progress = choose_device(device), progress
        self._setup = dataclasses.replace(
            setup,
            optimizer=optimizer or default_optimizer(setup, self._device),
            scheduler=scheduler if scheduler_interval == "update" else None,
            skips_non_finite=True,
        )
        self._epoch_scheduler = None if scheduler_interval == "update" else scheduler
        self._evaluator = Evaluator(setup.objective, eval_fn, metrics)
        self._callbacks = callbacks_in_order(callbacks)
        self._processes = launching.join(self._device)
        self._train_data, self._val_data = train_data, val_data
        self._run = RunState(self._setup, scheduler, self._device, self._processes)
        if budget is None and example_batch is not None:
            raise ConfigError("example_batch is only used to plan for a budget. Pass budget=... too.")
        self._budgeting = (
            None
            if budget is None
            else Budgeting(budget, example_batch, self._setup, self._device, self._processes)
        )
        self._validates, self._stop = False, StopRequest(self._processes)
        self._warnings: set[str] = set()
        self._active: BudgetedRunner | None = None
        self.strategies = as_strategies(strategies)
        self._session()  # So that a conflict or a wrong block name shows now.

    @property
    def model(self) -> nn.Module:
        return self._setup.model

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return self._setup.optimizer

    @property
    def history(self) -> History:
        self._confirm()
        return self._run.history

    @property
    def step(self) -> int:
        """How many updates have been made."""
        self._confirm()
        return self._run.step

    @property
    def epoch(self) -> int:
        """How many epochs have been finished."""
        return self._run.epoch

    @property
    def added_strategies(self) -> list[Strategy]:
        """What the budget has added to `strategies` for the latest batch."""
        return [] if self._budgeting is None else self._budgeting.added_to(as_strategies(self.strategies))

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that should print and write."""
        return self._processes.is_main

    @property
    def interrupted(self) -> bool:
        """Whether the latest `fit` ended on Ctrl-C or SIGTERM."""
        return self._stop.by_signal

    def stop(self) -> None:
        """End the running `fit` between two updates, in every process. A later `fit` carries on."""
        self._stop.is_made = True

    def fit(
        self,
        train_data: Iterable[Any] | None = None,
        val_data: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
    ) -> History:
        """Train until the run has `epochs` epochs or `max_steps` updates in all, whichever comes first.

        With neither, train to the next end of an epoch.
        """
        require_count("epochs", epochs)
        require_count("max_steps", max_steps)
        length, val_data = Length(epochs, max_steps), self._val_data if val_data is None else val_data
        if not self._run.awaits_fit and length.is_over(self._run):
            return self.history
        check_validation(val_data, self._epoch_scheduler, self._processes)
        self._validates, self._stop = val_data is not None, StopRequest(self._processes)
        with self._together(), deferred_signals(self._stop.on_signal, quiet=not self.is_main):
            feed, session = (
                self._run.feed_for(self._train_data if train_data is None else train_data),
                self._session(),
            )
            if session.changes_weights_for_good and feed.peek() is not END:
                session.step.micro_batches(feed.peek())  # So that bad data shows first.
                if not self._callbacks:  # One of them may yet load a later epoch.
                    length.completed(self._run, feed)
            if not any(isinstance(each, SaveState) and each.resume for each in self._callbacks):
                self._plan_early(feed)
            (session if self._budgeting is None else self._session()).prepare()
            self._notify("on_fit_start")
            feed.epoch = self.epoch
            if resumed := self._run.resume(feed):
                self._notify("_on_resume")
            if resumed and length.is_reached(self._run) and feed.is_used_up:
                length = Length(self.epoch + 1, None)  # The save came just before the last validation.
            if not length.is_over(self._run):
                length = length.completed(self._run, feed)
                self._plan_early(feed)
                self._train(feed, val_data, length)
            self._notify("on_fit_end")
        return self.history

    def evaluate(self, data: Iterable[Any] | None = None) -> dict[str, float]:
        """The loss and each metric over all samples of `data`, by default `val_data`.

        Several processes share the work, so all must make the call.
        """
        data = self._val_data if data is None else data
        if data is None:
            raise ConfigError("evaluate has no data. Pass it some, or give Trainer val_data=...")
        with self._together():
            feed = Feed(data, "The evaluation data", self._processes, training=False)
            feed.peek()
            with self._inference(self._session) as session:
                session.sync.share_buffers(running_averages=True)
                return self._evaluator(
                    self.model,
                    session,
                    feed,
                    self._device,
                    self._budgeting.split_to_fit if self._budgeting else None,
                )

    def save(self, path: disk.PathName) -> None:
        """Save the whole run into the directory `path`, atomically. Every process must make the call."""
        with self._together():
            if self._active is not None:
                self._run.runner = self._active.session.step.state_dict()
            facts = {"run": self._run.name, "step": self.step, "epoch": self.epoch}
            state = self._run.state_dict(self._callbacks)
            state["plans"] = self._budgeting and self._budgeting.state_dict()
            save_run(disk.as_path("path", path), self._setup, state, facts, self._processes)

    def load(self, path: disk.PathName) -> None:
        """Carry on from what `save` wrote, or from the latest whole save in a `SaveState`'s directory.

        All is checked before anything changes. Every process must make the call.
        """
        if self._active is not None:
            raise ConfigError(
                "A run cannot be loaded in the middle of fit. Load it before, or use load_weights."
            )
        with self._together():
            given = disk.as_path("path", path)
            source = self._processes.from_main(series.latest_whole(given) if self.is_main else None)
            with opened_run(source, self._setup, self._processes) as saved:
                self._run.check(saved.state)
                if self._budgeting is not None and saved.state.get("plans"):
                    self._budgeting.load_state_dict(saved.state["plans"], as_strategies(self.strategies))
                session = self._session()
                self._run.load_callbacks(saved.state, self._callbacks)
                session.prepare()
                saved.load_tensors(session.step.policy.settle)
                self._run.load_state_dict(saved.state)

    def predict(
        self, data: Iterable[Any], *, forward_fn: Callable[[Any, Any], Any] | None = None
    ) -> Iterator[Any]:
        """Yield the output for each batch, on the CPU. A batch is all input, with no target."""
        check_data("The data to predict on", data)
        require_function("forward_fn", forward_fn)
        prepared = self._session(alone=True)
        return (self._predict(prepared, batch, forward_fn) for batch in data)

    def _predict(
        self, prepared: AppliedStrategies, batch: Any, forward_fn: Callable[[Any, Any], Any] | None
    ) -> Any:
        # Entered for each batch, so that the caller's code between batches runs as usual.
        with self._inference(lambda: prepared) as session:
            batch = to_device(batch, self._device)
            if forward_fn is not None:
                output = session.run(forward_fn, self.model, batch)
            else:
                advice = (
                    "A batch for predict is all input: drop the targets, or pass forward_fn(model, batch)."
                )
                output = call_model(self.model, batch, advice)
            return map_tensors(lambda tensor: tensor.detach().cpu(), output)

    def _train(self, feed: Feed, val_data: Any, length: Length) -> None:
        def validate() -> dict[str, float]:
            return {} if val_data is None else self.evaluate(val_data)

        stepping = BudgetedRunner(self._run, self._session, as_strategies(self.strategies), self._budgeting)
        with stepping, progress_bar(self.is_main and self._progress, self._device) as bar:
            self._active = stepping
            try:
                events = validate, self._notify, self._stop.is_agreed, listen_for_updates(self._callbacks)
                Loop(self._run, feed, stepping, length, bar, self._epoch_scheduler, *events)()
            finally:
                self._active = None
        stepping.session.sync.share_buffers(running_averages=True)

    def _plan_early(self, feed: Feed) -> None:
        """So that a budget that is too small fails before anything has changed."""
        if self._budgeting is None or self._run.awaits_fit:
            return
        given, batch = as_strategies(self.strategies), feed.peek()
        if batch is not END and not self._budgeting.is_ready_for(batch, given):
            self._budgeting.choose(batch, given)

    def _confirm(self) -> None:
        if self._active is not None:
            self._active.confirm()

    def _notify(self, event: str) -> None:
        for callback in self._callbacks:
            if (method := getattr(callback, event, None)) is not None:
                method(self)

    def _check_state_can_be_saved(self) -> None:
        self._run.users_state(self._callbacks)

    def _session(self, *, alone: bool = False) -> AppliedStrategies:
        strategies = [*as_strategies(self.strategies), *self.added_strategies]
        return AppliedStrategies(self._setup, strategies, self._device, ALONE if alone else self._processes)

    @contextmanager
    def _together(self) -> Iterator[None]:
        with (
            warning_only_if(self._is_news),
            nullcontext() if self._budgeting is None else without_autotuning(),
            self._processes.together(),
        ):
            yield

    @contextmanager
    def _inference(self, make_session: Callable[[], AppliedStrategies]) -> Iterator[AppliedStrategies]:
        # Not inference_mode, whose tensors would break training if the model cached them.
        with evaluating(*self._setup.modules), torch.no_grad():
            if self._active is not None:
                yield self._active.session
            else:
                with (session := make_session()).applied(training=False):
                    yield session

    def _is_news(self, finding: Finding) -> bool:
        """Each warning is given once in a run, and by the main process alone."""
        is_new = str(finding) not in self._warnings
        self._warnings.add(str(finding))
        return is_new and self.is_main
