"""Tells hooks that only observe from the user's, which expect whole tensors and may change them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Hook = TypeVar("Hook", bound=Callable[..., Any])
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def observer(hook: Hook) -> Hook:
    """Declares that a hook changes nothing, and does not mind being shown a part of a tensor, or none."""
    vars(hook)["lowmem_observer"] = True
    return hook


def is_observer(hook: Any) -> bool:
    return getattr(getattr(hook, "func", hook), "lowmem_observer", False)


def is_from_torch(hook: Any, package: str = "") -> bool:
    """Whether that package of torch defines it. torch's own hooks have no other sign of what they are."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith(f"torch.{package}")


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def has_users_step_hooks(optimizer: torch.optim.Optimizer, *, only_before: bool = False) -> bool:
    tables = OPTIMIZER_HOOKS[:1] if only_before else OPTIMIZER_HOOKS
    return not all(is_observer(hook) for name in tables for hook in getattr(optimizer, name, {}).values())
