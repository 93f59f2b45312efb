"""Turns a batch into a loss, in the three ways a user can describe one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lowmem.base.nested import children, describe
from lowmem.errors import ConfigError, require_function

_NAME_THE_LOSS = (
    "Pass loss_fn(output, target) for batches of (inputs, target), "
    "or forward_fn(model, batch) that returns the loss."
)


@dataclass
class Outcome:
    """What one forward gave: the loss, the scalars to log, and the output and target for metrics."""

    loss: Tensor
    scalars: dict[str, Tensor | float]
    output: Any = None
    target: Any = None


@dataclass(frozen=True)
class Objective:
    """The user's way from a batch to a loss: `loss_fn`, `forward_fn`, or the model's own loss."""

    loss_fn: Callable[..., Any] | None = None
    forward_fn: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        require_function("loss_fn", self.loss_fn)
        require_function("forward_fn", self.forward_fn)
        if self.loss_fn is not None and self.forward_fn is not None:
            raise ConfigError(
                "Both loss_fn and forward_fn were given, and each defines the loss. "
                "Keep loss_fn alone, or call it inside forward_fn."
            )

    def user_code(self, model: nn.Module) -> list[Any]:
        """All that a forward runs."""
        return [model, self.loss_fn, self.forward_fn]

    def check(self, batch: Any) -> None:
        if self.loss_fn is not None and not (isinstance(batch, tuple | list) and len(batch) >= 2):
            raise ConfigError(
                f"With loss_fn a batch is (inputs, target), but this one is {describe(batch)}. "
                "Make the data an iterable of such pairs, like a DataLoader or [(x, y)], "
                "or pass forward_fn(model, batch) in place of loss_fn."
            )

    def __call__(self, model: nn.Module, batch: Any, run: Callable[..., Any]) -> Outcome:
        """`run(function, *args)` calls `function` as the outermost forward."""
        if self.forward_fn is not None:
            return read_loss(run(self.forward_fn, model, batch), "forward_fn")
        if self.loss_fn is None:
            return read_loss(call_model(model, batch, _NAME_THE_LOSS), "The model")
        self.check(batch)
        *inputs, target = batch
        keywords = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        advice = "Pass forward_fn(model, batch) in place of loss_fn, to call the model yourself."
        output = call_model(model, inputs[0] if keywords else inputs, advice)
        outcome = read_loss(self.loss_fn(output, target), "loss_fn")
        outcome.output, outcome.target = output, target
        return outcome


def call_model(model: nn.Module, inputs: Any, advice: str) -> Any:
    """Call the model on a mapping as keywords, on a tuple or list as arguments, or on one value."""
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    unpacked = isinstance(inputs, tuple | list) and not isinstance(inputs, nn.utils.rnn.PackedSequence)
    args = inputs if unpacked else () if isinstance(inputs, Mapping) else (inputs,)
    try:
        return model(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(model.forward).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise ConfigError(
                f"{type(model).__name__}.forward cannot be called with {describe(inputs)}: "
                f"{mismatch}. {advice}"
            ) from None
        except ValueError:  # It has no signature to check.
            pass
        raise


def find_loss(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result
    return result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)


def read_loss(result: Any, source: str) -> Outcome:
    loss = find_loss(result)
    from_model = source == "The model"
    if not isinstance(loss, Tensor):
        advice = (
            f"{_NAME_THE_LOSS} A transformers model returns a loss when the batch has `labels`."
            if from_model
            else "Return the loss as a tensor, or a mapping with one under 'loss'."
        )
        raise ConfigError(f"{source} returned {describe(result)}, which has no loss tensor. {advice}")
    if loss.shape not in ((), (1,)):
        advice = _NAME_THE_LOSS if from_model else "Reduce it with .mean() or .sum()."
        raise ConfigError(f"{source} gave {describe(loss)}, but a loss is a scalar. {advice}")
    scalars = scalars_in(result)
    scalars.pop("loss", None)
    return Outcome(loss.squeeze() if loss.ndim else loss, scalars, output=result)


def scalars_in(result: Any) -> dict[str, Tensor | float]:
    """The named scalars of a mapping, namedtuple, dataclass or plain object."""
    if isinstance(result, Tensor):
        return {}
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif not isinstance(result, Mapping):
        slots = getattr(result, "__dataclass_fields__", None)
        result = dict(zip(slots, children(result) or (), strict=False)) if slots else _attributes(result)
    return {
        str(name): own_scalar(value) if isinstance(value, Tensor) else value
        for name, value in result.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)
    }


def _attributes(result: Any) -> dict[str, Any]:
    return getattr(result, "__dict__", {})


def own_scalar(value: Tensor) -> Tensor:
    """A detached copy, since some losses are views of a storage as large as their input."""
    return value.detach().float().clone() if value.element_size() < 4 else value.detach().clone()
