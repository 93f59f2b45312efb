"""`plan`: from a budget to strategies whose real step has been seen to fit it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lowmem.base.devices import Device
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Strategy
from lowmem.errors import BudgetError, ConfigError
from lowmem.planning.budgets import Budget, available_bytes, parse_budget
from lowmem.planning.choices import Levers
from lowmem.planning.plan import Plan, describe_breakdown
from lowmem.planning.reading import Reading
from lowmem.planning.search import Search
from lowmem.planning.trials import PLAIN
from lowmem.trials.job import Job

_NEAR_THE_MINIMUM = 1.05
_MOST_MINIMA = 3


def plan(
    model: nn.Module,
    batch: Any,
    budget: int | str,
    *,
    strategies: Iterable[Strategy] = (),
    lossy: bool = False,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
    device: Device = None,
) -> Plan:
    """The fastest strategies whose whole step fits in `budget`. Raises BudgetError if there are none.

    Args:
        budget: Bytes, "8GiB", "auto" for what the device has free, or "min" for the fastest plan within
            5% of the smallest peak.
        strategies: Are kept, and others added.
        lossy: Also consider 16-bit precision and quantization.

    The other arguments are as on `Trainer`. Weights, buffers, the optimizer and random state stay as
    they were.
    """
    parsed = parse_budget(budget)
    job = Job.of(model, batch, strategies, loss_fn, forward_fn, optimizer, max_grad_norm, device)
    return plan_job(job, parsed, bool(lossy), trials_may_exceed=True)


def plan_job(job: Job, budget: Budget, lossy: bool = False, *, trials_may_exceed: bool = False) -> Plan:
    job.require_values()
    if job.setup.optimizer is None:
        raise ConfigError("The model has no parameters, so there is no training to plan. Pass one that has.")
    search = Search(job, lossy)
    if budget == "min":
        smallest = _smallest(search)
        limit = int(_NEAR_THE_MINIMUM * search.peak_of(smallest))
        return Plan(search, (None if search.is_slow else search.confirmed(limit)) or smallest, limit)
    limit = available_bytes(job) if budget == "auto" else budget
    found = search.fitting_by_compiling(limit) if trials_may_exceed else None
    if (found := found or search.confirmed(limit)) is None:
        found = _smallest(search)
        if search.peak_of(found) > limit:
            raise _too_small(search, found, limit, lossy)
    return Plan(search, found, limit)


def _smallest(search: Search) -> Reading:
    """Measured, unless the device could not even run that."""
    measured: list[Reading] = []
    for _ in range(_MOST_MINIMA):
        predicted = search.smallest()
        if predicted.peak > available_bytes(search.job):
            return predicted
        if (real := search.measure(predicted.choice)) is not None:
            measured.append(real)
            if real.peak <= _NEAR_THE_MINIMUM * predicted.peak:
                break
            search.refute(predicted.choice)  # Another may really be the smallest.
        if search.trials.ran_out:
            break
    if measured:
        return min(measured, key=lambda reading: reading.peak)
    raise BudgetError(
        f"No plan could be made to run. The smallest should need {format_size(predicted.peak)}, but its real "
        "step failed or ran out of memory. Free the device's memory, or use smaller batches."
        + _about_compiling(search),
        search.peak_of(predicted),
    )


def _too_small(search: Search, smallest: Reading, limit: int, lossy: bool) -> BudgetError:
    minimum = search.peak_of(smallest)
    strategies = [*search.job.strategies, *search.levers.strategies(smallest.choice)]
    message = (
        f"No {'' if lossy else 'exact '}plan fits in {format_size(limit)}. The smallest needs "
        f"{format_size(minimum)}: {describe_breakdown(smallest.breakdown)}. "
        f"It has {strategies or 'no strategies'}. "
    )
    if not lossy:
        levers = Levers(search.job, lossy=True)
        rounded = [replace(smallest.choice, precision=each) for each in ("half", "autocast")]
        allowed = next((each for each in rounded if levers.allows(each)), PLAIN)
        peak = min(minimum, (search.trials.predict(allowed) or smallest).peak)
        message += f"lowmem.plan with lossy=True would reach about {format_size(peak)}. "
    message += "Raise the budget, or use smaller batches or a smaller model."
    return BudgetError(message + _about_compiling(search), minimum)


def _about_compiling(search: Search) -> str:
    if not search.trials.refused_by_compiler:
        return ""
    return " torch.compile refused smaller plans: leave out fullgraph=True, or compile each block on its own."
