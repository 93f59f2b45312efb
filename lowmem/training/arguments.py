"""Checks of the Trainer's own arguments."""

from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lowmem.distributed.processes import Processes
from lowmem.errors import ConfigError, require_instance
from lowmem.training.callbacks import Callback
from lowmem.training.data.feed import check_data, length_of, no_batches
from lowmem.training.save_state import SaveState


def check_interval(scheduler: Any, interval: str | None) -> None:
    if isinstance(scheduler, ReduceLROnPlateau) and interval in (None, "epoch"):
        return
    if scheduler is None and interval is not None:
        raise ConfigError("scheduler_interval was given without a scheduler. Pass scheduler=... too.")
    if scheduler is not None and interval not in ("update", "epoch"):
        raise ConfigError(
            f"scheduler_interval is {interval!r}, and a wrong guess would silently change the learning rate. "
            "Pass scheduler_interval='update' or scheduler_interval='epoch'."
        )


def callbacks_in_order(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] * (callbacks is not None)
    for callback in listed:
        require_instance("A callback", callback)
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"{callback!r} is not a callback. Pass objects of a subclass of lowmem.Callback."
            )
    return sorted(listed, key=lambda callback: isinstance(callback, SaveState))


def check_validation(val_data: Any, scheduler: Any, processes: Processes) -> None:
    if val_data is not None:
        check_data("val_data", val_data)
        if length_of(val_data) == 0 and processes.count == 1:
            raise no_batches("val_data")
    elif isinstance(scheduler, ReduceLROnPlateau):
        raise ConfigError(
            "ReduceLROnPlateau follows the validation loss, and there is none. Pass val_data=..."
        )
