"""Turns a batch into a loss, in each of the ways that a user can describe one."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowmem._torch.modes import active_fake_mode, without_dispatch_modes
from lowmem._torch.modules import BACKWARD_HOOKS, FORWARD_HOOKS, FORWARD_PRE_HOOKS
from lowmem.base.devices import device_of, is_out_of_memory
from lowmem.base.findings import collecting_findings
from lowmem.base.nested import children, copy_batch, describe
from lowmem.errors import ConfigError, require_function
from lowmem.loss.lightning_steps import LightningSteps, has_own_step, logging_nowhere, without_prefix
from lowmem.model.isolation import isolated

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
    """The user's way from a batch to a loss: `loss_fn`, `forward_fn`, or the model's own loss.

    A LightningModule's own loss is its `training_step`, unless its forward returns one.
    """

    loss_fn: Callable[..., Any] | None = None
    forward_fn: Callable[[Any, Any], Any] | None = None
    lightning: LightningSteps = field(default_factory=LightningSteps, compare=False, repr=False)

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

    def outer_function(self, model: nn.Module) -> Callable[[Any, Any], Any] | None:
        """The function of the model and a batch that may run in place of a call of the model, if any."""
        if self.loss_fn is not None or self.forward_fn is not None:
            return self.forward_fn
        is_possible = has_own_step(model, "training_step") and not self.lightning.forward_gives_loss
        return getattr(type(model), "training_step", None) if is_possible else None

    def calls_only(self, model: nn.Module) -> bool:
        """Whether it runs nothing but the model's forward and, at most, one of torch's stateless losses."""
        return self.outer_function(model) is None and (self.loss_fn is None or _is_stock_loss(self.loss_fn))

    def uses_training_step(self, model: nn.Module, batch: Any) -> bool:
        """The first time, this may rehearse a LightningModule's forward, to see if that returns a loss."""
        if self.forward_fn is not None or self.outer_function(model) is None:
            return False
        if self.lightning.forward_gives_loss is None:
            self.lightning.forward_gives_loss = _forward_gives_loss(model, batch)
        return not self.lightning.forward_gives_loss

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
        if self.uses_training_step(model, batch):
            is_evaluating = not (model.training or torch.is_grad_enabled())
            if is_evaluating and has_own_step(model, "validation_step"):
                return self._validation_step(model, batch, run)
            return self._training_step(model, batch, run)
        if self.loss_fn is None:
            return read_loss(call_model(model, batch, _NAME_THE_LOSS), "The model")
        self.check(batch)
        output, target = self.output_of(model, batch), batch[-1]
        outcome = read_loss(self.loss_fn(output, target), "loss_fn")
        outcome.output, outcome.target = output, target
        return outcome

    def output_of(self, model: nn.Module, batch: Any) -> Any:
        """What `loss_fn` is given beside the batch's last item."""
        *inputs, _ = batch
        keywords = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        advice = "Pass forward_fn(model, batch) in place of loss_fn, to call the model yourself."
        return call_model(model, inputs[0] if keywords else inputs, advice)

    def _training_step(self, model: nn.Module, batch: Any, run: Callable[..., Any]) -> Outcome:
        result, logged = self.lightning.call(model, "training_step", batch, run)
        outcome = read_loss(result, "training_step")
        outcome.scalars = scalars_in(logged) | outcome.scalars
        outcome.scalars.pop("loss", None)
        return outcome

    def _validation_step(self, model: nn.Module, batch: Any, run: Callable[..., Any]) -> Outcome:
        """The loss is the one that it logs, or else returns. Failing both, it is that of `training_step`."""
        result, logged = self.lightning.call(model, "validation_step", batch, run)
        returned = {"loss": result} if _is_scalar(result) else scalars_in(result)
        scalars = {without_prefix(name): value for name, value in scalars_in(returned | logged).items()}
        loss = scalars.pop("loss", None)
        loss = self._training_step(model, batch, run).loss if loss is None else torch.as_tensor(loss)
        return Outcome(loss, scalars, output=result)


def _is_stock_loss(loss_fn: Any) -> bool:
    if type(loss_fn) is partial:
        arguments = *loss_fn.args, *loss_fn.keywords.values()
        return _is_stock_loss(loss_fn.func) and not any(map(callable, arguments))
    if not isinstance(loss_fn, nn.Module):
        return getattr(F, str(getattr(loss_fn, "__name__", "")), None) is loss_fn
    own = vars(loss_fn)
    is_hooked = any(own[name] for name in (FORWARD_HOOKS, FORWARD_PRE_HOOKS, *BACKWARD_HOOKS))
    # A few of them have weights, or call a function that the user gave.
    holds_more = any(map(callable, own.values())) or any(True for _ in loss_fn.children())
    is_stock = type(loss_fn).__module__ == nn.MSELoss.__module__
    return is_stock and not (is_hooked or holds_more or list(loss_fn.parameters()))


def _forward_gives_loss(model: nn.Module, batch: Any) -> bool | None:
    """None if a dry run cannot tell, since there a forward may fail just for lack of values."""
    if not (has_own_step(model, "forward") and _accepts(model.forward, batch)):
        return False
    fake_mode = active_fake_mode()
    try:
        with (
            without_dispatch_modes(),  # Whatever records the step must not see this forward.
            isolated([model], [device_of(model)]),
            fake_mode or nullcontext(),
            torch.no_grad(),
            collecting_findings(),
            logging_nowhere(model),
        ):
            return _is_scalar(find_loss(call_model(model, copy_batch(batch, torch.clone), "")))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None if fake_mode else False


def _accepts(forward: Callable[..., Any], inputs: Any) -> bool:
    args, kwargs = _arguments(inputs)
    try:
        inspect.signature(forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape in ((), (1,))


def _arguments(inputs: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    unpacked = isinstance(inputs, tuple | list) and not isinstance(inputs, nn.utils.rnn.PackedSequence)
    return inputs if unpacked else (inputs,), {}


def call_model(model: nn.Module, inputs: Any, advice: str) -> Any:
    """Call the model on a mapping as keywords, on a tuple or list as arguments, or on one value."""
    args, kwargs = _arguments(inputs)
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
    if not _is_scalar(loss):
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
