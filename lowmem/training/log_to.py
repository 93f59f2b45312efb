"""Logging to TensorBoard, or to any other tracker that accelerate supports."""

import time
from typing import TYPE_CHECKING, Any

from lowmem.errors import ConfigError, require_count
from lowmem.training.callbacks import Callback
from lowmem.training.saving import disk

if TYPE_CHECKING:
    from lowmem.training.trainer import Trainer

_SECONDS_BETWEEN_WRITES = 2.0


class LogTo(Callback):
    """Logs "loss" and "learning_rate" for updates, and each epoch's figures under "epoch/", by update.

    Args:
        tracker: One of accelerate's names, such as "tensorboard", "wandb" or "mlflow", which is started
            and finished with each `fit`. Or your own object with `log(values, step)`, which stays open.
        directory: For the trackers that write files.
        name: The run's or project's name.
        every_steps: Log only every so many updates.
        settings: Go to the tracker as it starts.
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
        self._tracker = None if self._kind else tracker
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
            self._log(figures, trainer.step)

    def on_fit_end(self, trainer: "Trainer") -> None:
        self._write(trainer)
        if self._kind is not None and self._tracker is not None:
            tracker, self._tracker = self._tracker, None
            tracker.finish()

    def _write(self, trainer: "Trainer") -> None:
        for step, rate in self._unwritten:
            self._log({"loss": trainer.history.losses[step - 1], "learning_rate": rate}, step)
        self._unwritten, self._written_at = [], time.monotonic()

    def _log(self, values: dict[str, float], step: int) -> None:
        assert self._tracker is not None
        self._tracker.log(values, step=step)


def _tracker_class(name: str) -> Any:
    from accelerate import tracking

    if name not in tracking.LOGGER_TYPE_TO_CLASS:
        raise ConfigError(
            f"accelerate has no tracker {name!r}. Name one of {list(tracking.LOGGER_TYPE_TO_CLASS)}."
        )
    if name not in map(str, tracking.get_available_trackers()):
        raise ConfigError(f"The tracker {name!r} is not installed. Run: pip install {name}")
    return tracking.LOGGER_TYPE_TO_CLASS[name]
