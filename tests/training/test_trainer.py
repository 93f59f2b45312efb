import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, TensorDataset

import lowmem
from lowmem import Autocast, CheckpointSequential, GradientAccumulation, Half
from tests import architectures
from tests.support import (
    assert_same_state,
    classify,
    fingerprint,
    labelled,
    mlp,
    seed,
    sgd,
    tiny_model,
    train_plainly,
)


def trainer_for(model, strategies=(), **options):
    return lowmem.Trainer(model, strategies, **{"loss_fn": F.cross_entropy, "device": "cpu"} | options)


def shuffled():
    return DataLoader(TensorDataset(*labelled(22)), batch_size=5, shuffle=True)


class Unsized:
    def __init__(self, batches):
        self.batches, self.drawn = batches, 0

    def __iter__(self):
        for batch in self.batches:
            self.drawn += 1
            yield batch


@pytest.mark.parametrize("interval", ["update", "epoch"])
@pytest.mark.parametrize("stops", [[], [3, 5, 12]])
def test_equals_the_plain_loop_bit_for_bit_also_across_calls(interval, stops):
    model, loader = nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Dropout(0.2)), shuffled()
    reference = copy.deepcopy(model)

    def optimize(net):
        weights = list(net.parameters())
        optimizer = torch.optim.AdamW([{"params": weights[1::2], "lr": 0.1}, {"params": weights[::2]}])
        return optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)

    (optimizer, scheduler), expected = optimize(reference), []
    seed()
    for _ in range(3):
        for batch in loader:
            optimizer.zero_grad()
            expected.append(classify(reference, batch))
            expected[-1].backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            optimizer.step()
            if interval == "update":
                scheduler.step()
        if interval == "epoch":
            scheduler.step()
    optimizer, scheduler = optimize(model)
    options = {"optimizer": optimizer, "scheduler": scheduler, "scheduler_interval": interval}
    trainer = trainer_for(model, train_data=loader, max_grad_norm=0.5, **options)
    seed()
    for stop in stops:
        trainer.fit(max_steps=stop)
        assert (trainer.step, trainer.epoch) == (stop, stop // 5)
    history = trainer.fit(epochs=3)
    assert_same_state(model, reference)
    assert history.losses == [loss.item() for loss in expected]
    assert [sorted(epoch) for epoch in history.epochs] == [["loss", "seconds"]] * 3
    by_sample = sum(loss * size for loss, size in zip(history.losses, [5, 5, 5, 5, 2], strict=False)) / 22
    assert history.epochs[0]["loss"] == pytest.approx(by_sample)


def test_a_model_that_brings_its_data_and_loss_needs_nothing_else():
    class Complete(nn.Linear):
        def train_dataloader(self):
            return [labelled()] * 3

        def forward(self, x, y):
            return {"loss": F.cross_entropy(super().forward(x), y), "answer": torch.tensor(42), "logits": x}

    trainer = lowmem.Trainer(Complete(8, 4))
    history = trainer.fit()
    assert isinstance(trainer.optimizer, torch.optim.AdamW)
    assert history.losses[-1] < history.losses[0]
    assert history.epochs[0].keys() == {"loss", "answer", "seconds"}
    assert history.epochs[0]["answer"] == 42


def test_totals_repeat_the_data_draw_no_extra_batch_and_warn_once_reached():
    data = Unsized([labelled()] * 3)
    trainer = trainer_for(mlp(), train_data=data)
    trainer.fit(max_steps=6)
    assert (trainer.step, data.drawn) == (6, 6)
    trainer.fit()
    assert (trainer.step, trainer.epoch) == (9, 3)
    trainer.fit(epochs=4, max_steps=100)
    assert trainer.step == 12
    with pytest.warns(lowmem.LowmemWarning, match="totals"):
        trainer.fit(epochs=2)
    assert trainer.step == 12


def test_stop_ends_fit_after_the_update():
    def stopping(model, batch):
        trainer.stop()
        return classify(model, batch)

    trainer = lowmem.Trainer(mlp(), [GradientAccumulation(steps=2)], forward_fn=stopping, device="cpu")
    assert len(trainer.fit([labelled()] * 9, epochs=5).losses) == 1


@tiny_model
def test_trainers_do_not_share_settings_and_strategies_can_change():
    model, batches = mlp(), [labelled()] * 2
    reference, other = copy.deepcopy(model), trainer_for(mlp(), [Autocast(torch.float16)], train_data=batches)
    trainer, before = trainer_for(model, train_data=batches, optimizer=sgd(model)), fingerprint(model)
    for strategies in ([], [CheckpointSequential(2)], []):
        other.fit()
        trainer.strategies = strategies
        trainer.fit()
    train_plainly(reference, batches * 3)
    assert_same_state(model, reference)
    assert fingerprint(model) == before


@tiny_model
def test_a_warning_is_given_once_for_the_whole_run():
    trainer = trainer_for(mlp(), [GradientAccumulation(micro_batch_size=99)], train_data=[labelled()])
    with pytest.warns(lowmem.LowmemWarning) as caught:
        trainer.fit(), trainer.fit()
    assert len(caught) == 1


@pytest.mark.parametrize("batches", [1, 20])
def test_no_step_reads_a_value_from_the_device(batches):
    """Meta tensors have no values, so any read would raise."""
    trainer = trainer_for(mlp(), train_data=[labelled()] * batches, device="meta", max_grad_norm=1.0)
    trainer.fit(max_steps=20)
    assert trainer.step == 20


@tiny_model
def test_fit_runs_inside_the_users_profiler():
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        trainer_for(mlp(), [CheckpointSequential()]).fit([labelled()])
    assert any("Optimizer.step" in event.name for event in trace.events())


def test_a_loss_module_is_trained_and_moved():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return F.cross_entropy(output * self.temperature, target)

    loss = Tempered()
    trainer_for(mlp(), loss_fn=loss).fit([labelled()])
    assert loss.temperature != 1
    weighted = nn.CrossEntropyLoss(torch.ones(4))
    trainer_for(mlp(), loss_fn=weighted, device="meta").fit([labelled()])
    assert weighted.weight.is_meta


def test_frozen_parts_stay_in_eval_mode_through_validation():
    frozen = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False).eval()
    model = nn.Sequential(mlp().eval(), nn.BatchNorm1d(4).eval(), frozen, nn.BatchNorm1d(4))
    trainer_for(model).fit([labelled()], [labelled()], epochs=2)
    assert [part.training for part in model] == [True, False, False, True]
    assert not frozen[1].training
    assert [model[index].num_batches_tracked for index in (1, 3)] == [0, 2]
    trainer_for(model.eval()).fit([labelled()])
    assert all(module.training for module in model.modules())


def test_a_pretrained_model_under_lora_gets_its_dropout():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(architectures.gpt2().eval(), config)
    lowmem.Trainer(model, device="cpu").fit([architectures.tokens()])
    assert all(module.training for module in model.modules() if isinstance(module, nn.Dropout))


def test_reduce_on_plateau_follows_the_validation_loss():
    model = mlp()
    optimizer = sgd(model)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    trainer = trainer_for(model, train_data=[labelled()], optimizer=optimizer, scheduler=scheduler)
    with pytest.raises(lowmem.ConfigError, match="Pass val_data"):
        trainer.fit()
    assert trainer.fit(val_data=[labelled()]).epochs[0]["val_loss"] == scheduler.best


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass train_data"),
        ({"train_data": []}, "train_data is empty"),
        ({"train_data": iter([])}, "train_data is empty"),
        ({"train_data": [labelled()], "val_data": []}, "val_data is empty"),
        ({"train_data": iter([labelled()]), "epochs": 2}, "read only once"),
        ({"train_data": TensorDataset(*labelled())}, "Wrap a dataset in a DataLoader"),
        ({"train_data": labelled()}, r"a batch is \(inputs, target\)"),
        ({"train_data": [(torch.ones(8, 8), torch.ones(5))]}, "split_fn"),
        ({"train_data": [labelled()], "epochs": 0}, "whole number"),
    ],
)
def test_bad_data_is_refused_before_the_weights_are_cast(arguments, message):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises(lowmem.ConfigError, match=message):
        trainer_for(model, [Half(), GradientAccumulation(micro_batch_size=4)]).fit(**arguments)
    assert_same_state(model, before)


def test_bad_set_ups(monkeypatch):
    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(lowmem.ConfigError, match="scheduler_interval='update'"):
        trainer_for(model, optimizer=optimizer, scheduler=lr_scheduler.StepLR(optimizer, 1))
    with pytest.raises(lowmem.ConfigError, match="device 'gpu' cannot be used"):
        trainer_for(model, device="gpu")
    with pytest.raises(lowmem.ConfigError, match="where an instance belongs"):
        trainer_for(nn.Linear)
    with pytest.raises(lowmem.ConflictError, match="precision"):
        trainer_for(model, [Half(), Autocast()])
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(lowmem.ConfigError, match="several processes, but they cannot be joined"):
        trainer_for(model)


@pytest.mark.parametrize(("progress", "shown"), [(None, False), (False, False), (True, True)])
def test_progress_is_quiet_off_a_terminal(progress, shown, capsys):
    def forward_fn(model, batch):
        return {"loss": classify(model, batch), "[bold]x": 1.0}

    trainer_for(mlp(), loss_fn=None, forward_fn=forward_fn, progress=progress).fit([labelled()], epochs=2)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert ("epoch 2  loss" in printed.err and "[bold]x 1" in printed.err) if shown else printed.err == ""


@pytest.mark.cuda
def test_cuda_steps_never_wait_for_the_device():
    batch = tuple(tensor.cuda() for tensor in labelled())
    trainer = trainer_for(mlp(), train_data=[batch] * 10, device="cuda", max_grad_norm=1.0)
    trainer.fit()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.fit()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(trainer.history.losses) == 20


@pytest.mark.cuda
def test_optimizer_state_follows_the_model_to_the_gpu():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train_plainly(model, [labelled()], optimizer=optimizer)
    trainer_for(model, optimizer=optimizer, device="cuda").fit([labelled()])
    assert optimizer.state[model[0].weight]["exp_avg"].is_cuda
