"""A whole run: the model, the loss, the optimizer, and whatever else the Trainer hands over."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from lowmem.distributed.processes import Processes
from lowmem.errors import ConfigError
from lowmem.step.setup import Setup
from lowmem.training.saving import disk, folder
from lowmem.training.saving.optimizer import check_optimizer, load_optimizer, split_optimizer
from lowmem.training.saving.plain import as_plain
from lowmem.training.saving.tensor_reader import opened
from lowmem.training.saving.tensor_writer import TensorWriter
from lowmem.training.saving.weights import copy_into, prepare_loading, writer_for

_MODULE_PARTS = ("weights", "loss")


def save_run(
    path: Path, setup: Setup, state: dict[str, Any], facts: dict[str, Any], processes: Processes
) -> None:
    """`facts` go into the manifest, where they can be read without loading anything."""
    writers = dict(zip(_MODULE_PARTS, map(writer_for, setup.modules), strict=False))
    outline, tensors = split_optimizer(setup.optimizer) if setup.optimizer is not None else (None, {})
    outside = {f"weight.{index}": weight for index, weight in enumerate(setup.outside_parameters)}
    writers["optimizer"] = TensorWriter(tensors | outside)
    state = {**state, "optimizer": as_plain(outline, "the optimizer")}
    with disk.explaining_failure(path):
        try:
            if processes.is_main:
                fills = {part: writer.write for part, writer in writers.items()}
                folder.write(path, {**fills, "state": partial(_write_state, state)}, facts)
        finally:
            for writer in writers.values():
                writer.finish()


def _write_state(state: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # How torch's writer reports a full disk.
        raise error.__context__ if isinstance(error.__context__, OSError) else OSError(error) from None


class SavedRun:
    """A save that has proved whole, and to fit the set-up. Nothing has been changed yet."""

    def __init__(self, files: dict[str, Path], setup: Setup, undo: ExitStack) -> None:
        self._setup = setup
        # Mapped, so that a callback's copy of the model is read straight into its own tensors.
        self.state = torch.load(files["state"], map_location="cpu", weights_only=True, mmap=True)
        self._loaders = [
            prepare_loading(module, undo.enter_context(opened(files[part])), files[part])
            for part, module in zip(_MODULE_PARTS, setup.modules, strict=False)
            if part in files
        ]
        self._tensors = undo.enter_context(opened(files["optimizer"]))
        if (setup.optimizer is None) != (self.state["optimizer"] is None):
            raise ConfigError("Only one of this run and the saved one has an optimizer. Use load_weights.")
        if setup.optimizer is not None:
            check_optimizer(setup.optimizer, self.state["optimizer"])

    def load_tensors(self, settle: Callable[[Tensor], None]) -> None:
        for load in self._loaders:
            load()
        for index, weight in enumerate(self._setup.outside_parameters):
            copy_into(weight, self._tensors.read(f"weight.{index}"))
        if self._setup.optimizer is not None:
            load_optimizer(self._setup.optimizer, self.state["optimizer"], self._tensors.read, settle)


@contextmanager
def opened_run(path: Path, setup: Setup, processes: Processes) -> Iterator[SavedRun]:
    with ExitStack() as undo:
        with processes.together():
            saved = SavedRun(folder.checked_files(path), setup, undo)
        yield saved
