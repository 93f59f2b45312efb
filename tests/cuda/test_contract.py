"""Every enrolled strategy's promises on CUDA, on jobs large enough that it acts. No warning is silenced."""

import copy
import dataclasses
import gc
from functools import cache
from itertools import combinations

import pytest
import torch
from torch import nn

import lowmem
from tests import architectures
from tests.cuda.support import on_cuda, take_workspaces
from tests.strategies import test_contract as contract
from tests.strategies.usage import Case
from tests.support import classify, labelled, train

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("repeatable")]
FOR_WEIGHTS = (
    lowmem.StepInBackward,
    lowmem.OffloadOptimizer,
    lowmem.QuantizeOptimizer,
    lowmem.OffloadWeights,
)


def convolutions(samples=16, channels=8, side=24, classes=5):
    def block():
        convolution = nn.Conv2d(channels, channels, 3, padding=1)
        return nn.Sequential(convolution, nn.ReLU(), nn.MaxPool2d(3, 1, 1))

    head = nn.AvgPool2d(side // 2), nn.Flatten(), nn.Linear(4 * channels, classes)
    model = nn.Sequential(nn.Conv2d(3, channels, 1), *(block() for _ in range(6)), *head)
    return model, (torch.randn(samples, 3, side, side), torch.randint(classes, (samples,))), classify


def language(samples=8, length=64, width=32, vocabulary=50):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    model = architectures.llama(**sizes, num_hidden_layers=4, hidden_act="leaky_relu", use_cache=False)
    ids = torch.randint(vocabulary, (samples, length))
    labels = ids.masked_fill(torch.arange(length) > torch.randint(1, length, (samples, 1)), -100)
    return model.train(), {"input_ids": ids, "labels": labels}, architectures.own_loss


def job_for(strategy, family):
    """Its memory is mostly of the kind that the strategy saves."""
    if isinstance(strategy, FOR_WEIGHTS):
        sizes = {convolutions: {"channels": 96, "side": 4}, language: {"length": 4, "width": 128}}
        return family(samples=2, **sizes[family])
    if isinstance(strategy, lowmem.ChunkedLoss) and family is convolutions:
        return family(samples=1024, channels=2, side=2, classes=2000)
    return family(vocabulary=2000) if isinstance(strategy, lowmem.ChunkedLoss) else family()


def peak(job, strategies, infers):
    model, batch, forward_fn = copy.deepcopy(job)
    gc.collect()
    take_workspaces()
    with lowmem.measure("cuda") as memory:
        model.cuda()
        if infers:
            with lowmem.apply(model.eval(), strategies):
                forward_fn(model, on_cuda(batch))
        else:
            train(
                model, strategies, [batch] * 2, forward_fn, torch.optim.Adam(model.parameters(), fused=True)
            )
    return memory.peak_bytes


@pytest.mark.parametrize("family", [convolutions, language])
@pytest.mark.parametrize("strategy", contract.EVERY, ids=repr)
def test_saves_bytes_and_follows_the_plain_loop(strategy, family):
    if getattr(strategy, "chunk_size", None):
        strategy = dataclasses.replace(strategy, chunk_size=100)
    model, batch, forward_fn = job = job_for(strategy, family)
    infers = isinstance(strategy, lowmem.NoGrad)
    assert peak(job, [strategy], infers) < 0.9 * peak(job, [], infers)
    if strategy.exact and family is convolutions:  # In fp32, rounding can change a window's maximum.
        model, batch = model.double(), (batch[0].double(), batch[1])
    contract.assert_acts_and_follows_plain(Case(model.cuda(), on_cuda(batch), forward_fn), [strategy])


@cache
def balanced():
    """Weights, activations and logits each take a good part, so that any two strategies both act."""
    blocks = [
        nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(), nn.Linear(128, 64), nn.LayerNorm(64))
        for _ in range(4)
    ]
    return nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 512)), labelled(256, classes=512)


def at_this_size(strategy):
    sizes = {lowmem.GradientAccumulation: {"micro_batch_size": 128}, lowmem.ChunkedLoss: {"chunk_size": 64}}
    return (
        dataclasses.replace(strategy, **sizes.get(type(strategy), {}))
        if type(strategy) in sizes
        else strategy
    )


PAIRS = [
    each for each in combinations(contract.ONE_OF_EACH, 2) if set(map(type, each)) not in contract.CONFLICTS
]


@pytest.fixture(scope="module")
def cases_for_pairs():
    """They are shared, so that each strategy is measured alone only once."""
    model, batch = copy.deepcopy(balanced())
    return [Case(model.cuda(), on_cuda(batch), loss) for loss in (classify, contract.on_leaky_logits)]


@pytest.mark.parametrize("pair", PAIRS, ids=repr)
def test_any_pair_acts_and_follows_the_plain_loop(pair, cases_for_pairs):
    plain, leaky = cases_for_pairs
    strategies = [
        lowmem.CheckpointTiles(tile_size=16) if each == lowmem.CheckpointTiles() else at_this_size(each)
        for each in pair
    ]
    contract.assert_acts_and_follows_plain(leaky if contract.needs_leaky_logits(pair) else plain, strategies)


@pytest.mark.parametrize("strategy", contract.ONE_OF_EACH, ids=repr)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_model_is_restored_after_an_error(strategy, phase):
    model, batch = copy.deepcopy(balanced())
    if isinstance(strategy, lowmem.StepInBackward) and phase == "backward":
        model.requires_grad_(False)[1][0].bias.requires_grad_()  # An update in backward cannot be undone.
    contract.assert_restored_after_an_error(model.cuda(), at_this_size(strategy), on_cuda(batch), phase)
