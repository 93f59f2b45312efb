"""All that a run has come to, apart from its weights and its optimizer."""

import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lowmem.base.findings import warn
from lowmem.base.nested import map_tensors
from lowmem.base.randomness import RandomState, global_generators, reseed
from lowmem.distributed.processes import Processes
from lowmem.errors import ConfigError
from lowmem.model.snapshot import generators_of
from lowmem.step.setup import Setup
from lowmem.training.callbacks import Callback
from lowmem.training.data.feed import Feed
from lowmem.training.history import History
from lowmem.training.saving.plain import as_plain


class RunState:
    """Attributes:
    name: Tells this run's saves from those of other runs in the same directory.
    runner: The runner's state between calls of `fit`.
    """

    def __init__(self, setup: Setup, scheduler: Any, device: torch.device, processes: Processes) -> None:
        self.setup, self._scheduler, self.device, self.processes = setup, scheduler, device, processes
        self.name = uuid.uuid4().hex
        self.history = History()
        self.step = self.epoch = 0
        self.epoch_seconds = 0.0
        self.runner: dict[str, Any] | None = None
        self.feed: Feed | None = None
        self._awaiting_fit: dict[str, Any] | None = None  # This process's loaded generators and position.

    @property
    def awaits_fit(self) -> bool:
        """Whether it has been loaded, and its place in the data is yet to be found."""
        return self._awaiting_fit is not None

    def feed_for(self, data: Iterable[Any] | None) -> Feed:
        """The same data carries on from where it was."""
        if data is None and self.feed is not None:
            return self.feed
        if data is None:
            make_loader = getattr(self.setup.model, "train_dataloader", None)
            if not callable(make_loader):
                raise ConfigError(
                    "fit has no data. Pass train_data=..., or give the model a train_dataloader() method."
                )
            data = make_loader()
        if self.feed is None or self.feed.data is not data:
            self.feed = Feed(data, "train_data", self.processes, training=True)
        self.feed.epoch = self.epoch
        return self.feed

    def state_dict(self, callbacks: Sequence[Callback]) -> dict[str, Any]:
        """Every process must call this."""
        own = self._awaiting_fit or {
            "random": self.random_state().state_dict(),
            "data": self.feed and self.feed.state_dict(),
        }
        return {
            **self.users_state(callbacks),
            **{"run": self.name, "step": self.step, "epoch": self.epoch, "epoch_seconds": self.epoch_seconds},
            "history": self.history._state_dict(),
            "runner": as_plain(self.runner, "a strategy"),
            "processes": self.processes.exchange(own),
        }

    def users_state(self, callbacks: Sequence[Callback]) -> dict[str, Any]:
        scheduler = self._scheduler
        if scheduler is not None and not callable(getattr(scheduler, "state_dict", None)):
            raise ConfigError("The scheduler has no state_dict(), so the run could not resume. Give it one.")
        return {
            "scheduler": scheduler
            and (type(scheduler).__name__, as_plain(scheduler.state_dict(), "the scheduler")),
            "callbacks": {key: as_plain(each.state_dict(), key) for key, each in _keyed(callbacks).items()},
        }

    def check(self, state: dict[str, Any]) -> None:
        saved = state["scheduler"] and state["scheduler"][0]
        present = None if self._scheduler is None else type(self._scheduler).__name__
        if saved and present and saved != present:
            raise ConfigError(
                f"The saved run does not fit: its scheduler was {saved}, and this run has {present}. "
                "Nothing was loaded. Build it as it was, or take the weights alone with load_weights."
            )
        if saved != present:
            warn(
                f"The saved run had the scheduler {saved}, and this run has {present}, so the learning rate "
                "will not follow the same course. Build the scheduler as it was, unless that is meant."
            )

    @staticmethod
    def load_callbacks(state: dict[str, Any], callbacks: Sequence[Callback]) -> None:
        for key, callback in _keyed(callbacks).items():
            if key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][key])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Copies, since the state's tensors are mapped from a file that will be deleted.
        state = map_tensors(
            torch.clone, {k: v for k, v in state.items() if k not in ("callbacks", "optimizer")}
        )
        if state["scheduler"] and self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"][1])
        self.name, self.step, self.epoch = state["run"], state["step"], state["epoch"]
        self.epoch_seconds, self.runner = state["epoch_seconds"], state["runner"]
        self.history._load_state_dict(state["history"])
        rank, saved = self.processes.rank, state["processes"]
        self.random_state().load_state_dict(saved[rank % len(saved)]["random"]).restore()
        if rank >= len(saved):
            reseed(rank)
        self._awaiting_fit = {
            "random": self.random_state().state_dict(),
            "data": saved[rank % len(saved)]["data"],
        }

    def resume(self, feed: Feed) -> bool:
        """After a load, find the saved place in the data, which only `fit` is sure to have."""
        saved, self._awaiting_fit = self._awaiting_fit, None
        if saved is None:
            return False
        if saved["data"] is None:
            feed.restart()
        else:
            feed.load_state_dict(saved["data"])
        self.random_state().load_state_dict(saved["random"]).restore()
        return True

    def random_state(self) -> RandomState:
        modules = (module for root in self.setup.modules for module in root.modules())
        own = dict.fromkeys(generator for module in modules for generator in generators_of(module))
        return RandomState([self.device], [*global_generators(), *own])


def _keyed(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """By class, and by order within a class, so that other callbacks may come and go."""
    seen: Counter[str] = Counter()
    keyed = {}
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        keyed[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return keyed
