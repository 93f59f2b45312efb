"""profile, estimate, verify and plan on compiled models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowmem
from tests.ecosystem import hosts
from tests.ecosystem.compiled import DEPTH, Backend, Network, compile_as, pinned

pytestmark = [pytest.mark.xdist_group("compile"), pytest.mark.usefixtures("nothing_compiled_yet")]
OPTIONS = {"loss_fn": F.cross_entropy, "device": "cpu"}


@pytest.mark.parametrize("how", ["wrapper", "in place", "blocks"])
def test_looking_at_a_compiled_model_leaves_its_graphs_whole(how):
    backend, batch = Backend(), hosts.batch()
    model = compile_as(how, Network(), backend, fullgraph=True)
    estimated = lowmem.estimate(model, batch, **OPTIONS)
    assert lowmem.verify(model, batch, [hosts.OFFLOAD], **OPTIONS).ok
    assert backend.ran == []

    profiled = lowmem.profile(model, batch, **OPTIONS)
    assert profiled.peak_bytes == pytest.approx(estimated.peak_bytes, rel=0.1)
    blocks = [call for call in profiled.modules if call.kind == "Block"]
    assert len(blocks) == (DEPTH if how == "blocks" else 0)
    assert all(call.kept_bytes > 0 for call in blocks)

    compiled, backend.ran = set(backend.ran), []
    model(batch[0])
    assert len(backend.ran) == (DEPTH if how == "blocks" else 1)
    assert set(backend.ran) == compiled


def test_profiling_does_not_cut_the_graph_of_a_compiled_forward_fn():
    backend = Backend()
    forward_fn = torch.compile(
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), backend=backend, fullgraph=True
    )
    assert lowmem.profile(Network(), hosts.batch(), forward_fn=forward_fn, device="cpu").peak_bytes > 0
    assert backend.layers == 2 * (2 * DEPTH + 2)


@pytest.mark.parametrize(
    ("how", "norm", "expected"),
    [
        ("wrapper", nn.LayerNorm, lowmem.GradientAccumulation),
        pytest.param("blocks", nn.BatchNorm1d, lowmem.OffloadActivations, marks=pinned),
    ],
)
def test_a_budget_keeps_the_model_compiled_where_it_can(how, norm, expected):
    backend, batch = Backend(), hosts.batch()
    model = compile_as(how, Network(norm), backend)
    budget = int(0.8 * lowmem.estimate(model, batch, **OPTIONS).peak_bytes)
    trainer = lowmem.Trainer(model, budget=budget, progress=False, **OPTIONS)
    with lowmem.measure("cpu") as memory:
        trainer.fit([batch])
    assert memory.peak_bytes <= budget
    assert expected in map(type, trainer.added_strategies)

    backend.ran = []
    trainer.fit([batch])
    assert backend.layers >= 2 * DEPTH


def test_a_plan_adds_nothing_if_compiling_makes_the_step_fit():
    model = nn.Sequential(nn.Linear(8, 100), *(nn.Tanh() for _ in range(12)))
    batch = hosts.batch()
    budget = int(0.8 * lowmem.estimate(model, batch, **OPTIONS).peak_bytes)
    assert lowmem.plan(model, batch, budget, **OPTIONS).strategies

    def checkpointing(graph, _):
        """A compiler that saves memory, as inductor does, without its wait."""
        return lambda *inputs: checkpoint(graph, *inputs, use_reentrant=False)

    compiled = nn.Sequential(
        *(torch.compile(part, backend=checkpointing) for part in (model[:5], model[5:9], model[9:]))
    )
    plan = lowmem.plan(compiled, batch, budget, **OPTIONS)
    assert plan.strategies == []
    assert plan.peak_bytes <= budget


def test_a_graph_that_a_strategy_cut_is_whole_again_afterwards():
    backend, batch = Backend(), hosts.batch()
    model = compile_as("wrapper", Network(), backend)
    lowmem.compare(model, batch, {"checkpointed": [hosts.BLOCKS]}, **OPTIONS)
    backend.ran = []
    model(batch[0])
    assert (len(backend.ran), backend.layers) == (1, 2 * DEPTH + 2)


def test_advice_knows_what_one_graph_defeats_and_what_turns_compiling_off():
    report = lowmem.profile(compile_as("wrapper", Network(), "aot_eager"), hosts.batch(), **OPTIONS)
    advice = {each.code: each for each in report.advice}
    assert "strategies=[OffloadActivations()]" not in advice
    assert "turns torch.compile off" in advice["strategies=[CheckpointBlocks()]"].reason

    blocks = lowmem.estimate(compile_as("blocks", Network(), "aot_eager"), hosts.batch(), **OPTIONS)
    stopping = [each.code for each in blocks.advice if "turns torch.compile off" in each.reason]
    assert "strategies=[CheckpointSequential()]" in stopping
    assert "strategies=[CheckpointBlocks()]" not in stopping


def test_a_budget_that_fullgraph_rules_out_says_so():
    model, batch = compile_as("wrapper", Network(), "aot_eager", fullgraph=True), hosts.batch()
    budget = int(0.6 * lowmem.estimate(model, batch, **OPTIONS).peak_bytes)
    with pytest.raises(lowmem.BudgetError, match="leave out fullgraph=True"):
        lowmem.plan(model, batch, budget, **OPTIONS)
