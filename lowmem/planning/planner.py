"""`plan`: from a budget to strategies whose step has been seen to fit it."""

from collections.abc import Callable, Iterable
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
from lowmem.measuring.calibration import DEFAULT_RATES
from lowmem.planning.budgets import Budget, parse_budget
from lowmem.planning.chooser import describe_breakdown
from lowmem.planning.minimum import slower_than_needed
from lowmem.planning.solver import Solution
from lowmem.planning.trial_search import Confirmed, TrialSearch
from lowmem.trials.job import ASSUMED_CARD, Job
from lowmem.trials.recording import Untraceable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NEXT_BUDGET = 0.9


class Tradeoff(NamedTuple):
    """The fastest strategies for one budget, with their peak and their cost in time."""

    strategies: list[Strategy]
    peak_bytes: int
    slowdown: float


class Plan:
    """Strategies that fit a budget. Print it for the reasons.

    A plan keeps its model and batch alive, for `savings`, `options` and `plot`.

    Attributes:
        strategies: The user's own, then those that were added.
        peak_bytes: The peak of a whole step, from one step.
        measured: Whether that was a real step. Otherwise the peak is an estimate.
        slowdown: The step's time against that with only the user's strategies. It is modelled, not timed.
        budget_bytes: The budget, as a number.
        breakdown: The bytes at the peak, by category.
    """

    def __init__(self, search: TrialSearch, found: Confirmed, budget_bytes: int, is_minimum: bool) -> None:
        self._search, self._found, self._is_minimum = search, found, is_minimum
        self._solver = search.solver
        self._plain = self._solver.plain()
        self.strategies, _, self.slowdown = self._option(found.solution)
        self.peak_bytes, self.budget_bytes, self.breakdown = found.peak, budget_bytes, found.breakdown
        self.measured = found.is_measured

    @property
    def code(self) -> str:
        """The line to paste."""
        return f"strategies={self.strategies}"

    @cached_property
    def savings(self) -> dict[Strategy, int]:
        """For each strategy that was added, how much higher the peak would be without it."""
        solver, solution = self._solver, self._found.solution
        pairs = zip(solution.strategies, solution.uses, strict=True)
        with self._search.job.targeting():
            return {
                each: max(0, solver.peak_without(solution, offer) - solution.peak)
                for each, (offer, _) in pairs
            }

    @cached_property
    def options(self) -> list[Tradeoff]:
        """The fastest plan at each budget, from the plain step down. Their peaks are estimates."""
        chooser, problem = self._search.chooser, self._search.problem
        with self._search.job.targeting():
            found, smallest = [self._plain], chooser.smallest(problem).solution
            while found[-1].peak > smallest.peak:
                found.append(chooser.nominal(problem, int(_NEXT_BUDGET * found[-1].peak)).solution)
        return list(map(self._option, found))

    def plot(self, path: PlotPath = None) -> "Figure":
        """Time against memory over all budgets. It is saved if `path` is given, as PNG or SVG."""
        figure, options = new_figure(path, height=6.4), self.options
        axes, (unit, scale) = figure.add_subplot(), unit_for(options[0].peak_bytes)
        points = [(each.peak_bytes / scale, each.slowdown) for each in options]
        kinds = [dict.fromkeys(type(one).__name__ for one in each.strategies) for each in options]
        labels = [" + ".join(each) or "plain" for each in kinds]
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
        figure.legend(loc="outside lower left", frameon=False, fontsize="small")
        return saved_to(figure, path)

    def to_dict(self) -> dict[str, Any]:
        """The plan, ready for JSON."""
        return {
            "strategies": list(map(repr, self.strategies)),
            "savings": {repr(strategy): size for strategy, size in self.savings.items()},
            **{name: getattr(self, name) for name in ("peak_bytes", "slowdown", "budget_bytes", "breakdown")},
            "measured": self.measured,
        }

    def __repr__(self) -> str:
        return f"<Plan: {format_size(self.peak_bytes)} in about {self.slowdown:.2f}x the time, {self.code}>"

    def __str__(self) -> str:
        summary = (
            f"Peak: {format_size(self.peak_bytes)} in a budget of {format_size(self.budget_bytes)}: "
            f"{describe_breakdown(self.breakdown)}."
        )
        if not self.savings:
            return as_text([summary, "It fits as it is, so nothing was added.", *self._caveats()])
        table = Table(["Added", "Saves", "Exact"], "<>>")
        table.rows = [
            [type(strategy).__name__, format_size(size), "yes" if strategy.exact else "no"]
            for strategy, size in self.savings.items()
        ]
        cost = f"The step would need {format_size(self._plain.peak)} as it is."
        time = f"It should now take about {self.slowdown:.2f}x the time."
        with self._search.job.targeting():
            advice = (
                slower_than_needed(self._search.solver, self._found.solution) if self._is_minimum else None
            )
        text = as_text([f"{summary} {cost} {time}", table, *filter(None, [advice]), *self._caveats()])
        return f"{text}\n\n{printable(self.code)}"

    def _caveats(self) -> list[str]:
        if not self._search.is_dry:
            return []
        dry_run = "A dry run confirmed the plan, and not a real step, so its peak is an estimate."
        if not self._search.job.assumes_cuda:
            return [dry_run]
        rates = DEFAULT_RATES
        return [
            f"{dry_run} {ASSUMED_CARD} The time assumes {rates.flops / 1e12:g} TFLOPS in fp32, "
            f"{rates.half_flops / 1e12:g} in 16 bits, {rates.bytes / 1e9:g} GB/s of memory and "
            f"{rates.link / 1e9:g} GB/s to the host."
        ]

    def _option(self, solution: Solution) -> Tradeoff:
        strategies = [*self._search.chooser.given, *solution.strategies]
        return Tradeoff(strategies, solution.peak, solution.seconds / self._plain.seconds)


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
        budget: Bytes, "8GiB", "auto" for what the device has free, or "min" for the fastest plan near
            the smallest peak.
        strategies: Strategies to keep. The plan adds others to them.
        lossy: Also consider 16-bit precision and quantization.

    The other arguments are as on `Trainer`. Weights, buffers, the optimizer and random state stay as
    they were. A model on the meta device, or `device="cuda"` on a machine without a GPU, is planned by dry
    runs, as `estimate` makes them. So is one process's step under `Shard`.
    """
    parsed = parse_budget(budget)
    given = model, batch, strategies, loss_fn, forward_fn, optimizer, max_grad_norm, device
    job = Job.of(*given, may_assume_cuda=True, may_shard=True)
    try:
        with job.targeting():
            return plan_job(job, parsed, bool(lossy))
    except Untraceable as error:
        raise Untraceable(
            "Without the model's values or its GPU, plan makes the dry runs of estimate. Plan on the device "
            f"with a real model instead, since {error}"
        ) from error.__cause__


def plan_job(job: Job, budget: Budget, lossy: bool = False) -> Plan:
    search = TrialSearch(job, budget, lossy)
    if budget == "min":
        return Plan(search, *search.near_the_smallest(), is_minimum=True)
    limit = search.available if budget == "auto" else budget
    return Plan(search, search.within(limit), limit, is_minimum=False)
