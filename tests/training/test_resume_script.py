"""A script that is stopped anywhere and started again ends as if it had run through."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import lowmem
from tests.support import assert_same_state, seed, tiny_model
from tests.training.runs import Noisy, network

pytestmark = tiny_model
UPDATES_IN_AN_EPOCH = 3


class Killed(Exception):
    pass


class KillAt(lowmem.Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, trainer):
        if trainer.step == self.step:
            raise Killed


class Unfreeze(lowmem.Callback):
    def __init__(self, *, add_group):
        self.add_group = add_group

    def on_epoch_end(self, trainer):
        if trainer.epoch == 1:
            trainer.model[0].requires_grad_(True)
            if self.add_group:
                trainer.optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.003})


def trainer_for(directory, kill_at, *callbacks, held=slice(None), rate=0.01, keep=None, **options):
    seed(0)
    model = network()
    model[0].requires_grad_(False)
    return lowmem.Trainer(
        model,
        train_data=DataLoader(Noisy(), 8, shuffle=True),
        loss_fn=F.cross_entropy,
        callbacks=[
            *callbacks,
            KillAt(kill_at),
            lowmem.SaveState(directory, every_steps=1, keep=keep, resume=True),
        ],
        device="cpu",
        **{"optimizer": torch.optim.AdamW(model[held].parameters(), lr=rate)} | options,
    )


def two_stages(*arguments, **options):
    trainer = trainer_for(*arguments, **options)
    trainer.fit(epochs=2)
    trainer.model.requires_grad_(True)
    trainer.optimizer.param_groups[0]["lr"] *= 0.1
    trainer.fit(epochs=4)
    return trainer


def group_added_between_fits(*arguments):
    trainer = trainer_for(*arguments, held=slice(1, None))
    trainer.fit(max_steps=4)
    trainer.optimizer.add_param_group({"params": list(trainer.model[0].requires_grad_(True).parameters())})
    trainer.fit(epochs=4)
    return trainer


def head_replaced_between_fits(*arguments):
    trainer = trainer_for(*arguments, optimizer=None)
    trainer.fit(epochs=2)
    trainer.model[-1] = nn.Linear(16, 6)
    trainer.fit(epochs=4)
    return trainer


def new_data_for_each_fit(*arguments):
    trainer = trainer_for(*arguments)
    for stage, samples in enumerate((24, 17, 20, 22)):
        trainer.fit(DataLoader(Noisy(samples), 8, shuffle=True), epochs=stage + 1)
    return trainer


def an_epoch_for_each_fit(*arguments):
    trainer = trainer_for(*arguments)
    for _ in range(4):
        trainer.fit()
        trainer.optimizer.param_groups[0]["lr"] *= 0.5
    return trainer


def unfrozen_by_a_callback(*arguments):
    trainer = trainer_for(*arguments, Unfreeze(add_group=False))
    trainer.fit(epochs=4)
    return trainer


def group_added_by_a_callback(*arguments):
    trainer = trainer_for(*arguments, Unfreeze(add_group=True), held=slice(1, None))
    trainer.fit(epochs=4)
    return trainer


SCRIPTS = [
    two_stages,
    group_added_between_fits,
    head_replaced_between_fits,
    new_data_for_each_fit,
    an_epoch_for_each_fit,
    unfrozen_by_a_callback,
    group_added_by_a_callback,
]


def kill(script, directory, step, **options):
    with pytest.raises(Killed):
        script(directory, step, **options)


@pytest.mark.parametrize("script", SCRIPTS)
@settings(max_examples=5, phases=[Phase.generate])
@given(st.sets(st.integers(1, 4 * UPDATES_IN_AN_EPOCH), min_size=1, max_size=3))
def test_a_script_resumes_bit_for_bit_wherever_it_was_killed(tmp_path_factory, script, steps):
    unbroken, directory = script(tmp_path_factory.mktemp("unbroken"), None), tmp_path_factory.mktemp("run")
    with warnings.catch_warnings():
        warnings.simplefilter("error", lowmem.LowmemWarning)
        warnings.filterwarnings("ignore", "fit did nothing")  # The latest save may be a call's last.
        for step in sorted(steps):
            kill(script, directory, step)
        resumed = script(directory, None)
    assert_same_state(resumed.model, unbroken.model)
    assert resumed.history.losses == unbroken.history.losses
    assert resumed.optimizer.state_dict()["param_groups"] == unbroken.optimizer.state_dict()["param_groups"]


def test_a_finished_script_trains_no_further(tmp_path):
    finished = two_stages(tmp_path, None)
    with pytest.warns(lowmem.LowmemWarning, match="fit did nothing"):
        again = two_stages(tmp_path, None)
    assert_same_state(again.model, finished.model)


def test_it_warns_when_an_earlier_calls_weights_are_gone(tmp_path):
    unbroken = two_stages(tmp_path / "unbroken", None)
    kill(two_stages, tmp_path / "run", 11, keep=2)
    with pytest.warns(lowmem.LowmemWarning, match="resumes in call 2 of fit"):
        resumed = two_stages(tmp_path / "run", None, keep=2)
    assert_same_state(resumed.model, unbroken.model)


@pytest.mark.parametrize("by_load", [False, True])
def test_it_says_when_the_save_overrides_an_edited_learning_rate(by_load, tmp_path):
    trainer_for(tmp_path, None).fit(epochs=1)
    edited = trainer_for(tmp_path, None, rate=0.5)
    with pytest.warns(lowmem.LowmemWarning, match=r"to 0\.5, but the saved run goes on with its own"):
        edited.load(tmp_path) if by_load else edited.fit(epochs=2)
    assert edited.optimizer.param_groups[0]["lr"] == 0.01


def test_a_rate_that_is_set_after_load_is_used(tmp_path):
    trainer_for(tmp_path, None).fit(epochs=1)
    trainer = trainer_for(tmp_path, None)
    trainer.load(tmp_path)
    trainer.optimizer.param_groups[0]["lr"] = 0.5
    trainer.fit(epochs=2)
    assert (trainer.epoch, trainer.optimizer.param_groups[0]["lr"]) == (2, 0.5)


def test_a_layer_that_the_edited_script_unfreezes_stays_unfrozen(tmp_path):
    trainer_for(tmp_path, None).fit(epochs=1)
    edited = trainer_for(tmp_path, None)
    before = edited.model[0].requires_grad_(True).weight.detach().clone()
    edited.fit(epochs=2)
    assert not torch.equal(edited.model[0].weight, before)
