"""What all charts share. They use no pyplot, and so need no display and leave no global state."""

import io
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from lowmem.base.tables import printable
from lowmem.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PlotPath = str | PathLike[str] | None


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


def unit_for(peak: int) -> tuple[str, int]:
    return ("GiB", 2**30) if peak >= 10 * 2**30 else ("MiB", 2**20) if peak >= 2**20 else ("KiB", 2**10)


def literal(text: str) -> str:
    """matplotlib reads what lies between dollar signs as a formula."""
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
    if path is not None:
        figure.savefig(Path(path))
    return figure
