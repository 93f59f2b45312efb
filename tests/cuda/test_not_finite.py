"""A step whose loss or gradients are not finite, against the same run on a CPU."""

import copy
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import lowmem
from tests.support import assert_same_state, mlp, tiny_model

pytestmark = [pytest.mark.cuda, tiny_model]
FUSED = {
    "AdamW": partial(optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
}
SCALES = {"good": 1.0, "bad gradient": 0.0, "bad loss": torch.nan}


def norm_of_output(model, batch):
    return (model(batch[0]) * batch[1]).square().sum().sqrt()  # At 0 its slope is infinite.


def batches(kinds):
    return [(torch.randn(6, 8), torch.full((6, 1), SCALES[kind])) for kind in kinds]


def network():
    return nn.Sequential(nn.Linear(8, 512, bias=False), nn.BatchNorm1d(512), nn.Tanh(), nn.Linear(512, 4))


class Steps(lowmem.Callback):
    def __init__(self):
        self.seen = []

    def on_update(self, trainer):
        self.seen.append(trainer.step)


def run(model, data, device, make_optimizer, strategies=(), watched=False, max_steps=None, **options):
    model, steps = copy.deepcopy(model), Steps()
    optimizer = make_optimizer(model.parameters())
    trainer = lowmem.Trainer(
        model,
        strategies,
        forward_fn=norm_of_output,
        optimizer=optimizer,
        scheduler=optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        scheduler_interval="update",
        callbacks=[steps] * watched,
        device=device,
        **options,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lowmem.LowmemWarning)
        trainer.fit(data, epochs=1, max_steps=max_steps)
    said = {str(each.message) for each in caught if "finite" in str(each.message)}
    return trainer, (trainer.step, steps.seen, optimizer.param_groups[0]["lr"], said)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(list(SCALES)), min_size=1, max_size=4),
    st.sampled_from(list(FUSED)),
    st.sampled_from([[], [lowmem.OffloadOptimizer()], [lowmem.CheckpointBlocks("0..2")]]),
    st.fixed_dictionaries(
        {
            "max_grad_norm": st.sampled_from([None, 0.5]),
            "watched": st.booleans(),
            "max_steps": st.sampled_from([None, 2]),
        }
    ),
)
def test_with_a_fused_optimizer_a_run_is_the_cpus(kinds, name, strategies, options):
    model, data = network(), batches([*kinds, "good"])
    (expected, on_cpu), (actual, on_gpu) = (
        run(model, data, device, FUSED[name], strategies, **options) for device in ("cpu", "cuda")
    )
    assert on_gpu == on_cpu
    assert actual.history.losses == pytest.approx(expected.history.losses, rel=1e-3)
    states = [each.optimizer.state_dict()["state"] for each in (actual, expected)]
    torch.testing.assert_close(*states, check_device=False, atol=1e-3, rtol=1e-3)
    assert_same_state(actual.model.cpu(), expected.model, 1e-3)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize(
    "strategies",
    [[], [lowmem.OffloadOptimizer()], [lowmem.Half(torch.bfloat16)], [lowmem.StepInBackward()]],
    ids=repr,
)
def test_with_another_optimizer_the_weights_stay_finite(strategies, max_grad_norm):
    data = batches(["good", "bad gradient", "good", "bad loss", "good"])
    trainer, (*_, said) = run(network(), data, "cuda", optim.AdamW, strategies, max_grad_norm=max_grad_norm)
    assert all(each.isfinite().all() for each in trainer.model.state_dict().values())
    assert said


def test_gradients_that_stay_bad_stop_the_run_with_the_weights_intact():
    model = mlp()
    before = copy.deepcopy(model)
    with (
        pytest.warns(lowmem.LowmemWarning, match="skipped"),
        pytest.raises(lowmem.LowmemError, match="25 updates in a row"),
    ):
        lowmem.Trainer(model, forward_fn=norm_of_output).fit(batches(["bad gradient"] * 30))
    assert_same_state(model.cpu(), before)


def test_an_update_is_counted_although_the_next_batch_fails_to_load():
    def data():
        yield from batches(["good", "good"])
        raise OSError("unreadable")

    trainer = lowmem.Trainer(mlp(), forward_fn=norm_of_output)
    with pytest.raises(OSError, match="unreadable"):
        trainer.fit(data())
    assert trainer.step == len(trainer.history.losses) == 2


def test_the_default_optimizer_is_fused_where_the_weights_allow():
    def is_fused(model, device):
        return bool(lowmem.Trainer(model, device=device).optimizer.defaults["fused"])

    transposed = nn.Linear(4, 8)
    transposed.weight = nn.Parameter(torch.randn(4, 8).T)
    assert is_fused(mlp(), "cuda")
    assert not is_fused(mlp(), "cpu")
    assert not is_fused(transposed, "cuda")
    assert not is_fused(nn.Linear(4, 4, dtype=torch.cfloat), "cuda")


@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_a_generator_sees_the_run_as_it_is_after_a_skip():
    model, seen = network(), []
    trainer = lowmem.Trainer(model, forward_fn=norm_of_output)

    def data():
        for batch in batches(["good", "bad loss", "good"]):
            seen.append((trainer.step, bool(model[1].running_mean.isfinite().all())))
            yield batch

    trainer.fit(data())
    assert seen == [(0, True), (1, True), (1, True)]


@pytest.mark.filterwarnings("ignore::lowmem.LowmemWarning")
def test_a_skip_does_not_shift_later_rounding():
    start, (first, bad, last), ends = network(), batches(["good", "bad loss", "good"]), []
    for data in ([first, bad, last], [first, last]):
        ends.append(copy.deepcopy(start))
        lowmem.Trainer(ends[-1], [lowmem.Half(torch.bfloat16)], forward_fn=norm_of_output).fit(data)
    assert all(map(torch.equal, *(each.parameters() for each in ends)))
