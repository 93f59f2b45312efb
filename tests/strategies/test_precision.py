"""Autocast and Half."""

import copy
import math

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem import Autocast, GradientAccumulation, Half
from lowmem.chunked_update.known_optimizers import Granularity, granularity
from lowmem.storage.rounding import StochasticRounder
from tests.support import (
    assert_same_state,
    classify,
    flat,
    labelled,
    mlp,
    sgd,
    train,
    train_plainly,
    training_peak,
)

DTYPES = [torch.float16, torch.bfloat16]
scaled = pytest.mark.parametrize("strategy", [Autocast(torch.float16), Half()], ids=repr)


class Weights(nn.Module):
    """Its loss has the batch as its gradient."""

    def __init__(self, value, size=4096):
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), value))

    def forward(self):
        return self.weight


def slope(model, gradient):
    return (model() * gradient).sum()


@pytest.mark.parametrize("dtype", DTYPES)
def test_autocast_equals_the_loop_written_by_hand(dtype):
    model, batches = mlp(), [labelled() for _ in range(5)]
    reference = copy.deepcopy(model)
    optimizer, scaler = sgd(reference), torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    for inputs, target in batches:
        with torch.autocast("cpu", dtype):
            loss = F.cross_entropy(reference(inputs), target)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    train(model, [Autocast(dtype)], batches, None, loss_fn=F.cross_entropy, max_grad_norm=0.1)
    assert_same_state(model, reference)


def test_bf16_autocast_works_in_an_untouched_loop_with_fresh_weights():
    model, batch, dtypes = mlp(), labelled(), set()
    model[0].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    with lowmem.apply(model, [Autocast()]):
        losses = train_plainly(model, [batch] * 40)
        assert model(batch[0]).dtype == torch.float32
    assert dtypes == {torch.bfloat16}
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize("strategy", [Autocast(), Half(torch.bfloat16)], ids=repr)
def test_bce_loss_is_computed_in_fp32_and_names_the_safe_loss(strategy):
    seen = []

    def loss_fn(output, target):
        seen.append((output.dtype, target.dtype, torch.is_autocast_enabled("cpu")))
        return F.binary_cross_entropy(output, target)

    with pytest.warns(lowmem.LowmemWarning, match="BCEWithLogitsLoss") as caught:
        train(
            nn.Sequential(mlp(), nn.Sigmoid()),
            [strategy],
            [(torch.randn(4, 8), torch.rand(4, 4))] * 2,
            None,
            loss_fn=loss_fn,
        )
    assert len(caught) == 1
    assert set(seen) == {(torch.float32, torch.float32, False)}


@scaled
def test_gradients_are_unscaled_before_they_are_clipped(strategy):
    model = Weights(0.0, size=4)
    train(model, [strategy], [torch.full((4,), 0.25)], slope, sgd(model, lr=1), max_grad_norm=0.25)
    assert model.weight.float().norm().item() == pytest.approx(0.25, rel=0.01)


@scaled
def test_scaling_rescues_gradients_below_fp16s_range(strategy):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    train(model, [strategy], [torch.ones(1, 1)], lambda m, x: m(x).float().sum() * 1e-8, sgd(model, lr=1e6))
    assert model.weight.item() == pytest.approx(-0.01, rel=0.02)


@scaled
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("poison", [math.nan, 1e30])
@pytest.mark.filterwarnings("ignore:Half rounds")
def test_a_skipped_step_leaves_no_trace(strategy, fused, poison):
    model, good, hooks_run = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), labelled(), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    optimizer.register_step_post_hook(lambda *_: hooks_run.append(1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    options = {"optimizer": optimizer, "scheduler": scheduler, "forward_fn": classify}
    with lowmem.apply(model, [strategy], **options) as runner:
        before = copy.deepcopy(model)
        runner.step((good[0] * poison, good[1]))
        assert_same_state(model, before)
        assert (runner.updates, scheduler.last_epoch, hooks_run) == (0, 0, [])
        while not runner.updates:
            runner.step(good)
        assert (scheduler.last_epoch, hooks_run, model[1].num_batches_tracked) == (1, [1], 1)


@scaled
def test_overflow_lowers_the_scale_until_updates_resume(strategy):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    trainer = lowmem.Trainer(
        model, [strategy], forward_fn=lambda m, x: m(x).float().sum() * 500, optimizer=optimizer, device="cpu"
    )
    assert len(trainer.fit([torch.ones(1, 1)], max_steps=1).losses) == 1
    assert trainer.epoch > 1
    assert model.weight.item() == pytest.approx(-0.5, rel=0.01)
    epochs = trainer.epoch
    trainer.fit(max_steps=2)
    assert trainer.epoch == epochs + 1  # The scale was carried over.


@scaled
def test_a_loss_that_stays_nan_raises_early_with_the_weights_intact(strategy):
    model, batch = mlp(), labelled()
    train(model, [strategy], [batch])
    before, batches = copy.deepcopy(model), iter([(batch[0] * math.nan, batch[1])] * 200)
    with pytest.raises(lowmem.LowmemError, match=r"not finite.*last good update"):
        train(model, [strategy], batches)
    assert len(list(batches)) > 150
    assert_same_state(model, before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gradient", [1.0, 1e-5, 0.0])
def test_adams_first_step_moves_by_the_learning_rate(dtype, gradient):
    model = Weights(0.0)
    train(
        model, [Half(dtype)], [torch.tensor(gradient)], slope, torch.optim.Adam(model.parameters(), lr=0.01)
    )
    assert model.weight.dtype == dtype
    assert model.weight.float().mean().item() == pytest.approx(-0.01 if gradient else 0, rel=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
def test_updates_below_half_a_rounding_step_add_up(dtype):
    model = Weights(1.0, size=512)
    train(
        model, [Half(dtype)], [torch.tensor(1.0)] * 1000, slope, torch.optim.SGD(model.parameters(), lr=2e-4)
    )
    assert model.weight.float().mean().item() == pytest.approx(0.8, abs=0.005)


@given(st.floats(-1000, 1000, width=32), st.sampled_from(DTYPES))
def test_rounding_picks_a_neighbour_without_bias(value, dtype):
    rounded = torch.empty(20_000, dtype=dtype)
    rounded.copy_(StochasticRounder().rounded(torch.full((20_000,), value), dtype))
    low, high = rounded.min(), rounded.max()
    assert high in (low, torch.nextafter(low, high)) or abs(value) < 1e-37
    spacing = max(abs(value), torch.finfo(dtype).tiny, 2e-36) * torch.finfo(dtype).eps
    assert rounded.double().mean().item() == pytest.approx(value, abs=0.02 * spacing)
    same = torch.empty_like(rounded)
    same.copy_(StochasticRounder().rounded(rounded.float(), dtype))
    assert torch.equal(same, rounded)


OPTIMIZERS = {
    "SGD": (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01), Granularity.ROWS),
    "AdamW": (lambda p: torch.optim.AdamW(p, amsgrad=True), Granularity.ROWS),
    "fused Adam": (lambda p: torch.optim.Adam(p, fused=True), Granularity.ROWS),
    "NAdam": (torch.optim.NAdam, Granularity.ROWS),
    "RMSprop": (lambda p: torch.optim.RMSprop(p, lr=1e-4), Granularity.ROWS),
    "Adagrad": (lambda p: torch.optim.Adagrad(p, lr=1e-3), Granularity.ROWS),
    "Adafactor": (torch.optim.Adafactor, Granularity.TENSORS),
    "Lion": (lambda p: timm.optim.Lion(p, lr=1e-3), Granularity.ROWS),
    "LARS": (lambda p: timm.optim.Lars(p, lr=10, weight_decay=0.01), Granularity.TENSORS),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_half_follows_the_users_optimizer(name):
    make, expected = OPTIMIZERS[name]
    model, batches = mlp(depth=2, width=256).half().float(), [labelled(8)] * 4
    reference, start = copy.deepcopy(model), flat(model.parameters())
    optimizer, plain_optimizer = make(model.parameters()), make(reference.parameters())
    assert granularity(optimizer) is expected
    train_plainly(reference, batches, optimizer=plain_optimizer)
    train(model, [Half()], batches, optimizer=optimizer)
    moves = [flat(each.parameters()) - start for each in (model, reference)]
    assert (moves[0] - moves[1]).norm() < 0.15 * moves[1].norm()
    assert optimizer.param_groups[0]["params"][2] is model[2].weight
    state, plain_state = optimizer.state[model[2].weight], plain_optimizer.state[reference[2].weight]
    assert state.keys() == plain_state.keys()
    assert state.get("step") == plain_state.get("step")


def test_an_optimizer_that_couples_tensors_is_stepped_whole_with_a_warning():
    model = mlp()
    with pytest.warns(lowmem.LowmemWarning, match="must see all weights"):
        losses = train(
            model, [Half()], [labelled()] * 9, optimizer=timm.optim.Lamb(model.parameters(), lr=0.03)
        )
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_half_converges_like_fp32(dtype):
    model, inputs = mlp(depth=2, width=32), torch.randn(64, 8)
    batches = [(inputs, inputs[:, :4].argmax(1))] * 200
    reference = copy.deepcopy(model)
    expected = train_plainly(reference, batches, optimizer=torch.optim.Adam(reference.parameters()))
    losses = train(model, [Half(dtype)], batches, optimizer=torch.optim.Adam(model.parameters()))
    assert losses[-1] == pytest.approx(expected[-1], rel=0.1)


def test_half_keeps_no_fp32_copy():
    def peak(strategies):
        def build():
            return mlp(depth=9, width=512), labelled(4)  # Some CPUs sum one layer's product in fp32.

        return training_peak(build, strategies, optimizer=lambda model: torch.optim.Adam(model.parameters()))

    weights = 2 * 1024 * 1024
    assert peak([Half(torch.bfloat16)]) < 1.2 * 8 * weights


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(5000, 8), nn.LayerNorm(8)
        self.rnn, self.batch_norm = nn.GRU(8, 8, batch_first=True), nn.BatchNorm1d(8)
        self.heads = nn.Sequential(
            nn.utils.spectral_norm(nn.Linear(8, 8)), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 1))
        )
        self.register_buffer("frequencies", 1e-4 ** (torch.arange(8) / 8))
        self.register_buffer("phases", torch.polar(torch.ones(8), torch.arange(8.0)))

    def forward(self, ids, extra, labels):
        assert (ids.dtype, labels.dtype) == (torch.long, torch.float32)
        assert extra["features"].dtype == self.norm.weight.dtype
        x = self.embedding(ids) * (ids[..., None] * self.frequencies).cos() * self.phases.imag
        x = self.rnn(self.norm(x), torch.zeros(1, len(x), 8))[0][:, -1] + extra["features"]
        return F.mse_loss(self.heads(self.batch_norm(x)), labels)


@pytest.mark.parametrize("dtype", DTYPES)
def test_buffers_integers_and_targets_keep_their_precision(dtype):
    model = Buffered()
    batch = torch.randint(4000, 5000, (16, 3)), {"features": torch.randn(16, 8)}, torch.randn(16, 1)
    reference = copy.deepcopy(model)
    losses = train(model, [Half(dtype)], [batch] * 2, None)
    assert losses == pytest.approx(train_plainly(reference, [batch] * 2, lambda m, b: m(*b)), rel=0.05)
    assert [buffer.dtype for buffer in model.buffers()] == [buffer.dtype for buffer in reference.buffers()]
    assert torch.equal(model.frequencies, reference.frequencies)
    assert torch.equal(model.phases, reference.phases)


def test_half_keeps_parameter_objects_ties_groups_and_earlier_state():
    model = nn.Sequential(nn.Embedding(4, 8, sparse=True), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4))
    model[2].weight = model[1].weight
    groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.0}]
    optimizer, weights = torch.optim.SGD(groups, lr=0.1, momentum=0.5), list(model.parameters())
    batch = torch.arange(4), torch.arange(4)
    train_plainly(model, [batch], optimizer=optimizer)
    head = model[3].weight.detach().bfloat16()
    losses = train(model, [Half(torch.bfloat16)], [batch] * 5, optimizer=optimizer)
    assert losses[-1] < losses[0]
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert torch.equal(model[3].weight, head)
    assert optimizer.state[model[1].weight]["momentum_buffer"].dtype == torch.bfloat16


def test_step_hooks_see_true_gradients():
    model, seen = Weights(0.0, size=1), []
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.weight.grad.item()))
    train(model, [Half()], [torch.tensor(0.5)], slope, optimizer)
    assert seen == [0.5]


def test_autocast_follows_a_model_that_moves_inside_the_block():
    model = nn.Linear(2, 2, device="meta")
    with lowmem.apply(model, [Autocast()]):
        nn.init.ones_(model.to_empty(device="cpu").weight), nn.init.zeros_(model.bias)
        assert model(torch.tensor([1.001, 0.0]))[0] == 1


def test_half_leaves_the_random_stream_alone():
    model, batch = mlp(), labelled()
    state = torch.get_rng_state()
    train(model, [Half()], [batch])
    assert torch.equal(torch.get_rng_state(), state)


def test_many_micro_batches_summed_in_bf16_warn():
    strategies = [Half(torch.bfloat16), GradientAccumulation(micro_batch_size=1)]
    with pytest.warns(lowmem.LowmemWarning, match="64 micro-batches are summed into torch.bfloat16"):
        train(mlp(depth=1), strategies, [labelled(64)])


def test_bad_dtypes_and_weights():
    for kind in (Autocast, Half):
        with pytest.raises(lowmem.ConfigError, match=r"Pass torch\.bfloat16"):
            kind("bf16")
    with pytest.raises(lowmem.ConfigError, match="would do nothing"):
        lowmem.apply(mlp().double(), [Autocast()])
    with pytest.raises(lowmem.ConfigError, match=r"use Half\(\)"):
        lowmem.apply(mlp().half(), [Autocast(torch.float16)])
    model = Weights(1e6)
    with pytest.raises(lowmem.ConfigError, match=r"Half\(torch.bfloat16\)"):
        lowmem.apply(model, [Half()])
    assert model.weight.dtype == torch.float32


@pytest.mark.cuda
def test_half_is_cast_before_it_reaches_the_gpu():
    model = nn.Linear(4096, 4096)
    with lowmem.measure("cuda") as memory:
        next(lowmem.Trainer(model, [Half()], device="cuda").predict([None], forward_fn=lambda *_: None))
    assert memory.peak_bytes < 3 * 4096 * 4096


@pytest.mark.cuda
def test_bce_inside_cuda_autocast_names_the_safe_loss():
    def forward_fn(model, x):
        return F.binary_cross_entropy(model(x).sigmoid(), torch.rand(4, 4, device="cuda"))

    with pytest.raises(lowmem.ConfigError, match="BCEWithLogitsLoss"):
        train(mlp().cuda(), [Autocast()], [torch.randn(4, 8)], forward_fn)


@pytest.mark.parametrize(
    "others",
    [[], [lowmem.StepInBackward()], [lowmem.CheckpointBlocks("0")], [lowmem.ChunkedLoss(4)]],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:.*saves next to nothing")
def test_a_large_bf16_gradient_is_right_and_takes_no_fp32_copy(others):
    """A CPU that emulates bf16 would sum the whole of it in fp32."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 4100))
    batch, strategies = (torch.randn(8, 8), torch.randint(4100, (8,))), [lowmem.Half(torch.bfloat16), *others]
    options = {
        "loss_fn": F.cross_entropy,
        "optimizer": torch.optim.SGD(model.parameters(), 1.0),
        "device": "cpu",
    }
    assert lowmem.verify(model, batch, strategies, **options).grad_error < 0.02
    if not others:
        report = lowmem.profile(model, batch, strategies, **options)
        assert report.peak_bytes < 3 * report.breakdown["weights"]
