"""Charts of benchmark results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.harness import MIB, PLAIN, slowdown

COLOURS = {"plain": "#8c8c8c", "exact": "#1f6fb2", "lossy": "#e08a1e"}
# By the start of an alternative's name.
MARKS = {
    PLAIN: ("s", "#555555"),
    "checkpoint": ("^", "#2e8b57"),
    "selective": ("v", "#2e8b57"),
    "save_on_cpu": ("<", "#8c564b"),
    "Liger": (">", "#d45fa8"),
    "TRL": ("*", "#e08a1e"),
    "torchao": ("D", "#c0392b"),
    "ramtorch": ("d", "#c0392b"),
    "Lightning": ("P", "#7d3cb5"),
    "transformers Trainer": ("X", "#7d3cb5"),
    "torch.compile": ("h", "#000000"),
    "bitsandbytes": ("p", "#8a8a1e"),
}


def _panels(figure: Figure, results: dict[str, Any]) -> Iterator[tuple[Axes, Any]]:
    columns = 4 if len(results) > 6 else min(2, len(results))
    lines = -(-len(results) // columns)
    figure.set_size_inches(min(2 + 4.5 * columns, 13), 0.9 + 3 * lines)
    for index, (workload, result) in enumerate(results.items()):
        axes = figure.add_subplot(lines, columns, index + 1, title=workload)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes, result


def _finished(rows: dict[str, Any]) -> dict[str, Any]:
    return {name: row for name, row in rows.items() if "error" not in row}


def draw_footprint(results: dict[str, Any], setting: str, path: Path) -> None:
    figure = Figure(layout="constrained")
    for axes, result in _panels(figure, results):
        rows = _finished(result)
        kinds = ["plain" if c == PLAIN else "exact" if r["exact"] else "lossy" for c, r in rows.items()]
        peaks = [row["peak_bytes"] / MIB for row in rows.values()]
        bars = axes.barh(list(rows), peaks, color=[COLOURS[kind] for kind in kinds])
        labels = [f"{row['peak_bytes'] / MIB:,.0f}  ({row['slowdown']:.2f}x)" for row in rows.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set(xlabel="peak MiB (step time)", xlim=(0, 1.4 * max(peaks, default=1)))
        axes.invert_yaxis()
    handles = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(setting)
    figure.savefig(path, dpi=110)


def _draw_pair(axes: Axes, row: dict[str, Any], plain: dict[str, Any], marker: str, colour: str) -> None:
    """An alternative, and a line to lowmem's step under that alternative's peak."""
    points = [(row, marker, colour)]
    if "peak_bytes" in row.get("lowmem", {}):  # A run that exceeded its budget is drawn too.
        points.append((row["lowmem"], "o", COLOURS["exact"]))
    peaks = [each["peak_bytes"] / MIB for each, _, _ in points]
    times = [slowdown(each, plain) for each, _, _ in points]
    axes.plot(peaks, times, color="#c8c8c8", linewidth=0.8, zorder=1)
    for peak, time, (_, shape, edge) in zip(peaks, times, points, strict=True):
        axes.plot(peak, time, shape, color=edge, markerfacecolor=edge if row["exact"] else "white")


def draw_side_by_side(results: dict[str, Any], setting: str, path: Path) -> None:
    figure, kinds = Figure(layout="constrained"), set()
    for axes, result in _panels(figure, results):
        for name, row in _finished(result).items():
            if slowdown(row, result[PLAIN]):
                kinds.add(kind := next(start for start in MARKS if name.startswith(start)))
                _draw_pair(axes, row, result[PLAIN], *MARKS[kind])
        axes.set(xlabel="peak MiB", ylabel="step time, against plain", yscale="log")
        axes.set_xlim(left=0)
        low, high = axes.get_ylim()
        steps = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 5, 7, 10, 20, 50)
        ticks = [tick for tick in steps if low <= tick <= high]
        axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.minorticks_off()
    marks = {"lowmem, in an alternative's peak": ("o", COLOURS["exact"])}
    marks |= {kind: mark for kind, mark in MARKS.items() if kind in kinds}
    handles = [
        *(Line2D([], [], marker=m, color=c, linestyle="", label=name) for name, (m, c) in marks.items()),
        Line2D(
            [], [], marker="o", color="black", markerfacecolor="white", linestyle="", label="hollow: inexact"
        ),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(setting)
    figure.savefig(path, dpi=100)
