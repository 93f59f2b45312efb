"""A plan, and its account of itself."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from lowmem.base.figures import PlotPath, check_plot_path, literal, new_figure, saved_to, unit_for
from lowmem.base.sizes import format_size
from lowmem.base.tables import Table, as_text, printable
from lowmem.core.strategy import Strategy
from lowmem.planning.reading import Reading
from lowmem.planning.search import Search

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NEXT_BUDGET = 0.9


class Option(NamedTuple):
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

    def __init__(self, search: Search, reading: Reading, budget_bytes: int) -> None:
        self._search, self._reading = search, reading
        self.strategies, self.peak_bytes, self.slowdown = self._option(reading)
        self.budget_bytes, self.breakdown = budget_bytes, reading.breakdown

    @property
    def code(self) -> str:
        """The line to paste."""
        return f"strategies={self.strategies}"

    @cached_property
    def savings(self) -> dict[Strategy, int]:
        """For each strategy that was added, how much higher the peak would be without it."""
        choice, trials, found = self._reading.choice, self._search.trials, {}
        own = trials.predict(choice) or self._reading
        for lever, strategy in zip(choice.pulled, self._search.levers.strategies(choice), strict=True):
            found[strategy] = (trials.predict(choice.without(lever)) or own).peak - own.peak
        return found

    @cached_property
    def options(self) -> list[Option]:
        """The fastest plan at each budget, from the plain step down. Their peaks are estimates."""
        search = self._search
        as_it_is = search.trials.plain if self._reading.choice.pulled else self._reading
        found, smallest = [as_it_is], search.smallest()
        while found[-1].peak > smallest.peak:
            found.append(next(search.fitting(int(_NEXT_BUDGET * found[-1].peak)), smallest))
        return list(map(self._option, found))

    def plot(self, path: PlotPath = None) -> "Figure":
        """Time against memory over all budgets. It is saved if `path` is given, as PNG or SVG."""
        check_plot_path(path)
        points = [(each.peak_bytes, each.slowdown, _short(each.strategies)) for each in self.options]
        return _plot_options(points, (self.peak_bytes, self.slowdown), self.budget_bytes, path)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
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
        table = Table(["Added", "Without it, more by", "Exact"], "<>>")
        table.rows = [
            [type(strategy).__name__, format_size(size), "yes" if strategy.exact else "no"]
            for strategy, size in self.savings.items()
        ]
        cost = f"The step would need {format_size(self._search.trials.plain.peak)} as it is."
        time = f"It should now take about {self.slowdown:.2f}x the time."
        return f"{as_text([f'{summary} {cost} {time}', table])}\n\n{printable(self.code)}"

    def _option(self, reading: Reading) -> Option:
        search = self._search
        strategies = [*search.job.strategies, *search.levers.strategies(reading.choice)]
        return Option(strategies, search.peak_of(reading), search.costs.slowdown(reading.choice))


def describe_breakdown(breakdown: dict[str, int]) -> str:
    largest = sorted(breakdown.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {format_size(size)}" for name, size in largest if 100 * size >= largest[0][1])


def _short(strategies: list[Strategy]) -> str:
    return " + ".join(type(each).__name__ for each in strategies) or "plain"


def _plot_options(
    points: list[tuple[int, float, str]], chosen: tuple[int, float], budget: int, path: PlotPath
) -> "Figure":
    figure = new_figure(path, height=4.8)
    axes, (unit, scale) = figure.add_subplot(), unit_for(points[0][0])
    axes.step(
        [peak / scale for peak, _, _ in points], [time for _, time, _ in points], where="pre", color="#b5b5b5"
    )
    for label in dict.fromkeys(label for _, _, label in points):
        alike = [(peak / scale, time) for peak, time, name in points if name == label]
        axes.plot(*zip(*alike, strict=True), "o", label=literal(label))
    axes.plot(chosen[0] / scale, chosen[1], "k*", markersize=14, fillstyle="none", label="this plan")
    if budget <= 1.2 * points[0][0]:
        axes.axvline(budget / scale, color="#c1272d", linewidth=0.8, linestyle=":", label="budget")
    axes.set(xlabel=f"peak {unit}", ylabel="modelled time, against the plain step", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    return saved_to(figure, path)
