"""The record of a forward, and what the solver calculates from it, against real steps."""

import copy
import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem.core import options
from lowmem.core.options import Reluctance
from lowmem.planning.course import Course
from tests import architectures
from tests.planning.test_plan import language, planned, with_batch_norm
from tests.support import (
    assert_same_state,
    classify,
    labelled,
    mlp,
    peak_of,
    sgd,
    squared_output,
    train_plainly,
)


def search_for(build):
    return planned(build, "1GiB")._search


@pytest.fixture(scope="module")
def solver():
    return search_for(lambda: (mlp(4, 128), labelled(600), classify)).solver


def llama():
    ids = torch.randint(300, (4, 64))
    model = architectures.llama(num_hidden_layers=5, vocab_size=300)
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}, architectures.own_loss


def in_place_on_views():
    """InstanceNorm returns a view, so backward copies the gradient around the activation."""
    model = nn.Sequential(nn.Conv1d(1, 16, 1), nn.InstanceNorm1d(16), nn.LeakyReLU(inplace=True))
    return model.append(nn.AvgPool1d(512)), torch.randn(2, 1, 4096), squared_output


@pytest.mark.parametrize("build", [language, llama, with_batch_norm, in_place_on_views])
def test_the_calculated_peak_of_a_plain_step_is_near_the_real_one(build):
    plan = planned(build, "1GiB")
    assert plan.options[0].peak_bytes == pytest.approx(plan.peak_bytes, rel=0.1)


def test_a_record_scales_to_another_batch():
    small, large = (search_for(lambda: (mlp(4, 64), labelled(size), classify)) for size in (500, 1200))  # noqa: B023
    (scaled,), (recorded,) = (each.problem.situation.records for each in (small, large))
    assert scaled.scaled(1200 / 500).sizes == pytest.approx(recorded.sizes, rel=1e-6)


@settings(max_examples=15)
@given(st.floats(0.25, 1.1), st.floats(0.5, 1))
def test_a_plan_fits_and_a_tighter_budget_is_never_faster(solver, share, tighter):
    limits = [solver.plain().peak * each for each in (share, share * tighter)]
    loose, tight = (solver.fastest(limit, Reluctance.NONE) for limit in limits)
    assert loose is None or loose.peak <= limits[0]
    assert tight is None or (tight.peak <= limits[1] and tight.seconds >= 0.97 * loose.seconds)


@settings(max_examples=10)
@given(st.floats(0.4, 1.0))
def test_the_walk_finds_the_fastest_of_all_paths(solver, share):
    course = copy.copy(solver._course((), Reluctance.NONE))
    course.moves = [moves[:: max(1, len(moves) // 3)] for moves in course.moves]
    room = share * course.plain().peak

    def times(block, kept):
        if block == len(course.moves):
            yield 0.0
            return
        for move in course.moves[block]:
            if kept + move.peak <= room:
                yield from (move.option.seconds + rest for rest in times(move.end, kept + move.kept))

    found = Course.fastest(course, room)
    assert (found and found.seconds) == pytest.approx(min(times(0, 0.0), default=None))


class Pocketed:
    """What stands in for a saved tensor, whose values wait in NumPy's memory."""

    def __init__(self, tensor):
        self.array = tensor.detach().numpy().copy()


@dataclass(frozen=True, repr=False)
class Pocket(lowmem.Strategy):
    """A strategy that the package does not know."""

    names: tuple

    def hooks(self, context):
        def run(call, *args):
            with torch.autograd.graph.saved_tensors_hooks(Pocketed, lambda held: torch.tensor(held.array)):
                return call(*args)

        return lowmem.Hooks(wrap={context.model.get_submodule(name): run for name in self.names})


class Pocketing(options.Offer):
    kind = Pocket

    def options(self, chain):
        for span in chain.spans:
            if len(span.calls) == 1 and span.name:
                peaks = chain.lean_peaks(span.start, span.end)
                yield options.Option(span.start, span.end, 0.0, *peaks, 1e-9, span, (self,))

    def strategy(self, names, argument):
        return Pocket(tuple(names))


def test_a_strategy_from_outside_is_chosen_block_by_block():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 8)) for _ in range(8)))
    data, reference, chosen = [labelled(1000)] * 2, copy.deepcopy(model), []
    budget = int(0.6 * peak_of(lambda: train_plainly(reference, data)))
    options.OFFERS.append(Pocketing())
    try:
        trainer = lowmem.Trainer(
            model, loss_fn=F.cross_entropy, optimizer=sgd(model), budget=budget, device="cpu"
        )
        assert peak_of(lambda: trainer.fit(data)) <= budget
        chosen = trainer.added_strategies
    finally:
        options.OFFERS.pop()
    assert [type(each) for each in chosen] == [Pocket]
    assert 3 < len(chosen[0].names) < 8
    assert_same_state(model, reference)


def test_only_as_much_of_the_optimizers_state_is_offloaded_as_is_needed():
    def build():
        return mlp(6, 256), labelled(4), classify

    plain = planned(build, "1GiB").peak_bytes
    plans = [planned(build, int(share * plain)) for share in (0.6, 0.4)]
    shares = [
        each.share for plan in plans for each in plan.strategies if isinstance(each, lowmem.OffloadOptimizer)
    ]
    assert all(before < after for before, after in itertools.pairwise([0, *shares, 1.01]))
    assert len(shares) == 2
