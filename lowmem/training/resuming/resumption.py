"""How one call of `fit` meets a saved run: it passes over what that has done, or carries on from it."""

from contextlib import ExitStack

from torch import nn

from lowmem.base.findings import warn
from lowmem.core.strategy import Strategy
from lowmem.training.callbacks import SaveState
from lowmem.training.data.feed import Feed
from lowmem.training.resuming import settings
from lowmem.training.resuming.script import SavedScript
from lowmem.training.run_state import RunState
from lowmem.training.saving import folder
from lowmem.training.saving.locking import locked


class Resumption:
    """Brings a run to where the saved one was in the present call of `fit`.

    Attributes:
        script: That of the run which this call has resumed, if any.
        modes: The modules' modes in that run, to set once the model is in train mode.
    """

    def __init__(self, run: RunState, given: list[Strategy]) -> None:
        self._run, self._given = run, given
        self._call, self._index = run.call_log.calls[-1], len(run.call_log.calls) - 1
        self.script: SavedScript | None = None
        self.modes: dict[nn.Module, bool] = {}

    def catch_up(self, feed: Feed) -> bool:
        """Return False if the saved run is past this call, which then has nothing to train."""
        run = self._run
        feed.epoch = run.epoch
        savers = [each for each in run.callbacks if isinstance(each, SaveState) and each.resume]
        with ExitStack() as locks:
            # Another run that shares a folder must not delete a save while it is read.
            for directory in sorted(each.directory for each in savers) if run.processes.is_main else ():
                locks.enter_context(locked(directory))
            script = run.saved_script or self._find_save(savers)
            return script is None or self._meet(script, feed)

    def _meet(self, script: SavedScript, feed: Feed) -> bool:
        run = self._run
        if script.is_past(self._index, self._call["limits"]):
            self._pass_over(script, feed)
            return False
        if not script.is_loaded:
            run.load(script.source, self._given, self._index)
        feed.epoch = run.epoch
        if self._is_beyond_limits():  # Its position is one in the data of some later call.
            return False
        run.resume(feed)
        self.script, run.saved_script = script, None
        if self._index < len(script.calls) and script.settings is not None:
            then = script.calls[self._index]["start"]
            if script.settings["training"].startswith("1"):
                self.modes = settings.modes_to_restore(run.setup, self._call["start"], then, script.settings)
            # The next resume must compare the script with what it was at first.
            self._call["start"] = then
            if self._call["limits"] == script.calls[self._index]["limits"]:
                self._call["last_epoch"] = script.last_epoch_for(self._index)
        return True

    def _find_save(self, savers: list[SaveState]) -> SavedScript | None:
        run, processes = self._run, self._run.processes
        for saver in savers if not (run.step or run.epoch) else ():
            has_saves = processes.is_main and folder.saves_in(saver.directory)
            if source := processes.from_main(folder.latest_whole(saver.directory) if has_saves else None):
                script = SavedScript.read(source, processes)
                script.is_rerun = True
                return script
        return None

    def _is_beyond_limits(self) -> bool:
        run, (epochs, max_steps) = self._run, self._call["limits"]
        position = run.to_resume and run.to_resume["data"]
        begun = run.epoch + bool(position and position["used"])
        return (epochs is not None and begun > epochs) or (max_steps is not None and run.step > max_steps)

    def _pass_over(self, script: SavedScript, feed: Feed) -> None:
        """Leave what the script's next lines may read as this call left it in the saved run."""
        run, saved, now = self._run, script.calls[self._index], self._call["start"]
        assert script.settings is not None
        settings.warn_of_edited_rates(now["rates"], saved["start"]["rates"], script.settings["rates"])
        if not script.load_weights_after(self._index, run.setup.model, run.processes):
            warn(
                f"The saved run resumes in call {len(script.calls)} of fit, so the calls before it train "
                "nothing. Their own saves are gone, so until then the model does not have the weights that "
                "they ended with. If the script uses those, give SaveState keep=None."
            )
        run.saved_script, script.is_loaded = script, False
        run.name, run.epoch, run.step = script.run, saved["epoch"], saved["step"]
        run.log.load_state_dict(script.history_after(self._index))
        settings.restore_rates(run.setup, saved["end"])
        settings.restore_trainable(run.setup, now, saved["start"], saved["end"])
        modes = settings.modes_to_restore(run.setup, now, saved["start"], saved["end"])
        for module, training in modes.items():
            module.training = training
        run.random_state(*feed.generators).load_state_dict(saved["random"]).restore()
        self._call.update({"start": saved["start"], "last_epoch": saved["last_epoch"]})
