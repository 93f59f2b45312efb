"""The checked arguments that `apply` and `Trainer` share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import nn

from lowmem.base.devices import kind_of
from lowmem.base.gradients import parameters_of
from lowmem.base.optimizers import members_of
from lowmem.base.tensors import is_ordinary_parameter, is_plain
from lowmem.chunked_update.known_optimizers import needs_closure
from lowmem.errors import ConfigError, require_instance
from lowmem.loss.objective import Objective


@dataclass(frozen=True)
class Setup:
    """A model with its loss, optimizer, scheduler and clipping, checked against each other."""

    model: nn.Module
    objective: Objective
    optimizer: torch.optim.Optimizer | None = None
    scheduler: Any = None  # Stepped once per update.
    max_grad_norm: float | None = None
    skips_non_finite: bool = False

    def __post_init__(self) -> None:
        require_instance("model", self.model)
        if not isinstance(self.model, nn.Module):
            raise ConfigError(f"model is a {type(self.model).__name__}. Pass a torch.nn.Module.")
        self._check_optimizer()
        check_scheduler(self.scheduler, self.optimizer)
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError(
                "ReduceLROnPlateau needs a validation loss, so it cannot step once per update. "
                "Step it in your own loop, or give it to Trainer."
            )
        limit: Any = self.max_grad_norm
        if limit is not None and not (isinstance(limit, Real) and 0 < float(limit) <= math.inf):
            raise ConfigError(
                f"max_grad_norm is {limit!r}. Give a number above 0, or leave it out for no clipping."
            )

    @property
    def modules(self) -> list[nn.Module]:
        """The model, and the loss if it is a module."""
        loss_fn = self.objective.loss_fn
        return [self.model, loss_fn] if isinstance(loss_fn, nn.Module) else [self.model]

    @property
    def outside_parameters(self) -> list[torch.Tensor]:
        """What the optimizer trains beyond the model and the loss, such as a prompt that forward_fn uses."""
        return self._outside(self._own_parameters())

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*(own := self._own_parameters()), *self._outside(own)]

    @property
    def needs_closure(self) -> bool:
        """Whether the optimizer evaluates the loss itself, as LBFGS does."""
        return self.optimizer is not None and needs_closure(self.optimizer)

    def _own_parameters(self) -> dict[torch.Tensor, None]:
        return dict.fromkeys(weight for module in self.modules for weight in module.parameters())

    def _outside(self, own: dict[torch.Tensor, None]) -> list[torch.Tensor]:
        return [each for each in parameters_of(self.optimizer) if each not in own] if self.optimizer else []

    def _check_optimizer(self) -> None:
        if self.optimizer is None:
            return
        for member in members_of(self.optimizer):
            require_instance("optimizer", member)
            if not isinstance(member, torch.optim.Optimizer):
                raise ConfigError(
                    f"optimizer is {member!r}, which is not a torch.optim.Optimizer. "
                    "Pass one such as torch.optim.AdamW(model.parameters())."
                )
        if len(members_of(self.optimizer)) > 1:
            self._check_list(members_of(self.optimizer))
        own = {parameter for module in self.modules for parameter in module.parameters()}
        # With forward_fn or a frozen model, the optimizer may rightly hold other tensors, like a prompt.
        expected = self.objective.forward_fn is None and any(p.requires_grad for p in own)
        if expected and own.isdisjoint(parameters_of(self.optimizer)):
            raise ConfigError(
                "The optimizer holds none of this model's parameters, so nothing would be learned. "
                "Build it from model.parameters() of the same model object."
            )

    def _check_list(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        owners: dict[torch.Tensor, int] = {}
        for index, optimizer in enumerate(optimizers):
            if needs_closure(optimizer):
                raise ConfigError(
                    f"{type(optimizer).__name__} evaluates each batch several times within one update, so it "
                    "cannot be in a list. Give it all the weights, or use another optimizer."
                )
            for weight in parameters_of(optimizer):
                if (first := owners.setdefault(weight, index)) != index:
                    names = (repr(name) for name, each in self.model.named_parameters() if each is weight)
                    raise ConfigError(
                        f"optimizer[{first}] and optimizer[{index}] both hold {next(names, 'one weight')}, "
                        "which would be updated twice. Give each weight, also a tied one, to one optimizer."
                    )


def default_optimizer(setup: Setup, device: torch.device) -> torch.optim.Optimizer | None:
    """AdamW. It is fused on a GPU, where it would otherwise take a temporary as large as all the weights."""
    weights = list(dict.fromkeys(weight for module in setup.modules for weight in module.parameters()))
    fused = kind_of(device) in ("cuda", "mps") and all(map(_suits_fused_kernels, weights))
    return torch.optim.AdamW(weights, fused=fused or None) if weights else None


def _suits_fused_kernels(weight: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(weight):
        return not weight.is_complex()
    if not (is_plain(weight) or is_ordinary_parameter(weight)):
        return not weight.requires_grad
    # They need a gradient with the weight's own strides, also for a few of its rows.
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    is_dense = weight.is_contiguous(memory_format=layouts.get(weight.ndim, torch.contiguous_format))
    return (is_dense or weight.is_contiguous()) and not weight.is_complex()


def check_scheduler(scheduler: Any, optimizer: torch.optim.Optimizer | None) -> None:
    for member in members_of(scheduler):
        _check_one_scheduler(member, optimizer)


def _check_one_scheduler(scheduler: Any, optimizer: torch.optim.Optimizer | None) -> None:
    require_instance("scheduler", scheduler)
    if not callable(getattr(scheduler, "step", None)):
        raise ConfigError(f"scheduler is {scheduler!r}, which has no step(). Pass a torch LR scheduler.")
    if optimizer is None or getattr(scheduler, "optimizer", optimizer) not in (
        optimizer,
        *members_of(optimizer),
    ):
        raise ConfigError(
            "The scheduler belongs to another optimizer than the one that trains, so it would change "
            "nothing. Pass the optimizer that it was built on as `optimizer`."
        )
