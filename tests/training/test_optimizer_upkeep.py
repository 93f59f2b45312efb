import copy

import pytest
import torch
import torch.nn.functional as F
from schedulefree import AdamWScheduleFree
from torch import nn

import lowmem
from tests.support import assert_same_state, classify, labelled, mlp, seed, sgd, tiny_model, train_plainly

pytestmark = tiny_model


def two_layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))


@pytest.mark.parametrize(
    "options", [{}, {"strategies": [lowmem.StepInBackward()]}, {"budget": "1GiB"}], ids=str
)
@pytest.mark.parametrize("in_callback", [False, True])
def test_the_default_optimizer_trains_a_replaced_head(options, in_callback):
    model, head, data = two_layers(), nn.Linear(8, 6), [labelled(), labelled()]
    reference = copy.deepcopy(model)
    train_plainly(reference, data, optimizer=(optimizer := torch.optim.AdamW(reference.parameters())))
    reference[1] = copy.deepcopy(head)
    optimizer.add_param_group({"params": reference[1].parameters()})
    train_plainly(reference, data, optimizer=optimizer)

    callback = lowmem.Callback()
    trainer = lowmem.Trainer(model, loss_fn=F.cross_entropy, callbacks=[callback], device="cpu", **options)
    if in_callback:
        callback.on_epoch_end = lambda _: model.__setitem__(1, head)
    else:
        trainer.fit(data)
        model[1] = head
    trainer.fit(data, epochs=2)
    assert_same_state(model, reference, 1e-6)
    assert set(trainer.optimizer.state) == set(model.parameters())


def test_the_users_optimizer_warns_of_what_it_will_not_train():
    model, data = two_layers(), [labelled()]
    model[0].requires_grad_(False)
    trainer = lowmem.Trainer(model, loss_fn=F.cross_entropy, optimizer=sgd(model[1]), device="cpu")
    trainer.fit(data)
    model[1] = nn.Linear(8, 4)
    with pytest.warns(lowmem.LowmemWarning, match="does not hold 1.weight, 1.bias, .*add_param_group"):
        trainer.fit(data)
    model[0].requires_grad_(True)
    with pytest.warns(lowmem.LowmemWarning, match="does not hold 0.weight, 0.bias,"):
        trainer.fit(data)
    model[1] = nn.Linear(8, 4)
    trainer.optimizer.add_param_group({"params": model[1].parameters()})
    trainer.fit(data)


def schedule_free(*callbacks, **options):
    seed()
    model, data = mlp(), [labelled() for _ in range(4)]
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.05)
    options |= {"train_data": data, "val_data": data[:1], "loss_fn": F.cross_entropy, "device": "cpu"}
    return lowmem.Trainer(model, optimizer=optimizer, callbacks=callbacks, **options), data


@pytest.mark.parametrize("options", [{}, {"budget": "1GiB"}], ids=str)
def test_a_schedule_free_optimizer_is_evaluated_and_saved_at_its_average(options, tmp_path):
    saves = lowmem.SaveBest(tmp_path / "best"), lowmem.SaveState(tmp_path / "run")
    trainer, data = schedule_free(*saves, **options)
    reference, expected = copy.deepcopy(trainer.model), []
    optimizer = AdamWScheduleFree(reference.parameters(), lr=0.05)
    for _ in range(2):
        optimizer.train()
        train_plainly(reference, data, optimizer=optimizer)
        optimizer.eval()
        expected.append(classify(reference, data[0]).item())
    assert [epoch["val_loss"] for epoch in trainer.fit(epochs=2).epochs] == pytest.approx(expected)
    assert_same_state(trainer.model, reference)
    for name in ("best", "run"):
        lowmem.load_weights(loaded := mlp(), tmp_path / name)
        assert_same_state(loaded, reference)
    trainer.optimizer.train()
    assert trainer.evaluate()["loss"] == pytest.approx(expected[-1], rel=1e-5)
    assert trainer.optimizer.param_groups[0]["train_mode"]


@pytest.mark.parametrize("report", [lowmem.profile, lowmem.estimate, lowmem.verify])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_report_takes_a_schedule_free_optimizer_in_eval_mode(report, steps):
    model, batch = mlp(), labelled()
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.05)
    optimizer.train()
    train_plainly(model, [batch] * steps, optimizer=optimizer)
    optimizer.eval()
    before, state = copy.deepcopy((model, optimizer.state_dict()))
    report(model, batch, [lowmem.StepInBackward()], forward_fn=classify, optimizer=optimizer)
    assert_same_state(model, before)
    assert optimizer.state_dict()["param_groups"] == state["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)


def test_a_schedule_free_optimizer_resumes_from_the_middle_of_an_epoch(tmp_path):
    unbroken, _ = schedule_free(lowmem.SaveState(tmp_path, every_steps=3, keep=None))
    unbroken.fit(epochs=2)
    resumed, _ = schedule_free(lowmem.SaveState(tmp_path / "other", every_steps=3))
    resumed.load(min(tmp_path.iterdir()))
    resumed.fit(epochs=2)
    assert_same_state(resumed.model, unbroken.model)
