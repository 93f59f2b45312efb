"""The training loop."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lowmem.core.batches import map_tensors, to_device
from lowmem.core.claims import as_strategies
from lowmem.core.devices import Device, choose_device
from lowmem.core.errors import ConfigError, require_count, require_function, warn, without_repeating
from lowmem.core.modes import evaluating, start_training
from lowmem.core.objective import Objective, call_model
from lowmem.core.runner import Runner, Update
from lowmem.core.session import Session
from lowmem.core.setup import Setup, check_scheduler, default_optimizer
from lowmem.core.strategy import Strategy
from lowmem.training.evaluation import Evaluator
from lowmem.training.feed import END, Feed, check_data, no_batches
from lowmem.training.history import History
from lowmem.training.progress import Bar, progress_bar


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
        optimizer: By default, AdamW.
        scheduler: A learning-rate scheduler of that optimizer.
        scheduler_interval: When it steps, "update" or "epoch". ReduceLROnPlateau needs none.
        max_grad_norm: Clips the gradients' total norm, once for each update.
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
        device: Device = None,
        progress: bool | None = None,
    ) -> None:
        _refuse_several_processes()
        setup = Setup(model, Objective(loss_fn, forward_fn), optimizer, max_grad_norm=max_grad_norm)
        check_scheduler(scheduler, optimizer)
        _check_interval(scheduler, scheduler_interval)
        self._setup = dataclasses.replace(
            setup,
            optimizer=optimizer or default_optimizer(setup),
            scheduler=scheduler if scheduler_interval == "update" else None,
        )
        self._epoch_scheduler = None if scheduler_interval == "update" else scheduler
        self._evaluator = Evaluator(setup.objective, eval_fn, metrics)
        self._device, self._progress = choose_device(device), progress
        self._train_data, self._val_data = train_data, val_data
        self._feed: Feed | None = None
        self._history = History()
        self._step = self._epoch = 0
        self._epoch_seconds = 0.0
        self._stopping = False
        self._warnings: set[str] = set()
        self._active: Session | None = None
        self._runner_state: dict[str, Any] | None = None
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
        return self._history

    @property
    def step(self) -> int:
        """How many updates have been made."""
        return self._step

    @property
    def epoch(self) -> int:
        """How many epochs have been finished."""
        return self._epoch

    def stop(self) -> None:
        """End the running `fit` after its next update. A later `fit` carries on from there."""
        self._stopping = True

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
        if self._reached(epochs, max_steps):
            warn(
                f"fit did nothing: the run already has {self._epoch} epochs and {self._step} updates, and "
                "`epochs` and `max_steps` are totals over all calls. Pass a larger total to train on."
            )
            return self._history
        val_data = self._val_data if val_data is None else val_data
        self._check_validation(val_data)
        feed, session = self._feed_for(train_data), self._session()
        if epochs is None and max_steps is None:
            # An epoch that `max_steps` left with no batches to go is closed on the way.
            epochs = self._epoch + (2 if feed.peek() is END else 1)
        elif epochs is not None and isinstance(feed.data, Iterator) and epochs > self._epoch + 1:
            raise ConfigError(
                "train_data is an iterator, which can be read only once, so it cannot fill several epochs. "
                "Pass a DataLoader or a list."
            )
        if feed.peek() is not END:
            session.check(feed.peek())
        self._stopping = False
        with self._applied(session) as runner, progress_bar(self._progress) as bar:
            for module in self._setup.modules:
                start_training(module)
            while not (self._reached(epochs, max_steps) or self._stopping):
                self._run_epoch(runner, feed, val_data, max_steps, bar)
        return self._history

    def evaluate(self, data: Iterable[Any] | None = None) -> dict[str, float]:
        """The loss and each metric over all samples of `data`, by default `val_data`."""
        data = self._val_data if data is None else data
        if data is None:
            raise ConfigError("evaluate has no data. Pass it some, or give Trainer val_data=...")
        check_data("The evaluation data", data)
        batches = iter(data)
        if (first := next(batches, END)) is END:
            raise no_batches("The evaluation data")
        # A list's iterator lets go of the first batch once it has moved on.
        batches = chain(iter([first]), batches)
        del first
        with self._inference(self._active or self._session()) as session:
            return self._evaluator(self.model, session, batches, self._device)

    def predict(
        self, data: Iterable[Any], *, forward_fn: Callable[[Any, Any], Any] | None = None
    ) -> Iterator[Any]:
        """Yield the output for each batch, on the CPU. A batch is all input, with no target."""
        check_data("The data to predict on", data)
        require_function("forward_fn", forward_fn)
        prepared = self._session()
        return (self._predict(prepared, batch, forward_fn) for batch in data)

    def _predict(self, prepared: Session, batch: Any, forward_fn: Callable[[Any, Any], Any] | None) -> Any:
        # Entered for each batch, so that the caller's code between batches runs as usual.
        with self._inference(prepared) as session:
            batch = to_device(batch, self._device)
            if forward_fn is not None:
                output = session.run(forward_fn, self.model, batch)
            else:
                advice = (
                    "A batch for predict is all input: drop the targets, or pass forward_fn(model, batch)."
                )
                output = call_model(self.model, batch, advice)
            return map_tensors(lambda tensor: tensor.detach().cpu(), output)

    def _reached(self, epochs: int | None, max_steps: int | None) -> bool:
        return (epochs is not None and self._epoch >= epochs) or (
            max_steps is not None and self._step >= max_steps
        )

    def _run_epoch(self, runner: Runner, feed: Feed, val_data: Any, max_steps: int | None, bar: Bar) -> None:
        bar.start_epoch(self._epoch, feed.position, feed.length)
        began = time.perf_counter()
        while feed.peek() is not END:
            step_before = self._step
            runner.step(feed.peek())
            feed.advance()
            bar.advance(self._history)
            pausing = self._step > step_before and (self._stopping or self._reached(None, max_steps))
            # Only data with a length shows that it has ended without another batch being drawn.
            if pausing and (feed.position != feed.length or feed.peek() is not END):
                self._epoch_seconds += time.perf_counter() - began
                return
        runner.flush()
        feed.restart()
        scores = {} if val_data is None else self.evaluate(val_data)
        self._end_epoch(scores, self._epoch_seconds + time.perf_counter() - began)
        bar.end_epoch(self._epoch, self._history)

    def _end_epoch(self, scores: dict[str, float], seconds: float) -> None:
        self._epoch, self._epoch_seconds = self._epoch + 1, 0.0
        self._history._add({**{f"val_{name}": value for name, value in scores.items()}, "seconds": seconds})
        if isinstance(self._epoch_scheduler, ReduceLROnPlateau):
            if "loss" not in scores:
                raise ConfigError("ReduceLROnPlateau needs a validation loss. Return 'loss' from eval_fn.")
            self._epoch_scheduler.step(scores["loss"])
        elif self._epoch_scheduler is not None:
            self._epoch_scheduler.step()

    def _record(self, update: Update) -> None:
        self._step += 1
        self._history._add(update)

    def _feed_for(self, data: Iterable[Any] | None) -> Feed:
        data = self._train_data if data is None else data
        if data is None and self._feed is not None:
            return self._feed
        if data is None:
            make_loader = getattr(self.model, "train_dataloader", None)
            if not callable(make_loader):
                raise ConfigError(
                    "fit has no data. Pass train_data=..., or give the model a train_dataloader() method."
                )
            data = make_loader()
        if self._feed is None or self._feed.data is not data:
            self._feed = Feed(data)
        return self._feed

    def _check_validation(self, val_data: Any) -> None:
        if val_data is not None:
            check_data("val_data", val_data)
            if Feed(val_data).length == 0:
                raise no_batches("val_data")
        elif isinstance(self._epoch_scheduler, ReduceLROnPlateau):
            raise ConfigError(
                "ReduceLROnPlateau follows the validation loss, and there is none. Pass val_data=..."
            )

    def _session(self) -> Session:
        return Session(self._setup, self.strategies, self._device)

    @contextmanager
    def _applied(self, session: Session) -> Iterator[Runner]:
        with without_repeating(self._warnings), session.applied(on_update=self._record) as runner:
            if self._runner_state is not None:
                runner.load_state_dict(self._runner_state)
            self._active = session
            try:
                yield runner
            finally:
                self._active = None
                session.drop_unfinished_update()
                self._runner_state = runner.state_dict()

    @contextmanager
    def _inference(self, session: Session) -> Iterator[Session]:
        # Not inference_mode, whose tensors would break training if the model cached them.
        with evaluating(*self._setup.modules), torch.no_grad():
            if self._active is not None:
                yield self._active
            else:
                with session.applied():
                    yield session


def _check_interval(scheduler: Any, interval: str | None) -> None:
    if isinstance(scheduler, ReduceLROnPlateau) and interval in (None, "epoch"):
        return
    if scheduler is None and interval is not None:
        raise ConfigError("scheduler_interval was given without a scheduler. Pass scheduler=... too.")
    if scheduler is not None and interval not in ("update", "epoch"):
        raise ConfigError(
            f"scheduler_interval is {interval!r}, and a wrong guess would silently change the learning rate. "
            "Pass scheduler_interval='update' or scheduler_interval='epoch'."
        )


def _refuse_several_processes() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ConfigError(
            "Trainer was started in several processes, which it does not synchronise, so each would train "
            "its own copy. Run the script with plain `python`."
        )
