"""Cases that need two real processes. test_processes.py launches this once and reads each outcome."""

import copy
import json
import re
import signal
import sys
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import lowmem
from lowmem import (
    CheckpointBlocks,
    CheckpointSequential,
    GradientAccumulation,
    OffloadOptimizer,
    OffloadWeights,
    Shard,
    StepInBackward,
)
from lowmem._torch.tensors import is_streamed
from tests.support import assert_same_state, classify, flat, labelled, mlp, peak_of, seed, sgd, train_plainly
from tests.training.runs import StopAt, build
from tests.training.test_resume import files_limited_to

CASES = {}


def case(function, **variants):
    for name, arguments in (variants or {"": ()}).items():
        CASES[f"{function.__name__}{name and f'[{name}]'}"] = partial(function, *arguments)


def cases(**variants):
    return partial(case, **variants)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.inner, self.outer = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.Linear(2 * width, width),
        )

    def forward(self, x):
        return x + self.outer(F.gelu(self.inner(self.norm(x))))


class Tagger(nn.Module):
    """With a tied weight, an unused one, a scalar, and a dimension that two does not divide."""

    def __init__(self, width=24, depth=3):
        super().__init__()
        self.embedding, self.head, self.unused = (
            nn.Embedding(11, width),
            nn.Linear(width, 11),
            nn.Linear(2, 2),
        )
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.3)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.scale


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def tagging(model, batch):
    return token_loss(model(batch[0]), batch[1])


def sentences(count):
    """With uneven numbers of labels, and none at all in the second batch of four."""
    tokens, labels = torch.randint(11, (2, count, 6))
    labels[torch.arange(6) > torch.randint(6, (count, 1))] = -100
    labels[4:8] = -100
    return TensorDataset(tokens, labels)


def whole(model):
    state = model.state_dict()
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in state.items()
    }


def assert_same_weights(model, reference, tolerance=2e-5):
    torch.testing.assert_close(whole(model), whole(reference), rtol=tolerance, atol=tolerance)


def trainer_for(model, strategies=(), **options):
    options = {"loss_fn": None if "forward_fn" in options else token_loss, "optimizer": sgd(model)} | options
    return lowmem.Trainer(model, strategies, device="cpu", **options)


MICRO, STEPS = GradientAccumulation(micro_batch_size=3), GradientAccumulation(steps=2)
ON_ACTIVATIONS = [lowmem.ChunkedLoss(5), lowmem.CompressActivations(), lowmem.OffloadActivations()]
EXACT = [
    *(
        [],
        [MICRO],
        [STEPS],
        [CheckpointBlocks()],
        [CheckpointSequential()],
        [lowmem.CheckpointTiles(tile_size=1)],
        [lowmem.NoGrad()],
    ),
    *([Shard()], [Shard(), MICRO], [Shard(), STEPS], [Shard(), CheckpointBlocks()]),
    [Shard(), CheckpointBlocks("blocks.0..2")],
    *([*ON_ACTIVATIONS, *more] for more in ([], [Shard()], [StepInBackward()])),
    *(
        [StepInBackward()],
        [StepInBackward(), CheckpointBlocks(), OffloadOptimizer()],
        [OffloadOptimizer(), MICRO],
    ),
]


@cases(**{repr(strategies): (strategies,) for strategies in EXACT})
def matches_one_process_on_the_joined_batch(strategies, folder):
    data, reference = sentences(18), Tagger()
    model = copy.deepcopy(reference)
    if dist.get_rank():
        nn.init.normal_(model.blocks[0].inner.weight)  # The main process's weights count.
    optimizer, expected = torch.optim.SGD(reference.parameters(), 0.1, 0.9, weight_decay=0.1), []
    for batch in [*DataLoader(data, 16 if STEPS in strategies else 8)] * 2:
        optimizer.zero_grad()
        (loss := tagging(reference, batch)).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        expected.append(loss.item())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    trainer = trainer_for(model, strategies, optimizer=optimizer, max_grad_norm=0.5)
    history = trainer.fit(DataLoader(data, 4), DataLoader(data, 4), epochs=2)
    assert history.losses == pytest.approx(expected, rel=1e-5)
    assert history.epochs[-1]["val_loss"] == pytest.approx(tagging(reference, data.tensors).item(), rel=1e-5)
    assert_same_weights(model, reference)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())


LOSSY = [[lowmem.Autocast(torch.float16)], [lowmem.Half(torch.bfloat16)], [lowmem.Half()]]


@cases(
    **{
        repr(each): (each,)
        for each in [[*more, *each] for each in LOSSY for more in ([], [Shard()], [StepInBackward()])]
    }
)
def lossy_strategies_follow_one_process(strategies, folder):
    data, reference = sentences(12), Tagger().bfloat16().float()
    model, start = copy.deepcopy(reference), flat(reference.state_dict().values())
    train_plainly(reference, [data.tensors] * 2, tagging)
    trainer_for(model, strategies).fit(DataLoader(data, 7), max_steps=2)
    moves = [flat(whole(each).values()) - start for each in (model, reference)]
    assert (moves[0] - moves[1]).norm() < 0.25 * moves[1].norm()  # Rounding bf16 weights adds about 0.15.
    assert_all_equal(flat(whole(model).values()).tolist())


def assert_all_equal(value):
    dist.all_gather_object(values := [None, None], value)
    assert values[0] == values[1]


class Augmented(TensorDataset):
    def __init__(self, data):
        super().__init__(*data.tensors)
        self.generator = np.random.default_rng()

    def __getitem__(self, index):
        inputs, *rest = super().__getitem__(index)
        return inputs + self.generator.random(), *rest


class Opaque:
    __slots__ = ("sample",)

    def __init__(self, sample):
        self.sample = sample

    @staticmethod
    def collate(items):
        return torch.utils.data.default_collate([item.sample for item in items])


@cases(
    shuffled=(lambda data: DataLoader(data, 4, shuffle=True),),
    workers=(lambda data: DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True),),
    distributed_sampler=(lambda data: DataLoader(data, 4, sampler=DistributedSampler(data)),),
    own_subset=(lambda data: DataLoader(Subset(data, range(15, 18) if dist.get_rank() else range(15)), 4),),
    listed=(lambda data: list(DataLoader(data, 4)),),
    own_list=(lambda data: list(DataLoader(data, 4))[dist.get_rank() :: 2],),
    own_generator=(lambda data: DataLoader(Augmented(data), 4, shuffle=True),),
    opaque=(
        lambda data: DataLoader(
            [Opaque(data[i]) for i in range(dist.get_rank(), 18, 2)], 4, collate_fn=Opaque.collate
        ),
    ),
    one_batch=(lambda data: [data.tensors],),
)
def an_epoch_has_each_sample_once(load, folder):
    def note(model, batch):
        seen.append((trainer.epoch, batch[2].tolist()))
        return classify(model, batch)

    seen, data = [], load(TensorDataset(*labelled(18), torch.arange(18)))
    seed(dist.get_rank())
    trainer = trainer_for(mlp(), forward_fn=note)
    trainer.fit(data, epochs=2)
    dist.all_gather_object(both := [None, None], seen)
    for epoch in (0, 1):
        assert sorted(i for at, part in both[0] + both[1] if at == epoch for i in part) == list(range(18))
    assert_all_equal(flat(trainer.model.parameters()).tolist())


@case
def shuffles_as_one_process_would_and_draws_other_masks(folder):
    data, reference = TensorDataset(*labelled(20)), mlp()
    model = copy.deepcopy(reference)
    seed()
    for _ in range(2):
        train_plainly(
            reference,
            DataLoader(data, 8, shuffle=True),
            optimizer=torch.optim.SGD(reference.parameters(), 0.1),
        )
    seed()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer_for(model, forward_fn=classify, optimizer=optimizer).fit(
        DataLoader(data, 4, shuffle=True), epochs=2
    )
    assert_same_weights(model, reference)
    with pytest.raises(AssertionError):
        assert_all_equal(torch.rand(()).item())


class Count:
    def reset(self):
        self.samples = 0

    def update(self, output, target):
        self.samples += len(target)

    def compute(self):
        return self.samples


@cases(replicated=([],), sharded=([Shard()],))
def evaluation_counts_each_sample_once(strategies, folder):
    import torchmetrics

    model, (inputs, target) = mlp(), labelled(11)
    accuracy = (model(inputs).argmax(1) == target).float().mean().item()
    expected = {
        "loss": classify(model, (inputs, target)).item(),
        "fn": accuracy,
        "object": accuracy,
        "count": 11,
    }
    metrics = {
        "fn": lambda output, target: (output.argmax(1) == target).float().mean(),
        "object": torchmetrics.Accuracy("multiclass", num_classes=4),
        "count": Count(),
    }
    trainer, data = (
        trainer_for(model, strategies, loss_fn=F.cross_entropy, metrics=metrics),
        TensorDataset(inputs, target),
    )
    for loader in (
        DataLoader(data, 4),
        DataLoader(data, 16),
        DataLoader(data, 4, sampler=DistributedSampler(data)),
    ):
        assert trainer.evaluate(loader) == pytest.approx(expected, rel=1e-5)
    assert next(trainer.predict([inputs])).shape == (11, 4)


@cases(
    summed=(partial(token_loss, reduction="sum"), False, partial(torch.optim.SGD, lr=0.01)),
    sparse=(token_loss, True, partial(torch.optim.SGD, lr=0.1)),
    lbfgs=(token_loss, False, partial(torch.optim.LBFGS, lr=0.1, max_iter=3)),
)
def other_losses_gradients_and_optimizers(loss_fn, sparse, make_optimizer, folder):
    data, reference = sentences(10), nn.Sequential(nn.Embedding(11, 4, sparse=sparse), nn.Linear(4, 11))
    model, optimizer = copy.deepcopy(reference), make_optimizer(reference.parameters())

    def closure(batch):
        optimizer.zero_grad()
        (loss := loss_fn(reference(batch[0]), batch[1])).backward()
        return loss

    for batch in DataLoader(data, 8):
        optimizer.step(partial(closure, batch))
    trainer_for(model, loss_fn=loss_fn, optimizer=make_optimizer(model.parameters())).fit(DataLoader(data, 4))
    assert_same_weights(model, reference)


@case
def step_in_backward_sums_rows_and_weights_that_one_process_skips(folder):
    def routed(model, batch):
        hidden = model[1](model[0](batch[0]).mean(1)).tanh()
        return F.cross_entropy(model[3](model[2](hidden) if batch[2] else hidden), batch[1])

    reference = nn.Sequential(
        nn.Embedding(9, 200, sparse=True), nn.Linear(200, 300), nn.Linear(300, 300), nn.Linear(300, 4)
    )
    model, optimizer = copy.deepcopy(reference), torch.optim.SGD(reference.parameters(), 0.1)
    data = [(torch.randint(9, (4, 3)), torch.randint(4, (4,)), route) for route in (False, True, True)]
    joined = lambda model, batches: sum(routed(model, batch) for batch in batches) / len(batches)  # noqa: E731
    train_plainly(reference, [data[:2], data[2:]], joined, optimizer)
    trainer_for(
        model, [StepInBackward()], forward_fn=routed, optimizer=torch.optim.SGD(model.parameters(), 0.1)
    ).fit(data)
    assert_same_weights(model, reference)
    with pytest.raises(lowmem.ConflictError, match="drift apart"):
        lowmem.apply(nn.parallel.DistributedDataParallel(mlp()), [StepInBackward()])
    with pytest.raises(lowmem.ConflictError, match="Adafactor may need whole tensors"):
        trainer_for(model, [Shard()], optimizer=torch.optim.Adafactor(model.parameters()))
    for other in (StepInBackward(), lowmem.QuantizeOptimizer()):
        with pytest.raises(lowmem.ConflictError, match="Shard"):
            trainer_for(mlp(), [Shard(), other])


@case
def a_sharded_output_layer_is_chunked(folder):
    data, reference = sentences(12), nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11))
    model = copy.deepcopy(reference)
    train_plainly(reference, DataLoader(data, 8), tagging)
    trainer = trainer_for(model, [Shard(), lowmem.ChunkedLoss(5)])
    assert trainer.fit(DataLoader(data, 4), DataLoader(data, 4)).epochs[0]["val_loss"] == pytest.approx(
        tagging(reference, data.tensors).item(), rel=1e-5
    )
    assert_same_weights(model, reference)


@cases(
    whole=([OffloadWeights()],),
    in_part=([OffloadWeights("2"), STEPS],),
    in_backward=([OffloadWeights(), StepInBackward()],),
)
def streamed_weights_match_one_process(strategies, folder):
    data, reference = TensorDataset(*labelled(18)), mlp(3, 256)
    model = copy.deepcopy(reference)
    train_plainly(reference, DataLoader(data, 16 if STEPS in strategies else 8))
    trainer_for(model, strategies, forward_fn=classify).fit(DataLoader(data, 4))
    assert is_streamed(model[2].weight)
    assert_same_state(model, reference, 2e-5)


class OneUpdate(lowmem.Callback):
    """Records all between an update and the one before: the operators in order, and any pickling."""

    def __init__(self, number=3):
        self.number = number

    def on_update(self, trainer):
        if trainer.step == self.number - 1:
            self.profile, self.pickles = torch.profiler.profile(), False
            self.profile.start()
            sys.setprofile(self.on_call)
        elif trainer.step == self.number:
            sys.setprofile(None)
            self.profile.stop()
            events = sorted(self.profile.events(), key=lambda event: event.time_range.start)
            self.names = [event.name for event in events]
            self.collectives = Counter(name[6:] for name in self.names if name.startswith("c10d::"))

    def on_call(self, frame, event, function):
        if event == "c_call":
            self.pickles |= "_pickle" in (function.__module__, type(function.__self__).__module__)


@cases(
    plain=([], 1),
    accumulated=([GradientAccumulation(steps=2, micro_batch_size=3)], 1),
    sharded_micro=([Shard(), MICRO], 2),
    sharded_steps=([Shard(), STEPS], 2),
)
def a_steady_update_has_one_message(strategies, gathers, folder):
    """Under Shard, the second gather is that of the gradients' norm, which has no bucket to travel in."""
    model, third = Tagger(8, 1), OneUpdate()
    model.register_buffer("table", torch.ones(3))
    stream = (sentences(4).tensors for _ in range(16))
    trainer_for(model, strategies, callbacks=[third], max_grad_norm=1.0).fit(stream, max_steps=3)
    for_shards = ("_allgather_base_", "_reduce_scatter_base_") if Shard() in strategies else ()
    others = {name: count for name, count in third.collectives.items() if name not in for_shards}
    # The sum is that of the one bucket, or under Shard of the scalar weight. The buffer is broadcast.
    assert others == {"allgather_": gathers, "allreduce_": 1, "broadcast_": 1}
    assert not third.pickles


@case
def sums_begin_during_the_last_backward_and_take_no_copy(folder):
    def run(*callbacks):
        model = mlp(13, 384)
        model[-1].unused = nn.Parameter(torch.ones(2**15))  # It shares the first bucket.
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = trainer_for(model, [STEPS], forward_fn=classify, optimizer=optimizer, callbacks=callbacks)
        trainer.fit([labelled(2)] * 12, max_steps=3)

    run(third := OneUpdate())
    after_first_sum = third.names[third.names.index("c10d::allreduce_") :]
    assert 8 <= after_first_sum.count("AddmmBackward0") < 14
    assert peak_of(run) < 2.4 * sum(weight.nbytes for weight in mlp(13, 384).parameters())


@case
def buckets_take_no_memory_in_forward_and_leave_kept_gradients_alone(folder):
    def run(keeps):
        def keep(*_):
            kept.append((model[2].weight.grad[0], model[2].weight.grad[0].clone()))

        def wasteful(model, batch):
            torch.empty(2 * size, dtype=torch.uint8)
            return classify(model, batch)

        model, kept = mlp(9, 512), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_pre_hook(keep if keeps else lambda *_: None)
        trainer_for(model, forward_fn=wasteful, optimizer=optimizer).fit([labelled(2) for _ in range(4)])
        assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())
        return kept

    size = sum(weight.nbytes for weight in mlp(9, 512).parameters())
    assert peak_of(partial(run, False)) < 3.1 * size
    for row, copied in run(True):
        assert row.untyped_storage().nbytes()
        assert torch.equal(row, copied)


@case
def gradients_that_come_twice_late_or_in_other_forms(folder):
    def awkward(model, batch):
        hidden = F.embedding(batch[0], model.table, sparse=True)
        hidden = model.convolution(hidden.view(-1, 2, 2, 3)).flatten(1)
        for _ in range(2):
            hidden = checkpoint(model.shared, hidden, use_reentrant=True).tanh()
        # Backward completes this layer's gradient, and then the checkpoint adds to it.
        hidden = checkpoint(lambda x: F.linear(x, model.tied.weight), hidden, use_reentrant=True)
        return F.cross_entropy(model.thawed(model.tied(hidden.tanh())), batch[1])

    def thaw(model, *_):
        model.thawed.requires_grad_(True)

    reference = nn.Module()
    reference.table = nn.Parameter(torch.randn(9, 4))
    reference.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    reference.shared, reference.tied, reference.thawed = (nn.Linear(4, 4) for _ in range(3))
    reference.thawed.requires_grad_(False)
    model, data = copy.deepcopy(reference), TensorDataset(torch.randint(9, (30, 3)), torch.randint(4, (30,)))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (reference, model)]
    for optimizer, each in zip(optimizers, (reference, model), strict=True):
        optimizer.register_step_post_hook(partial(thaw, each))
    forms = set()
    optimizers[1].register_step_pre_hook(
        lambda *_: forms.add((model.table.grad.is_sparse, model.convolution.weight.grad.stride()))
    )
    train_plainly(reference, DataLoader(data, 8), awkward, optimizers[0])
    trainer_for(model, forward_fn=awkward, optimizer=optimizers[1]).fit(DataLoader(data, 4))
    assert_same_weights(model, reference)
    assert forms == {(True, model.convolution.weight.stride())}


@case
def an_account_too_long_for_its_frame_arrives_whole(folder):
    names = [f"{torch.rand(()).item():.9f}" for _ in range(300)]

    def logging(model, batch):
        return {"loss": classify(model, batch)} | dict.fromkeys(names, torch.tensor(float(dist.get_rank())))

    history = trainer_for(mlp(), forward_fn=logging).fit([labelled()] * 2)
    assert [history.epochs[0][name] for name in names] == [0.5] * 300


@cases(replicated=([],), sharded=([Shard()],))
def a_stream_that_ends_within_an_update_ends_its_epoch(strategies, folder):
    data, reference = TensorDataset(*labelled(36)), mlp()
    model = copy.deepcopy(reference)
    train_plainly(reference, DataLoader(data, 24))
    trainer = trainer_for(model, [*strategies, GradientAccumulation(steps=3)], forward_fn=classify)
    trainer.fit(iter(DataLoader(data, 4)), max_steps=2)
    assert trainer.epoch == 1
    assert_same_weights(model, reference)


@case
def a_run_that_one_process_stopped_goes_on_as_if_unbroken(folder):
    unbroken = build(strategies=[], batch_size=2)
    unbroken.fit(epochs=1)
    stopped = build(strategies=[], batch_size=2, callbacks=[StopAt(2)] * dist.get_rank())
    stopped.fit(epochs=1)
    assert stopped.step == 2
    stopped.fit(epochs=1)
    assert_same_weights(stopped.model, unbroken.model, tolerance=0)


@case
def a_stop_neither_repeats_nor_drops_a_batch_of_data_that_reshuffles(folder):
    class Reshuffling:
        is_divided, passes = True, 0

        def __iter__(self):
            self.passes += 1
            return (labelled(1 + (self.passes * 3 * index) % 7) for index in range(7))

    model, data, sizes = mlp(), Reshuffling(), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    trainer = trainer_for(model, forward_fn=classify, callbacks=[StopAt(2)] * dist.get_rank())
    for _ in range(2):
        trainer.fit(data, epochs=1)
    assert sorted(sizes) == [1, 2, 3, 4, 5, 6, 7]


@case
def a_denominator_that_is_not_finite_costs_one_update(folder):
    def weighted(model, batch):
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).sum() / batch[
            2
        ].sum()

    data = [(*labelled(4), torch.full([4], torch.nan if index == 4 else 1.0 + index)) for index in range(12)]
    trainer = trainer_for(mlp(), forward_fn=weighted)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(data, epochs=1)
    assert trainer.step == 5


@cases(
    backward=("backward", []),
    optimizer=("optimizer", []),
    data=("data", [STEPS]),
    sharded_data=("data", [Shard(), STEPS]),
)
def a_failure_is_named_wherever_the_other_waits(place, strategies, folder):
    def fail(at, *_):
        if at == place and dist.get_rank() and trainer.step == 1:
            raise ValueError("broken")

    def stream():
        for number in range(8):
            if number % 2:
                fail("data")
            yield labelled(4 + dist.get_rank())

    model = mlp(4, 512)  # Some of its buckets are on their way when backward fails.
    model.register_buffer("table", torch.ones(3))
    model[2].bias.register_hook(partial(fail, "backward"))
    trainer = trainer_for(model, strategies, forward_fn=classify)
    trainer.optimizer.register_step_pre_hook(partial(fail, "optimizer"))
    kind, text = (ValueError, "broken") if dist.get_rank() else (lowmem.LowmemError, "Process 1 .* broken")
    with pytest.raises(kind, match=text):
        trainer.fit(stream())
    assert_all_equal("in step")


@case
def step_in_backward_reads_buffers_before_they_are_shared(folder):
    def scaled(model, batch):
        return F.cross_entropy(model(batch[0]) * model.scale, batch[1])

    data, reference = TensorDataset(*labelled(8)), mlp()
    for name in ("scale", "other"):
        reference.register_buffer(name, torch.rand(4))
    reference.register_buffer("large", torch.zeros(4096))  # The small ones then travel as one copy.
    model = copy.deepcopy(reference)
    train_plainly(reference, [data.tensors], scaled)
    trainer_for(model, [StepInBackward()], forward_fn=scaled).fit(DataLoader(data, 4))
    assert_same_weights(model, reference)


@case
def shard_holds_half_and_saves_whole_weights(folder):
    model, data = Tagger(64, 4), [sentences(4).tensors] * 2
    total = sum(weight.nbytes for weight in model.parameters())
    trainer = trainer_for(model, [Shard()], optimizer=torch.optim.AdamW(model.parameters()))
    trainer.fit(data, data)
    state = [value for each in trainer.optimizer.state.values() for value in each.values()]
    held = [getattr(each, "_local_tensor", each) for each in (*model.parameters(), *state)]
    assert sum(each.untyped_storage().nbytes() for each in held) <= 0.55 * 3 * total
    lowmem.save_weights(model, folder / "weights")
    torch.testing.assert_close(load_file(folder / "weights"), whole(model), rtol=0, atol=0)
    trainer.strategies = []
    with pytest.raises(lowmem.ConfigError, match="Keep Shard"):
        trainer.fit(data)


@case
def shard_saves_frozen_weights_once(folder):
    def make():
        model = Tagger(64, 4)
        for weight in model.parameters():
            weight.requires_grad_(weight.ndim == 1)
        return trainer_for(model, [Shard()], callbacks=[lowmem.SaveState(folder)])

    first, second = make(), make()
    first.fit([sentences(4).tensors], epochs=2)
    second.load(folder)
    assert {path.stat().st_nlink for path in folder.glob("*/frozen*")} == {2}
    torch.testing.assert_close(whole(second.model), whole(first.model), rtol=0, atol=0)


@cases(
    adam=(torch.optim.Adam, []),
    runs=(torch.optim.Adam, [CheckpointBlocks()]),
)
def shard_takes_over_a_used_optimizer_in_an_own_loop(make_optimizer, more, folder):
    def encode(model, batch):
        hidden = batch[0]
        for layer in model:
            hidden = layer(hidden)
        return F.cross_entropy(hidden, batch[1]) + classify(model, batch)

    reference, batch = mlp(), labelled(8)
    model = copy.deepcopy(reference)
    train_plainly(reference, [batch] * 3, encode, make_optimizer(reference.parameters()))
    train_plainly(model, [batch], encode, optimizer := make_optimizer(model.parameters()))
    with lowmem.apply(model, [Shard(), *more], optimizer=optimizer, forward_fn=encode) as runner:
        for _ in range(2):
            runner.step([part[dist.get_rank() :: 2] for part in batch])
    assert_same_weights(model, reference)


@cases(
    replicated=([],), sharded=([Shard()],), half=([Shard(), lowmem.Half(torch.bfloat16)],), workers=([], 1)
)
def resumes_bit_for_bit(strategies, *arguments):
    *workers, folder = arguments
    make = partial(build, strategies=[*strategies, STEPS], batch_size=2, num_workers=sum(workers))
    unbroken = make()
    unbroken.fit(epochs=2)
    stop = [StopAt(4)] if dist.get_rank() else []
    make(callbacks=[lowmem.SaveState(folder), *stop]).fit(epochs=2)
    resumed = make(1, callbacks=[lowmem.SaveState(folder, resume=True)])
    resumed.fit(epochs=2)
    assert_same_weights(resumed.model, unbroken.model, tolerance=0)
    assert resumed.history.losses == unbroken.history.losses


def steady_run(strategies, batch_size):
    seed()
    data, model = sentences(24), Tagger()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    return trainer_for(
        model, strategies, train_data=DataLoader(data, batch_size, shuffle=True), optimizer=optimizer
    )


@case
def resumes_what_one_process_saved(folder):
    trainer = steady_run([Shard()], 4)
    trainer.load(folder.parent / "from one")
    trainer.fit(max_steps=4)
    trainer.save(folder.parent / "from two")


@case
def shard_keeps_apart_the_weights_that_each_process_used(folder):
    def routed(model, batch):
        return F.cross_entropy(getattr(model, batch[2])(batch[0]), batch[1])

    reference = nn.Module()
    reference.a, reference.b, reference.unused = (nn.Linear(8, 4) for _ in range(3))
    model, data = copy.deepcopy(reference), [(*labelled(), "a"), (*labelled(), "b")]
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, weight_decay=0.5) for each in (reference, model)]
    train_plainly(
        reference, [data] * 2, lambda m, both: sum(routed(m, each) for each in both) / 2, optimizers[0]
    )
    trainer_for(model, [Shard()], forward_fn=routed, optimizer=optimizers[1]).fit(data, epochs=2)
    assert_same_weights(model, reference)


@case
def shard_with_callbacks_that_predict_save_or_keep_shards(folder):
    class Keeps(lowmem.Callback):
        def on_update(self, trainer):
            list(trainer.predict([torch.ones(2, 8)]))
            assert hasattr(trainer.model.weight, "full_tensor")

        def state_dict(self):
            return trainer.model.state_dict()

    callbacks = [Keeps(), lowmem.SaveBest(folder / "best", monitor="loss")]
    trainer = trainer_for(nn.Linear(8, 4), [Shard()], forward_fn=classify, callbacks=callbacks)
    trainer.fit([labelled()] * 2)
    torch.testing.assert_close(load_file(folder / "best"), whole(trainer.model))
    with pytest.raises(lowmem.ConfigError, match="full_tensor"):
        trainer.save(folder / "run")


@case
def buffers_stay_equal_and_noise_stays_fresh(folder):
    def noted(model, batch):
        assert_all_equal(model.seen.item())
        model.seen += batch[0].mean()
        draws.append(np.random.rand())
        return classify(model, batch)

    model, draws = mlp(), []
    model.register_buffer("seen", torch.zeros(()))
    trainer_for(model, forward_fn=noted).fit([labelled(), labelled()], epochs=3)
    assert len(set(draws)) == 3


@case
def processes_share_one_plan(folder):
    start, data = mlp(6, 64), [labelled(100), labelled(3000), labelled(2000)]
    for options in ({"forward_fn": classify}, {"loss_fn": F.cross_entropy}):
        reference = copy.deepcopy(start)
        trainer = trainer_for(copy.deepcopy(reference), budget="2MiB", **options)
        trainer.fit(data)
        train_plainly(reference, [[torch.cat(parts) for parts in zip(*data[:2], strict=True)], data[2]])
        assert_same_weights(trainer.model, reference)
    # Inside a forward_fn, a call that no plan foresaw is planned by its own process.
    assert_all_equal(trainer.added_strategies)
    assert trainer.added_strategies


@case
def a_plan_is_shared_again_only_when_a_batch_changes_its_size(folder):
    reference, steady = mlp(6, 64), OneUpdate(6)
    data = [labelled(size) for size in [100] * 13 + [3000]]
    trainer = trainer_for(
        copy.deepcopy(reference), budget="2MiB", loss_fn=F.cross_entropy, callbacks=[steady]
    )
    trainer.fit(data)
    assert (steady.collectives["allgather_"], steady.pickles) == (2, False)
    assert_all_equal(trainer.added_strategies)
    assert trainer.added_strategies
    pairs = zip(data[::2], data[1::2], strict=True)
    train_plainly(reference, [list(map(torch.cat, zip(*pair, strict=True))) for pair in pairs])
    assert_same_weights(trainer.model, reference)


@case
def a_signal_to_one_process_stops_both(folder):
    trainer = build(callbacks=[lowmem.SaveState(folder)])
    if dist.get_rank():
        trainer.model.register_forward_hook(
            lambda *_: None if trainer.interrupted else signal.raise_signal(signal.SIGTERM)
        )
    trainer.fit(epochs=3)
    assert (trainer.step, trainer.interrupted) == (1, True)
    assert [path.name for path in folder.iterdir()] == ["000001-step-1"]


@case
def one_failure_stops_both_and_they_can_go_on(folder):
    def failing(model, batch):
        if dist.get_rank() and trainer.step == 1 and not failures:
            raise torch.OutOfMemoryError("out of memory")
        return classify(model, batch)

    failures, trainer = [], trainer_for(mlp(), forward_fn=failing, train_data=[labelled()] * 6)
    with pytest.raises(
        torch.OutOfMemoryError if dist.get_rank() else lowmem.LowmemError, match="out of memory"
    ):
        trainer.fit()
    failures.append(None)
    trainer.fit()
    assert_all_equal((trainer.step, flat(trainer.model.parameters()).tolist()))
    trainer.strategies = [Shard()]
    trainer.fit()
    with pytest.raises(lowmem.LowmemError, match="Cannot save"), files_limited_to(2000):
        trainer.save(folder)


@case
def a_loss_that_is_not_finite_in_one_process_is_skipped_in_both(folder):
    model, (inputs, target) = mlp(), labelled()
    before = copy.deepcopy(model)
    with warnings.catch_warnings(action="ignore"):
        trainer_for(model, forward_fn=classify).fit([(inputs, target), (inputs * torch.nan, target)])
    assert_same_state(model, before)


def main(root, pattern=""):
    warnings.simplefilter("error", lowmem.LowmemWarning)
    warnings.filterwarnings("ignore", ".*(saves next to nothing|no blocks to gather)")
    trainer = lowmem.Trainer(mlp(), progress=True, loss_fn=F.cross_entropy)
    trainer.fit([labelled()] * 2)
    print(f"is_main {trainer.is_main}", flush=True)
    outcomes = {}
    for number, (name, run) in enumerate(CASES.items()):
        if re.search(pattern, name):
            seed()
            try:
                run(Path(root) / str(number))
                outcomes[name] = None
            except BaseException:
                outcomes[name] = traceback.format_exc()
            (Path(root) / f"outcomes-{dist.get_rank()}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
