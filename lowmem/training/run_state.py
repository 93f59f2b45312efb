"""The state that a Trainer keeps from one call to the next, and how it is saved and loaded."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowmem._torch.modules import tree_of
from lowmem.base.findings import warn
from lowmem.base.gradients import parameters_of
from lowmem.base.nested import map_tensors
from lowmem.base.optimizers import set_optimizer_mode
from lowmem.base.randomness import RandomState, global_generators, reseed
from lowmem.core.strategy import Strategy
from lowmem.distributed.processes import ALONE, Processes
from lowmem.errors import ConfigError
from lowmem.model.replay.attributes import generators_of
from lowmem.step.applied import AppliedStrategies
from lowmem.step.setup import Setup
from lowmem.step.step import Update
from lowmem.training.callbacks import Callback, by_saved_name
from lowmem.training.data.feed import Feed
from lowmem.training.history import RunLog
from lowmem.training.optimizer_upkeep import (
    ParameterWatch,
    add_saved_groups,
    evaluation_weights,
    group_positions,
)
from lowmem.training.resuming import settings
from lowmem.training.resuming.script import CallLog, SavedScript
from lowmem.training.run_budget import RunBudget
from lowmem.training.saving import disk, folder
from lowmem.training.saving.format import SavedProcess, SavedRun, SavedSettings
from lowmem.training.saving.loading import load_into
from lowmem.training.saving.opaque_values import as_plain
from lowmem.training.saving.optimizer import check_optimizer, load_optimizer, split_optimizer
from lowmem.training.saving.tensor_files import opened
from lowmem.training.saving.tensor_writer import TensorWriter, write_state
from lowmem.training.saving.weights import prepare_resuming, writers_for_run
from lowmem.training.signals import StopRequest

_MODULE_FILES = ("weights", "loss")  # There is one for each of `Setup.modules`.


@dataclass
class RunState:
    """One training run: what it trains, and how far it has come."""

    setup: Setup
    scheduler: Any  # `setup` holds it too if it steps after each update.
    callbacks: list[Callback]
    device: torch.device
    processes: Processes
    budget: RunBudget | None  # It is None without a budget.
    parameters: ParameterWatch
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    log: RunLog = field(default_factory=RunLog)
    step: int = 0
    epoch: int = 0
    epoch_seconds: float = 0.0
    feed: Feed | None = None
    applied: AppliedStrategies | None = None  # The strategies that are on the model while `fit` trains.
    runner_state: dict[str, Any] | None = None  # Their state, from when they were last taken off.
    to_resume: SavedProcess | None = None  # `load` leaves it for `fit`, which alone is sure to have the data.
    call_log: CallLog = field(default_factory=CallLog)
    saved_script: SavedScript | None = None  # It is set until a call of `fit` has resumed that run.
    last_settings: SavedSettings | None = None  # As the latest `fit` or `load` left them.
    stop: StopRequest = field(default_factory=StopRequest)  # Each call of `fit` has a new one.
    optimizer_is_training: bool = False

    def resolve(self, given: list[Strategy], *, alone: bool = False) -> AppliedStrategies:
        """Check the user's strategies together with those that the budget adds. This changes nothing."""
        applied = AppliedStrategies(self.setup, given, self.device, ALONE if alone else self.processes)
        if self.budget is not None:
            self.budget.follow(given)
            applied.add(self.budget.to_begin_with(applied.context))
        return applied

    @contextmanager
    def applying(self, applied: AppliedStrategies, *, training: bool = True) -> Iterator[None]:
        """Put the strategies on the model, under the budget if there is one."""
        governor = self.budget.governor if self.budget else None
        governing = governor.governing(applied, is_own_loop=True) if governor else nullcontext()
        with applied.applied(training=training, listener=governor), governing:
            yield

    def confirm(self) -> None:
        """Count the latest update, if the device has yet to say whether it made it."""
        if self.applied is not None:
            self.applied.step.confirm()

    def count_update(self, update: Update) -> None:
        self.step += 1
        self.log.add_update(update)

    def follow_model(self) -> bool:
        """Catch up with parameters that the script has replaced or added. Return whether there are any."""
        if (has_changed := self.parameters.follow_model()) and self.budget is not None:
            self.budget.forget()
        return has_changed

    def switch_optimizer(self, *, training: bool) -> None:
        set_optimizer_mode(self.setup.optimizer, training=training)
        self.optimizer_is_training = training

    def evaluation_weights(self) -> AbstractContextManager[None]:
        return evaluation_weights(self.setup.optimizer, is_training=self.optimizer_is_training)

    def feed_for(self, data: Iterable[Any] | None) -> Feed:
        """Return the feed of the training data. The same data carries on from where it was."""
        if data is None and self.feed is not None:
            return self.feed
        if data is None:
            make_loader = getattr(self.setup.model, "train_dataloader", None)
            if not callable(make_loader):
                raise ConfigError(
                    "fit has no data. Pass train_data=..., or give the model a train_dataloader() method."
                )
            data = make_loader()
        if self.feed is None or self.feed.data is not data:
            self.feed = Feed(data, "train_data", self.processes, training=True)
        self.feed.epoch = self.epoch
        return self.feed

    def random_state(self, *others: Any) -> RandomState:
        modules = (module for root in self.setup.modules for module in tree_of(root))
        own = dict.fromkeys(generator for module in modules for generator in generators_of(module))
        return RandomState([self.device], [*global_generators(), *own, *others])

    def users_state(self) -> tuple[tuple[str, dict[str, Any]] | None, dict[str, dict[str, Any]]]:
        """Return the state of the scheduler and of the callbacks, or raise if it could not be saved."""
        scheduler = self.scheduler
        if scheduler is not None and not callable(getattr(scheduler, "state_dict", None)):
            raise ConfigError("The scheduler has no state_dict(), so the run could not resume. Give it one.")
        return (
            scheduler and (type(scheduler).__name__, as_plain(scheduler.state_dict(), "the scheduler")),
            {name: as_plain(each.state_dict(), name) for name, each in by_saved_name(self.callbacks).items()},
        )

    def save(self, path: Path) -> None:
        """Every process must make the call, and the main one writes."""
        if self.saved_script is not None and not self.saved_script.is_loaded:
            warn(
                f"{path} was left as it is: the saved run resumes in a later call of fit, so its state at "
                "this point of the script is gone."
            )
            return
        setup, runner = self.setup, self.applied.step.state_dict() if self.applied else self.runner_state
        own = self.to_resume or SavedProcess(
            random=self.random_state().state_dict(),
            data=self.feed.state_dict() if self.feed else None,
            calls=self.call_log.calls,
            settings=settings.settings_of(setup),
        )
        scheduler, callbacks = self.users_state()
        optimizer, tensors = split_optimizer(setup.optimizer) if setup.optimizer is not None else (None, {})
        state = SavedRun(
            scheduler=scheduler,
            callbacks=callbacks,
            run=self.name,
            step=self.step,
            epoch=self.epoch,
            epoch_seconds=self.epoch_seconds,
            history=self.log.state_dict(),
            runner=as_plain(runner, "a strategy"),
            processes=self.processes.exchange(own),
            plans=self.budget.state_dict() if self.budget else None,
            optimizer=as_plain(optimizer, "the optimizer"),
            groups=group_positions(setup),
        )
        held = parameters_of(setup.optimizer) if setup.optimizer is not None else []
        trained = {id(each) for each in held if each.requires_grad}
        writers: dict[str, TensorWriter] = {}
        for part, module in zip(_MODULE_FILES, setup.modules, strict=False):
            writers |= writers_for_run(part, module, trained)
        outside = {f"weight.{index}": each for index, each in enumerate(setup.outside_parameters)}
        writers["optimizer"] = TensorWriter(tensors | outside)
        with disk.explaining_failure(path):
            try:
                if self.processes.is_main:
                    fills: dict[str, Any] = {part: writer.write for part, writer in writers.items()}
                    fills["state"] = partial(write_state, state)
                    folder.write(path, fills, self.name, self.step, self.epoch)
            finally:
                for writer in writers.values():
                    writer.close()

    def load(self, path: Path, given: list[Strategy], call: int | None = None) -> None:
        """Check that the save is whole and fits this run, and only then change anything.

        `call` is the number of the call of `fit` that resumes it, if that has begun.
        """
        setup = self.setup
        self.follow_model()
        source = self.processes.from_main(folder.latest_whole(path) if self.processes.is_main else None)
        with ExitStack() as open_files, ExitStack() as regrouped:
            with self.processes.together():
                files = folder.checked_files(source)
                # It is mapped, so that a callback's copy of the model is read straight into its own tensors.
                state: SavedRun = torch.load(files["state"], map_location="cpu", weights_only=True, mmap=True)
                loaders = [
                    prepare_resuming(module, folder.files_of(part, files), open_files)
                    for part, module in zip(_MODULE_FILES, setup.modules, strict=False)
                    if part in files
                ]
                tensors = open_files.enter_context(opened(files["optimizer"]))
                now = settings.settings_of(setup) if call is None else self.call_log.calls[call]["start"]
                add_saved_groups(setup, state.get("groups", []), regrouped)
                check_optimizer(setup.optimizer, state["optimizer"])
            self._check_scheduler(state["scheduler"][0] if state["scheduler"] else None)
            script = SavedScript.of(source, state, self.processes.rank)
            self._take_settings(script, state, now, call)
            regrouped.pop_all()
            if self.budget is not None and (plans := state.get("plans")):
                self.budget.load_state_dict(plans, given)
            applied = self.resolve(given)
            for name, callback in by_saved_name(self.callbacks).items():
                if name in state["callbacks"]:
                    callback.load_state_dict(state["callbacks"][name])
            applied.prepare()
            for load_module in loaders:
                load_module()
            for index, parameter in enumerate(setup.outside_parameters):
                load_into(parameter, tensors, f"weight.{index}")
            if setup.optimizer is not None and state["optimizer"] is not None:
                load_optimizer(setup.optimizer, state["optimizer"], tensors.read, applied.step.policy.settle)
            # The rest is copied, since its tensors are mapped from a file that will be deleted.
            self._load_progress(map_tensors(torch.clone, {**state, "callbacks": {}, "optimizer": None}))
        self.saved_script, script.is_loaded = script, True
        self.last_settings = settings.settings_of(setup)

    def resume(self, feed: Feed) -> bool:
        """Find the saved position in the data. Return False if no run has just been loaded."""
        if (saved := self.to_resume) is None:
            return False
        if saved["data"] is None:
            feed.restart()
        else:
            feed.load_state_dict(saved["data"])
        self.random_state().load_state_dict(saved["random"]).restore()
        self.to_resume = None
        return True

    def _take_settings(
        self, script: SavedScript, state: SavedRun, now: SavedSettings, call: int | None
    ) -> None:
        then = self.last_settings if call is None else None
        if then is None and script.calls:
            then = script.calls[min(call or 0, len(script.calls) - 1)]["start"]
        if then is not None and script.settings is not None:
            settings.warn_of_edited_rates(now["rates"], then["rates"], script.settings["rates"])
            settings.restore_trainable(self.setup, now, then, script.settings)
        elif state["optimizer"] is not None:
            # Without a record, the script's rate was a scheduler's first, or else the one that was saved.
            saved = settings.rates_of(state["optimizer"]["rest"].get("param_groups", []))
            if state["scheduler"] is None:
                settings.warn_of_edited_rates(now["rates"], saved, saved)
            else:
                firsts = [(rate, first) for (rate, _), (_, first) in zip(now["rates"], saved, strict=False)]
                settings.warn_of_edited_rates(now["rates"], firsts, saved)

    def _check_scheduler(self, saved: str | None) -> None:
        present = None if self.scheduler is None else type(self.scheduler).__name__
        if saved and present and saved != present:
            raise ConfigError(
                f"The saved run does not fit: its scheduler was {saved}, and this run has {present}. "
                "Nothing was loaded. Build it as it was, or take the weights alone with load_weights."
            )
        if saved != present:
            warn(
                f"The saved run had the scheduler {saved}, and this run has {present}, so the learning rate "
                "will not follow the same course. Build the scheduler as it was, unless that is meant."
            )

    def _load_progress(self, state: SavedRun) -> None:
        if state["scheduler"] and self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"][1])
        self.name, self.step, self.epoch = state["run"], state["step"], state["epoch"]
        self.epoch_seconds, self.runner_state = state["epoch_seconds"], state["runner"]
        self.log.load_state_dict(state["history"])
        rank, saved = self.processes.rank, state["processes"]
        own = saved[rank % len(saved)]
        self.random_state().load_state_dict(own["random"]).restore()
        if rank >= len(saved):
            reseed(rank)
        self.to_resume = {**own, "random": self.random_state().state_dict()}
