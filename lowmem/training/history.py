"""What a run has logged."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lowmem.base.devices import LateRead
from lowmem.base.display import PlotPath, literal, new_figure, saved_to
from lowmem.step.step import Update
from lowmem.training.saving.format import SavedHistory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_UNREAD = 512


class _UnreadUpdate(NamedTuple):
    """An update's loss and scalars, which may still be on their way from the device."""

    samples: int
    values: dict[str, LateRead | float]


class RunLog:
    """Collects a run's figures. They reach the host in the background, so no step waits for them."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.epochs: list[dict[str, float]] = []
        self.epoch_ends: list[int] = []  # How many updates had been made when each epoch ended.
        self._sums: dict[str, list[float]] = {}  # Each figure's sum and its count of samples, in this epoch.
        self._unread: list[_UnreadUpdate | dict[str, float]] = []  # A dict marks the end of an epoch.

    def add_update(self, update: Update) -> None:
        values = {"loss": update.loss, **update.scalars}.items()
        sent = {name: LateRead(each) if isinstance(each, Tensor) else each for name, each in values}
        self._unread.append(_UnreadUpdate(update.samples, sent))
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def end_epoch(self, figures: dict[str, float]) -> None:
        self._unread.append(figures)

    def read(self) -> "RunLog":
        """Bring the lists up to date, which waits for the device."""
        for entry in self._unread:
            if isinstance(entry, _UnreadUpdate):
                logged = {
                    name: float(each.value() if isinstance(each, LateRead) else each)
                    for name, each in entry.values.items()
                }
                self.losses.append(logged["loss"])
                for name, value in logged.items():
                    total, samples = self._sums.get(name, (0.0, 0.0))
                    self._sums[name] = [total + value * entry.samples, samples + entry.samples]
            else:
                means = {name: total / samples for name, (total, samples) in self._sums.items()}
                self.epochs.append({"loss": float("nan"), **means, **entry})
                self.epoch_ends.append(len(self.losses))
                self._sums = {}
        self._unread.clear()
        return self

    def state_dict(self) -> SavedHistory:
        losses = torch.tensor(self.read().losses, dtype=torch.float64, device="cpu")
        return SavedHistory(losses=losses, epochs=self.epochs, epoch_ends=self.epoch_ends, sums=self._sums)

    def load_state_dict(self, state: SavedHistory) -> None:
        self.losses, self.epochs = state["losses"].tolist(), state["epochs"]
        self.epoch_ends, self._sums, self._unread = state["epoch_ends"], state["sums"], []


class History:
    """The losses of a run, over all calls of `fit`."""

    def __init__(self, log: RunLog | None = None) -> None:
        self._log = log or RunLog()

    @property
    def losses(self) -> list[float]:
        """One loss for each update."""
        return self._log.read().losses

    @property
    def epochs(self) -> list[dict[str, float]]:
        """For each finished epoch: "loss", the loss's other scalars, any "val_..." and "seconds"."""
        return self._log.read().epochs

    def plot(self, path: PlotPath = None) -> "Figure":
        """Draw the losses, above a panel for each other figure. With `path`, save that as PNG or SVG."""
        losses, epochs = self.losses, list(zip(self._log.epoch_ends, self.epochs, strict=True))
        logged = [name.removeprefix("val_") for epoch in self.epochs for name in epoch if name != "seconds"]
        names = list(dict.fromkeys(["loss", *logged]))
        figure = new_figure(path, height=1 + 2.2 * len(names))
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        updates = range(1, len(losses) + 1)
        panels[0].plot(updates, losses, color="C0", alpha=0.3, linewidth=0.8, label="each update")
        for name, axes in zip(names, panels, strict=True):
            for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
                if points := [(end, epoch[key]) for end, epoch in epochs if key in epoch]:
                    axes.plot(*zip(*points, strict=True), ".-", color=colour, label=label)
            axes.set_ylabel(literal(name))
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False)
        panels[-1].set_xlabel("update")
        return saved_to(figure, path)

    def __repr__(self) -> str:
        last = f", last loss {self.losses[-1]:.4g}" if self.losses else ""
        return f"<History of {len(self.losses)} updates in {len(self.epochs)} epochs{last}>"
