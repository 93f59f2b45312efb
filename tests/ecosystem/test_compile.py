from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from tests.ecosystem import hosts
from tests.ecosystem.compiled import DEPTH, PINS_GRAPHS, Backend, Network, compile_as, pinned
from tests.ecosystem.hosts import AUTOCAST, BLOCKS, CHUNKED, COMPRESS, HALF, OFFLOAD, SEQUENTIAL, TILES
from tests.support import classify, fingerprint, flat, seed, sgd

# One process, since the plain run is shared.
pytestmark = [pytest.mark.xdist_group("compile"), pytest.mark.usefixtures("nothing_compiled_yet")]


def train(strategies, how=None, order="before", **options):
    """One step, with the number of Linear calls that ran in compiled code."""
    model, backend, batch = Network(), Backend(), hosts.batch()
    optimizer = sgd(model, lr=1.0)
    given = compile_as(how, model, backend, **options) if order == "before" else model
    with (
        hosts.recorded(model) as run,
        lowmem.apply(given, strategies, optimizer=optimizer, loss_fn=F.cross_entropy) as runner,
    ):
        called = given if order == "before" else compile_as(how, model, backend)
        if called is given:
            runner.step(batch)
        else:
            classify(called, batch).backward()
            optimizer.step()
    run.compiled_layers = backend.layers
    return run


@cache
def plain():
    return train([])


@pytest.mark.parametrize(
    ("strategy", "how", "order", "layers"),
    [
        pytest.param(BLOCKS, "blocks", "before", 4 * DEPTH, marks=pinned),  # Recomputation is compiled too.
        pytest.param(BLOCKS, "wrapped blocks", "before", 4 * DEPTH, marks=pinned),
        pytest.param(BLOCKS, "wrapper", "before", 4 * DEPTH, marks=pinned),
        (OFFLOAD, "blocks", "after", 2 * DEPTH),
        (CHUNKED, "wrapper", "before", 2 * DEPTH),
        (AUTOCAST, "wrapper", "after", 2 * DEPTH + 2),
        (HALF, "in place", "before", 2 * DEPTH + 2),
    ],
    ids=repr,
)
def test_what_stays_compiled(strategy, how, order, layers):
    run = train([strategy], how, order, fullgraph=strategy == BLOCKS and how != "wrapper")
    run.assert_follows(plain(), strategy, peak_share=0.9)
    assert run.compiled_layers >= layers


@pytest.mark.parametrize(
    ("strategy", "how", "order"),
    [
        (TILES, "wrapper", "before"),
        (BLOCKS, "in place", "before"),
        *((each, "wrapper", "after") for each in (SEQUENTIAL, COMPRESS, CHUNKED)),
        (OFFLOAD, "in place", "before"),
        pytest.param(BLOCKS, "blocks", "after", marks=pinned),
        pytest.param(SEQUENTIAL, "blocks", "before", marks=pinned),
        (lowmem.CheckpointTiles("layers.[1-4]", tile_size=256), "wrapped blocks", "before"),
    ],
    ids=repr,
)
def test_what_runs_uncompiled_says_so_once_and_still_saves(strategy, how, order):
    with pytest.warns(lowmem.LowmemWarning, match="runs uncompiled") as caught:
        run = train([strategy], how, order)
    assert sum(each.category is lowmem.LowmemWarning for each in caught) == 1
    run.assert_follows(plain(), peak_share=0.92)
    assert run.compiled_layers == 0


@pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides saved tensors"
)
def test_offloading_from_one_whole_graph_warns():
    with pytest.warns(lowmem.LowmemWarning, match="one compiled graph"):
        run = train([OFFLOAD], "wrapper")
    run.assert_follows(plain())
    assert run.peak > 0.7 * plain().peak


@pytest.mark.parametrize("how", ["blocks", "in place"])
def test_updating_in_backward_stays_compiled_but_warns_of_one_whole_graph(how):
    with nullcontext() if how == "blocks" else pytest.warns(lowmem.LowmemWarning, match="all at once"):
        run = train([lowmem.StepInBackward(), lowmem.OffloadOptimizer(), lowmem.NoGrad()], how)
    run.assert_follows(plain())
    assert run.compiled_layers >= 2 * DEPTH


def test_a_bare_sequential_is_cut_under_a_compiled_wrapper():
    model, batch = Network().layers, hosts.batch()
    wrapper = torch.compile(model, backend="aot_eager")
    with pytest.warns(lowmem.LowmemWarning, match="runs uncompiled"), hosts.recorded(model) as run:
        lowmem.Trainer(
            wrapper, [SEQUENTIAL], loss_fn=F.cross_entropy, optimizer=sgd(model, lr=1.0), device="cpu"
        ).fit([batch])
    run.assert_follows(plain(), peak_share=0.8)


@pytest.mark.skipif(PINS_GRAPHS, reason="this torch can recompute a compiled block")
def test_an_older_torch_refuses_to_recompute_a_compiled_block():
    with pytest.raises(lowmem.ConfigError, match="Upgrade torch"):
        train([BLOCKS], "blocks")


@pinned
def test_each_recomputation_runs_the_graph_that_its_forward_ran():
    """A second size brings a dynamic graph, which serves the first too, but saves other tensors."""
    backend = Backend()
    model = compile_as("blocks", Network(), backend)
    before = fingerprint(model)
    with lowmem.apply(model, [BLOCKS]):
        loss = sum(model(torch.randn(size, 8)).square().mean() for size in (256, 300))
        forward, backend.ran = backend.ran, []
        loss.backward()
    assert len(set(forward)) == 2
    assert backend.ran == forward[::-1]
    assert fingerprint(model) == before


class Cache:
    def __init__(self, keys):
        self.keys = keys


class Remembering(nn.Linear):
    def forward(self, x, cache):
        cache.keys = cache.keys + F.linear(x, self.weight, self.bias).tanh()
        return F.dropout(x * cache.keys, 0.2)


@pinned
def test_a_compiled_block_with_dropout_and_a_cache_stays_one_graph():
    def gradients(strategies):
        seed()
        block, backend = Remembering(8, 8), Backend()
        block.compile(backend=backend, fullgraph=True)
        with lowmem.apply(nn.Sequential(block), strategies):
            block(torch.randn(4, 8), Cache(torch.randn(4, 8))).sum().backward()
        return flat(weight.grad for weight in block.parameters()), len(backend.ran)

    (expected, once), (found, twice) = gradients([]), gradients([lowmem.CheckpointBlocks("0")])
    assert torch.equal(found, expected)
    assert (once, twice) == (1, 2)


def test_two_checkpoints_of_one_compiled_block_conflict():
    with pytest.raises(lowmem.ConflictError, match="both recompute"):
        lowmem.apply(compile_as("blocks", Network(), "aot_eager"), [BLOCKS, SEQUENTIAL])
