"""What a run has logged."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lowmem.base.devices import LateRead
from lowmem.base.display import PlotPath, literal, new_figure, saved_to
from lowmem.step.step import Update

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_UNREAD = 512


class _Logged(NamedTuple):
    samples: int
    values: dict[str, LateRead | float]


class History:
    """The losses of a run, over all calls of `fit`.

    Values are sent to the host in the background, so that logging neither makes a step wait nor fills a GPU.
    """

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._epochs: list[dict[str, float]] = []
        self._epoch_ends: list[int] = []  # How many updates had been made.
        self._unread: list[_Logged | dict[str, float]] = []  # A dict marks the end of an epoch.
        self._sums: defaultdict[str, list[float]] = defaultdict(_zero_sum_and_count)

    @property
    def losses(self) -> list[float]:
        """One loss for each update."""
        self._read()
        return self._losses

    @property
    def epochs(self) -> list[dict[str, float]]:
        """For each finished epoch: "loss", the loss's other scalars, any "val_..." and "seconds"."""
        self._read()
        return self._epochs

    def plot(self, path: PlotPath = None) -> "Figure":
        """The losses, above a panel for each other figure. It is saved if `path` is given, as PNG or SVG."""
        return _plot_history(self.losses, self.epochs, self._epoch_ends, path)

    def __repr__(self) -> str:
        last = f", last loss {self.losses[-1]:.4g}" if self.losses else ""
        return f"<History of {len(self.losses)} updates in {len(self.epochs)} epochs{last}>"

    def _add(self, entry: Update | dict[str, float]) -> None:
        if isinstance(entry, Update):
            values = {"loss": entry.loss, **entry.scalars}.items()
            sent = {name: LateRead(each) if isinstance(each, Tensor) else each for name, each in values}
            self._unread.append(_Logged(entry.samples, sent))
        else:
            self._unread.append(entry)
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def _read(self) -> None:
        for entry in self._unread:
            if isinstance(entry, _Logged):
                logged = {
                    name: float(each.value() if isinstance(each, LateRead) else each)
                    for name, each in entry.values.items()
                }
                self._losses.append(logged["loss"])
                for name, value in logged.items():
                    self._sums[name][0] += value * entry.samples
                    self._sums[name][1] += entry.samples
            else:
                means = {name: total / samples for name, (total, samples) in self._sums.items()}
                self._epochs.append({"loss": float("nan"), **means, **entry})
                self._epoch_ends.append(len(self._losses))
                self._sums.clear()
        self._unread.clear()

    def _state_dict(self) -> dict[str, Any]:
        return {
            "losses": torch.tensor(self.losses, dtype=torch.float64, device="cpu"),
            "epochs": self.epochs,
            "epoch_ends": self._epoch_ends,
            "sums": dict(self._sums),
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._epochs = state["losses"].tolist(), state["epochs"]
        self._epoch_ends, self._unread = state["epoch_ends"], []
        self._sums = defaultdict(_zero_sum_and_count, state["sums"])


def _zero_sum_and_count() -> list[float]:
    return [0.0, 0.0]


def _plot_history(
    losses: list[float], epochs: list[dict[str, float]], ends: list[int], path: PlotPath
) -> "Figure":
    logged = [name.removeprefix("val_") for epoch in epochs for name in epoch if name != "seconds"]
    names = list(dict.fromkeys(["loss", *logged]))
    figure = new_figure(path, height=1 + 2.2 * len(names))
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    panels[0].plot(
        range(1, len(losses) + 1), losses, color="C0", alpha=0.3, linewidth=0.8, label="each update"
    )
    for name, axes in zip(names, panels, strict=True):
        for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if points := [(end, epoch[key]) for end, epoch in zip(ends, epochs, strict=True) if key in epoch]:
                axes.plot(*zip(*points, strict=True), ".-", color=colour, label=label)
        axes.set_ylabel(literal(name))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    panels[-1].set_xlabel("update")
    return saved_to(figure, path)
