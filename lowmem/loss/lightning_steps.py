"""Runs a LightningModule's steps without Lightning's trainer, and collects what they log."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from lowmem._torch.modules import LIGHTNING_DEVICE, LIGHTNING_TRAINER
from lowmem.errors import ConfigError

_PACKAGES = ("lightning", "pytorch_lightning")


def has_own_step(model: nn.Module, name: str) -> bool:
    """Whether the model is a LightningModule that overrides this method. Lightning is never imported."""
    base = _lightning_base(model)
    return base is not None and getattr(type(model), name) is not getattr(base, name)


def _lightning_base(model: nn.Module) -> type | None:
    bases = (each for each in type(model).__mro__ if each.__name__ == "LightningModule")
    return next((each for each in bases if each.__module__.partition(".")[0] in _PACKAGES), None)


def tell_device(model: nn.Module, device: torch.device) -> None:
    """Set `self.device`. Only `to` does that, and it cannot be called on a dry run's fake weights."""
    for module in _lightning_modules(model):
        vars(module)[LIGHTNING_DEVICE] = device


def _lightning_modules(model: nn.Module) -> list[nn.Module]:
    base = _lightning_base(model)
    return [each for each in model.modules() if isinstance(each, base)] if base else []


class RunPosition(NamedTuple):
    """Where the loop is: its epoch, its updates so far, and the batch's place in the epoch."""

    epoch: int = 0
    updates: int = 0
    batch_index: int = 0


class _TrainerView:
    """Stands in for Lightning's trainer, without which `current_epoch` and `global_step` would stay 0."""

    logger, loggers = None, ()

    def __init__(self, position: RunPosition) -> None:
        self.current_epoch, self.global_step = position.epoch, position.updates
        is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.global_rank = torch.distributed.get_rank() if is_joined else 0
        self.world_size = torch.distributed.get_world_size() if is_joined else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"lowmem runs this step without Lightning's trainer, so there is no self.trainer.{name}. "
            "Train with Lightning inside lowmem.apply, or pass forward_fn(model, batch) for the loss."
        )


class LightningSteps:
    """What a LightningModule's steps need from the loop that runs them, and what they leave for it.

    Attributes:
        position: Trainer sets it before each batch. In any other loop, `count_batch` keeps the place.
        forward_gives_loss: Whether the model's forward returns a loss for a batch. None until it is known.
    """

    def __init__(self) -> None:
        self.position: RunPosition | None = None
        self._counted, self._batches = RunPosition(), 0
        self.forward_gives_loss: bool | None = None
        self._metrics: dict[str, Any] = {}

    def count_batch(self, updates: int) -> None:
        self._counted, self._batches = RunPosition(0, updates, self._batches), self._batches + 1

    def call(
        self, model: nn.Module, name: str, batch: Any, run: Callable[..., Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Run the step of this name. Return its result, and the numbers that it logged."""
        if name == "training_step" and not getattr(model, "automatic_optimization", True):
            raise ConfigError(
                f"{type(model).__name__} sets automatic_optimization = False, so its training_step makes "
                "its own updates. Train it with Lightning inside lowmem.apply, or pass forward_fn(model, "
                "batch) that returns the loss."
            )
        step, logged = getattr(model, name), dict[str, Any]()

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:  # `log_dict` calls it too.
            logged[name] = value

        position = self.position or self._counted
        index = [position.batch_index] if _takes_index(step) else []
        with _given(model, {"log": log, LIGHTNING_TRAINER: _TrainerView(position)}):
            result = run(step, batch, *index)
        if name == "validation_step":
            self._metrics |= {key: value for key, value in logged.items() if isinstance(value, nn.Module)}
        numbers = {key: _as_scalar(value) for key, value in logged.items()}
        return result, {key: value for key, value in numbers.items() if value is not None}

    def finish_validation(self) -> dict[str, Any]:
        """Compute the metric objects that validation has logged, over all its batches, and reset them."""
        metrics, self._metrics = self._metrics, {}
        results = {without_prefix(name): metric.compute() for name, metric in metrics.items()}
        for metric in metrics.values():
            metric.reset()
        return results


def without_prefix(name: str) -> str:
    """The history puts "val_" before each name by itself."""
    prefix = next((each for each in ("val_", "val/") if name.startswith(each)), "")
    return name.removeprefix(prefix)


def _takes_index(step: Callable[..., Any]) -> bool:
    try:
        inspect.signature(step).bind(None, 0)
    except TypeError:
        return False
    return True


def _as_scalar(value: Any) -> Tensor | float | None:
    if isinstance(value, Tensor):
        return value.detach().reshape(()) if value.numel() == 1 else None
    return float(value) if isinstance(value, Real) else None


@contextmanager
def _given(model: nn.Module, attributes: dict[str, Any]) -> Iterator[None]:
    """Set plain attributes on every LightningModule, which a recomputed forward then finds too."""
    tables = [vars(module) for module in _lightning_modules(model)]
    shadowed = [{name: table[name] for name in attributes if name in table} for table in tables]
    try:
        for table in tables:
            table.update(attributes)
        yield
    finally:
        for table, before in zip(tables, shadowed, strict=True):
            for name in attributes.keys() - before.keys():
                table.pop(name, None)
            table.update(before)


def logging_nowhere(model: nn.Module) -> AbstractContextManager[None]:
    """A context for a rehearsal, in which Lightning would warn that it has no trainer to log to."""
    return _given(model, {"log": lambda *_, **__: None})
