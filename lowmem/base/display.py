"""Shows results as text, HTML and charts. Names come from the user's model, and are never read as markup.

Charts use no pyplot, and so need no display and leave no global state.
"""

import base64
import html
import io
import re
import shutil
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowmem.base.randomness import draws_undone
from lowmem.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PlotPath = str | PathLike[str] | None


@dataclass
class Table:
    """Rows of text under headings."""

    headings: list[str]
    alignment: str  # "<" or ">" for each column.
    rows: list[list[str]] = field(default_factory=list)


Part = Table | str


def as_text(parts: list[Part]) -> str:
    with draws_undone():
        from rich import box, console, table, text

    width = min(max(shutil.get_terminal_size((100, 0)).columns, 60), 120)
    blocks = []
    for part in parts:
        if isinstance(part, str):
            blocks.append("\n".join(_wrapped(printable(line), width) for line in part.split("\n")))
            continue
        grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1))
        for heading, side in zip(part.headings, part.alignment, strict=True):
            grid.add_column(text.Text(heading), justify="left" if side == "<" else "right", no_wrap=True)
        for row in part.rows:
            grid.add_row(*(text.Text(printable(cell)) for cell in row))
        output = io.StringIO()
        console.Console(file=output, width=1000, color_system=None, force_jupyter=False).print(grid)
        blocks.append("\n".join(line.rstrip().replace("─", "-") for line in output.getvalue().splitlines()))
    return "\n\n".join(blocks)


def printable(text: str) -> str:
    """Escape control characters, which must not reach a terminal or an SVG."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _wrapped(line: str, width: int) -> str:
    if re.match(r"(\d+\.|-) +\w+=", line):  # A line to paste stays whole.
        return line
    indent = " " * (len(line) - len(line.lstrip()))
    return textwrap.fill(line, width, subsequent_indent=indent, break_on_hyphens=False)


def as_html(parts: list[Part], plot: Callable[[], Any]) -> str:
    blocks = [
        _table_html(part) if isinstance(part, Table) else _element("p", part, "white-space:pre-wrap")
        for part in parts
    ]
    try:
        picture = base64.b64encode(plot()._repr_png_()).decode()
    except ConfigError:  # matplotlib is an extra.
        return "".join(blocks)
    blocks.insert(
        1, f'<img alt="Memory over one step" style="max-width:100%" src="data:image/png;base64,{picture}">'
    )
    return "".join(blocks)


def _table_html(table: Table) -> str:
    styles = [f"white-space:pre;text-align:{'left' if side == '<' else 'right'}" for side in table.alignment]
    rows = [
        "".join(
            _element("td" if index else "th", cell, style) for cell, style in zip(row, styles, strict=True)
        )
        for index, row in enumerate([table.headings, *table.rows])
    ]
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _element(tag: str, text: str, style: str) -> str:
    return f'<{tag} style="{style}">{html.escape(text)}</{tag}>'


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


def literal(text: str) -> str:
    """Escape a name, since matplotlib reads what lies between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def new_figure(path: PlotPath, height: float) -> "Figure":
    check_plot_path(path)
    from matplotlib.figure import Figure

    class ShownInNotebooks(Figure):
        """A figure that a notebook shows without pyplot."""

        def _repr_png_(self) -> bytes:
            picture = io.BytesIO()
            self.savefig(picture, format="png")
            return picture.getvalue()

    return ShownInNotebooks(figsize=(9, height), dpi=110, layout="constrained")


def saved_to(figure: "Figure", path: PlotPath) -> "Figure":
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        figure.savefig(Path(path))
    return figure
