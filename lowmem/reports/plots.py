"""Charts of a memory report and of a comparison."""

from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

from lowmem.base.display import PlotPath, literal, new_figure, saved_to
from lowmem.base.sizes import format_size, unit_for
from lowmem.trials.step_memory import Moment, StepMemory, describe_place

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lowmem.reports.comparison import Comparison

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


def plot_timeline(memory: StepMemory, title: str, path: PlotPath) -> "Figure":
    figure = new_figure(path, height=4.2)
    axes, (unit, scale) = figure.add_subplot(), unit_for(memory.peak.bytes)
    moments, positions = _laid_out(memory.timeline)
    shown = {name: colour for name, colour in _COLOURS.items() if any(m.breakdown[name] for m in moments)}
    layers = [[moment.breakdown[name] / scale for moment in moments] for name in shown]
    axes.stackplot(positions, *layers, labels=list(shown), colors=list(shown.values()), linewidth=0)
    x = positions[max(range(len(moments)), key=lambda index: moments[index].bytes)]
    axes.plot(x, memory.peak.bytes / scale, "v", color="#c1272d", clip_on=False)
    axes.annotate(
        literal(f"{format_size(memory.peak.bytes)}, {describe_place(memory.peak)}"),
        (x, memory.peak.bytes / scale),
        xytext=(0, 8),
        textcoords="offset points",
        ha="left" if x < 0.3 else "right" if x > 0.7 else "center",
    )
    _label_axes(axes, memory.timeline, unit, memory.peak.bytes / scale)
    handles, labels = axes.get_legend_handles_labels()
    axes.legend(handles[::-1], labels[::-1], loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes.set_title(literal(title))
    return saved_to(figure, path)


def plot_comparison(entries: "Comparison", path: PlotPath) -> "Figure":
    bar_height = 0.5 + 0.32 * len(entries)
    figure = new_figure(path, height=3.6 + bar_height)
    lines, bars = figure.subplots(2, height_ratios=[3.2, bar_height])
    highest = max((entry.peak_bytes or 0 for entry in entries.values()), default=0) or 1
    unit, scale = unit_for(highest)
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
    _label_axes(lines, first_timeline, unit, highest / scale)
    bars.set_yticks(range(len(entries)), [literal(name) for name in entries])
    bars.set(xlim=(0, 1.5 * highest / scale), xlabel=f"peak {unit}")
    bars.invert_yaxis()
    return saved_to(figure, path)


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


def _label_axes(axes: Any, timeline: list[Moment], unit: str, highest: float) -> None:
    moments, positions = _laid_out(timeline)
    begins = [
        (x, moment.phase) for x, moment in zip(positions, moments, strict=True) if moment.event == "begin"
    ]
    passes = sum(phase == "forward" for _, phase in begins)
    if passes > 1:
        begins = [
            (0.0, f"forward and backward, in {passes} micro-batches"),
            *(b for b in begins if b[1] in ("update", "end")),
        ]
    edges = [x for x, _ in begins]
    axes.set_xticks([(a + b) / 2 for a, b in pairwise(edges)], [phase for _, phase in begins[:-1]])
    for edge in edges[1:-1]:
        axes.axvline(edge, ymax=0.87, color="#444444", linewidth=0.6, linestyle=":")
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, 1), ylim=(0, 1.15 * highest), ylabel=unit)
