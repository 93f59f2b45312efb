"""Saves hold what changed, and each of them is whole."""

import copy
import errno
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import lowmem
from lowmem.training.saving import entries
from tests.support import assert_same_state
from tests.training.test_resume import files_limited_to, flip

DATA = [(torch.linspace(-1, 1, 4 * 64).reshape(4, 64), torch.ones(4, 1))]


@pytest.fixture(autouse=True)
def a_file_for_each_layer(monkeypatch):
    monkeypatch.setattr(entries, "_SMALLEST_FROZEN_FILE", 64 * 64 * 4)


def network():
    base = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)), nn.BatchNorm1d(64))
    return nn.Sequential(*base.requires_grad_(False), nn.Linear(64, 1))


def trainer_for(directory, model=None, **options):
    model = model or network()
    return lowmem.Trainer(
        model,
        train_data=DATA,
        loss_fn=F.mse_loss,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        callbacks=[lowmem.SaveState(directory, **options)],
        device="cpu",
    )


def frozen_files(directory):
    return {path.stat().st_ino for path in directory.rglob("frozen*")}


def assert_holds(save, model):
    lowmem.load_weights(other := network(), save)
    assert_same_state(other, model)


def test_frozen_weights_are_written_once_and_outlive_their_first_save(tmp_path):
    first = trainer_for(tmp_path, keep=1)
    first.fit()
    written = frozen_files(tmp_path)
    for index, path in enumerate(list(tmp_path.rglob("frozen*"))):
        os.link(path, tmp_path / f"witness-{index}")  # No new file can then get the same inode.
    resumed = trainer_for(tmp_path, keep=1, resume=True)
    resumed.fit(epochs=4)
    assert len(written) == 3
    assert frozen_files(tmp_path) == written
    assert [path.name for path in tmp_path.glob("*-step-*")] == ["000004-step-4"]
    assert_holds(tmp_path, resumed.model)


def test_saving_into_one_folder_again_keeps_its_frozen_files(tmp_path):
    trainer = trainer_for(tmp_path / "unused")
    trainer.save(tmp_path / "run")
    os.link(next(tmp_path.rglob("frozen*")), tmp_path / "witness")
    trainer.save(tmp_path / "run")
    assert (tmp_path / "witness").stat().st_nlink == 2
    assert_holds(tmp_path / "run", trainer.model)
    assert_holds(next(tmp_path.rglob("weights*")), trainer.model)


CHANGES = {
    "nothing": lambda weight: None,
    "data": lambda weight: weight.data[-1, -1:].add_(1),
    "numpy": lambda weight: weight.detach().numpy().__setitem__((0, 0), weight[0, 0].item() + 1),
    "replace": lambda weight: setattr(weight, "data", weight.data / 2),
    "freeze": lambda weight: weight.requires_grad_(False),
    "unfreeze": lambda weight: weight.requires_grad_(True),
}


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(sorted(CHANGES)), st.integers(0, 2)), min_size=2, max_size=5))
def test_each_save_has_the_weights_of_its_moment(tmp_path_factory, changes):
    directory, models = tmp_path_factory.mktemp("saves"), []
    trainer = trainer_for(directory, keep=3)
    for change, layer in changes:
        CHANGES[change](trainer.model[layer].weight)
        trainer.fit()
        models.append(copy.deepcopy(trainer.model))
    for save, model in zip(sorted(directory.iterdir()), models[-3:], strict=True):
        assert_holds(save, model)


@pytest.mark.parametrize(("change", "new_files"), [("data", 1), ("unfreeze", 0)])
def test_a_change_to_one_weight_leaves_the_other_files_shared(change, new_files, tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.fit()
    before = frozen_files(tmp_path)
    CHANGES[change](trainer.model[0].weight)
    trainer.fit()
    assert len(frozen_files(tmp_path) - before) == new_files


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_one_save_is_whole_by_itself(transfer, tmp_path):
    trainer = trainer_for(tmp_path / "saves")
    trainer.fit(epochs=2)
    transfer(max((tmp_path / "saves").iterdir()), tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "saves")
    resumed = trainer_for(tmp_path / "more")
    resumed.load(tmp_path / "elsewhere")
    assert resumed.fit(epochs=3).losses == trainer.fit(epochs=3).losses


@pytest.mark.parametrize(
    "damage", [flip, os.unlink, lambda path: path.write_bytes(path.read_bytes() + b"more")]
)
def test_damage_is_found_and_is_not_passed_on(damage, tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.fit()
    damage(next(tmp_path.rglob("frozen*")))
    with pytest.raises(lowmem.ConfigError, match="is damaged: frozen"):
        lowmem.load_weights(network(), tmp_path)
    trainer.fit()
    assert_holds(tmp_path, trainer.model)


def test_a_save_that_fails_leaves_the_shared_files_as_they_were(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.fit()
    before = copy.deepcopy(trainer.model)
    CHANGES["data"](trainer.model[2].weight)
    with pytest.raises(lowmem.LowmemError, match="Cannot save"), files_limited_to(10_000):
        trainer.fit()
    assert len(list(tmp_path.iterdir())) == 1
    assert_holds(tmp_path, before)


def test_a_disk_without_hard_links_gets_copies(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    trainer = trainer_for(tmp_path)
    with pytest.warns(lowmem.LowmemWarning, match="refuses hard links") as caught:
        trainer.fit(epochs=3)
    assert len(caught) == 1
    assert len(frozen_files(tmp_path)) == 6
    assert_holds(tmp_path, trainer.model)


@pytest.mark.filterwarnings("ignore:This run shares")
def test_two_runs_in_one_directory_each_keep_their_base_once(tmp_path):
    trainers = [trainer_for(tmp_path) for _ in range(2)]
    for trainer in trainers * 3:
        trainer.fit()
    assert len(frozen_files(tmp_path)) == 6
    for save, trainer in zip(sorted(tmp_path.iterdir())[-2:], trainers, strict=True):
        assert_holds(save, trainer.model)


def test_a_frozen_loss_is_kept_once_too(tmp_path):
    class Perceptual(nn.Linear):
        def forward(self, output, target):
            return super().forward((output - target).expand(-1, 64)).square().mean()

    def trainer():
        loss, saver = Perceptual(64, 64).requires_grad_(False), lowmem.SaveState(tmp_path, resume=True)
        return lowmem.Trainer(network(), train_data=DATA, loss_fn=loss, callbacks=[saver], device="cpu")

    first, second = trainer(), trainer()
    first.fit(epochs=2)
    assert len(frozen_files(tmp_path)) == 4
    second.load(tmp_path)
    assert second.evaluate(DATA) == first.evaluate(DATA)


def test_trained_weights_and_buffers_load_onto_their_base(tmp_path):
    base = network()
    trainer = trainer_for(tmp_path / "saves", copy.deepcopy(base))
    trainer.fit()
    lowmem.save_weights(trainer.model, tmp_path / "w", trainable_only=True)
    statistics = {"3.running_mean", "3.running_var", "3.num_batches_tracked"}
    assert load_file(tmp_path / "w").keys() == {"4.weight", "4.bias", *statistics}
    lowmem.load_weights(base.requires_grad_(True), tmp_path / "w")
    assert_same_state(base, trainer.model)


def test_only_what_was_left_out_may_be_missing(tmp_path):
    lowmem.save_weights(network(), tmp_path / "w", trainable_only=True)
    longer = network().append(nn.Linear(1, 1).requires_grad_(False))
    with pytest.raises(lowmem.ConfigError, match=r"it lacks 5.weight, 5.bias\..*only trained weights"):
        lowmem.load_weights(longer, tmp_path / "w")
    torch.save(load_file(tmp_path / "w"), tmp_path / "unmarked")
    with pytest.raises(lowmem.ConfigError, match=r"it lacks 0\.weight"):
        lowmem.load_weights(network(), tmp_path / "unmarked")
    with pytest.raises(lowmem.ConfigError, match="Load the base model's weights first"):
        lowmem.load_weights(network().to("meta"), tmp_path / "w")
    with pytest.raises(lowmem.ConfigError, match="all are frozen"):
        lowmem.save_weights(network().requires_grad_(False), tmp_path / "w", trainable_only=True)
