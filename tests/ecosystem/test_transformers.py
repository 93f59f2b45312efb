import tempfile
from functools import cache

import pytest
import torch
import transformers

import lowmem
from tests import architectures
from tests.ecosystem import hosts
from tests.ecosystem.hosts import AUTOCAST, BLOCKS, CHUNKED, COMPRESS, HALF, OFFLOAD, SEQUENTIAL
from tests.support import flat, seed

pytestmark = pytest.mark.xdist_group("transformers")  # The plain runs are shared.

TILES = lowmem.CheckpointTiles("model.layers", tile_size=8)
ROUNDING = lowmem.CompressActivations(bits=8)


def build(name="llama"):
    seed()
    return getattr(architectures, name)(vocab_size=300)


def train(model, strategies, **settings):
    """Each update is followed by an evaluation and a save, and the best save is loaded at the end."""
    seed()
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(32) > 4 + index, -100)}
        for index, ids in enumerate(torch.randint(300, (32, 32)))
    ]
    settings |= {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "per_device_train_batch_size": 16}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        hosts.recorded(model) as run,
        lowmem.apply(model, strategies),
    ):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings),
            train_dataset=rows,
            eval_dataset=rows[:2],
            compute_metrics=lambda result: {"spread": float(result.predictions.std())},
        )
        trainer.train()
    logged = next(entry for entry in trainer.state.log_history if "eval_loss" in entry)
    run.evaluation = logged["eval_loss"], logged["eval_spread"]
    return run


@cache
def plain(name="llama", **settings):
    return train(build(name), [], **settings)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("llama", each) for each in (BLOCKS, SEQUENTIAL, TILES, ROUNDING, OFFLOAD, CHUNKED, AUTOCAST)]
    + [("lora", each) for each in (BLOCKS, OFFLOAD, CHUNKED, AUTOCAST)],
    ids=repr,
)
def test_trains_evaluates_and_saves_as_without(name, strategy):
    run = train(build(name), [strategy, lowmem.NoGrad()])
    run.assert_follows(plain(name), strategy, peak_share=0.9)
    assert run.evaluation == pytest.approx(plain(name).evaluation, rel=1e-5 if strategy.exact else 0.01)


@pytest.mark.parametrize("strategy", [SEQUENTIAL, OFFLOAD, CHUNKED], ids=repr)
def test_beside_the_trainers_own_checkpointing_and_accumulation(strategy):
    settings = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    train(build(), [strategy], **settings).assert_follows(plain(**settings), peak_share=0.97)


@pytest.mark.parametrize(
    ("strategy", "reason"), [(BLOCKS, "gradient_checkpointing"), (COMPRESS, "frees")], ids=repr
)
def test_what_adds_nothing_to_its_checkpointing_warns(strategy, reason):
    settings = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    with pytest.warns(lowmem.LowmemWarning, match=reason):
        run = train(build(), [strategy], **settings)
    run.assert_follows(plain(**settings))


def test_under_the_trainers_bf16():
    train(build(), [BLOCKS], bf16=True).assert_follows(plain(bf16=True), peak_share=0.9)


@pytest.mark.parametrize("strategy", hosts.NEEDING_THE_RUNNER, ids=repr)
def test_what_needs_the_runner_is_refused_before_any_update(strategy):
    model = build()
    with pytest.raises(lowmem.ConfigError, match=r"Runner\.step.*lowmem\.Trainer") as error:
        train(model, [strategy])
    assert ("has cast the weights" in str(error.value)) == (strategy == HALF)
    assert torch.equal(hosts.weights_of(model), flat(each.to(model.dtype) for each in build().parameters()))
