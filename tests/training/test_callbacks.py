import copy
import gc
import multiprocessing
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from tests.support import assert_same_state, classify, labelled, mlp, sgd, train_plainly
from tests.training.runs import build
from tests.training.test_resume import assert_same_run


def scripted(scores, *callbacks):
    """A trainer whose validation loss is scores[epoch]."""
    trainer = lowmem.Trainer(
        mlp(),
        train_data=[labelled()],
        val_data=[labelled()],
        loss_fn=F.cross_entropy,
        eval_fn=lambda model, batch: {"loss": scores[trainer.epoch], "gain": -scores[trainer.epoch]},
        callbacks=callbacks,
        device="cpu",
    )
    return trainer


def test_callbacks_run_in_order_and_see_the_counts():
    seen = []

    class Notes(lowmem.Callback):
        pass

    for event in ("on_fit_start", "on_update", "on_epoch_end", "on_fit_end"):
        setattr(
            Notes, event, lambda _, t, event=event: seen.append((event[3:], t.step, len(t.history.epochs)))
        )
    build(callbacks=[Notes()]).fit()
    updates = [("update", step, 0) for step in (1, 2, 3)]
    assert seen == [("fit_start", 0, 0), *updates, ("epoch_end", 3, 1), ("fit_end", 3, 1)]


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({}, 6), ({"min_delta": 0.2}, 4), ({"monitor": "val_gain", "mode": "max", "min_delta": 0.2}, 4)],
)
def test_early_stopping(options, epochs):
    trainer = scripted([3, 2, 2.5, 1.9, float("nan"), 1.9, 0, 0], lowmem.EarlyStopping(2, **options))
    trainer.fit(epochs=8)
    assert trainer.epoch == epochs


def test_a_run_that_stopped_early_stays_stopped_when_resumed(tmp_path):
    def make(patience):
        return scripted(
            [1, 2, 3, 4, 5], lowmem.SaveState(tmp_path, resume=True), lowmem.EarlyStopping(patience)
        )

    make(2).fit(epochs=2)
    assert len(make(2).fit(epochs=5).epochs) == 3
    with pytest.warns(lowmem.LowmemWarning, match="had stopped early"):
        assert len(make(2).fit(epochs=5).epochs) == 3
    assert len(make(3).fit(epochs=5).epochs) == 4


def test_save_best_keeps_the_best_epoch_across_a_resume(tmp_path):
    def make():
        return scripted(
            [3, 1, 2, 1.5], lowmem.SaveBest(tmp_path / "best"), lowmem.SaveState(tmp_path, resume=True)
        )

    first = make()
    first.fit(epochs=2)
    second = make()
    second.fit(epochs=4)
    lowmem.load_weights(second.model, tmp_path / "best")
    assert_same_state(second.model, first.model)


def test_bad_callbacks_are_refused(tmp_path):
    (tmp_path / "file").touch()
    without_validation = lowmem.Trainer(mlp(), loss_fn=F.cross_entropy, callbacks=[lowmem.EarlyStopping(1)])
    for make, message in [
        (lambda: without_validation.fit([labelled()]), "no validation data"),
        (lambda: scripted([1], lowmem.EarlyStopping(1, monitor="val_f1")).fit(), "one of .*val_gain"),
        (lambda: scripted([1], lowmem.SaveState(tmp_path / "file" / "saves")).fit(), "not a writable folder"),
        (lambda: scripted([1], lowmem.SaveBest(tmp_path)).fit(), "is a folder"),
        (lambda: scripted([1], lowmem.Callback), "is the class Callback"),
        (lambda: scripted([1], print), "is not a callback"),
        (lambda: lowmem.EarlyStopping(-1), "patience"),
        (lambda: lowmem.SaveBest("w", mode="lowest"), "mode"),
        (lambda: lowmem.SaveState("d", keep=0), "keep"),
        (lambda: lowmem.LogTo("tensorbored"), "tensorboard"),
        (lambda: lowmem.LogTo("clearml"), "pip install clearml"),
    ]:
        with pytest.raises(lowmem.ConfigError, match=message):
            make()
    assert without_validation.step == 0


def test_tensorboard_gets_every_update_and_epoch(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = build(callbacks=[lowmem.LogTo("tensorboard", tmp_path, name="run")])
    trainer.fit(max_steps=4)
    trainer.fit(epochs=2)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert [each.step for each in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [each.value for each in events.Scalars("loss")] == pytest.approx(trainer.history.losses)
    expected = [epoch["val_loss"] for epoch in trainer.history.epochs]
    assert [each.value for each in events.Scalars("epoch/val_loss")] == pytest.approx(expected)


def test_history_plot_has_a_panel_for_each_figure(tmp_path):
    history = scripted([3, 2]).fit(epochs=2)
    loss, gain = history.plot(tmp_path / "history.png").axes
    assert list(loss.lines[0].get_ydata()) == history.losses
    assert (gain.get_ylabel(), list(gain.lines[0].get_ydata())) == ("gain", [-3, -2])
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell starts background jobs with it ignored, which lowmem respects."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def signal_in_forward(trainer, call, *numbers):
    calls = []

    def hook(*_):
        calls.append(None)
        for number in numbers if len(calls) == call else ():
            signal.raise_signal(number)

    return trainer.model.register_forward_hook(hook)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_between_updates_and_saves(number, tmp_path, capfd):
    unbroken = build()
    unbroken.fit(epochs=2)
    handler = signal.getsignal(number)
    stopped = build(callbacks=[lowmem.SaveState(tmp_path)])
    signal_in_forward(stopped, 3, number)
    stopped.fit(epochs=2)
    assert (stopped.step, stopped.interrupted) == (2, True)
    assert signal.getsignal(number) is handler
    assert "stopping after this update" in capfd.readouterr().err
    resumed = build(1, callbacks=[lowmem.SaveState(tmp_path, resume=True)])
    resumed.fit(epochs=2)
    assert_same_run(resumed, unbroken)
    assert not resumed.interrupted


def test_a_second_ctrl_c_acts_at_once_and_a_users_handler_is_called():
    trainer = build()
    with signal_in_forward(trainer, 1, signal.SIGINT, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        trainer.fit()
    steps = []
    signal_in_forward(trainer, 1, signal.SIGTERM)
    before = signal.signal(signal.SIGTERM, lambda *_: steps.append(trainer.step))
    try:
        trainer.fit()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert steps == [1]


def nan_loss(model, batch):
    return classify(model, (batch[0] * torch.nan, batch[1]))


def nan_gradient(model, batch):
    return classify(model, batch) + (0 * model[0].bias).sum().sqrt()


@pytest.mark.parametrize("spoilt", [nan_loss, nan_gradient])
def test_what_is_not_finite_never_reaches_the_weights(spoilt):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    reference, good = copy.deepcopy(model), [labelled(), labelled()]
    train_plainly(reference, good)
    bad = (*labelled(), "bad")
    trainer = lowmem.Trainer(
        model,
        forward_fn=lambda model, batch: (spoilt if len(batch) == 3 else classify)(model, batch),
        optimizer=sgd(model),
        device="cpu",
    )
    with (
        pytest.warns(lowmem.LowmemWarning, match=r"skipped because .* not finite"),
        pytest.raises(lowmem.LowmemError, match=r"25 updates in a row.*last good update"),
    ):
        trainer.fit([good[0], bad, good[1], *[bad] * 30])
    assert_same_state(model, reference)
    assert trainer.step == 2


def test_memory_is_flat_over_ten_thousand_updates():
    marks = {}

    class Marks(lowmem.Callback):
        def on_update(self, trainer):
            if trainer.step in (2000, 10_000):
                losses = trainer.history.losses
                gc.collect()
                marks[len(losses)] = len(gc.get_objects())

    model = nn.Linear(8, 4)
    options = {"loss_fn": F.cross_entropy, "optimizer": sgd(model), "callbacks": [Marks()], "device": "cpu"}
    lowmem.Trainer(model, train_data=[labelled(2)] * 5000, **options).fit(max_steps=10_000)
    assert marks[10_000] - marks[2000] < 100  # Tensors and containers alike. History's floats do not count.


@pytest.mark.parametrize(
    ("variable", "value", "flag"),
    [
        ("ACCELERATE_MIXED_PRECISION", "fp16", "mixed_precision.*Autocast"),
        ("ACCELERATE_USE_FSDP", "true", "use_fsdp.*Shard"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "gradient_accumulation_steps"),
        ("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR", "dynamo_backend"),
    ],
)
def test_launcher_settings_are_refused_by_name(variable, value, flag, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(lowmem.ConfigError, match=flag):
        build()


def test_lbfgs_skips_a_batch_that_is_not_finite():
    model, (inputs, target) = mlp(), labelled()
    before, optimizer = copy.deepcopy(model), torch.optim.LBFGS(model.parameters(), max_iter=2)
    trainer = lowmem.Trainer(model, loss_fn=F.cross_entropy, optimizer=optimizer, device="cpu")
    with pytest.warns(lowmem.LowmemWarning, match="skipped"):
        trainer.fit([(inputs * torch.nan, target)])
    assert_same_state(model, before)


def test_a_save_just_before_the_last_validation_still_gets_it(tmp_path):
    build(callbacks=[lowmem.SaveState(tmp_path, every_steps=3)]).fit(max_steps=3)
    resumed = build(1)
    resumed.load(min(tmp_path.iterdir()))
    assert (resumed.epoch, len(resumed.fit(max_steps=3).epochs), resumed.step) == (0, 1, 3)
    lowmem.load_weights(other := build(2).model, tmp_path)
    assert_same_state(other, resumed.model)


@pytest.mark.skipif(not hasattr(os, "setpgid"), reason="needs process groups")
def test_a_loaders_workers_are_out_of_reach_of_the_groups_signals():
    class Looks(lowmem.Callback):
        def on_update(self, trainer):
            groups.extend(os.getpgid(child.pid) for child in multiprocessing.active_children())

    groups = []
    build(callbacks=[Looks()], num_workers=1).fit(max_steps=1)
    assert groups
    assert os.getpgrp() not in groups
