"""Trials leave no trace in anything that the model, the loss or the optimizer can reach."""

import copy
import functools
import itertools
import random
import types
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem.model.isolation import isolated
from tests import architectures

CALLS = 0
TRIALS = {
    "profile": lowmem.profile,
    "estimate": lowmem.estimate,
    "verify": lambda model, batch, **how: lowmem.verify(model, batch, [lowmem.CheckpointSequential()], **how),
    "plan": lambda model, batch, **how: lowmem.plan(model, batch, "1GiB", **how),
}
WAYS = {
    "budget": {"budget": "1GiB"},
    "sequential": {"strategies": [lowmem.CheckpointSequential()]},
    "blocks": {"strategies": [lowmem.CheckpointBlocks()]},
    "tiles": {"strategies": [lowmem.CheckpointTiles()]},
}
pytestmark = pytest.mark.filterwarnings("ignore:.*saves next to nothing")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))


def pair():
    return torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(0)).unbind()


def in_an_object():
    class WarmUp:
        __slots__ = ("calls",)

        def __call__(self):
            self.calls = getattr(self, "calls", 0) + 1
            return self.calls

    return WarmUp()


def in_a_closure():
    calls = 0

    def tick():
        nonlocal calls
        calls += 1
        return calls

    return tick


def in_a_global():
    def tick():
        global CALLS
        CALLS += 1
        return CALLS - start

    start = CALLS
    return tick


def in_a_class():
    class Counts:
        @classmethod
        def tick(cls):
            cls.calls = getattr(cls, "calls", 0) + 1
            return cls.calls

    return Counts.tick


def in_a_default():
    def tick(seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen)

    return tick


def in_a_partial():
    def tick(seen):
        seen["calls"] += 1
        return seen["calls"]

    return functools.partial(tick, Counter())


def in_an_array():
    box = types.SimpleNamespace(calls=np.zeros(1))
    return lambda: np.add(box.calls, 1, out=box.calls).item()


def in_a_count():
    calls = itertools.count(1)
    return lambda: next(calls)


def in_a_stream():
    calls = (each for each in range(1, 10**6))
    return lambda: next(calls)


def in_a_generator():
    source = random.Random(0)
    return lambda: source.random()


COUNTERS = [
    *(in_an_object, in_a_closure, in_a_global, in_a_class, in_a_default, in_a_partial, in_an_array),
    *(in_a_count, in_a_stream, in_a_generator),
]


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_budget_advances_a_losss_state_once_a_step(counter):
    def losses(**how):
        tick = counter()
        trainer = lowmem.Trainer(mlp(), loss_fn=lambda out, y: F.mse_loss(out, y) * tick(), **how)
        return trainer.fit([pair()] * 3).losses

    assert losses(budget="1GiB") == losses()


@pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)
@pytest.mark.parametrize("width", [8, 20_000], ids=["copied", "shared"])
def test_tensors_that_a_loss_reaches_keep_their_values_and_gain_no_company(trial, width):
    model, teacher, seen = mlp(), nn.Linear(8, width), deque()
    queue, averages = torch.zeros(width, 8), (torch.zeros(width),)
    before = copy.deepcopy(teacher)

    def forward_fn(model, batch):
        out = model(batch[0])
        queue[:4] = out.detach()[:4]
        averages[0].add_(out.detach().mean())
        teacher.weight.data.mul_(0.5)
        seen.append(loss := teacher(out).mean())
        if trial is not lowmem.estimate:  # It refuses to give a real tensor fake values.
            teacher.bias.data = teacher.bias.data + 1
        return loss

    trial(model, pair(), forward_fn=forward_fn)
    assert (len(seen), queue.any(), averages[0].any()) == (0, False, False)
    for weight, expected in zip(teacher.parameters(), before.parameters(), strict=True):
        assert torch.equal(weight, expected)
        assert weight.grad is None


@pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)
def test_an_optimizers_own_tensors_stay(trial):
    class Averaging(torch.optim.SGD):
        def __init__(self, weights):
            super().__init__(weights, lr=0.1)
            self.pairs = [(each, torch.zeros_like(each)) for each in weights]
            self.helper = types.SimpleNamespace(steps=[])

        def step(self):
            super().step()
            self.helper.steps.append(1)
            for weight, average in self.pairs:
                average.lerp_(weight.detach(), 0.5)

    model = mlp()
    optimizer = Averaging(list(model.parameters()))
    trial(model, pair(), loss_fn=F.mse_loss, optimizer=optimizer)
    assert not optimizer.helper.steps
    for (weight, average), own in zip(optimizer.pairs, model.parameters(), strict=True):
        assert weight is own
        assert not average.any()


def test_a_list_of_weights_in_a_closure_is_part_of_the_trial():
    model = mlp()
    weights = list(model.parameters())

    def loss_fn(out, y):
        assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
        return F.mse_loss(out, y) + sum(each.square().sum() for each in weights)

    assert lowmem.profile(model, pair(), loss_fn=loss_fn).peak_bytes > 0


def test_a_cached_function_keeps_no_fake_tensor():
    ones = functools.cache(lambda size: torch.ones(size))
    lowmem.estimate(mlp(), pair(), loss_fn=lambda out, y: F.mse_loss(out * ones(8), y))
    assert type(ones(8)) is torch.Tensor


def with_hidden_states(model, batch):
    out = model(batch[0], labels=batch[0], output_hidden_states=True, use_cache=False)
    return out.loss + len(out.hidden_states) + sum(each.square().mean() for each in out.hidden_states)


def fresh_llama():
    torch.manual_seed(0)
    return architectures.llama(), (torch.randint(20, (4, 16)),)


@pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)
def test_hooks_that_a_first_call_installs_are_installed_once_after_a_report(trial):
    model, batch = fresh_llama()
    trial(model, batch, forward_fn=with_hidden_states)
    assert with_hidden_states(model, batch) == with_hidden_states(*fresh_llama())


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
def test_hooks_that_a_first_call_installs_are_installed_once_in_training(how):
    def losses(**how):
        model, batch = fresh_llama()
        return lowmem.Trainer(model, forward_fn=with_hidden_states, **how).fit([batch] * 3).losses

    assert losses(**how) == pytest.approx(losses(), rel=1e-5)


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
def test_a_block_that_hooks_itself_in_its_first_call_has_one_hook(how):
    class Late(nn.Sequential):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = True
                self[0].register_forward_hook(lambda _, __, output: 2 * output)
            return super().forward(x)

    def losses(**how):
        model = nn.Sequential(*(Late(*block) for block in mlp()))
        losses = lowmem.Trainer(model, loss_fn=F.mse_loss, **how).fit([pair()] * 3).losses
        assert [len(block[0]._forward_hooks) for block in model] == [1] * 4
        return losses

    assert losses(**how) == pytest.approx(losses(), rel=1e-5)


def test_a_lazy_module_that_a_trial_reaches_is_lazy_afterwards():
    critic = nn.LazyLinear(1)
    lowmem.profile(mlp(), pair(), loss_fn=lambda out, y: critic(out).mean())
    assert critic.has_uninitialized_params()
    assert critic(torch.ones(2, 3)).shape == (2, 1)


def test_state_is_put_back_after_an_error():
    seen = []

    def loss_fn(out, y):
        seen.append(out)
        raise KeyError

    with pytest.raises(KeyError):
        lowmem.profile(mlp(), pair(), loss_fn=loss_fn)
    assert not seen


class Box:
    def __init__(self, items):
        vars(self).update({f"item{index}": each for index, each in enumerate(items)})


def holders(inner):
    items = st.lists(inner, max_size=3)
    kinds = list, tuple, deque, Box, lambda x: dict(enumerate(x)), lambda x: OrderedDict(enumerate(x))
    return st.one_of(*(items.map(kind) for kind in kinds))


def parts_of(value):
    value = vars(value) if isinstance(value, Box) else value
    return list(value.values() if isinstance(value, dict) else value)


def outline(value):
    if isinstance(value, torch.Tensor):
        return id(value), float(value.sum())
    return value if isinstance(value, int) else (id(value), [outline(each) for each in parts_of(value)])


def spoil(value):
    if isinstance(value, torch.Tensor):
        value += 1
    elif not isinstance(value, int):
        for each in parts_of(value):
            spoil(each)
        if isinstance(value, list | deque):
            value.insert(0, 7)
        elif not isinstance(value, tuple):
            (vars(value) if isinstance(value, Box) else value)["new"] = 7


@given(st.recursive(st.integers() | st.sampled_from([0, 3, 20_000]).map(torch.zeros), holders, max_leaves=12))
def test_any_nest_of_containers_comes_back_as_it_was(nest):
    root = [nest, nest]
    before = outline(root)
    with isolated([root]):
        spoil(root)
        assert outline(root) != before
    assert outline(root) == before


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("by_hook", [True, False])
def test_a_replay_adds_nothing_to_a_list_of_auxiliary_losses(how, by_hook):
    def losses(**how):
        collected, total = [], torch.zeros(())

        def collect(output):
            collected.append(output.square().mean())
            total.add_(output.detach().mean())

        class Collecting(nn.Sequential):
            def forward(self, x):
                collect(y := super().forward(x))
                return y.sin()

        def loss_fn(out, y):
            loss = sum(collected, F.mse_loss(out, y))
            collected.clear()
            return loss

        model = nn.Sequential(*((nn.Sequential if by_hook else Collecting)(*block) for block in mlp()))
        for block in model if by_hook else ():
            block[0].register_forward_hook(lambda _, __, output: collect(output))
        return [*lowmem.Trainer(model, loss_fn=loss_fn, **how).fit([pair()] * 3).losses, total.item()]

    assert losses(**how) == pytest.approx(losses(), rel=1e-5)
