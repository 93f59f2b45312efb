"""What every strategy promises. A new strategy joins by an entry in ENROLLED."""

import copy
import dataclasses
import pickle
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from itertools import combinations, combinations_with_replacement

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import lowmem
from tests import architectures
from tests.strategies.usage import Case
from tests.support import (
    assert_same_state,
    classify,
    fingerprint,
    flat,
    hook_counts,
    labelled,
    mlp,
    next_draws,
    peak_of,
    seed,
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


# Each proof compares a case under `strategies` with the same case under `others`, which lack one of them.


def lowers(figure, share):
    def proof(case, strategies, others):
        assert getattr(case.usage(strategies), figure) < share * getattr(case.usage(others), figure)

    return proof


def keeps_fewer_activations(case, strategies, others):
    assert case.activation_bytes(strategies) < 0.97 * case.activation_bytes(others)


def runs_several_forwards(case, strategies, others):
    assert case.usage(strategies).forwards > case.usage(others).forwards == 1


def splits_products(case, strategies, others):
    assert len(case.usage(strategies).products) > len(case.usage(others).products)


def never_forms_the_logits(case, strategies, others):
    logits = case.usage(others).products[-1]
    assert logits.shape not in [each.shape for each in case.usage(strategies).products]


def multiplies_in_16_bits(case, strategies, others):
    assert {each.itemsize for each in case.usage(others).products} == {4}
    assert statistics.mode(each.itemsize for each in case.usage(strategies).products) == 2


def drops_the_graph(case, strategies, others):
    assert case.has_graph_in_inference(others)
    assert not case.has_graph_in_inference(strategies)


@dataclasses.dataclass
class Enrolment:
    """A strategy's settings to test, the proof that it acted, and how much it must save."""

    strategies: list
    proof: Callable
    peak_share: float  # Of the plain peak, at most.
    peak: Callable = in_training
    splits_batches: bool = False
    reorders_sums: bool = False


ENROLLED = {
    lowmem.CheckpointSequential: Enrolment(
        [lowmem.CheckpointSequential(), lowmem.CheckpointSequential(2)], keeps_fewer_activations, 0.7
    ),
    lowmem.CheckpointBlocks: Enrolment([lowmem.CheckpointBlocks()], keeps_fewer_activations, 0.5),
    lowmem.Autocast: Enrolment(
        [lowmem.Autocast(torch.bfloat16), lowmem.Autocast(torch.float16)], multiplies_in_16_bits, 0.65
    ),
    lowmem.Half: Enrolment([lowmem.Half(torch.bfloat16), lowmem.Half()], lowers("parameter_bytes", 0.6), 0.6),
    lowmem.GradientAccumulation: Enrolment(
        [lowmem.GradientAccumulation(micro_batch_size=2)], runs_several_forwards, 0.3, splits_batches=True
    ),
    lowmem.NoGrad: Enrolment([lowmem.NoGrad()], drops_the_graph, 0.2, peak=in_inference),
    lowmem.CheckpointTiles: Enrolment([lowmem.CheckpointTiles()], splits_products, 0.2, splits_batches=True),
    lowmem.ChunkedLoss: Enrolment(
        [lowmem.ChunkedLoss(3), lowmem.ChunkedLoss()],
        never_forms_the_logits,
        0.1 if hasattr(nn, "LinearCrossEntropyOptions") else 0.15,  # Without it, a chunk takes 3 buffers.
        with_many_classes,
        reorders_sums=True,
    ),
    lowmem.CompressActivations: Enrolment(
        [lowmem.CompressActivations(), lowmem.CompressActivations(bits=8)],
        keeps_fewer_activations,
        0.7,
        with_relu_and_dropout,
    ),
    lowmem.OffloadActivations: Enrolment([lowmem.OffloadActivations()], lowers("kept_bytes", 0.9), 0.2),
    lowmem.StepInBackward: Enrolment(
        [lowmem.StepInBackward()],
        lowers("gradient_bytes", 0.9),
        0.8,
        where_weights_dominate,
        reorders_sums=True,
    ),
    lowmem.OffloadOptimizer: Enrolment(
        [lowmem.OffloadOptimizer()], lowers("device_state_bytes", 0.9), 0.6, where_weights_dominate
    ),
    lowmem.QuantizeOptimizer: Enrolment(
        [lowmem.QuantizeOptimizer()], lowers("state_bytes", 0.9), 0.7, where_weights_dominate
    ),
    lowmem.OffloadWeights: Enrolment(
        [lowmem.OffloadWeights()],
        lowers("device_parameter_bytes", 0.9),
        0.7,
        where_weights_dominate,
        reorders_sums=True,
    ),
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


def assert_acts_and_follows_plain(case, strategies):
    """Equal to the plain loop if exact, and close to it if lossy. Each strategy must be seen to act."""
    exact = all(strategy.exact for strategy in strategies)
    (assert_equals_plain if exact else assert_is_near_plain)(case, strategies)
    for kind in dict.fromkeys(map(type, strategies)):
        ENROLLED[kind].proof(case, strategies, [each for each in strategies if type(each) is not kind])


def assert_equals_plain(case, strategies):
    """The same losses, weights and buffers, and the random generators left in the same place."""
    entries = [ENROLLED[type(strategy)] for strategy in strategies]
    tolerance = 1e-4 if any(entry.splits_batches or entry.reorders_sums for entry in entries) else 0.0
    reference = copy.deepcopy(case.model)
    seed()
    expected, draws = train_plainly(reference, [case.batch] * 2, case.forward_fn), next_draws()
    model, losses = case.train(strategies)
    assert next_draws() == draws
    assert losses == pytest.approx(expected, rel=tolerance, abs=tolerance)
    assert_same_state(model, reference, tolerance)


def assert_is_near_plain(case, strategies):
    """The update points the same way, and is as long."""
    reference = copy.deepcopy(case.model)
    with lowmem.apply(reference, strategies):
        pass  # Half rounds the weights, and both runs should start from those.
    start = flat(reference.float().parameters())
    # The first update only fills the momentum, so the second must read it back to go 1.9 times as far.
    model, losses = case.train(strategies, rates=(0.0, 1.0))
    (expected,) = train_plainly(reference, [case.batch], case.forward_fn, sgd(reference, lr=1.9))
    assert losses == pytest.approx([expected] * 2, rel=0.05)
    moves = [flat(each.parameters()) - start for each in (model, reference)]
    assert torch.cosine_similarity(*moves, dim=0) > 0.9
    assert float(moves[0].norm() / moves[1].norm()) == pytest.approx(1, abs=0.15)


@cache
def architecture(name, is_bitwise, many_classes):
    """Dropout and batch statistics are only for a strategy that runs the plain loop's own forward."""
    model, batch, forward_fn = architectures.build_balanced(name, is_bitwise, many_classes)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if not is_bitwise:  # Statistics of a few samples couple them, and magnify rounding.
        nn.ModuleList(norms).eval()
    if norms and many_classes:  # Among so many ReLUs, fp32 rounding flips one, and BatchNorm magnifies that.
        model, batch = model.double(), (batch[0][..., :16, :16].double(), batch[1])
    return Case(model, batch, forward_fn)


@pytest.mark.parametrize("name", architectures.NAMES)
@pytest.mark.parametrize("strategy", EVERY, ids=repr)
def test_acts_and_follows_the_plain_loop_on_real_architectures(strategy, name):
    is_bitwise = strategy.exact and not ENROLLED[type(strategy)].splits_batches
    case = architecture(name, is_bitwise, isinstance(strategy, lowmem.ChunkedLoss))
    if getattr(strategy, "chunk_size", None):
        strategy = dataclasses.replace(strategy, chunk_size=50)
    assert_acts_and_follows_plain(case, [strategy])


def on_leaky_logits(model, batch):
    """A loss with a leaky ReLU to compress, outside the model, where no checkpoint or tile hides it."""
    if isinstance(batch, dict):
        logits, labels = model(batch["input_ids"], batch["attention_mask"]).logits, batch["labels"]
    else:
        logits, labels = model(batch[0]), batch[1]
    return F.cross_entropy(F.leaky_relu(logits).flatten(0, -2), labels.flatten())


def needs_leaky_logits(pair):
    kinds = set(map(type, pair))
    return lowmem.CompressActivations in kinds and not kinds.isdisjoint(CHECKPOINTS)


@cache
def for_pairs(name, leaky_logits):
    """Activations, logits and optimizer state are each large enough that any two strategies both act."""
    if name == "vit":
        model = architectures.vit(32, classes=1024, act_layer=nn.LeakyReLU)
        batch, forward_fn = architectures.images(samples=32, classes=1024), classify
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 128, "vocab_size": 160}
        model = architectures.llama(**sizes, hidden_act="leaky_relu").train()
        batch, forward_fn = architectures.tokens(samples=32), architectures.own_loss
    return Case(model, batch, on_leaky_logits if leaky_logits else forward_fn)


def at_size_of_pairs(strategy, name):
    resized = {
        lowmem.GradientAccumulation: lowmem.GradientAccumulation(micro_batch_size=16),
        lowmem.CheckpointTiles: lowmem.CheckpointTiles(tile_size=8),
        lowmem.ChunkedLoss: lowmem.ChunkedLoss(6 if name == "vit" else 50),
    }
    return resized.get(type(strategy), strategy)


@pytest.mark.parametrize("pair", list(combinations_with_replacement(ONE_OF_EACH, 2)), ids=repr)
@pytest.mark.parametrize("name", ["vit", "llama"])
def test_any_pair_acts_or_conflicts(pair, name):
    case = for_pairs(name, needs_leaky_logits(pair))
    kinds = set(map(type, pair))
    if kinds in CONFLICTS or (len(kinds) == 1 and kinds.isdisjoint({lowmem.NoGrad, lowmem.ChunkedLoss})):
        model = copy.deepcopy(case.model)
        before = fingerprint(model)
        with pytest.raises(lowmem.ConflictError, match="Keep one") as error:
            lowmem.apply(model, pair)
        assert all(repr(strategy) in str(error.value) for strategy in pair)
        assert fingerprint(model) == before
        assert_same_state(model, case.model)
        return
    # The first ChunkedLoss leaves nothing for a second one.
    is_redundant = kinds == {lowmem.ChunkedLoss}
    with pytest.warns(lowmem.LowmemWarning, match="saves next to nothing") if is_redundant else nullcontext():
        assert_acts_and_follows_plain(case, [at_size_of_pairs(strategy, name) for strategy in pair])


@tiny_model
@settings(max_examples=25)
@given(st.lists(st.sampled_from(ONE_OF_EACH), min_size=3, max_size=6, unique=True), st.randoms())
def test_order_never_matters(strategies, shuffler):
    assume(not any(pair <= set(map(type, strategies)) for pair in CONFLICTS))
    start, batch = residual_net(64, 3), labelled(4)
    models = [copy.deepcopy(start) for _ in range(3)]
    for model in models:
        train(model, shuffler.sample(strategies, len(strategies)), [batch])
        assert_same_state(model, models[0])


@tiny_model
@pytest.mark.quick
@pytest.mark.parametrize("strategy", EVERY, ids=repr)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_model_is_restored_after_an_error(strategy, phase):
    assert_restored_after_an_error(residual_net(8, 4), strategy, labelled(), phase)


def assert_restored_after_an_error(model, strategy, batch, phase):
    optimizer = sgd(model)
    hooks = hook_counts(model, optimizer)
    train(model, [strategy], [batch])
    before, weights = fingerprint(model), copy.deepcopy(model)

    def fail(*_):
        raise KeyboardInterrupt

    layer = model[2][1]
    hook = layer.register_forward_hook(fail) if phase == "forward" else model[1][0].bias.register_hook(fail)
    with hook, pytest.raises(KeyboardInterrupt):
        train(model, [strategy], [batch], optimizer=optimizer)
    assert fingerprint(model) == before
    assert_same_state(model, weights)
    assert all(weight.grad is None for weight in model.parameters())
    assert hook_counts(model, optimizer) == hooks
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled(model[0].weight.device.type)
    assert train(model, [strategy], [batch]) == train(weights, [strategy], [batch])


@pytest.mark.parametrize(
    "register",
    [
        lambda model, optimizer: register_optimizer_step_pre_hook,
        lambda model, optimizer: register_optimizer_step_post_hook,
        lambda model, optimizer: optimizer.register_step_pre_hook,
        lambda model, optimizer: optimizer.register_load_state_dict_pre_hook,
        lambda model, optimizer: optimizer.register_load_state_dict_post_hook,
        lambda model, optimizer: model[0].register_forward_hook,
        lambda model, optimizer: model[0].weight.register_post_accumulate_grad_hook,
    ],
)
def test_a_leftover_hook_would_be_seen(register):
    model = mlp()
    optimizer = sgd(model)
    before = hook_counts(model, optimizer)
    with register(model, optimizer)(lambda *_: None):
        assert hook_counts(model, optimizer) != before
    assert hook_counts(model, optimizer) == before


@pytest.mark.quick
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
