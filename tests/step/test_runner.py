import copy
import inspect
import io
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from lowmem import Autocast, GradientAccumulation, Half, Hooks
from tests.support import (
    assert_same_state,
    classify,
    fingerprint,
    labelled,
    mlp,
    sgd,
    train,
    train_plainly,
)


class TwoInputs(nn.Module):
    def __init__(self, result=lambda loss: loss):
        super().__init__()
        self.linear, self.result = nn.Linear(8, 4), result

    def forward(self, a, b, labels=None):
        output = self.linear(a - 2 * b)
        return output if labels is None else self.result(F.cross_entropy(output, labels))


A, B, Y = torch.randn(3, 8), torch.randn(3, 8), torch.arange(3)


@pytest.mark.parametrize(
    ("batch", "loss_fn", "result"),
    [
        ((A, B, Y), F.cross_entropy, None),
        (({"b": B, "a": A}, Y), F.cross_entropy, None),
        ([A, B, Y], None, lambda loss: loss),
        ({"a": A, "b": B, "labels": Y}, None, lambda loss: {"loss": loss, "text": "x"}),
        ((A, B, Y), None, lambda loss: SimpleNamespace(loss=loss[None])),
    ],
)
def test_every_way_of_giving_the_loss(batch, loss_fn, result):
    model = TwoInputs(result)
    expected = F.cross_entropy(model(A, B), Y)
    with lowmem.apply(model, [], optimizer=sgd(model), loss_fn=loss_fn) as runner:
        loss = runner.step(batch)
    assert torch.equal(loss, expected)
    assert not loss.requires_grad


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (labelled(), {}, "cannot be called with a tuple of 2.*Pass loss_fn"),
        (torch.ones(3, 8), {}, r"shape \(3, 4\), but a loss is a scalar. Pass loss_fn"),
        (torch.ones(3, 8), {"loss_fn": F.cross_entropy}, r"a batch is \(inputs, target\)"),
        (labelled(), {"loss_fn": nn.CrossEntropyLoss(reduction="none")}, r"Reduce it with .mean\(\)"),
        (labelled(), {"loss_fn": nn.CrossEntropyLoss}, r"where an instance belongs.*CrossEntropyLoss\(...\)"),
        (labelled(), {"loss_fn": "mse"}, "cannot be called"),
        (labelled(), {"loss_fn": F.mse_loss, "forward_fn": classify}, "Both loss_fn and forward_fn"),
        (labelled(), {"forward_fn": lambda m, b: {"a": classify(m, b)}}, r"keys \['a'\], which has no loss"),
        (labelled(), {"forward_fn": lambda m, b: classify(m, b).item()}, "Return the loss as a tensor"),
        (labelled(), {"forward_fn": lambda m, b: classify(m, b).detach()}, "nothing to learn"),
        (labelled(), {"forward_fn": classify, "max_grad_norm": 0}, "above 0"),
        (labelled(), {"optimizer": torch.optim.Adam}, "where an instance belongs"),
        (labelled(), {"optimizer": sgd(mlp())}, "none of this model's parameters"),
        (labelled(), {"optimizer": None}, "Pass optimizer="),
        (labelled(), {"scheduler": torch.optim.lr_scheduler.StepLR(sgd(mlp()), 1)}, "another optimizer"),
    ],
)
def test_bad_input_names_the_fix_and_leaves_the_model(batch, options, message):
    model = mlp()
    before, weights, options = fingerprint(model), copy.deepcopy(model), {"optimizer": sgd(model)} | options
    with (
        pytest.raises(lowmem.ConfigError, match=message),
        lowmem.apply(model, [Autocast()], **options) as runner,
    ):
        runner.step(batch)
    assert fingerprint(model) == before
    assert_same_state(model, weights)


@pytest.mark.parametrize(("strategies", "message"), [([Half], r"Half\(...\)"), ("half", "not a strategy")])
def test_what_is_not_a_strategy(strategies, message):
    with pytest.raises(lowmem.ConfigError, match=message):
        lowmem.apply(mlp(), strategies)


def test_step_after_the_block_raises():
    model = mlp()
    with lowmem.apply(model, [], optimizer=sgd(model), forward_fn=classify) as runner:
        pass
    with pytest.raises(lowmem.ConfigError, match="has ended"):
        runner.step(labelled())


@pytest.mark.parametrize(
    "strategy", [GradientAccumulation(steps=2), Autocast(torch.float16), Half()], ids=repr
)
def test_a_loop_that_goes_around_step_raises(strategy):
    model, batch = mlp(), labelled()
    optimizer = sgd(model)
    with lowmem.apply(model, [strategy], optimizer=optimizer):
        loss = classify(model, batch)
        for go_around in (loss.backward, optimizer.step):
            with pytest.raises(lowmem.ConfigError, match=r"runner\.step"):
                go_around()


def test_a_clean_exit_flushes_and_an_error_does_not():
    model, batch = mlp(), labelled()
    reference = copy.deepcopy(model)
    with pytest.raises(lowmem.ConfigError):
        train(model, [GradientAccumulation(steps=4)], [batch, "bad"], None, loss_fn=F.cross_entropy)
    assert_same_state(model, reference)
    train(model, [GradientAccumulation(steps=4)], [batch])
    train_plainly(reference, [batch])
    assert_same_state(model, reference, 1e-7)


def test_a_refused_batch_does_not_lose_the_window():
    model, batch = mlp(), labelled()
    with lowmem.apply(
        model, [GradientAccumulation(steps=2)], optimizer=sgd(model), forward_fn=classify
    ) as runner:
        runner.step(batch)
        with pytest.raises(RuntimeError, match="shapes"):
            runner.step(labelled(inputs=3))
        runner.step(batch)
        assert runner.updates == 1


@pytest.mark.parametrize("precision", [Autocast(torch.float16), Half(torch.bfloat16)], ids=repr)
def test_state_resumes_in_the_middle_of_a_window(precision):
    model, batches = mlp(), [labelled(size) for size in (3, 5, 7, 4, 6, 2)]
    strategies, resumed = [precision, GradientAccumulation(steps=2)], copy.deepcopy(model)
    optimizer, file = torch.optim.SGD(model.parameters(), lr=0.1), io.BytesIO()
    with lowmem.apply(model, strategies, optimizer=optimizer, forward_fn=classify) as runner:
        for index, batch in enumerate(batches):
            if index == 3:
                torch.save([model.state_dict(), runner.state_dict()], file)
            runner.step(batch)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    optimizer = torch.optim.SGD(resumed.parameters(), lr=0.1)
    with lowmem.apply(resumed, strategies, optimizer=optimizer, forward_fn=classify) as runner:
        resumed.load_state_dict(weights)
        with pytest.raises(lowmem.ConfigError, match="upgrade lowmem"):
            runner.load_state_dict({**state, "version": 99})
        runner.load_state_dict(state)
        for batch in batches[3:]:
            runner.step(batch)
    assert runner.updates == 3
    assert_same_state(resumed, model)


def test_a_gan_keeps_its_two_models_gradients_apart():
    def build():
        torch.manual_seed(0)
        return mlp(2, outputs=8).double(), mlp(2, outputs=1).double()

    def judge(critic, batch):
        return F.softplus(-critic(batch)).mean()

    data = torch.randn(2, 5, 8, dtype=torch.float64)
    generator, critic = build()
    plain_generator, plain_critic = build()
    train_plainly(plain_generator, [data.flatten(0, 1)], lambda model, z: judge(plain_critic, model(z)))
    train_plainly(plain_critic, [data.flatten(0, 1)], judge)
    strategies = [GradientAccumulation(steps=2)]
    with (
        lowmem.apply(
            generator, strategies, optimizer=sgd(generator), forward_fn=lambda m, z: judge(critic, m(z))
        ) as g,
        lowmem.apply(critic, strategies, optimizer=sgd(critic), forward_fn=judge) as d,
    ):
        for batch in data:
            g.step(batch)
            d.step(batch)
    assert_same_state(generator, plain_generator, 1e-12)
    assert_same_state(critic, plain_critic, 1e-12)


def test_lbfgs_gets_its_closure():
    model, batch = mlp(2).double(), (torch.randn(9, 8).double(), torch.randint(4, (9,)))
    reference = copy.deepcopy(model)
    optimizer = torch.optim.LBFGS(reference.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = classify(reference, batch)
        loss.backward()
        return loss

    optimizer.step(closure)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    train(model, [GradientAccumulation(micro_batch_size=4)], [batch], optimizer=optimizer)
    assert_same_state(model, reference, 1e-9)
    with pytest.raises(lowmem.ConflictError, match="LBFGS"):
        lowmem.apply(model, [Half()], optimizer=optimizer)


def test_patches_keep_signatures_and_come_off_in_any_order():
    model = TwoInputs()
    before, signature = fingerprint(model), inspect.signature(model.forward)
    first, second = ExitStack(), ExitStack()
    first.enter_context(lowmem.apply(model, [Autocast()]))
    second.enter_context(lowmem.apply(model.eval(), [lowmem.NoGrad()]))
    assert inspect.signature(model.forward) == signature
    first.close()
    assert torch.equal(model(A, B), model.linear(A - 2 * B))
    assert not model(A, B).requires_grad
    second.close()
    assert fingerprint(model) == before


@dataclass(frozen=True, repr=False)
class Custom(lowmem.Strategy):
    parts: dict

    def hooks(self, context):
        return Hooks(**self.parts)


def test_a_users_strategy_composes_and_can_exclude_others():
    model, order = mlp(), []

    def noting(name):
        return lambda call, *args: (order.append(name), call(*args))[1]

    strategies = [
        Custom({"wrap": {model[0]: noting("wrap")}}),
        Custom({"recompute": {model[0]: noting("outer")}}),
    ]
    train(model, [*strategies, Custom({"around_forward": noting("forward")})], [labelled()])
    assert order == ["forward", "outer", "wrap"]
    with pytest.raises(lowmem.ConflictError, match=r"Custom.*GradientAccumulation.*needs whole batches"):
        lowmem.apply(
            model, [GradientAccumulation(steps=2), Custom({"excludes": {"split": "needs whole batches"}})]
        )
    with pytest.raises(lowmem.ConfigError, match="not a part"):
        lowmem.apply(model, [Custom({"excludes": {"splat": ""}})])


def test_importing_changes_no_global_state_and_loads_nothing_heavy():
    script = """
import logging, os, random, sys, warnings
import torch
def state():
    return (dict(os.environ), list(warnings.filters), random.getstate(), torch.get_rng_state().tolist(),
            torch.get_num_threads(), list(logging.root.handlers), dict(vars(torch.nn.Module)))
before = state()
import lowmem
assert state() == before
assert not {"accelerate", "rich", "transformers", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_stepping_without_entering_says_what_to_write():
    with pytest.raises(lowmem.ConfigError, match=r"with lowmem\.apply"):
        lowmem.apply(mlp(), []).step(labelled())


def test_a_strategy_that_wraps_a_name_is_told_to_give_the_module():
    class ByName(lowmem.Strategy):
        def hooks(self, context):
            return lowmem.Hooks(wrap={"0": lambda call, *args: call(*args)})

    with pytest.raises(lowmem.ConfigError, match="not a module"):
        lowmem.apply(mlp(), [ByName()])
