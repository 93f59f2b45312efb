"""How the parts of several strategies are ordered and kept apart."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem.base import graph
from lowmem.base.findings import NoSaving
from tests.support import classify, labelled, mlp, sgd


def wrapping(name, change):
    def hooks(self, context):
        return lowmem.Hooks(around_forward=lambda call, x: change(call(x)))

    return type(name, (lowmem.Strategy,), {"hooks": hooks})()


@given(st.permutations(["Aardvark", "Middle", "Zebra"]))
def test_a_users_wrappers_nest_in_the_order_given_and_outside_lowmems_whatever_their_names(names):
    seen = []

    def doubled(output):
        seen.append(torch.is_grad_enabled())
        return 2 * output

    model = nn.Identity().eval()
    strategies = [lowmem.NoGrad(), wrapping(names[0], doubled), wrapping(names[1], lambda output: output + 1)]
    with lowmem.apply(model, strategies):
        assert model(torch.zeros(())) == 2
    assert seen == [True]


class Counter:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@dataclass(frozen=True)
class Counting(lowmem.Strategy):
    label: str
    counter: Counter

    def hooks(self, context):
        return lowmem.Hooks(state=self.counter)


def counts_after_loading(state):
    strategies = [Counting("b", Counter()), Counting("a", Counter())]
    with lowmem.apply(mlp(), strategies) as runner:
        runner.load_state_dict(state)
    return [each.counter.count for each in strategies]


def test_two_instances_of_a_strategy_keep_their_own_state():
    with lowmem.apply(mlp(), [Counting("b", Counter(1)), Counting("a", Counter(2))]) as runner:
        state = runner.state_dict()
    assert counts_after_loading(state) == [1, 2]
    assert counts_after_loading(state | {"strategies": {"Counting": {"count": 7}}}) == [7, 0]


def test_rewording_a_warning_changes_nothing_that_reads_it(monkeypatch):
    model, batch = mlp(8, 64), labelled(4096)
    budget = lowmem.estimate(model, batch, forward_fn=classify).peak_bytes * 49 // 50
    trainer = lowmem.Trainer(model, forward_fn=classify, optimizer=sgd(model), budget=budget)
    monkeypatch.setattr(NoSaving, "__str__", lambda _: "Other words.")
    monkeypatch.setattr(lowmem.base.findings.NotSplit, "__str__", lambda _: "Other words.")
    # A plan for this much adds what saves little by itself, and must not warn of that.
    assert len(trainer.fit([batch]).losses) == 1
    assert trainer.added_strategies


@pytest.mark.parametrize("name", ["MyLinear", "Product", "Gamm"])
def test_a_custom_function_is_a_layer_by_what_it_takes_and_not_by_its_name(name):
    forward = staticmethod(lambda _, weight, x=None: weight.sign() if x is None else x @ weight.T)
    function = type(name, (torch.autograd.Function,), {"forward": forward})
    weight = nn.Parameter(torch.ones(3, 4))
    assert graph.is_layer((product := function.apply(weight, torch.ones(2, 4))).grad_fn)
    assert not graph.is_layer((rounded := function.apply(weight)).grad_fn)
    assert product.shape != rounded.shape
