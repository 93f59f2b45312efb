"""How often a steady step makes the host wait for the device. docs/cuda.md names the allowed waits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import lowmem
from tests.cuda.support import counting_waits, gpu, on_cuda, simulated_only
from tests.cuda.test_contract import at_this_size, balanced, convolutions
from tests.strategies.test_contract import EVERY
from tests.support import assert_same_state, assert_trains_as_plain, classify, labelled, mlp, sgd, tiny_model

pytestmark = pytest.mark.cuda
STEPS = 2


def waits_in_a_step(model, strategies, batch, forward_fn=classify, fused=True, batches=1, **options):
    """For a stream or the whole device, and for an event."""
    optimizer, batch, counts = torch.optim.AdamW(model.parameters(), fused=fused), on_cuda(batch), []

    def data():
        for _ in range(3 + STEPS):
            counts.append(waits())
            yield from [batch] * batches

    with counting_waits() as waits:
        lowmem.Trainer(model, strategies, forward_fn=forward_fn, optimizer=optimizer, **options).fit(data())
    return tuple((after - before) / STEPS for before, after in zip(counts[2], counts[-1], strict=True))


def assert_at_most(waits, streams=0, events=1):
    assert waits[0] <= streams
    assert waits[1] <= events


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("strategy", [None, *EVERY], ids=repr)
def test_a_step_waits_as_a_plain_one_does(strategy, fused):
    model, batch = copy.deepcopy(balanced())
    strategies = [] if strategy is None else [at_this_size(strategy)]
    waits = waits_in_a_step(model, strategies, batch, fused=fused, max_grad_norm=None if fused else 1.0)
    assert_at_most(waits)


def test_a_budget_adds_no_wait():
    assert_at_most(waits_in_a_step(mlp(), [], labelled(), budget="1GiB"))


def masked_mean(model, batch):
    kept = batch[1] >= 0
    return (model(batch[0]).square().sum(1) * kept).sum() / kept.sum()


def with_scalars(model, batch):
    return {"loss": (loss := classify(model, batch)), "twice": 2 * loss.detach(), "constant": 3}


LOSSES = {
    "cross-entropy": classify,
    "class weights": lambda model, batch: F.cross_entropy(
        model(batch[0]), batch[1], torch.arange(1.0, 5, device=batch[0].device)
    ),
    "a class weight of 0": lambda model, batch: F.cross_entropy(
        model(batch[0]), batch[1].clamp(min=0), torch.arange(4.0, device=batch[0].device)
    ),
    "smoothing": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1),
    "two terms": lambda model, batch: (
        classify(model, batch) + 0.3 * F.cross_entropy(-model(batch[0]), batch[1])
    ),
    "masked mean": masked_mean,
    "scalars": with_scalars,
}


@tiny_model
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_micro_batches_do_not_wait_for_their_denominators(name, fused):
    strategies = [lowmem.GradientAccumulation(steps=2, micro_batch_size=4)]
    assert_at_most(waits_in_a_step(mlp(), strategies, labelled(), LOSSES[name], fused, batches=2))


@tiny_model
def test_fp16_reads_only_the_first_denominator():
    strategies = [lowmem.GradientAccumulation(micro_batch_size=2), lowmem.Autocast(torch.float16)]
    assert_at_most(waits_in_a_step(mlp(), strategies, labelled()), streams=1, events=2)


@tiny_model
@pytest.mark.filterwarnings("ignore:An update was skipped")
@settings(max_examples=20)
@given(st.sampled_from(list(LOSSES)), st.lists(st.booleans(), min_size=8, max_size=8), st.booleans())
def test_unread_denominators_give_the_cpus_run(name, kept, fused):
    inputs, labels = labelled(8)
    data = [(inputs, labels.where(torch.tensor(kept), -100)), (inputs, torch.full((8,), -100)), labelled(8)]
    start, runs = mlp(1), []
    for device in ("cpu", "cuda"):
        model = copy.deepcopy(start)
        trainer = lowmem.Trainer(
            model,
            [lowmem.GradientAccumulation(micro_batch_size=2)],
            forward_fn=LOSSES[name],
            optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=fused),
            device=device,
        )
        history = trainer.fit(data)
        runs.append((model.cpu(), history.losses, history.epochs[0] | {"seconds": 0}))
    assert_same_state(runs[1][0], runs[0][0], 1e-5)
    assert runs[1][1] == pytest.approx(runs[0][1], rel=1e-4)
    assert runs[1][2] == pytest.approx(runs[0][2], rel=1e-4)


@tiny_model
def test_terms_out_of_proportion_warn_although_they_are_read_late():
    def forward_fn(model, batch):
        return classify(model, batch) + F.cross_entropy(model(batch[0]), batch[1].clamp(min=0))

    model, (inputs, labels) = mlp().cuda(), labelled(8)
    labels[:3] = -100
    strategies = [lowmem.GradientAccumulation(micro_batch_size=4)]
    with (
        pytest.warns(lowmem.LowmemWarning, match="different denominators"),
        lowmem.apply(model, strategies, forward_fn=forward_fn, optimizer=sgd(model)) as runner,
    ):
        runner.step((inputs, labels))


class WithTable(nn.Module):
    def __init__(self, write=None):
        super().__init__()
        self.first, self.second, self.write, self.calls = nn.Linear(8, 8), nn.Linear(8, 8), write, 0
        self.register_buffer("table", torch.randn(2**15))

    def forward(self, x):
        x = self.first(x + self.table[:8].clone())
        self.calls += 1
        if self.write is not None and self.calls > 1:
            self.write(self.table)
        return self.second(x.tanh()).tanh()


CHECKPOINTS = [
    lowmem.CheckpointBlocks(),
    lowmem.CheckpointSequential(),
    lowmem.CheckpointTiles("0", "1", "2"),
]
WRITES = {
    "data": lambda table: table.data.add_(1),
    "data of a view": lambda table: table[:8].data.mul_(2),
    "in place": lambda table: table.add_(1),
    "batch_norm": lambda table: F.batch_norm(
        torch.ones(2, len(table), device="cuda"), table, torch.ones_like(table), training=True
    ),
}


@tiny_model
@pytest.mark.parametrize("strategy", CHECKPOINTS, ids=repr)
def test_a_large_buffer_in_a_checkpoint_needs_no_wait(strategy):
    model = nn.Sequential(*(WithTable() for _ in range(4)))
    assert_at_most(waits_in_a_step(model, [strategy], labelled(64)))


@tiny_model
@pytest.mark.parametrize("name", WRITES)
def test_a_large_buffer_that_changes_from_the_second_call_on_is_replayed_as_it_was(name):
    model = nn.Sequential(*(WithTable(WRITES[name]) for _ in range(4))).cuda()
    assert_trains_as_plain(model, [lowmem.CheckpointBlocks()], [on_cuda(labelled())] * 3)


def test_compressed_pooling_needs_no_wait():
    model, batch, _ = convolutions()
    assert_at_most(waits_in_a_step(model, [lowmem.CompressActivations()], batch))


@simulated_only
@pytest.mark.parametrize("fused", [True, False])
def test_the_next_batch_is_loaded_while_the_device_works(fused):
    model, batch, ends, busy = mlp(), on_cuda(labelled()), [], []

    @model[0].bias.register_hook
    def end_with_a_slow_kernel(_):
        gpu.runtime.launch(torch.cuda.current_stream().cuda_stream, 0.1)
        ends.append(torch.cuda.current_stream().record_event())

    def collate(_):
        busy.extend(not end.query() for end in ends[-1:])
        return batch

    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    lowmem.Trainer(model, forward_fn=classify, optimizer=optimizer).fit(
        DataLoader(range(3), collate_fn=collate)
    )
    assert busy == [True, True]
