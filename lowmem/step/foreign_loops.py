"""Notices when a loop that lowmem does not run goes around the strategies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowmem._torch.compiling import never_compiled
from lowmem.base.findings import warn
from lowmem.base.gradients import parameters_of
from lowmem.base.optimizers import members_of
from lowmem.core import activity
from lowmem.core.claims import Claims
from lowmem.errors import ConfigError

# Lightning calls these in place of `forward`, and they often go straight to the module's children.
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


def entry_points(model: nn.Module) -> list[str]:
    """The methods whose call is an outermost forward."""
    return ["forward", *(name for name in _STEP_METHODS if callable(getattr(type(model), name, None)))]


def needs_runner(claims: Claims) -> ConfigError:
    message = (
        f"{claims.needing_step!r} works through Runner.step, but this loop calls backward() or "
        "optimizer.step() itself, which goes around it. Replace those lines with "
        "`loss = runner.step(batch)`, train with lowmem.Trainer, or remove the strategy."
    )
    if (caster := claims.claimant("cast_weights")) is not None:
        message += f" {caster!r} has cast the weights already, so load them again to train without it."
    return ConfigError(message)


def check_before_casting(model: nn.Module, optimizer: Optimizer | None, claims: Claims) -> None:
    """The cast is never undone, so refuse now where it is plain that another library will train the model."""
    is_for_a_trainer = optimizer is None and model.training and "training_step" in entry_points(model)
    if is_for_a_trainer and (caster := claims.claimant("cast_weights")) and claims.needing_step:
        raise ConfigError(
            f"{caster!r} works through Runner.step, but this model has a training_step and no optimizer was "
            "given, so another trainer would go around it. Train with lowmem.Trainer, or use that trainer's "
            "own precision setting. For inference, call model.eval() first."
        )


class UpdateWatch:
    """Watches every optimizer, since a loop may make its own, and call only parts of the model."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, claims: Claims, was_called: Callable[[], bool]
    ) -> None:
        self._model, self._optimizer, self._claims = model, optimizer, claims
        self._needing_forward = claims.claimant("autocast", "pack")
        self._was_called = was_called

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ):
            yield

    @never_compiled
    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._claims.needing_step is not None and self._goes_around(optimizer):
            raise needs_runner(self._claims)

    @never_compiled
    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        """Warn if the model was not called. Lightning's forward runs inside the update, so ask after it."""
        if self._needing_forward is None or self._was_called() or not self._goes_around(optimizer):
            return
        strategy, self._needing_forward = self._needing_forward, None
        warn(
            f"{strategy!r} did nothing in this step: it acts on calls of the {type(self._model).__name__} "
            "given to lowmem.apply, and the loop trained it without calling it. Give lowmem.apply the "
            "module that the loop calls, or call model(...) in place of its parts and other methods."
        )

    def _goes_around(self, optimizer: Optimizer) -> bool:
        if activity.in_step():
            return False
        if self._optimizer is not None:  # Another one may rightly update some weights by itself.
            return optimizer in members_of(self._optimizer)
        return not set(self._model.parameters()).isdisjoint(parameters_of(optimizer))
