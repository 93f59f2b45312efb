"""Runs a LightningModule's steps without Lightning's trainer, and collects what they log."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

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
        vars(module)["_device"] = device


def _lightning_modules(model: nn.Module) -> list[nn.Module]:
    base = _lightning_base(model)
    return [each for each in model.modules() if isinstance(each, base)] if base else []


class LightningSteps:
    """What a LightningModule's steps need from the loop that runs them, and what they leave for it.

    Attributes:
        batch_index: The loop sets it to the batch's place in its epoch.
        forward_gives_loss: Whether the model's forward returns a loss for a batch. None until it is known.
    """

    def __init__(self) -> None:
        self.batch_index = 0
        self.forward_gives_loss: bool | None = None
        self._metrics: dict[str, Any] = {}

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

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:
            logged[name] = value

        with _logging_to(log, model):
            result = run(step, batch, self.batch_index) if _takes_index(step) else run(step, batch)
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
def _logging_to(log: Callable[..., None], model: nn.Module) -> Iterator[None]:
    """`log_dict` calls `log`. It is a plain attribute, so a recomputed forward finds it too."""
    shadowed = {each: vars(each).get("log") for each in _lightning_modules(model)}
    try:
        for module in shadowed:
            vars(module)["log"] = log
        yield
    finally:
        for module, before in shadowed.items():
            vars(module).pop("log") if before is None else vars(module).update(log=before)


def logging_nowhere(model: nn.Module) -> AbstractContextManager[None]:
    """A context for a rehearsal, in which Lightning would warn that it has no trainer to log to."""
    return _logging_to(lambda *_, **__: None, model)
