"""A script's calls of `fit`, so that a run which is started again resumes in the call that it was saved in.

The earlier calls train nothing. The script's code between them runs as it did, and may replace layers, add
parameter groups or scale a learning rate. Only then is the save loaded, over all of that.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from lowmem.base.nested import map_tensors
from lowmem.base.randomness import RandomState
from lowmem.distributed.processes import Processes
from lowmem.errors import ConfigError
from lowmem.training.saving import folder
from lowmem.training.saving.format import SavedCall, SavedHistory, SavedRun, SavedSettings
from lowmem.training.saving.weights import load_weights

Limits = tuple[int | None, int | None]  # A call's `epochs` and `max_steps`.
NO_LIMITS: Limits = None, None
_CALLS_WITH_RANDOM_STATE = 16


def has_reached(limits: Limits, epoch: int, step: int) -> bool:
    return any(
        limit is not None and count >= limit for limit, count in zip(limits, (epoch, step), strict=True)
    )


class CallLog:
    """The calls that this process has made. One that repeats an interrupted call counts as the same."""

    def __init__(self) -> None:
        self.calls: list[SavedCall] = []
        self._is_unfinished = False

    def begin(self, limits: Limits, settings: SavedSettings, epoch: int, step: int) -> bool:
        """Return whether it is a new call."""
        is_repeat = self._is_unfinished and self.calls[-1]["limits"] == limits
        if is_repeat and not has_reached((self.calls[-1]["last_epoch"], None), epoch, step):
            return False
        self.calls.append(
            SavedCall(
                limits=limits,
                last_epoch=None,
                start=settings,
                end=settings,
                epoch=epoch,
                step=step,
                random={},
            )
        )
        return True

    def end(
        self, settings: SavedSettings, epoch: int, step: int, random: RandomState, *, is_finished: bool
    ) -> None:
        self.calls[-1].update({"end": settings, "epoch": epoch, "step": step, "random": random.state_dict()})
        self._is_unfinished = not is_finished
        if len(self.calls) > _CALLS_WITH_RANDOM_STATE:
            self.calls[-1 - _CALLS_WITH_RANDOM_STATE]["random"] = {}

    def forget_latest(self) -> None:
        self.calls.pop()
        self._is_unfinished = False

    def previous_call_looks_unfinished(self) -> bool:
        """Whether a run resumed from the save at its end would train on in it."""
        if len(self.calls) < 2:
            return False
        call = self.calls[-2]
        is_lone = call["limits"] == NO_LIMITS and len(self.calls) == 2
        goal = call["limits"] if call["last_epoch"] is None else (call["last_epoch"], None)
        return is_lone or not has_reached(goal, call["epoch"], call["step"])


@dataclass
class SavedScript:
    """What a save says about the script that made it. A save from release 0.1 lists no calls."""

    source: Path
    run: str
    epoch: int
    step: int
    calls: list[SavedCall]
    settings: SavedSettings | None
    history: SavedHistory
    is_rerun: bool = False  # Whether the script is known to be the same, as under `resume=True`.
    is_loaded: bool = False  # Whether the run's whole state is that of the save.
    _has_given_weights: bool = False

    @classmethod
    def of(cls, source: Path, state: SavedRun, rank: int) -> "SavedScript":
        own = state["processes"][rank % len(state["processes"])]
        calls, history = map_tensors(torch.clone, (own.get("calls", []), state["history"]))
        return cls(source, state["run"], state["epoch"], state["step"], calls, own.get("settings"), history)

    @classmethod
    def read(cls, source: Path, processes: Processes) -> "SavedScript":
        file = folder.checked_files(source, only="state")["state"]
        return cls.of(source, torch.load(file, "cpu", weights_only=True, mmap=True), processes.rank)

    def call_like(self, index: int, limits: Limits) -> SavedCall | None:
        return (
            self.calls[index] if index < len(self.calls) and self.calls[index]["limits"] == limits else None
        )

    def is_past(self, index: int, limits: Limits) -> bool:
        """Whether the saved run had made this call, and gone on to a later one."""
        if self.call_like(index, limits) is None or index == len(self.calls) - 1:
            return False
        if self.is_rerun or has_reached(limits, self.epoch, self.step):
            return True
        # After `load`, a call that could train is more likely meant to.
        return limits not in (NO_LIMITS, self.calls[-1]["limits"])

    def last_epoch_for(self, index: int) -> int | None:
        """Return where a call without limits was to end, unless it should train one more epoch instead."""
        call = self.call_like(index, NO_LIMITS)
        if call is None or call["last_epoch"] is None or index != len(self.calls) - 1:
            return None
        return call["last_epoch"] if self.epoch < call["last_epoch"] or (self.is_rerun and index) else None

    @property
    def has_ended_an_epoch_in_its_call(self) -> bool:
        return len(self.calls) < 2 or self.epoch > self.calls[-2]["epoch"]

    def history_after(self, index: int) -> SavedHistory:
        epoch, step, whole = self.calls[index]["epoch"], self.calls[index]["step"], self.history
        epochs, ends = whole["epochs"][:epoch], whole["epoch_ends"][:epoch]
        return SavedHistory(losses=whole["losses"][:step], epochs=epochs, epoch_ends=ends, sums={})

    def load_weights_after(self, index: int, model: nn.Module, processes: Processes) -> bool:
        """Load the weights that this call ended with, and return True. Failing that, load the latest."""
        exact = processes.from_main(self._save_after(index, processes) if processes.is_main else None)
        with suppress(ConfigError):  # The script may have yet to change the model.
            if exact is not None or not self._has_given_weights:
                self._has_given_weights = True
                load_weights(model, exact or self.source)
            return exact is not None
        return False

    def _save_after(self, index: int, processes: Processes) -> Path | None:
        for save in folder.saves_in(self.source.parent):
            if save.name.endswith(f"-step-{self.calls[index]['step']}"):
                with suppress(ConfigError):
                    other = SavedScript.read(save, processes)
                    if other.run == self.run and len(other.calls) == index + 1:
                        return save
        return None
