"""Pictures of reports and runs. They use no pyplot, and so need no display and leave no global state."""

import io
from itertools import groupby, pairwise
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowmem.analysis.account import Moment
from lowmem.analysis.render import place, printable
from lowmem.core.errors import ConfigError
from lowmem.core.sizes import format_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lowmem.analysis.comparison import Comparison
    from lowmem.analysis.report import MemoryReport

PlotPath = str | PathLike[str] | None
# From the bottom of the stack up: what is always there, then what comes and goes.
_COLOURS = {
    "weights": "#0b4f8a",
    "optimizer": "#56a5d8",
    "batch": "#8e6bb5",
    "gradients": "#2a9d6f",
    "activations": "#f0a030",
    "other": "#b5b5b5",
}
_PHASE_WIDTHS = {"forward": 0.45, "backward": 0.45, "update": 0.1}


def check_plot_path(path: PlotPath) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ConfigError(
            "Plots need matplotlib, which is not installed. Run: pip install matplotlib"
        ) from None
    if path is not None and Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"Cannot tell a picture's format from {str(path)!r}. End the name in .png or .svg.")
    if path is not None and not Path(path).parent.is_dir():
        raise ConfigError(f"Cannot save to {str(path)!r}, since its folder does not exist. Create it first.")


def timeline(report: "MemoryReport", path: PlotPath) -> "Figure":
    figure = _figure(path, height=4.2)
    axes, (unit, scale) = figure.add_subplot(), _unit(report.peak_bytes)
    moments, positions = _laid_out(report.timeline)
    shown = {name: colour for name, colour in _COLOURS.items() if any(m.breakdown[name] for m in moments)}
    layers = [[moment.breakdown[name] / scale for moment in moments] for name in shown]
    axes.stackplot(positions, *layers, labels=list(shown), colors=list(shown.values()), linewidth=0)
    x = positions[max(range(len(moments)), key=lambda index: moments[index].bytes)]
    axes.plot(x, report.peak_bytes / scale, "v", color="#c1272d", clip_on=False)
    axes.annotate(
        _literal(f"{format_size(report.peak_bytes)}, {place(report.peak)}"),
        (x, report.peak_bytes / scale),
        xytext=(0, 8),
        textcoords="offset points",
        ha="left" if x < 0.3 else "right" if x > 0.7 else "center",
    )
    _dress(axes, report.timeline, unit, report.peak_bytes / scale)
    handles, labels = axes.get_legend_handles_labels()
    axes.legend(handles[::-1], labels[::-1], loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    how = "measured" if report.measured else "estimated"
    axes.set_title(
        _literal(
            f"{type(report._job.setup.model).__name__}, batch of {report.samples}, {how} on {report.device}"
        )
    )
    return _saved(figure, path)


def comparison(entries: "Comparison", path: PlotPath) -> "Figure":
    bar_height = 0.5 + 0.32 * len(entries)
    figure = _figure(path, height=3.6 + bar_height)
    lines, bars = figure.subplots(2, height_ratios=[3.2, bar_height])
    highest = max((entry.peak_bytes or 0 for entry in entries.values()), default=0) or 1
    unit, scale = _unit(highest)
    first_timeline: list[Moment] = []
    for index, entry in enumerate(entries.values()):
        label = entry.error or ""
        if entry.report is not None:
            moments, positions = _laid_out(entry.report.timeline)
            first_timeline = first_timeline or entry.report.timeline
            lines.plot(
                positions, [moment.bytes / scale for moment in moments], color=f"C{index}", linewidth=1.3
            )
            exactness = {True: "exact", False: "not exact", None: "not verified"}[entry.exact]
            label = f"{format_size(entry.report.peak_bytes)}, {entry.seconds:.2g} s, {exactness}"
        bars.bar_label(
            bars.barh(index, (entry.peak_bytes or 0) / scale, color=f"C{index}"), [label], padding=4
        )
    _dress(lines, first_timeline, unit, highest / scale)
    bars.set_yticks(range(len(entries)), [_literal(name) for name in entries])
    bars.set(xlim=(0, 1.5 * highest / scale), xlabel=f"peak {unit}")
    bars.invert_yaxis()
    bars.spines[["top", "right"]].set_visible(False)
    return _saved(figure, path)


def history(losses: list[float], epochs: list[dict[str, float]], ends: list[int], path: PlotPath) -> "Figure":
    logged = [name.removeprefix("val_") for epoch in epochs for name in epoch if name != "seconds"]
    names = list(dict.fromkeys(["loss", *logged]))
    figure = _figure(path, height=1 + 2.2 * len(names))
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    panels[0].plot(
        range(1, len(losses) + 1), losses, color="C0", alpha=0.3, linewidth=0.8, label="each update"
    )
    for name, axes in zip(names, panels, strict=True):
        for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if points := [(end, epoch[key]) for end, epoch in zip(ends, epochs, strict=True) if key in epoch]:
                axes.plot(*zip(*points, strict=True), ".-", color=colour, label=label)
        axes.set_ylabel(_literal(name))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    panels[-1].set_xlabel("update")
    return _saved(figure, path)


def options(
    points: list[tuple[int, float, str]], chosen: tuple[int, float], budget: int, path: PlotPath
) -> "Figure":
    figure = _figure(path, height=4.8)
    axes, (unit, scale) = figure.add_subplot(), _unit(points[0][0])
    axes.step(
        [peak / scale for peak, _, _ in points], [time for _, time, _ in points], where="pre", color="#b5b5b5"
    )
    for label in dict.fromkeys(label for _, _, label in points):
        alike = [(peak / scale, time) for peak, time, name in points if name == label]
        axes.plot(*zip(*alike, strict=True), "o", label=_literal(label))
    axes.plot(chosen[0] / scale, chosen[1], "k*", markersize=14, fillstyle="none", label="this plan")
    if budget <= 1.2 * points[0][0]:
        axes.axvline(budget / scale, color="#c1272d", linewidth=0.8, linestyle=":", label="budget")
    axes.set(xlabel=f"peak {unit}", ylabel="modelled time, against the plain step", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    return _saved(figure, path)


def _laid_out(timeline: list[Moment]) -> tuple[list[Moment], list[float]]:
    """Each phase gets a fixed share of the width, so that different strategies line up."""
    moments = [moment for moment in timeline if moment.phase != "start"]
    runs = [(phase, len(list(run))) for phase, run in groupby(moment.phase for moment in moments)]
    passes = max(1, sum(phase == "forward" for phase, _ in runs))
    widths = [_PHASE_WIDTHS.get(phase, 0) / (1 if phase == "update" else passes) for phase, _ in runs]
    positions, left = [], 0.0
    for (_, count), width in zip(runs, widths, strict=True):
        positions += [(left + width * index / count) / sum(widths) for index in range(count)]
        left += width
    return moments, positions


def _dress(axes: Any, timeline: list[Moment], unit: str, highest: float) -> None:
    moments, positions = _laid_out(timeline)
    begins = [
        (x, moment.phase) for x, moment in zip(positions, moments, strict=True) if moment.event == "begin"
    ]
    passes = sum(phase == "forward" for _, phase in begins)
    if passes > 1:
        begins = [
            (0.0, f"forward and backward, in {passes} pieces"),
            *(b for b in begins if b[1] in ("update", "end")),
        ]
    edges = [x for x, _ in begins]
    axes.set_xticks([(a + b) / 2 for a, b in pairwise(edges)], [phase for _, phase in begins[:-1]])
    for edge in edges[1:-1]:
        axes.axvline(edge, ymax=0.87, color="#444444", linewidth=0.6, linestyle=":")
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, 1), ylim=(0, 1.15 * highest), ylabel=unit)
    axes.spines[["top", "right"]].set_visible(False)


def _unit(peak: int) -> tuple[str, int]:
    return ("GiB", 2**30) if peak >= 10 * 2**30 else ("MiB", 2**20) if peak >= 2**20 else ("KiB", 2**10)


def _literal(text: str) -> str:
    """matplotlib reads what lies between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def _figure(path: PlotPath, height: float) -> "Figure":
    check_plot_path(path)
    from matplotlib.figure import Figure

    class ShownInNotebooks(Figure):
        def _repr_png_(self) -> bytes:
            picture = io.BytesIO()
            self.savefig(picture, format="png")
            return picture.getvalue()

    return ShownInNotebooks(figsize=(9, height), dpi=110, layout="constrained")


def _saved(figure: "Figure", path: PlotPath) -> "Figure":
    if path is not None:
        figure.savefig(Path(path))
    return figure
