import copy
from functools import partial

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import lowmem
from lowmem import CheckpointBlocks, CheckpointSequential, OffloadOptimizer, StepInBackward
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    classify,
    labelled,
    mlp,
    peak_of,
    sgd,
    tiny_model,
    train,
    train_plainly,
    training_peak,
)

pytestmark = tiny_model
OPTIMIZERS = {
    "SGD": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": partial(optim.Adam, amsgrad=True),
    "AdamW": optim.AdamW,
    "fused AdamW": partial(optim.AdamW, fused=True),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "Adafactor": optim.Adafactor,
    "Adagrad": optim.Adagrad,
    "NAdam": partial(optim.NAdam, foreach=True),
}


def wide(width=300):
    """Its middle layer is updated in several row chunks."""
    return mlp(2, width).double()


def batches(count=3):
    return [(inputs.double(), target) for inputs, target in (labelled() for _ in range(count))]


def assert_updates_as_plain(reference, strategies, make_optimizer, data, forward_fn=classify, limit=None):
    model = copy.deepcopy(reference)
    optimizers = [
        make_optimizer(
            [
                {"params": [p for p in each.parameters() if p.ndim != 1]},
                {"params": [p for p in each.parameters() if p.ndim == 1], "lr": 0.02},
            ],
            lr=0.01,
        )
        for each in (reference, model)
    ]
    plain_schedule, schedule = (optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers)
    for batch in data:
        optimizers[0].zero_grad()
        forward_fn(reference, batch).backward()
        if limit:
            nn.utils.clip_grad_norm_(reference.parameters(), limit)
        optimizers[0].step()
        plain_schedule.step()
    train(model, strategies, data, forward_fn, optimizers[1], scheduler=schedule, max_grad_norm=limit)
    assert_same_state(model, reference, 1e-9)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers), rtol=1e-7, atol=1e-9)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("limit", [None, 0.1])
@pytest.mark.parametrize(
    "strategies", [[StepInBackward()], [OffloadOptimizer()], [StepInBackward(), OffloadOptimizer()]], ids=repr
)
def test_updates_and_state_equal_the_plain_loops(strategies, name, limit):
    assert_updates_as_plain(wide(), strategies, OPTIMIZERS[name], batches(), limit=limit)


@settings(max_examples=15)
@given(st.integers(1, 700), st.integers(1, 700), st.lists(st.integers(1, 3), max_size=2), st.booleans())
def test_a_linear_of_any_shape(inputs, outputs, leading, bias):
    layers = (
        nn.Linear(3, inputs),
        nn.Linear(inputs, outputs, bias),
        nn.ReLU(inplace=True),
        nn.Linear(outputs, 1),
    )
    data = [torch.randn(*leading, 3).double()] * 2
    strategies = [StepInBackward(), OffloadOptimizer()]
    assert_updates_as_plain(
        nn.Sequential(*layers).double(), strategies, optim.Adam, data, lambda m, x: m(x).sin().sum()
    )


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(300, 200), nn.Linear(200, 300)
        self.head.weight = self.embedding.weight
        self.twice, self.frozen, self.unused, self.read_early = (nn.Linear(200, 200) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.block = Trailing()

    def forward(self, tokens):
        x = (
            self.embedding(tokens) @ self.read_early.weight.data
            + self.embedding(tokens) @ self.twice.weight.detach()
        )
        x = self.twice(self.frozen(self.twice(x).tanh()))
        return self.head(self.block(self.block(self.read_early(x.tanh()))))


class Trailing(nn.Module):
    """Backward completes `shift`'s gradient before it needs anything that must be recomputed."""

    def __init__(self):
        super().__init__()
        self.inner, self.shift = nn.Linear(200, 200), nn.Parameter(torch.randn(200))

    def forward(self, x):
        return self.inner(x * self.shift.detach().cos()).sin() + self.shift


@pytest.mark.parametrize(
    "more",
    [[], [CheckpointBlocks("block", "twice")], [CheckpointSequential()], [lowmem.OffloadActivations()]],
    ids=repr,
)
@pytest.mark.parametrize("limit", [None, 0.1])
def test_tied_reused_frozen_unused_and_detached_weights(more, limit):
    data = [torch.randint(300, (2, 6)).unbind()] * 3
    assert_updates_as_plain(Awkward().double(), [StepInBackward(), *more], optim.AdamW, data, limit=limit)


def test_a_weight_is_not_updated_before_its_block_is_recomputed():
    model = nn.Sequential(nn.Linear(8, 200), Trailing(), Trailing(), nn.Linear(200, 4)).double()
    assert_updates_as_plain(model, [StepInBackward(), CheckpointBlocks(Trailing)], optim.SGD, batches())


def test_torchs_own_checkpoints_are_exact_or_refused():
    def forward_fn(reentrant, model, batch):
        hidden = model[0](batch[0])
        return F.cross_entropy(checkpoint(model[1:], hidden, use_reentrant=reentrant), batch[1])

    assert_updates_as_plain(wide(), [StepInBackward()], optim.Adam, batches(), partial(forward_fn, False))
    model = wide()
    before = copy.deepcopy(model)
    with pytest.raises(lowmem.ConflictError, match="use_reentrant=False"):
        train(model, [StepInBackward()], batches(), partial(forward_fn, True))
    assert_same_state(model, before)


def test_a_gradient_penalty_is_exact():
    def penalised(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return classify(model, batch) + slope.square().sum()

    assert_updates_as_plain(wide(), [StepInBackward()], optim.Adam, batches(), penalised)


@pytest.mark.parametrize("make_optimizer", [optim.SparseAdam, optim.SGD, optim.Adagrad])
def test_sparse_gradients(make_optimizer):
    reference = nn.EmbeddingBag(3000, 20, sparse=True)
    model, data = copy.deepcopy(reference), [(torch.randint(3000, (6, 3)), torch.randint(20, (6,)))] * 3
    train_plainly(reference, data, optimizer=make_optimizer(reference.parameters(), 0.1))
    train(
        model, [StepInBackward(), OffloadOptimizer()], data, optimizer=make_optimizer(model.parameters(), 0.1)
    )
    assert_same_state(model, reference, 1e-6)


def test_hooks_see_whole_gradients_and_each_step_once():
    model, seen = wide(), []
    optimizer = sgd(model)
    model[2].weight.register_hook(lambda gradient: seen.append(gradient.shape))
    optimizer.register_step_post_hook(lambda *_: seen.append("step"))
    train(model, [StepInBackward()], batches(1), optimizer=optimizer)
    assert seen == [(300, 300), "step"]
    optimizer.register_step_pre_hook(lambda *_: None)
    with pytest.raises(lowmem.ConflictError, match="pre-hook"):
        train(model, [StepInBackward()], batches(1), optimizer=optimizer)


@pytest.mark.parametrize(
    "precision", [lowmem.Autocast(torch.float16), lowmem.Autocast(torch.bfloat16), lowmem.Half()], ids=repr
)
@pytest.mark.parametrize("limit", [None, 0.1])
def test_low_precision_updates_and_skips_as_it_does_without(precision, limit):
    reference, data = mlp(2, 200), [labelled(4)] * 4
    model, counts = copy.deepcopy(reference), []
    for each, strategies in ((reference, [precision]), (model, [precision, StepInBackward()])):
        options = {"forward_fn": lambda model, batch: 9 * classify(model, batch), "max_grad_norm": limit}
        with lowmem.apply(each, strategies, optimizer=sgd(each, 0.002), **options) as runner:
            counts.append([(runner.step(batch), runner.updates)[1] for batch in data])
    assert counts[0] == counts[1]
    assert counts[0][-1] > 0
    assert_same_state(model, reference, 2e-3 if isinstance(precision, lowmem.Half) else 1e-4)


@pytest.mark.parametrize("more", [[], [CheckpointBlocks("1")]], ids=repr)
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_large_layers_gradient_never_exists_whole(more, limit):
    def run():
        model = nn.Sequential(nn.Linear(8, 1000), nn.Sequential(nn.Tanh(), nn.Linear(1000, 2000), nn.Tanh()))
        train(
            model,
            [StepInBackward(), *more],
            [labelled()] * 2,
            optimizer=optim.SGD(model.parameters()),
            max_grad_norm=limit,
        )

    assert peak_of(run) < 1.15 * 4 * 1000 * 2000


def test_under_checkpointing_only_a_blocks_gradients_are_held():
    def build():
        blocks = [nn.Sequential(nn.Conv1d(128, 128, 3, padding=1), nn.Tanh()) for _ in range(24)]
        return nn.Sequential(*blocks, nn.Flatten()), (torch.randn(2, 128, 2), torch.randint(4, (2,)))

    plain, ours = (
        training_peak(build, each, optimizer=lambda model: optim.SGD(model.parameters()))
        for each in ([], [StepInBackward(), CheckpointBlocks()])
    )
    assert ours < 0.62 * plain


def test_what_cannot_work_is_refused():
    model = mlp()
    for accumulation in (
        lowmem.GradientAccumulation(steps=4),
        lowmem.GradientAccumulation(micro_batch_size=2),
    ):
        with pytest.raises(lowmem.ConflictError, match="CheckpointTiles"):
            lowmem.apply(model, [StepInBackward(), accumulation], optimizer=sgd(model))
    for strategy in (StepInBackward(), OffloadOptimizer(), lowmem.QuantizeOptimizer()):
        with pytest.raises(lowmem.ConflictError, match="LBFGS"):
            lowmem.apply(model, [strategy], optimizer=optim.LBFGS(model.parameters()))
    with (
        lowmem.apply(model, [StepInBackward()], optimizer=sgd(model)),
        pytest.raises(lowmem.ConfigError, match=r"runner\.step"),
    ):
        classify(model, labelled()).backward()


def test_a_failure_in_the_middle_of_an_update_says_so():
    def fail(_):
        raise torch.OutOfMemoryError("out of memory")

    model = wide()
    model[0].bias.register_hook(fail)
    with pytest.raises(lowmem.LowmemError, match=r"middle of an update.*OutOfMemoryError"):
        train(model, [StepInBackward()], batches(1))


@pytest.mark.parametrize("limit", [None, 1.0])
def test_trainer_keeps_what_is_not_finite_out_of_the_weights(limit):
    def nan_gradient(model, batch):
        return classify(model, batch) + (0 * model[0].bias).sum().sqrt()

    model = mlp()
    trainer = lowmem.Trainer(
        model, [StepInBackward()], forward_fn=nan_gradient, max_grad_norm=limit, device="cpu"
    )
    with (
        pytest.warns(lowmem.LowmemWarning, match="not finite"),
        pytest.raises(lowmem.LowmemError, match="in a row"),
    ):
        trainer.fit([labelled()], max_steps=100)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_warns_where_activations_dominate():
    with pytest.warns(lowmem.LowmemWarning, match="activations take"):
        assert_trains_as_plain(mlp(), [StepInBackward()], [labelled(50_000)])


@pytest.mark.parametrize("make_optimizer", [timm.optim.SGDP, timm.optim.AdamP, timm.optim.Lion])
def test_other_peoples_optimizers(make_optimizer):
    model = nn.Sequential(
        nn.Linear(8, 300), nn.Linear(300, 300), nn.LayerNorm(300), nn.Linear(300, 4)
    ).double()
    assert_updates_as_plain(model, [StepInBackward(), OffloadOptimizer()], make_optimizer, batches())


def test_an_optimizer_whose_step_would_be_bypassed_is_refused():
    model = mlp()
    optimizer = sgd(model)
    optimizer.step = partial(optimizer.step)
    with pytest.raises(lowmem.ConflictError, match="set on this instance"):
        lowmem.apply(model, [StepInBackward()], optimizer=optimizer)


def test_learned_queries_as_a_large_layers_input_and_vmap():
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.layer = nn.Parameter(torch.randn(8, 300)), nn.Linear(300, 300)

        def forward(self, x):
            return (x @ self.layer(self.queries)).tanh()

    model = nn.Sequential(Queries(), nn.Linear(300, 300)).double()
    assert_updates_as_plain(model, [StepInBackward(), CheckpointBlocks(Queries)], optim.Adam, batches())
    mapped = lambda model, batch: classify(torch.vmap(model), batch)  # noqa: E731
    assert_updates_as_plain(wide(), [StepInBackward()], optim.Adam, batches(), mapped)


@pytest.mark.parametrize("tied", [False, True])
def test_a_chunked_output_layer_stays_chunked(tied):
    def build():
        model = nn.Sequential(nn.Embedding(3000, 16), nn.Linear(16, 3000))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model, torch.randint(3000, (2, 1024)).unbind()

    strategies = [StepInBackward(), lowmem.ChunkedLoss()]
    share = 0.15 if hasattr(nn, "LinearCrossEntropyOptions") else 0.2  # Without it, a chunk takes 3 buffers.
    assert training_peak(build, strategies) < share * training_peak(build, [])
    model, batch = build()
    assert_updates_as_plain(model.double(), strategies, optim.Adam, [batch] * 2)


def test_a_chunked_loss_steps_aside_where_it_would_form_a_larger_gradient():
    def build():
        return nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 2000)), labelled(32, classes=2000)

    alone = training_peak(build, [lowmem.StepInBackward()])
    with pytest.warns(lowmem.LowmemWarning, match="runs unchunked"):
        assert training_peak(build, [lowmem.StepInBackward(), lowmem.ChunkedLoss(8)]) <= 1.01 * alone
