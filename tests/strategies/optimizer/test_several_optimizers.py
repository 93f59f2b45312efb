"""A list of optimizers over separate weights."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import lowmem
from lowmem import Half, OffloadOptimizer, QuantizeOptimizer, StepInBackward
from tests.strategies.optimizer.test_any_optimizer import ReadsIdentity
from tests.support import assert_same_state, classify, labelled, mlp, seed, tiny_model

pytestmark = [tiny_model, pytest.mark.filterwarnings("ignore:.*must see all")]
SETS = [[], [StepInBackward()], [OffloadOptimizer()], [StepInBackward(), OffloadOptimizer()]]


def job():
    """One optimizer for each way of stepping: in rows, by tensor and whole."""
    seed(0)
    model = mlp(3, 200)
    optimizers = [
        optim.Adafactor(model[:2].parameters()),
        optim.AdamW(model[2].parameters(), eps=1e-4),
        ReadsIdentity(model[3:].parameters(), lr=1),
    ]
    return model, optimizers, [StepLR(each, 1, 0.7) for each in optimizers], [labelled() for _ in range(4)]


def trainer_for(strategies, **options):
    model, optimizers, schedulers, data = job()
    options |= {"optimizer": optimizers, "scheduler": schedulers, "scheduler_interval": "update"}
    return lowmem.Trainer(
        model,
        strategies,
        train_data=data,
        loss_fn=F.cross_entropy,
        max_grad_norm=0.1,
        device="cpu",
        **options,
    )


def trained_plainly():
    model, optimizers, schedulers, data = job()
    for batch in data:
        model.zero_grad()
        classify(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for each in (*optimizers, *schedulers):
            each.step()
    return model


@pytest.mark.parametrize("strategies", SETS, ids=repr)
def test_trains_as_the_plain_loop(strategies):
    trainer, steps = trainer_for(strategies), []
    for index, each in enumerate(trainer.optimizer):
        each.register_step_post_hook(lambda *_, index=index: steps.append(index))
    trainer.fit()
    assert_same_state(trainer.model, trained_plainly(), 1e-5)
    assert steps == [0, 1, 2] * 4


def test_under_a_budget():
    plain = trainer_for([])
    report = lowmem.estimate(plain.model, labelled(), loss_fn=F.cross_entropy, optimizer=plain.optimizer)
    trainer = trainer_for([], budget=int(0.9 * report.peak_bytes))
    trainer.fit()
    assert_same_state(trainer.model, trained_plainly(), 1e-5)


@pytest.mark.parametrize("strategies", [[], SETS[-1], [Half(), QuantizeOptimizer()]], ids=repr)
def test_resumes_bit_for_bit(strategies, tmp_path):
    unbroken, resumed = trainer_for(strategies), trainer_for(strategies)
    unbroken.fit(max_steps=2)
    unbroken.save(tmp_path)
    unbroken.fit()
    resumed.load(tmp_path)
    resumed.fit()
    assert_same_state(resumed.model, unbroken.model)


def test_another_list_does_not_load(tmp_path):
    trainer_for([]).save(tmp_path)
    model, optimizers, _, _ = job()
    other = lowmem.Trainer(model, loss_fn=F.cross_entropy, optimizer=optimizers[::-1], device="cpu")
    with pytest.raises(lowmem.ConfigError, match=r"saved with Adafactor \+ AdamW \+ ReadsIdentity"):
        other.load(tmp_path)


def test_its_state_dict_reaches_each_member():
    first, second = trainer_for([]), trainer_for([])
    first.fit()
    torch.save(first.optimizer.state_dict(), file := io.BytesIO())
    second.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for ours, theirs in zip(first.optimizer, second.optimizer, strict=True):
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
        assert ours.param_groups[0]["lr"] == theirs.param_groups[0]["lr"]


def test_an_overflow_skips_them_all():
    model, optimizers, schedulers, data = job()
    before, options = copy.deepcopy(model), {"optimizer": optimizers, "scheduler": schedulers[1]}
    overflows = lambda model, batch: 1e4 * classify(model, batch)  # noqa: E731
    with lowmem.apply(model, [lowmem.Autocast(torch.float16)], forward_fn=overflows, **options) as runner:
        runner.step(data[0])
    assert_same_state(model, before)
    assert (runner.updates, schedulers[1].last_epoch) == (0, 0)


def test_reports_take_a_list_and_leave_no_trace():
    trainer = trainer_for([])
    trainer.fit(max_steps=2)
    model, batch = trainer.model, labelled()
    options = {"loss_fn": F.cross_entropy, "optimizer": list(trainer.optimizer), "device": "cpu"}
    measured, estimated = (each(model, batch, **options) for each in (lowmem.profile, lowmem.estimate))
    assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)
    assert measured.breakdown["optimizer"] == pytest.approx(3 * 4 * 200 * 200, rel=0.1)
    assert lowmem.verify(model, batch, SETS[-1], **options).ok
    lowmem.compare(model, batch, {"chosen": SETS[2]}, **options)
    lowmem.plan(model, batch, "1GiB", **options)
    trainer.fit()
    assert_same_state(model, trained_plainly(), 1e-5)


def test_train_and_eval_reach_the_members_that_have_them():
    trainer, calls = trainer_for([]), []
    vars(trainer.optimizer[1]).update(train=lambda: calls.append("train"), eval=lambda: calls.append("eval"))
    trainer.optimizer.eval()
    trainer.optimizer.train()
    assert calls == ["eval", "train"]


def test_schedulers_on_a_plateau_all_get_the_loss():
    model, optimizers, _, data = job()
    schedulers = [ReduceLROnPlateau(each) for each in optimizers]
    trainer = lowmem.Trainer(model, loss_fn=F.cross_entropy, optimizer=optimizers, scheduler=schedulers)
    loss = trainer.fit(data, data).epochs[0]["val_loss"]
    assert [each.best for each in schedulers] == [loss] * 3


def test_a_list_that_cannot_work_is_refused():
    model, optimizers, schedulers, _ = job()
    for options, complaint in [
        (
            {"optimizer": [*optimizers, optim.SGD([model[2].bias])]},
            r"\[1\] and optimizer\[3\] both hold '2.bias'",
        ),
        ({"optimizer": []}, "empty list"),
        ({"optimizer": [optimizers[0], optim.SGD]}, "where an instance belongs"),
        ({"optimizer": [optimizers[0], optim.LBFGS(model[2].parameters())]}, "cannot be in a list"),
        ({"optimizer": optimizers[:2], "scheduler": schedulers}, "another optimizer"),
        ({"optimizer": optimizers, "scheduler": schedulers[:1] * 2}, "twice"),
        ({"optimizer": optimizers, "scheduler": [schedulers[0], ReduceLROnPlateau(optimizers[1])]}, "mixes"),
    ]:
        with pytest.raises(lowmem.ConfigError, match=complaint):
            lowmem.apply(model, [], **options)


def test_a_loop_that_steps_a_member_itself_is_noticed():
    model, optimizers, _, _ = job()
    with (
        lowmem.apply(model, [StepInBackward()], optimizer=optimizers),
        pytest.raises(lowmem.ConfigError, match=r"runner\.step"),
    ):
        optimizers[1].step()
