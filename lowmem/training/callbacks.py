"""Code that runs at fixed points of `fit`: the base class, and the four callbacks that come with lowmem."""

import math
import time
from collections import Counter
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from lowmem.base.findings import warn
from lowmem.base.tensors import has_shards
from lowmem.errors import ConfigError, explains_positions, require_count, require_instance
from lowmem.training.saving import disk, folder
from lowmem.training.saving.weights import save_weights

if TYPE_CHECKING:
    from lowmem.training.trainer import Trainer

Event = Literal[
    "_on_later_call", "on_fit_start", "_on_catch_up", "_on_resume", "on_update", "on_epoch_end", "on_fit_end"
]
_SECONDS_BETWEEN_WRITES = 2.0


class Callback:
    """Code that a Trainer runs at fixed points of `fit`. Override the methods that you need.

    Callbacks run in every process, and `trainer.is_main` tells the one that should write.
    """

    def on_fit_start(self, trainer: "Trainer") -> None:
        """The model is on its device, and no update has been made in this call."""

    # These three events are for lowmem's own callbacks.

    def _on_later_call(self, trainer: "Trainer") -> None:
        """The script calls `fit` again, which the save from the end of its previous call would not show."""

    def _on_catch_up(self, trainer: "Trainer") -> None:
        """The counts of epochs and updates have been taken from a save."""

    def _on_resume(self, trainer: "Trainer") -> None:
        """A loaded run is about to carry on, in a call of `fit` that had finished an epoch."""

    def on_update(self, trainer: "Trainer") -> None:
        """An update has been made, and counted in `trainer.step`."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """`trainer.history.epochs[-1]` has the epoch's figures, validation included."""

    def on_fit_end(self, trainer: "Trainer") -> None:
        """`fit` is about to return. This is not called when it raises."""

    def state_dict(self) -> dict[str, Any]:
        """Return what to save with the run: tensors, numbers, strings, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Its tensors are on the CPU."""


class _Monitoring(Callback):
    """A callback that follows one of each epoch's figures, and remembers its best value."""

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        if mode not in ("min", "max"):
            raise ConfigError(f"mode is {mode!r}. Give 'min' if lower is better, or 'max' if higher is.")
        if not isinstance(monitor, str):
            raise ConfigError(f"monitor is {monitor!r}. Name a key of history.epochs, such as 'val_loss'.")
        if not (isinstance(min_delta, Real) and 0 <= min_delta < math.inf):
            raise ConfigError(f"min_delta is {min_delta!r}. Give a number from 0 up, also with mode='max'.")
        self.monitor: str = monitor
        self.mode: str = mode
        self.min_delta: float = min_delta
        self.best: float | None = None

    def _improvement(self, trainer: "Trainer") -> float | None:
        """Return the latest epoch's figure, if it is the best so far."""
        figures = trainer.history.epochs[-1]
        if self.monitor not in figures:
            raise ConfigError(
                f"{type(self).__name__} follows {self.monitor!r}, which is not logged. "
                f"Monitor one of {list(figures)}."
            )
        value, sign = figures[self.monitor], 1 if self.mode == "max" else -1
        better = self.best is None or sign * (value - self.best) > self.min_delta
        return value if better and math.isfinite(value) else None

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"] if (state["monitor"], state["mode"]) == (self.monitor, self.mode) else None


@explains_positions
class EarlyStopping(_Monitoring):
    """Stops after `patience` epochs in a row in which `monitor` has not improved by more than `min_delta`."""

    def __init__(
        self,
        patience: int,
        *,
        monitor: str = "val_loss",
        mode: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
    ) -> None:
        if patience is None or patience != 0:
            require_count("patience", "None" if patience is None else patience)
        super().__init__(monitor, mode, min_delta)
        self.patience = patience
        self._waited = 0

    @property
    def _has_given_up(self) -> bool:
        return self._waited >= max(1, self.patience)

    def on_epoch_end(self, trainer: "Trainer") -> None:
        if (value := self._improvement(trainer)) is not None:
            self.best, self._waited = value, 0
        else:
            self._waited += 1
        if self._has_given_up:
            trainer.stop()

    def _on_resume(self, trainer: "Trainer") -> None:
        if self._has_given_up:
            warn("fit did nothing: the saved run had stopped early. Raise `patience` to train on.")
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._waited = state["waited"] if self.best == state["best"] else 0


@explains_positions
class SaveBest(_Monitoring):
    """Writes the weights to the file `path`, as `save_weights` does, at each new best of `monitor`."""

    def __init__(
        self, path: disk.PathName, *, monitor: str = "val_loss", mode: Literal["min", "max"] = "min"
    ) -> None:
        super().__init__(monitor, mode)
        self.path = disk.as_path("path", path)

    def on_fit_start(self, trainer: "Trainer") -> None:
        if self.path.is_dir():
            raise ConfigError(
                f"{self.path} is a folder. Name a file, such as {self.path / 'best.safetensors'}."
            )
        if trainer.is_main:
            disk.check_writable(self.path.parent)

    def on_epoch_end(self, trainer: "Trainer") -> None:
        if (value := self._improvement(trainer)) is None:
            return
        if trainer.is_main or has_shards(trainer.model):
            save_weights(trainer.model, self.path)
        if trainer.is_main:
            disk.remove_leftovers(self.path)
        self.best = value


@explains_positions
class SaveState(Callback):
    """Saves the whole run into numbered folders: each epoch, and when `fit` ends or is interrupted.

    It runs after all other callbacks, so that their state is saved up to date.

    Args:
        directory: Holds the folders. Nothing in it is deleted but this run's own earlier saves.
        every_steps: Save after this many updates instead of each epoch.
        keep: How many of this run's saves to keep. None keeps all.
        resume: Start from the latest whole save, if there is one.
    """

    def __init__(
        self,
        directory: disk.PathName,
        *,
        every_steps: int | None = None,
        keep: int | None = 2,
        resume: bool = False,
    ) -> None:
        require_count("every_steps", every_steps)
        require_count("keep", keep)
        if not isinstance(resume, bool):
            raise ConfigError(f"resume is {resume!r}. Give True or False; trainer.load(path) takes a path.")
        self.directory = disk.as_path("directory", directory)
        self.every_steps, self.keep, self.resume = every_steps, keep, resume
        self._saved_at: tuple[int, int] | None = None

    def on_fit_start(self, trainer: "Trainer") -> None:
        if trainer.is_main:
            disk.check_writable(self.directory)
        self._saved_at = trainer.step, trainer.epoch

    def _on_later_call(self, trainer: "Trainer") -> None:
        if self.resume:
            self._save(trainer)

    def _on_catch_up(self, trainer: "Trainer") -> None:
        self._saved_at = trainer.step, trainer.epoch

    def on_update(self, trainer: "Trainer") -> None:
        if self.every_steps is not None and trainer.step % self.every_steps == 0:
            self._save(trainer)

    def on_epoch_end(self, trainer: "Trainer") -> None:
        if self.every_steps is None:
            self._save(trainer)

    def on_fit_end(self, trainer: "Trainer") -> None:
        if self._saved_at != (trainer.step, trainer.epoch):
            self._save(trainer)

    def _save(self, trainer: "Trainer") -> None:
        if trainer.is_main:
            with folder.next_save(self.directory, trainer.step, self.keep) as path:
                trainer.save(path)
        else:
            trainer.save(self.directory)  # Only the main process's path is written to.
        self._saved_at = trainer.step, trainer.epoch


@explains_positions
class LogTo(Callback):
    """Logs "loss" and "learning_rate" for updates, and each epoch's figures under "epoch/", by update.

    Args:
        tracker: One of accelerate's names, such as "tensorboard", "wandb" or "mlflow", which is started
            and finished with each `fit`. Or your own object with `log(values, step)`, which stays open.
        directory: Where a tracker that writes files puts them.
        name: The run's or project's name.
        every_steps: Log only every so many updates.
        settings: Further arguments, which the tracker gets as it starts.
    """

    def __init__(
        self,
        tracker: Any = "tensorboard",
        directory: disk.PathName = "runs",
        *,
        name: str = "lowmem",
        every_steps: int = 1,
        **settings: Any,
    ) -> None:
        require_count("every_steps", every_steps)
        self._kind = _tracker_class(tracker) if isinstance(tracker, str) else None
        if self._kind is None and not callable(getattr(tracker, "log", None)):
            raise ConfigError(
                f"tracker is {tracker!r}. Give a name such as 'tensorboard', or an object with log()."
            )
        self._tracker: Any = None if self._kind else tracker
        self._directory, self._name = disk.as_path("directory", directory), name
        self._every_steps, self._settings = every_steps or 1, settings
        self._unwritten: list[tuple[int, Any]] = []
        self._written_at = 0.0

    def on_fit_start(self, trainer: "Trainer") -> None:
        self._unwritten = []
        if trainer.is_main and self._kind is not None and self._tracker is None:
            from accelerate import PartialState

            PartialState()  # Its trackers log through a logger that needs one.
            place = [str(self._directory)] if self._kind.requires_logging_directory else []
            self._tracker = self._kind(self._name, *place, **self._settings)
            self._tracker.start()

    def on_update(self, trainer: "Trainer") -> None:
        if trainer.is_main and trainer.optimizer is not None and trainer.step % self._every_steps == 0:
            self._unwritten.append((trainer.step, float(trainer.optimizer.param_groups[0].get("lr") or 0)))
        # Reading a loss waits for the device, so it is done by the clock and not for each step.
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write(trainer)

    def on_epoch_end(self, trainer: "Trainer") -> None:
        self._write(trainer)
        if trainer.is_main:
            figures = {f"epoch/{name}": value for name, value in trainer.history.epochs[-1].items()}
            self._tracker.log(figures, step=trainer.step)

    def on_fit_end(self, trainer: "Trainer") -> None:
        self._write(trainer)
        if self._kind is not None and self._tracker is not None:
            tracker, self._tracker = self._tracker, None
            tracker.finish()

    def _write(self, trainer: "Trainer") -> None:
        for step, rate in self._unwritten:
            self._tracker.log({"loss": trainer.history.losses[step - 1], "learning_rate": rate}, step=step)
        self._unwritten, self._written_at = [], time.monotonic()


def _tracker_class(name: str) -> Any:
    from accelerate import tracking

    if name not in tracking.LOGGER_TYPE_TO_CLASS:
        raise ConfigError(
            f"accelerate has no tracker {name!r}. Name one of {list(tracking.LOGGER_TYPE_TO_CLASS)}."
        )
    if name not in map(str, tracking.get_available_trackers()):
        raise ConfigError(f"The tracker {name!r} is not installed. Run: pip install {name}")
    return tracking.LOGGER_TYPE_TO_CLASS[name]


def callbacks_in_order(callbacks: Any) -> list[Callback]:
    """Check the user's list, and put each SaveState last."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] * (callbacks is not None)
    for callback in listed:
        require_instance("A callback", callback)
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"{callback!r} is not a callback. Pass objects of a subclass of lowmem.Callback."
            )
    return sorted(listed, key=lambda callback: isinstance(callback, SaveState))


def check_monitors(callbacks: list[Callback]) -> None:
    """Check the callbacks of a run that has no validation data."""
    for each in callbacks:
        if isinstance(each, _Monitoring) and each.monitor.startswith("val_"):
            raise ConfigError(
                f"{type(each).__name__} follows {each.monitor!r}, but there is no validation data. "
                "Pass val_data=..., or monitor='loss'."
            )


def listen_for_updates(callbacks: list[Callback]) -> bool:
    methods = (each.on_update for each in callbacks)
    return any(getattr(each, "__func__", each) not in (None, Callback.on_update) for each in methods)


def by_saved_name(callbacks: list[Callback]) -> dict[str, Callback]:
    """Name them by class, and by order within a class, so that other callbacks may come and go."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return named
