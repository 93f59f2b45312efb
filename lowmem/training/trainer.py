"""`Trainer`, which checks its arguments and hands each call to the loop, the evaluator or the run's state."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lowmem.base.devices import Device, choose_device, without_autotuning
from lowmem.base.findings import Finding, warning_only_if
from lowmem.base.optimizers import OptimizerArgument, as_one_optimizer, as_one_scheduler
from lowmem.core.claims import as_strategies
from lowmem.core.strategy import Strategy
from lowmem.distributed import launching
from lowmem.errors import ConfigError, require_count, require_function
from lowmem.loss.objective import Objective
from lowmem.model.modes import evaluating
from lowmem.step.applied import AppliedStrategies
from lowmem.step.setup import Setup, check_scheduler, default_optimizer
from lowmem.training.callbacks import Callback, callbacks_in_order
from lowmem.training.data.feed import Feed, check_data, length_of, no_batches
from lowmem.training.evaluation import Evaluator
from lowmem.training.history import History
from lowmem.training.loop import Loop
from lowmem.training.optimizer_upkeep import ParameterWatch
from lowmem.training.prediction import Predictor
from lowmem.training.run_budget import RunBudget
from lowmem.training.run_state import RunState
from lowmem.training.saving import disk
from lowmem.training.saving.locking import locked
from lowmem.training.signals import StopRequest, exit_if_terminated, stopping_on_signals


class Trainer:
    """Trains a model under memory-saving strategies.

        Trainer(model, [CheckpointSequential()], train_data=loader, loss_fn=F.cross_entropy).fit()

    Args:
        model: The model keeps its modules and parameter objects, and no patch is left on it after a call.
        strategies: Their order does not matter, and they may be changed between calls.
        train_data: Any iterable of batches. By default, the model's `train_dataloader()`.
        val_data: Batches that are evaluated at the end of each epoch.
        loss_fn: For batches of `(inputs, target)`; the loss is `loss_fn(model(inputs), target)`.
        forward_fn: For any other batch; the loss is `forward_fn(model, batch)`. With neither, the
            model is called on the batch and returns its own loss.
        eval_fn: `eval_fn(model, batch)` returns `(output, target)`, or a mapping of scalars.
        metrics: Maps names to `fn(output, target)`, or to torchmetrics-style objects.
        optimizer: One, or a list over separate weights. By default, AdamW, which is fused on a GPU.
        scheduler: A learning-rate scheduler of that optimizer, or a list of them.
        scheduler_interval: When it steps, "update" or "epoch". ReduceLROnPlateau needs none.
        max_grad_norm: Clips the gradients' total norm, once for each update.
        budget: Such as "8GiB", "auto" or "min". Exact strategies are added until a step fits in it, and a
            step that still runs out of memory is undone and repeated with more.
        example_batch: Your largest batch, which is tried before training, to see if the budget is enough.
        callbacks: EarlyStopping, SaveBest, SaveState, LogTo or your own.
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
        optimizer: OptimizerArgument = None,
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
        optimizer, scheduler = as_one_optimizer(optimizer), as_one_scheduler(scheduler)
        setup = Setup(model, Objective(loss_fn, forward_fn), optimizer, max_grad_norm=max_grad_norm)
        check_scheduler(scheduler, optimizer)
        _check_interval(scheduler, scheduler_interval)
        if budget is None and example_batch is not None:
            raise ConfigError("example_batch is only used to plan for a budget. Pass budget=... too.")
        device = choose_device(device)
        setup = dataclasses.replace(
            setup,
            optimizer=optimizer or default_optimizer(setup, device),
            scheduler=scheduler if scheduler_interval == "update" else None,
            skips_non_finite=True,
        )
        callbacks, processes = callbacks_in_order(callbacks), launching.join(device)
        run_budget = None if budget is None else RunBudget(budget, example_batch, setup, device, processes)
        parameters = ParameterWatch(setup, is_default=optimizer is None)
        self._run = RunState(setup, scheduler, callbacks, device, processes, run_budget, parameters)
        self._evaluator, self._history = Evaluator(self._run, eval_fn, metrics), History(self._run.log)
        self._train_data, self._val_data, self._progress = train_data, val_data, progress
        self._warnings: set[str] = set()
        self._is_filtering = False
        self.strategies = as_strategies(strategies)
        self._run.resolve(self.strategies)  # A conflict or a wrong block name shows now.

    @property
    def model(self) -> nn.Module:
        return self._run.setup.model

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return self._run.setup.optimizer

    @property
    def history(self) -> History:
        self._run.confirm()
        return self._history

    @property
    def step(self) -> int:
        """How many updates have been made."""
        self._run.confirm()
        return self._run.step

    @property
    def epoch(self) -> int:
        """How many epochs have been finished."""
        return self._run.epoch

    @property
    def added_strategies(self) -> list[Strategy]:
        """What the budget has added to `strategies` for the latest batch."""
        return self._run.budget.added_to(as_strategies(self.strategies)) if self._run.budget else []

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that should print and write."""
        return self._run.processes.is_main

    @property
    def interrupted(self) -> bool:
        """Whether the latest `fit` ended on Ctrl-C or SIGTERM.

        After SIGTERM, any later `fit` in the process raises `SystemExit(143)`, unless this has been read.
        """
        self._run.stop.is_noticed = True
        return bool(self._run.stop.signals)

    def stop(self) -> None:
        """End the running `fit` between two updates, in every process. A later `fit` carries on."""
        self._run.stop.is_made = True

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
        run, val_data = self._run, self._val_data if val_data is None else val_data
        exit_if_terminated(run.processes)
        loop = Loop(self, run, val_data, epochs, max_steps, self._progress)
        if run.to_resume is None and loop.warn_if_done():
            return self.history
        _check_validation(val_data, run)
        run.stop = StopRequest()
        with self._together(), stopping_on_signals(run.stop, self.is_main):
            loop.fit(run.feed_for(self._train_data if train_data is None else train_data))
        return self.history

    def evaluate(self, data: Iterable[Any] | None = None) -> dict[str, float]:
        """Return the loss and each metric over all samples of `data`, by default `val_data`.

        Several processes share the work, so all must make the call.
        """
        data = self._val_data if data is None else data
        if data is None:
            raise ConfigError("evaluate has no data. Pass it some, or give Trainer val_data=...")
        with self._together():
            feed = Feed(data, "The evaluation data", self._run.processes, training=False)
            feed.peek()
            with self._inference() as applied:
                applied.sync.share_buffers(running_averages=True)
                return self._evaluator(applied, feed)

    def save(self, path: disk.PathName) -> None:
        """Save the whole run into the directory `path`, atomically. Every process must make the call."""
        with self._together(), self._run.evaluation_weights():
            self._run.save(disk.as_path("path", path))

    def load(self, path: disk.PathName) -> None:
        """Carry on from what `save` wrote, or from the latest whole save in a `SaveState`'s directory.

        Everything is checked before anything changes. Every process must make the call.
        """
        if self._run.applied is not None:
            raise ConfigError(
                "A run cannot be loaded in the middle of fit. Load it before, or use load_weights."
            )
        source = disk.as_path("path", path)
        with self._together(), locked(source) if self.is_main else nullcontext():
            self._run.load(source, as_strategies(self.strategies))

    def predict(
        self, data: Iterable[Any], *, forward_fn: Callable[[Any, Any], Any] | None = None
    ) -> Iterator[Any]:
        """Yield the output for each batch, on the CPU. A batch is all input, with no target."""
        check_data("The data to predict on", data)
        require_function("forward_fn", forward_fn)
        resolved = self._run.resolve(as_strategies(self.strategies), alone=True)
        predictor = Predictor(self._run, forward_fn)

        def predict_one(batch: Any) -> Any:
            # This is entered for each batch, so that the caller's code between batches runs as usual.
            with self._inference(resolved) as applied:
                return predictor(applied, batch)

        return (predict_one(batch) for batch in data)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Surround a call that all processes make. `fit` may make further such calls inside its own."""
        with ExitStack() as undo:
            if not self._is_filtering:  # A second filter would drop each warning that the first has seen.
                undo.enter_context(warning_only_if(self._is_news))
                self._is_filtering = True
                undo.callback(setattr, self, "_is_filtering", False)
            if self._run.budget is not None:
                undo.enter_context(without_autotuning())
            with self._run.processes.together():
                yield

    @contextmanager
    def _inference(self, resolved: AppliedStrategies | None = None) -> Iterator[AppliedStrategies]:
        # The tensors of inference_mode would break training if the model cached them.
        with self._run.evaluation_weights(), evaluating(*self._run.setup.modules), torch.no_grad():
            if self._run.applied is not None:
                yield self._run.applied
            else:
                resolved = resolved or self._run.resolve(as_strategies(self.strategies))
                with self._run.applying(resolved, training=False):
                    yield resolved

    def _is_news(self, finding: Finding) -> bool:
        """Each warning is given once in a run, and by the main process alone."""
        is_new = str(finding) not in self._warnings
        self._warnings.add(str(finding))
        return is_new and self.is_main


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


def _check_validation(val_data: Any, run: RunState) -> None:
    if val_data is not None:
        check_data("val_data", val_data)
        if length_of(val_data) == 0 and run.processes.count == 1:
            raise no_batches("val_data")
    elif isinstance(run.scheduler, ReduceLROnPlateau):
        raise ConfigError(
            "ReduceLROnPlateau follows the validation loss, and there is none. Pass val_data=..."
        )
