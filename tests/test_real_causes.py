"""A failure of the disk, or of a trial, is reported as what it is."""

import copy
import errno
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile, schedule

import lowmem
from lowmem._torch.modes import is_fake
from lowmem.storage import files
from tests.support import assert_same_state, classify, labelled, mlp, peak_of, sgd, train, train_plainly
from tests.training.test_resume import files_limited_to

OPTIONS = {"loss_fn": F.cross_entropy, "device": "cpu"}


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def job():
    model, batch = mlp(4, 64), labelled(1024)
    return model, batch, lowmem.estimate(model, batch, **OPTIONS).peak_bytes // 2


@pytest.mark.parametrize("phases", [None, schedule(wait=0, warmup=1, active=2)], ids=["active", "warming up"])
def test_a_budget_works_inside_the_users_profiler(phases):
    model, batch, budget = job()
    reference = copy.deepcopy(model)
    trainer = lowmem.Trainer(model, budget=budget, optimizer=sgd(model), **OPTIONS)
    with profile(schedule=phases) as theirs:
        for epochs in (1, 2):
            trainer.fit([batch], epochs=epochs)
            theirs.step()
    assert any(event.name == "aten::addmm" for event in theirs.events())
    train_plainly(reference, [batch] * 2)
    assert_same_state(model, reference, 1e-5)
    assert peak_of(lambda: trainer.fit(epochs=3)) <= budget


def test_a_plan_inside_a_profiler_has_the_figures_of_one_outside():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), mlp(1, 16, 4608)
    )
    batch = torch.randn(32, 3, 16, 16), torch.randint(4, (32,))
    outside = lowmem.plan(model, batch, "1GiB", **OPTIONS)
    with profile():
        inside = lowmem.plan(model, batch, "1GiB", **OPTIONS)
    assert inside.peak_bytes == pytest.approx(outside.peak_bytes, rel=0.1)
    assert inside.breakdown["weights"] == outside.breakdown["weights"]


def test_a_disk_that_fails_in_planning_is_named():
    model, batch, budget = job()
    with pytest.raises(lowmem.LowmemError, match=r"File too large.*TMPDIR") as caught, files_limited_to(1000):
        lowmem.plan(model, batch, budget, **OPTIONS)
    assert "device's memory" not in str(caught.value)


def test_plans_that_a_full_disk_ruled_out_are_named(monkeypatch):
    model, batch = mlp(4, 256), labelled(2)
    budget = lowmem.plan(model, batch, "min", **OPTIONS).budget_bytes
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.ENOSPC), raising=False)
    with pytest.raises(lowmem.BudgetError, match="No space left on device"):
        lowmem.plan(model, batch, budget, **OPTIONS)


def test_the_models_own_error_in_a_real_trial_is_named():
    model, batch, budget = job()

    def check(_, inputs):
        if not is_fake(inputs[0]):
            raise ValueError("the inputs are out of range")

    model.register_forward_pre_hook(check)
    with pytest.raises((lowmem.BudgetError, ValueError), match="the inputs are out of range"):
        lowmem.plan(model, batch, budget, **OPTIONS)


@pytest.mark.parametrize(
    ("code", "remedy"),
    [(errno.ENOSPC, "Free some space"), (errno.EROFS, "permission"), (errno.EIO, "Check that disk")],
)
def test_a_failed_save_gives_the_remedy_for_its_cause(code, remedy, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(code))
    for save in (lowmem.Trainer(mlp(), **OPTIONS).save, lambda path: lowmem.save_weights(mlp(), path / "w")):
        with pytest.raises(lowmem.LowmemError, match=f"{os.strerror(code)}.*{remedy}") as caught:
            save(tmp_path)
        assert ("Free" in str(caught.value)) == (code == errno.ENOSPC)


def batches_around_deleting(folder):
    yield labelled(64)
    shutil.rmtree(folder)
    yield labelled(20_000)


@pytest.mark.filterwarnings("ignore:.*saves next to nothing")
def test_offloading_goes_on_when_its_folder_is_deleted(tmp_path):
    (folder := tmp_path / "offload").mkdir()
    losses = train(mlp(2, 64), [lowmem.OffloadActivations(folder)], batches_around_deleting(folder), classify)
    assert len(losses) == 2


def test_a_deleted_folder_with_no_other_to_use_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_is_in_memory", lambda folder: True)
    for use in (files.require_room, files.scratch_file):
        with pytest.raises(lowmem.LowmemError, match="was deleted or unmounted"):
            use(tmp_path / "gone", 1)
