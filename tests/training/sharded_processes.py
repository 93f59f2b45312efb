"""Shard beside other strategies, in real processes. test_shard.py launches each kind of case once."""

import copy
import json
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load
from torch import nn

import lowmem
from lowmem import (
    CheckpointBlocks,
    CheckpointSequential,
    CheckpointTiles,
    GradientAccumulation,
    OffloadActivations,
    OffloadOptimizer,
    OffloadWeights,
    Shard,
)
from lowmem._torch.modes import is_fake
from lowmem.base.sizes import parse_size
from tests.support import assert_same_state, classify, labelled, mlp, peak_of, seed, sgd, train_plainly
from tests.training.two_processes import Block, assert_same_weights

CASES = {"short": {}, "long": {}}


def cases(*, short=(), **variants):
    """The variants that are not named in `short` run only among the long tests."""

    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            key = f"{function.__name__}{name and f'[{name}]'}"
            CASES["short" if name in short else "long"][key] = partial(function, *arguments)

    return register


def blocks(width=16, depth=3):
    return nn.Sequential(nn.Linear(8, width), *(Block(width) for _ in range(depth)), nn.Linear(width, 4))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def trainer_for(model, strategies, optimizer=sgd, **options):
    options |= {"optimizer": optimizer(model), "loss_fn": F.cross_entropy, "device": "cpu"}
    return lowmem.Trainer(model, [Shard(), *strategies], **options)


def in_turn(*sizes):
    """The processes' batches, and those of a plain loop that makes the same updates."""
    data, count = list(map(labelled, sizes)), dist.get_world_size()
    updates = (data[start : start + count] for start in range(0, len(data), count))
    return data, [[torch.cat(parts) for parts in zip(*update, strict=True)] for update in updates]


def images():
    """Each sample's eight numbers become a row of 64 pixels."""
    stages = (nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.GELU()) for _ in range(3))
    stem = nn.Unflatten(1, (1, 8)), nn.Upsample(64), nn.Conv1d(1, 6, 1)
    return nn.Sequential(*stem, *stages, nn.Flatten(), nn.Linear(6 * 64, 4))


def in_place():
    """A linear layer returns a view for an input of three dimensions."""
    layers = mlp(activation=partial(nn.ReLU, inplace=True), inputs=4, outputs=2)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), *layers, nn.Flatten())


class Tapped(nn.Module):
    """Reads the middle of its layers, and leaves their last output unused."""

    def __init__(self):
        super().__init__()
        self.features, self.head = mlp(6)[:-1], nn.Linear(16, 4)

    def forward(self, x):
        taps = [x := layer(x) for layer in self.features]
        return self.head(taps[3] + taps[7])


@cases(
    short=("sequential", "tiles", "flat_tiles", "in_place", "tapped"),
    in_place=(in_place, CheckpointBlocks("2..5")),
    tapped=(Tapped, CheckpointBlocks("features.0..5", "features.6..11")),
    sequential=(blocks, CheckpointSequential()),
    tiles=(blocks, CheckpointTiles()),
    flat_sequential=(mlp, CheckpointSequential()),
    flat_tiles=(mlp, CheckpointTiles()),
    two_segments=(blocks, CheckpointSequential(2)),
    run_of_blocks=(blocks, CheckpointTiles("1..3", tile_size=4)),
    run_of_layers=(mlp, CheckpointTiles("0..3", tile_size=4)),
    inside_blocks=(blocks, CheckpointBlocks("*.inner")),
    slabs_or_samples=(images, CheckpointTiles()),
    slabs=(images, CheckpointTiles("3..5", dim=2)),
)
def each_process_cuts_its_own_batch(build, strategy, folder):
    # The first fits one tile in one process, the second is traced anew in one, and one has no third.
    reference, (data, joined) = build(), in_turn(1, 40, 33, 9, 12)
    trainer = trainer_for(copy.deepcopy(reference), [strategy])
    assert trainer.fit(data).losses == pytest.approx(train_plainly(reference, joined), rel=1e-5)
    assert_same_weights(trainer.model, reference)


@cases(blocks=(partial(blocks, 32, 5),), flat=(partial(mlp, 9, 32, activation=nn.GELU),))
def recomputing_saves_memory(build, folder):
    def peak(*strategies):
        return peak_of(lambda: trainer_for(build(), strategies).fit(data))

    data = in_turn(2000, 1500)[0]
    plain, checkpointed, tiled = peak(), peak(CheckpointSequential()), peak(CheckpointTiles())
    assert checkpointed < 0.65 * plain
    assert tiled < 0.9 * checkpointed


@cases(short=("",))
def a_weight_that_the_loss_took_before_sharding_is_refused(folder):
    def penalized(output, target):
        return F.cross_entropy(output, target) + weight.square().sum()

    weight = (model := blocks())[0].weight
    with pytest.raises(lowmem.ConfigError, match="from before Shard"):
        lowmem.Trainer(model, [Shard()], loss_fn=penalized, device="cpu").fit(in_turn(4, 4)[0])


@cases()
def strategies_may_change_once_the_model_is_sharded(folder):
    reference, (data, joined) = nn.Sequential(blocks(71), nn.Linear(4, 4)), in_turn(9, 2)
    trainer = trainer_for(copy.deepcopy(reference), [])
    changes = [[], [OffloadWeights(), OffloadOptimizer(), CheckpointBlocks("0")], [CheckpointTiles()]]
    for epoch, strategies in enumerate(changes, 1):
        trainer.strategies = [Shard(), *strategies]
        trainer.fit(data, epochs=epoch)
    train_plainly(reference, joined * 3)
    assert_same_weights(trainer.model, reference)


@cases(
    short=("everything",),
    state=([OffloadOptimizer()],),
    everything=([OffloadWeights(), OffloadOptimizer(), OffloadActivations(), CheckpointSequential()],),
    weights=([OffloadWeights(), GradientAccumulation(micro_batch_size=4)],),
)
def offloaded_shards_train_save_and_resume(strategies, folder):
    def make(strategies):
        return trainer_for(copy.deepcopy(start), strategies, adam, max_grad_norm=0.5, train_data=data)

    def clip(*_):
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)

    start, (data, joined) = blocks(71, 2), in_turn(7, 3)  # The processes get different numbers of rows.
    optimizer = adam(reference := copy.deepcopy(start))
    optimizer.register_step_pre_hook(clip)
    train_plainly(reference, joined * 3, optimizer=optimizer)
    unbroken = make(strategies)
    unbroken.fit()
    unbroken.save(folder)
    unbroken.fit(epochs=3)
    for resumed_with, tolerance in ((strategies, 0), ([], 1e-4)):
        resumed = make(resumed_with)
        resumed.load(folder)
        resumed.fit(epochs=3)
        torch.testing.assert_close(saved(resumed, folder), saved(unbroken, folder), rtol=0, atol=tolerance)
    torch.testing.assert_close(saved(unbroken, folder), reference.state_dict(), rtol=0, atol=1e-4)


def saved(trainer, folder):
    lowmem.save_weights(trainer.model, path := folder.with_suffix(".safetensors"))
    return load(path.read_bytes())


def from_file(build, path):
    """A meta model with the weights of a whole one, which is returned too."""
    reference = build()
    if not dist.get_rank():
        lowmem.save_weights(reference, path)
    dist.barrier()
    with torch.device("meta"):
        model = build()
    lowmem.load_weights(model, path)
    return model, reference


@cases(short=("",))
def a_meta_model_needs_weights_in_every_process(folder):
    (model, reference), (data, joined) = from_file(partial(blocks, 64, 2), folder), in_turn(4, 3)
    with torch.device("meta"):
        empty = blocks(64, 2)
    with pytest.raises(lowmem.ConfigError, match=r"meta device in process 1.*load_weights"):
        trainer_for(empty if dist.get_rank() else model, []).fit(data)
    trainer_for(model, []).fit(data)
    train_plainly(reference, joined)
    assert_same_weights(model, reference)


@cases(
    frozen=(False, [], 0.9),
    state_offloaded=(True, [OffloadOptimizer()], 1.45),
    all_offloaded=(True, [OffloadOptimizer(), OffloadWeights()], 0.48),
)
def a_model_in_files_is_never_whole(trains, strategies, most, folder):
    """A process's weights, gradients and momentum would each take half of the whole weights' bytes."""
    (model, reference), (data, joined) = from_file(partial(blocks, 128, 40), folder), in_turn(4, 3)
    for each in (model, reference):
        each[:-1].requires_grad_(trains)
    trainer = trainer_for(model, strategies)
    assert peak_of(partial(trainer.fit, data)) < most * sum(each.nbytes for each in reference.parameters())
    train_plainly(reference, joined)
    torch.testing.assert_close(saved(trainer, folder), reference.state_dict())


def gathered(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


@cases(
    short=("one_plan",),
    one_plan=(partial(blocks, 32, 2), "2500KiB", (900, 1200)),
    growing=(partial(blocks, 32, 6), "4MiB", (600, 900, 2000, 500, 1000)),
    flat=(partial(mlp, 9, 64), "3MiB", (600, 900, 2000, 500, 1000)),
    weights=(partial(blocks, 96, 40), "10MiB", (4, 3, 4, 3)),
)
def each_process_keeps_a_budget(build, budget, sizes, folder):
    def run():
        trainers.append(trainer_for(copy.deepcopy(reference), [], adam, budget=budget))
        trainers[0].fit(data, validation)

    reference, trainers, (data, joined) = build(), [], in_turn(*sizes)
    validation, (all_samples,) = in_turn(8 * max(sizes), 3 * max(sizes))
    # The meter misses what gloo's own threads free, which is a few of a block's messages.
    unseen = 6 * sum(each.nbytes for each in reference[2].parameters())
    assert peak_of(run) <= parse_size(budget) + unseen
    assert gathered(added := trainers[0].added_strategies) == [added] * 2 != [[], []]
    train_plainly(reference, joined, optimizer=adam(reference))
    assert_same_weights(trainers[0].model, reference, 1e-4)
    expected = classify(reference, all_samples).item()
    assert trainers[0].history.epochs[0]["val_loss"] == pytest.approx(expected, rel=1e-4)


@cases()
def one_process_plans_and_a_resumed_run_keeps_its_plan(folder):
    def noted(model, batch):
        if is_fake(next(model.parameters())):  # A trial would take back any note but a file.
            note.touch()
        return classify(model, batch)

    def make(budget="2MiB"):
        options = {"optimizer": adam(model := copy.deepcopy(start)), "forward_fn": noted, "device": "cpu"}
        return lowmem.Trainer(model, [Shard()], budget=budget, train_data=data, **options)

    start, data = blocks(32, 4), in_turn(500, 900, 800, 700)[0]
    note = folder.with_suffix(f".planned-by-{dist.get_rank()}")
    with pytest.raises(lowmem.BudgetError, match="No plan fits"):
        (refused := make("20KiB")).fit()
    assert_same_state(refused.model, start)
    unbroken = make()
    unbroken.fit()
    assert gathered(note.exists()) == [False, True]
    note.unlink(missing_ok=True)
    unbroken.save(folder)
    unbroken.fit(epochs=2)
    resumed = make()
    resumed.load(folder)
    resumed.fit(epochs=2)
    assert not note.exists()
    assert_same_weights(resumed.model, unbroken.model, 0)


@cases()
def plan_gives_the_step_of_one_process(folder):
    model, batch = blocks(128, 24), labelled(4)
    options = {"loss_fn": F.cross_entropy, "optimizer": adam(model), "device": "cpu"}
    alone, shared = (
        lowmem.plan(model, batch, "1GiB", strategies=each, **options) for each in ([], [Shard()])
    )
    assert (shared.strategies, shared.measured) == ([Shard()], False)
    assert 0.5 * alone.peak_bytes < shared.peak_bytes < 0.6 * alone.peak_bytes
    assert "OffloadOptimizer" in str(lowmem.plan(model, batch, "11MiB", strategies=[Shard()], **options))
    with pytest.raises(lowmem.ConfigError, match=r"lowmem\.plan"):
        lowmem.estimate(model, batch, strategies=[Shard()], **options)


@cases(
    budget=([], "3MiB"),
    tiles=([CheckpointTiles(), OffloadWeights(), lowmem.ChunkedLoss()], None),
)
def a_language_model_trains_from_its_folder(strategies, budget, folder):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, tie_word_embeddings=True, use_cache=False, **sizes)
    reference, tokens = transformers.LlamaForCausalLM(config), torch.randint(128, (14, 32))
    reference.save_pretrained(folder)
    dist.barrier()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    lowmem.load_weights(model, folder)
    data = [{"input_ids": each, "labels": each} for each in tokens.split([11, 3])]
    options = {"optimizer": sgd(model), "budget": budget, "device": "cpu"}
    trainer = lowmem.Trainer(model, [Shard(), *strategies], **options)
    trainer.fit(data, data, epochs=2)
    train_plainly(reference, [tokens] * 2, lambda each, batch: each(batch, labels=batch).loss)
    torch.testing.assert_close(saved(trainer, folder), reference.state_dict())
    assert strategies or trainer.added_strategies


def main(root, kind, pattern=""):
    warnings.simplefilter("error", lowmem.LowmemWarning)
    warnings.filterwarnings("ignore", ".*saves next to nothing")
    dist.init_process_group("gloo")
    outcomes = {}
    for number, (name, run) in enumerate(CASES[kind].items()):
        if pattern in name:
            seed()
            try:
                run(Path(root) / str(number))
                outcomes[name] = None
            except BaseException:
                outcomes[name] = traceback.format_exc()
            (Path(root) / f"outcomes-{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
