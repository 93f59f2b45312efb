"""The callback that saves a run as it goes, and resumes it."""

from typing import TYPE_CHECKING

from lowmem.errors import ConfigError, require_count
from lowmem.training.callbacks import Callback
from lowmem.training.saving import disk, series

if TYPE_CHECKING:
    from lowmem.training.trainer import Trainer


class SaveState(Callback):
    """Saves the whole run into numbered folders: each epoch, and when `fit` ends or is interrupted.

    It runs after all other callbacks, so that their state is saved up to date.

    Args:
        directory: Holds the folders. Nothing in it is deleted but this run's own earlier saves.
        every_steps: Save after this many updates instead of each epoch.
        keep: How many of this run's saves to keep. None keeps all.
        resume: Start from the latest whole save, if there is one.
    """

    def __init__(
        self,
        directory: disk.PathName,
        *,
        every_steps: int | None = None,
        keep: int | None = 2,
        resume: bool = False,
    ) -> None:
        require_count("every_steps", every_steps)
        require_count("keep", keep)
        if not isinstance(resume, bool):
            raise ConfigError(f"resume is {resume!r}. Give True or False; trainer.load(path) takes a path.")
        self.directory = disk.as_path("directory", directory)
        self.every_steps, self.keep, self.resume = every_steps, keep, resume
        self._saved_at: tuple[int, int] | None = None

    def on_fit_start(self, trainer: "Trainer") -> None:
        if trainer.is_main:
            disk.check_writable(self.directory)
        is_fresh = not (trainer.step or trainer.epoch)
        if self.resume and is_fresh and trainer._processes.from_main(bool(series.saves_in(self.directory))):
            trainer.load(self.directory)
        self._saved_at = trainer.step, trainer.epoch
        trainer._check_state_can_be_saved()

    def on_update(self, trainer: "Trainer") -> None:
        if self.every_steps is not None and trainer.step % self.every_steps == 0:
            self._save(trainer)

    def on_epoch_end(self, trainer: "Trainer") -> None:
        if self.every_steps is None:
            self._save(trainer)

    def on_fit_end(self, trainer: "Trainer") -> None:
        if self._saved_at != (trainer.step, trainer.epoch):
            self._save(trainer)

    def _save(self, trainer: "Trainer") -> None:
        if trainer.is_main:
            with series.next_save(self.directory, trainer.step, self.keep) as path:
                trainer.save(path)
        else:
            trainer.save(self.directory)  # Only the main process's path is written to.
        self._saved_at = trainer.step, trainer.epoch
