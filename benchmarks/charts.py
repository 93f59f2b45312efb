"""Tables and charts of benchmark results."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

MIB = 2**20
COLOURS = {"plain": "#8c8c8c", "exact": "#1f6fb2", "lossy": "#e08a1e"}


def print_table(workload: str, rows: dict[str, dict[str, Any]]) -> None:
    table = Table("", title=workload)
    for heading in ("MiB", "of plain", "step s", "of plain", "exact"):
        table.add_column(heading, justify="right")
    plain = rows["plain loop"]
    for case, row in rows.items():
        if "error" in row:
            table.add_row(f"{case}: {row['error']}")
            continue
        shares = [
            f"{row[key] / plain[key]:.2f}" if key in plain else "" for key in ("peak_bytes", "step_seconds")
        ]
        peak, seconds = f"{row['peak_bytes'] / MIB:,.0f}", f"{row['step_seconds']:.3f}"
        table.add_row(case, peak, shares[0], seconds, shares[1], "yes" if row["exact"] else "no")
    Console().print(table)


def draw_chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    workloads = results["workloads"]
    columns = min(2, len(workloads))
    lines = -(-len(workloads) // columns)
    figure = Figure(figsize=(2.5 + 4.5 * columns, 0.8 + 2.9 * lines), layout="constrained")
    for index, (workload, every_row) in enumerate(workloads.items()):
        rows = {case: row for case, row in every_row.items() if "error" not in row}
        kinds = [
            "plain" if c == "plain loop" else "exact" if r["exact"] else "lossy" for c, r in rows.items()
        ]
        peaks = [row["peak_bytes"] / MIB for row in rows.values()]
        axes = figure.add_subplot(lines, columns, index + 1)
        bars = axes.barh(list(rows), peaks, color=[COLOURS[kind] for kind in kinds])
        labels = [
            f"{peak:,.0f}  ({row['step_seconds']:.2g} s)"
            for peak, row in zip(peaks, rows.values(), strict=True)
        ]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set(title=workload, xlabel="peak MiB (step time)", xlim=(0, 1.4 * max(peaks, default=1)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{results['hardware']}, torch {results['torch']}")
    figure.savefig(path, dpi=110)
