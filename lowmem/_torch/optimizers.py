"""Stepping an optimizer in parts, as if `step` had been called once."""

from collections.abc import Callable
from typing import Any

from torch import optim

from lowmem._torch.hooks import OPTIMIZER_HOOKS

_OPTIMIZER_FILE = optim.Optimizer.profile_hook_step.__code__.co_filename


def unhooked(step: Any) -> Any:
    """A class's `step` without the wrapper in which torch runs the hooks."""
    is_torchs = getattr(getattr(step, "__code__", None), "co_filename", "") == _OPTIMIZER_FILE
    return unhooked(step.__wrapped__) if is_torchs and getattr(step, "hooked", False) else step


def bare_step(optimizer: optim.Optimizer) -> None:
    """A step without the hooks and scheduler bookkeeping that belong once to each update."""
    hooks = {name: vars(optimizer)[name] for name in OPTIMIZER_HOOKS if name in vars(optimizer)}
    vars(optimizer).update({name: {} for name in hooks})  # A subclass's super().step() would run them.
    try:
        unhooked(type(optimizer).step)(optimizer)
    finally:
        vars(optimizer).update(hooks)


def has_replaced_step(optimizer: optim.Optimizer) -> bool:
    """On the instance, other than by a scheduler, which only notes that it was called."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    by_scheduler = getattr(getattr(step, "__code__", None), "co_filename", "") == optim.lr_scheduler.__file__
    return not (by_scheduler and getattr(step, "__wrapped__", None) is type(optimizer).step)


def run_as_step(optimizer: optim.Optimizer, step: Callable[[], None]) -> None:
    """Run the optimizer's hooks around `step`, and let its scheduler know."""
    optim.Optimizer.profile_hook_step(lambda _: step())(optimizer)
    optimizer._opt_called = True  # type: ignore[attr-defined]


def takes_found_inf(optimizer: optim.Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def is_hook_table(attribute: str) -> bool:
    return attribute.endswith("_hooks")
