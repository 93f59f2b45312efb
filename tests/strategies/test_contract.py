"""What every strategy promises. A new strategy joins by an entry in ENROLLED."""

import copy
import dataclasses
import pickle
from collections.abc import Callable
from itertools import combinations, combinations_with_replacement

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import lowmem
from tests import architectures
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    fingerprint,
    flat,
    labelled,
    mlp,
    peak_of,
    sgd,
    tiny_model,
    train,
    train_plainly,
    training_peak,
)


def residual_net(width=32, depth=12):
    blocks = [
        nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width))
        for _ in range(depth)
    ]
    return nn.Sequential(nn.Linear(8, width), *blocks, nn.Linear(width, 4))


def in_training(strategies):
    return training_peak(lambda: (residual_net(), labelled(2048)), strategies)


def in_inference(strategies):
    def run():
        model = residual_net().eval()
        with lowmem.apply(model, strategies):
            model(torch.randn(2048, 8))

    return peak_of(run)


def where_weights_dominate(strategies):
    return training_peak(
        lambda: (residual_net(256, 6), labelled()),
        strategies,
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
    )


def with_many_classes(strategies):
    def build():
        return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2000)), labelled(2048, classes=2000)

    return training_peak(build, strategies)


def with_relu_and_dropout(strategies):
    def build():
        return mlp(12, 32, activation=lambda: nn.Sequential(nn.ReLU(), nn.Dropout())), labelled(2048)

    return training_peak(build, strategies)


@dataclasses.dataclass
class Enrolment:
    strategies: list
    peak_share: float  # Of the plain peak, at most.
    peak: Callable = in_training
    splits_batches: bool = False
    reorders_sums: bool = False


ENROLLED = {
    lowmem.CheckpointSequential: Enrolment(
        [lowmem.CheckpointSequential(), lowmem.CheckpointSequential(2)], 0.7
    ),
    lowmem.CheckpointBlocks: Enrolment([lowmem.CheckpointBlocks()], 0.5),
    lowmem.Autocast: Enrolment([lowmem.Autocast(torch.bfloat16), lowmem.Autocast(torch.float16)], 0.65),
    lowmem.Half: Enrolment([lowmem.Half(torch.bfloat16), lowmem.Half()], 0.6),
    lowmem.GradientAccumulation: Enrolment(
        [lowmem.GradientAccumulation(micro_batch_size=2)], 0.3, splits_batches=True
    ),
    lowmem.NoGrad: Enrolment([lowmem.NoGrad()], 0.2, peak=in_inference),
    lowmem.CheckpointTiles: Enrolment([lowmem.CheckpointTiles()], 0.2, splits_batches=True),
    lowmem.ChunkedLoss: Enrolment(
        [lowmem.ChunkedLoss(3), lowmem.ChunkedLoss()],
        0.1 if hasattr(nn, "LinearCrossEntropyOptions") else 0.15,  # Without it, a chunk takes 3 buffers.
        with_many_classes,
        reorders_sums=True,
    ),
    lowmem.CompressActivations: Enrolment(
        [lowmem.CompressActivations(), lowmem.CompressActivations(bits=8)], 0.7, with_relu_and_dropout
    ),
    lowmem.OffloadActivations: Enrolment([lowmem.OffloadActivations()], 0.2),
    lowmem.StepInBackward: Enrolment(
        [lowmem.StepInBackward()], 0.8, where_weights_dominate, reorders_sums=True
    ),
    lowmem.OffloadOptimizer: Enrolment([lowmem.OffloadOptimizer()], 0.6, where_weights_dominate),
    lowmem.QuantizeOptimizer: Enrolment([lowmem.QuantizeOptimizer()], 0.7, where_weights_dominate),
}
NEED_SEVERAL_PROCESSES = [lowmem.Shard]  # Held to the same promises in tests/training/two_processes.py.
EVERY = [strategy for entry in ENROLLED.values() for strategy in entry.strategies]
ONE_OF_EACH = [entry.strategies[0] for entry in ENROLLED.values()]
CHECKPOINTS = [lowmem.CheckpointBlocks, lowmem.CheckpointSequential, lowmem.CheckpointTiles]
CONFLICTS = [
    {lowmem.StepInBackward, lowmem.GradientAccumulation},
    {lowmem.Half, lowmem.Autocast},
    *map(set, combinations(CHECKPOINTS, 2)),
]


def test_every_exported_strategy_is_enrolled():
    exported = [getattr(lowmem, name) for name in lowmem.__all__]
    strategies = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, lowmem.Strategy)}
    assert strategies - {lowmem.Strategy} == {*ENROLLED, *NEED_SEVERAL_PROCESSES}


@pytest.mark.parametrize("strategy", EVERY, ids=repr)
def test_is_a_frozen_value_whose_repr_builds_it(strategy):
    assert eval(repr(strategy), {**vars(lowmem), "torch": torch}) == strategy
    assert pickle.loads(pickle.dumps(strategy)) == strategy
    assert len({strategy, copy.copy(strategy)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        strategy.anything = 1


def assert_follows_plain(model, strategies, batch, forward_fn):
    """Equal to the plain loop if exact. If lossy, the update points the same way."""
    if all(strategy.exact for strategy in strategies):
        entries = [ENROLLED[type(strategy)] for strategy in strategies]
        reordered = any(entry.splits_batches or entry.reorders_sums for entry in entries)
        assert_trains_as_plain(model, strategies, [batch, batch], forward_fn, 1e-4 if reordered else 0.0)
        return
    with lowmem.apply(model, strategies):
        pass  # Half rounds the weights, and both runs should start from those.
    start, reference = flat(model.parameters()), copy.deepcopy(model).float()
    (expected,) = train_plainly(reference, [batch], forward_fn, sgd(reference, lr=1.0))
    with lowmem.apply(model, strategies, optimizer=sgd(model, lr=1.0), forward_fn=forward_fn) as runner:
        while not runner.updates:
            loss = runner.step(batch)
    assert loss.item() == pytest.approx(expected, rel=0.05)
    moves = [flat(each.parameters()) - start for each in (model, reference)]
    assert torch.cosine_similarity(*moves, dim=0) > 0.9
    assert float(moves[0].norm() / moves[1].norm()) == pytest.approx(1, abs=0.15)


@tiny_model
@pytest.mark.parametrize("name", architectures.NAMES)
@pytest.mark.parametrize("strategy", EVERY, ids=repr)
def test_follows_the_plain_loop_on_real_architectures(strategy, name):
    splits = ENROLLED[type(strategy)].splits_batches
    model, batch, forward_fn = architectures.build(name, dropout=strategy.exact and not splits)
    for module in model.modules():
        # Statistics of a few samples couple them, and magnify rounding.
        if isinstance(module, nn.BatchNorm2d) and (splits or not strategy.exact):
            module.eval()
    names = list(model.state_dict())
    assert_follows_plain(model, [strategy], batch, forward_fn)
    assert list(model.state_dict()) == names


@tiny_model
@pytest.mark.parametrize("pair", list(combinations_with_replacement(ONE_OF_EACH, 2)), ids=repr)
@pytest.mark.parametrize("name", ["vit", "llama"])
def test_any_pair_works_or_conflicts(pair, name):
    model, batch, forward_fn = architectures.build(name)
    kinds = set(map(type, pair))
    if kinds in CONFLICTS or (len(kinds) == 1 and kinds.isdisjoint({lowmem.NoGrad, lowmem.ChunkedLoss})):
        before, weights = fingerprint(model), copy.deepcopy(model)
        with pytest.raises(lowmem.ConflictError, match="Keep one") as error:
            lowmem.apply(model, pair)
        assert all(repr(strategy) in str(error.value) for strategy in pair)
        assert fingerprint(model) == before
        assert_same_state(model, weights)
    else:
        assert_follows_plain(model, pair, batch, forward_fn)


@tiny_model
@settings(max_examples=25)
@given(st.lists(st.sampled_from(ONE_OF_EACH), min_size=3, max_size=6, unique=True), st.randoms())
def test_order_never_matters(strategies, shuffler):
    assume(not any(pair <= set(map(type, strategies)) for pair in CONFLICTS))
    start, batch = residual_net(8, 3), labelled(4)
    models = [copy.deepcopy(start) for _ in range(3)]
    for model in models:
        train(model, shuffler.sample(strategies, len(strategies)), [batch])
        assert_same_state(model, models[0])


@tiny_model
@pytest.mark.parametrize("strategy", EVERY, ids=repr)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_model_is_restored_after_an_error(strategy, phase):
    assert_restored_after_an_error(residual_net(8, 4), strategy, labelled(), phase)


def assert_restored_after_an_error(model, strategy, batch, phase):
    train(model, [strategy], [batch])
    before, weights, optimizer = fingerprint(model), copy.deepcopy(model), sgd(model)

    def fail(*_):
        raise KeyboardInterrupt

    layer = model[2][1]
    hook = layer.register_forward_hook(fail) if phase == "forward" else model[1][0].bias.register_hook(fail)
    with hook, pytest.raises(KeyboardInterrupt):
        train(model, [strategy], [batch], optimizer=optimizer)
    assert fingerprint(model) == before
    assert_same_state(model, weights)
    assert all(weight.grad is None for weight in model.parameters())
    assert not optimizer._optimizer_step_pre_hooks
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled(model[0].weight.device.type)
    assert train(model, [strategy], [batch]) == train(weights, [strategy], [batch])


@pytest.mark.parametrize("strategy", EVERY, ids=repr)
def test_really_saves_bytes(strategy):
    entry = ENROLLED[type(strategy)]
    if isinstance(strategy, lowmem.GradientAccumulation):
        strategy = dataclasses.replace(strategy, micro_batch_size=256)
    assert entry.peak([strategy]) <= entry.peak_share * entry.peak([])


@pytest.mark.parametrize("strategy", EVERY, ids=repr)
def test_hooks_changes_nothing(strategy):
    model = residual_net(8, 4)
    before, weights, random_state = fingerprint(model), copy.deepcopy(model), torch.get_rng_state()
    strategy.hooks(lowmem.Context(model=model, device=torch.device("cpu"), optimizer=sgd(model)))
    assert fingerprint(model) == before
    assert_same_state(model, weights)
    assert torch.equal(torch.get_rng_state(), random_state)
