"""Code that runs at fixed points of `fit`, and the two callbacks that follow a validation figure."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from lowmem.base.findings import warn
from lowmem.base.tensors import has_shards
from lowmem.errors import ConfigError, require_count
from lowmem.training.saving import disk
from lowmem.training.saving.weights import save_weights

if TYPE_CHECKING:
    from lowmem.training.trainer import Trainer


class Callback:
    """Override what you need. Callbacks run in every process; `trainer.is_main` tells the one that writes."""

    def on_fit_start(self, trainer: "Trainer") -> None:
        """The model is on its device, and no update has been made in this call."""

    def on_update(self, trainer: "Trainer") -> None:
        """An update has been made, and counted in `trainer.step`."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """`trainer.history.epochs[-1]` has the epoch's figures, validation included."""

    def on_fit_end(self, trainer: "Trainer") -> None:
        """`fit` is about to return. This is not called when it raises."""

    def state_dict(self) -> dict[str, Any]:
        """What to save with the run: tensors, numbers, strings, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Its tensors are on the CPU."""


def listen_for_updates(callbacks: Iterable[Callback]) -> bool:
    methods = (getattr(each, "on_update", None) for each in callbacks)
    return any(getattr(each, "__func__", each) not in (None, Callback.on_update) for each in methods)


class _Monitoring(Callback):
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

    def on_fit_start(self, trainer: "Trainer") -> None:
        if self.monitor.startswith("val_") and not trainer._validates:
            raise ConfigError(
                f"{type(self).__name__} follows {self.monitor!r}, but there is no validation data. "
                "Pass val_data=..., or monitor='loss'."
            )

    def _improvement(self, trainer: "Trainer") -> float | None:
        """The latest epoch's figure, if it is the best so far."""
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


class SaveBest(_Monitoring):
    """Writes the weights to the file `path`, as `save_weights` does, at each new best of `monitor`."""

    def __init__(
        self, path: disk.PathName, *, monitor: str = "val_loss", mode: Literal["min", "max"] = "min"
    ) -> None:
        super().__init__(monitor, mode)
        self.path = disk.as_path("path", path)

    def on_fit_start(self, trainer: "Trainer") -> None:
        super().on_fit_start(trainer)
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
