"""`plan`: from a budget to strategies whose real step has been seen to fit it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from lowmem.base.devices import Device
from lowmem.base.display import (
    PlotPath,
    Table,
    as_text,
    literal,
    new_figure,
    printable,
    saved_to,
)
from lowmem.base.optimizers import OptimizerArgument
from lowmem.base.sizes import format_size, unit_for
from lowmem.core.strategy import Strategy
from lowmem.errors import BudgetError, ConfigError
from lowmem.planning.budgets import Budget, available_bytes, parse_budget
from lowmem.planning.choices import ChoiceSpace
from lowmem.planning.memory_curve import MemoryCurve
from lowmem.planning.predictor import PLAIN
from lowmem.planning.search import Search
from lowmem.trials.job import Job

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NEXT_BUDGET = 0.9
_NEAR_THE_MINIMUM = 1.05
_MOST_MINIMA = 3


class Option(NamedTuple):
    """The fastest strategies for one budget, with their peak and their cost in time."""

    strategies: list[Strategy]
    peak_bytes: int
    slowdown: float


class Plan:
    """Strategies that fit a budget. Print it for the reasons.

    `savings`, `options` and `plot` make more trials when first asked for, so a plan keeps its model and
    batch alive.

    Attributes:
        strategies: The user's own, then those that were added.
        peak_bytes: The peak of a whole step, from one real step.
        slowdown: The step's time against that with only the user's strategies. It is modelled, not timed.
        budget_bytes: The budget, as a number.
        breakdown: The bytes at the peak, by category.
    """

    def __init__(self, search: Search, curve: MemoryCurve, budget_bytes: int) -> None:
        self._search, self._curve, self._choice = search, curve, curve.choice
        self.strategies, self.peak_bytes, self.slowdown = self._option(curve)
        self.budget_bytes, self.breakdown = budget_bytes, curve.breakdown

    @property
    def code(self) -> str:
        """The line to paste."""
        return f"strategies={self.strategies}"

    @cached_property
    def savings(self) -> dict[Strategy, int]:
        """For each strategy that was added, how much higher the peak would be without it."""
        choice, predictor, found = self._choice, self._search.predictor, {}
        own = predictor.predict(choice) or self._curve
        for name, strategy in zip(choice.in_use, self._search.space.strategies(choice), strict=True):
            found[strategy] = (predictor.predict(choice.without(name)) or own).peak - own.peak
        return found

    @cached_property
    def options(self) -> list[Option]:
        """The fastest plan at each budget, from the plain step down. Their peaks are estimates."""
        search = self._search
        as_it_is = search.predictor.plain if self._choice.in_use else self._curve
        found, smallest = [as_it_is], search.smallest()
        while found[-1].peak > smallest.peak:
            found.append(next(search.fitting(int(_NEXT_BUDGET * found[-1].peak)), smallest))
        return list(map(self._option, found))

    def plot(self, path: PlotPath = None) -> "Figure":
        """Time against memory over all budgets. It is saved if `path` is given, as PNG or SVG."""
        figure, options = new_figure(path, height=4.8), self.options
        axes, (unit, scale) = figure.add_subplot(), unit_for(options[0].peak_bytes)
        points = [(each.peak_bytes / scale, each.slowdown) for each in options]
        labels = [" + ".join(type(one).__name__ for one in each.strategies) or "plain" for each in options]
        axes.step(*zip(*points, strict=True), where="pre", color="#b5b5b5")
        for label in dict.fromkeys(labels):
            alike = [point for point, name in zip(points, labels, strict=True) if name == label]
            axes.plot(*zip(*alike, strict=True), "o", label=literal(label))
        chosen = self.peak_bytes / scale, self.slowdown
        axes.plot(*chosen, "k*", markersize=14, fillstyle="none", label="this plan")
        if self.budget_bytes <= 1.2 * options[0].peak_bytes:
            axes.axvline(
                self.budget_bytes / scale, color="#c1272d", linewidth=0.8, linestyle=":", label="budget"
            )
        axes.set(xlabel=f"peak {unit}", ylabel="modelled time, against the plain step", xlim=(0, None))
        axes.legend(frameon=False, fontsize="small")
        return saved_to(figure, path)

    def to_dict(self) -> dict[str, Any]:
        """The plan, ready for JSON."""
        return {
            "strategies": list(map(repr, self.strategies)),
            "savings": {repr(strategy): size for strategy, size in self.savings.items()},
            **{name: getattr(self, name) for name in ("peak_bytes", "slowdown", "budget_bytes", "breakdown")},
        }

    def __repr__(self) -> str:
        return f"<Plan: {format_size(self.peak_bytes)} in about {self.slowdown:.2f}x the time, {self.code}>"

    def __str__(self) -> str:
        summary = (
            f"Peak: {format_size(self.peak_bytes)} in a budget of {format_size(self.budget_bytes)}: "
            f"{describe_breakdown(self.breakdown)}."
        )
        if not self.savings:
            return as_text([summary, "It fits as it is, so nothing was added."])
        table = Table(["Added", "Saves", "Exact"], "<>>")
        table.rows = [
            [type(strategy).__name__, format_size(size), "yes" if strategy.exact else "no"]
            for strategy, size in self.savings.items()
        ]
        cost = f"The step would need {format_size(self._search.predictor.plain.peak)} as it is."
        time = f"It should now take about {self.slowdown:.2f}x the time."
        return f"{as_text([f'{summary} {cost} {time}', table])}\n\n{printable(self.code)}"

    def _option(self, curve: MemoryCurve) -> Option:
        search = self._search
        strategies = [*search.job.strategies, *search.space.strategies(curve.choice)]
        return Option(strategies, search.peak_of(curve), search.costs.slowdown(curve.choice))


def describe_breakdown(breakdown: dict[str, int]) -> str:
    largest = sorted(breakdown.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {format_size(size)}" for name, size in largest if 100 * size >= largest[0][1])


def plan(
    model: nn.Module,
    batch: Any,
    budget: int | str,
    *,
    strategies: Iterable[Strategy] = (),
    lossy: bool = False,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: OptimizerArgument = None,
    max_grad_norm: float | None = None,
    device: Device = None,
) -> Plan:
    """The fastest strategies whose whole step fits in `budget`. Raises BudgetError if there are none.

    Args:
        budget: Bytes, "8GiB", "auto" for what the device has free, or "min" for the fastest plan within
            5% of the smallest peak.
        strategies: Strategies to keep. The plan adds others to them.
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


def _smallest(search: Search) -> MemoryCurve:
    """The lowest curve. It is measured, unless the device could not even run that step."""
    measured: list[MemoryCurve] = []
    for _ in range(_MOST_MINIMA):
        predicted = search.smallest()
        if predicted.peak > available_bytes(search.job):
            return predicted
        if (real := search.measure(predicted.choice)) is not None:
            measured.append(real)
            if real.peak <= _NEAR_THE_MINIMUM * predicted.peak:
                break
            search.exclude(predicted.choice)  # Another may really be the smallest.
        if search.predictor.ran_out:
            break
    if measured:
        return min(measured, key=lambda curve: curve.peak)
    if failure := search.predictor.failures.get(predicted.choice):
        cause = f"failed, and not for lack of memory: {failure}"
    elif search.predictor.ran_out:
        cause = "ran out of memory. Free the device's memory, or use smaller batches."
    else:
        cause = "showed that its strategies save nothing. Raise the budget, or use smaller batches."
    raise BudgetError(
        f"No plan could be made to run. The smallest should need {format_size(predicted.peak)}, but its real "
        f"step {cause}{_about_compiling(search)}",
        search.peak_of(predicted),
    )


def _too_small(search: Search, smallest: MemoryCurve, limit: int, lossy: bool) -> BudgetError:
    minimum = search.peak_of(smallest)
    strategies = [*search.job.strategies, *search.space.strategies(smallest.choice)]
    message = (
        f"No {'' if lossy else 'exact '}plan fits in {format_size(limit)}. The smallest needs "
        f"{format_size(minimum)}: {describe_breakdown(smallest.breakdown)}. "
        f"It has {strategies or 'no strategies'}. "
    )
    if not lossy:
        space = ChoiceSpace(search.job, lossy=True)
        rounded = [replace(smallest.choice, precision=each) for each in ("half", "autocast")]
        allowed = next((each for each in rounded if space.allows(each)), PLAIN)
        peak = min(minimum, (search.predictor.predict(allowed) or smallest).peak)
        message += f"lowmem.plan with lossy=True would reach about {format_size(peak)}. "
    message += "Raise the budget, or use smaller batches or a smaller model."
    if failure := search.predictor.disk_failure or next(iter(search.failures_within(limit)), ""):
        message += f" Other plans might have fitted, but could not run: {failure}"
    return BudgetError(message + _about_compiling(search), minimum)


def _about_compiling(search: Search) -> str:
    if not search.predictor.refused_by_compiler:
        return ""
    return " torch.compile refused smaller plans: leave out fullgraph=True, or compile each block on its own."
