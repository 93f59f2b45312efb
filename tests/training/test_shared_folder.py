"""Runs that save into one folder at the same time."""

import errno
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.nn.functional as F

import lowmem
from lowmem.training.saving.locking import locked
from tests.support import assert_same_state, labelled, mlp

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")


def trainer(*callbacks):
    return lowmem.Trainer(mlp(1), loss_fn=F.cross_entropy, callbacks=callbacks, device="cpu")


def at_once(*jobs):
    """Threads contend for the lock as processes do, since each opens its file anew."""
    start = threading.Barrier(len(jobs))

    def repeat(job):
        start.wait()
        for _ in range(15):
            job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(repeat, jobs))


@pytest.mark.filterwarnings("ignore:This run shares")
def test_runs_keep_their_own_saves_while_others_load(tmp_path):
    saves = [lowmem.SaveState(tmp_path, keep=1) for _ in range(2)]
    runs, reader = [trainer(), trainer()], trainer()
    saves[0].on_epoch_end(runs[0])
    at_once(
        lambda: saves[0].on_epoch_end(runs[0]),
        lambda: saves[1].on_epoch_end(runs[1]),
        lambda: reader.load(tmp_path),
        lambda: lowmem.load_weights(mlp(1), tmp_path),
    )
    kept = []
    for save in tmp_path.iterdir():
        reader.load(save)
        kept += [run for run in runs if run.model[0].weight.equal(reader.model[0].weight)]
    assert sorted(map(runs.index, kept)) == [0, 1]


def test_saves_to_one_path_leave_one_whole_save(tmp_path):
    runs, reader = [trainer(), trainer()], trainer()
    at_once(lambda: runs[0].save(tmp_path), lambda: runs[1].save(tmp_path))
    reader.load(tmp_path)
    last = next(run for run in runs if run.model[0].weight.equal(reader.model[0].weight))
    assert_same_state(reader.model, last.model)
    assert len(list(tmp_path.iterdir())) == 4


def test_only_runs_that_alternate_are_warned(tmp_path):
    first, second = (trainer(lowmem.SaveState(tmp_path)) for _ in range(2))
    first.fit([labelled()], epochs=2)
    second.fit([labelled()], epochs=2)
    with pytest.warns(lowmem.LowmemWarning, match="with another.*its own directory"):
        first.fit(epochs=3)


def test_a_lock_that_is_stale_or_the_threads_own_stops_nothing(tmp_path):
    (tmp_path / ".lowmem-lock").touch()
    with locked(tmp_path):
        trainer().save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_disk_without_locks_is_used_as_it_is(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", refuse)
    trainer().save(tmp_path)
    trainer().load(tmp_path)
    assert len(list(tmp_path.iterdir())) == 4
