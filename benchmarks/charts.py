"""Charts of benchmark results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.harness import MIB

COLOURS = {"plain": "#8c8c8c", "exact": "#1f6fb2", "lossy": "#e08a1e"}
# By the start of an alternative's name.
MARKS = {
    "plain loop": ("s", "#555555"),
    "checkpoint_sequential": ("^", "#2e8b57"),
    "transformers' checkpointing": ("v", "#2e8b57"),
    "torch.compile": ("D", "#c0392b"),
    "Lightning": ("P", "#7d3cb5"),
    "transformers Trainer": ("X", "#e08a1e"),
    "bitsandbytes": ("p", "#8c564b"),
}


def _panels(figure: Figure, results: dict[str, Any]) -> Iterator[tuple[Axes, Any]]:
    columns = min(2, len(results))
    lines = -(-len(results) // columns)
    figure.set_size_inches(2 + 4.5 * columns, 0.9 + 3 * lines)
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
        kinds = [
            "plain" if c == "plain loop" else "exact" if r["exact"] else "lossy" for c, r in rows.items()
        ]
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


def _mark(axes: Axes, row: dict[str, Any], marker: str, colour: str) -> None:
    peak = row["peak_bytes"] / MIB
    axes.vlines(peak, *row["quartiles"], color=colour, linewidth=0.8)
    axes.plot(
        peak, row["slowdown"], marker, color=colour, markerfacecolor=colour if row["exact"] else "white"
    )


def draw_side_by_side(results: dict[str, Any], setting: str, path: Path) -> None:
    figure, ours = Figure(layout="constrained"), COLOURS["exact"]
    for axes, result in _panels(figure, results):
        for name, row in _finished(result["alternatives"]).items():
            _mark(axes, row, *next(mark for start, mark in MARKS.items() if name.startswith(start)))
        plans = sorted(_finished(result["plans"]).values(), key=lambda row: row["peak_bytes"])
        exact = [row for row in plans if row["exact"] and not row["compiled"]]
        axes.plot([row["peak_bytes"] / MIB for row in exact], [row["slowdown"] for row in exact], color=ours)
        for row in plans:
            _mark(axes, row, "*" if row["compiled"] else "o", ours)
        axes.axvspan(0, result["floor_bytes"] / MIB, color="#e4e4e4")
        axes.set(xlabel="peak MiB", ylabel="step time, against plain", yscale="log")
        axes.set_xlim(left=0)
        low, high = axes.get_ylim()
        ticks = [tick for tick in (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 50) if low <= tick <= high]
        axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.minorticks_off()
    handles = [
        Line2D([], [], marker="o", color=ours, label="lowmem's plans"),
        Line2D([], [], marker="*", color=ours, linestyle="", label="lowmem on the compiled model"),
        *(Line2D([], [], marker=m, color=c, linestyle="", label=name) for name, (m, c) in MARKS.items()),
        Line2D(
            [], [], marker="o", color="black", markerfacecolor="white", linestyle="", label="hollow: inexact"
        ),
        Patch(color="#e4e4e4", label="floor: fp32 weights and batch"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(setting)
    figure.savefig(path, dpi=100)
