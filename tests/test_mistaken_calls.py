"""Calls that a newcomer gets wrong are answered with the call to write."""

import copy
import io
import re

import pytest
import torch

import lowmem
from tests.support import classify, labelled, mlp, sgd


@pytest.mark.parametrize(
    ("name", "args", "fix"),
    [
        ("GradientAccumulation", [4], "(steps=4) or GradientAccumulation(micro_batch_size=4)"),
        ("GradientAccumulation", [4, 8], "GradientAccumulation(steps=4, micro_batch_size=8)"),
        ("CheckpointSequential", [4, "encoder"], "CheckpointSequential(4, path='encoder')"),
        ("CheckpointTiles", [4], "CheckpointTiles(tile_size=4)"),
        ("CheckpointBlocks", [4], "CheckpointSequential(4)"),
        ("StepInBackward", [sgd(mlp())], "Write StepInBackward(), and give the model and the optimizer"),
        ("Shard", [mlp()], "Write Shard()"),
        ("SaveState", ["runs", 100], "SaveState('runs', every_steps=100)"),
        ("EarlyStopping", [3, "accuracy", "max"], "EarlyStopping(3, monitor='accuracy', mode='max')"),
    ],
)
def test_an_argument_without_its_name(name, args, fix):
    with pytest.raises(lowmem.ConfigError, match=re.escape(fix)):
        getattr(lowmem, name)(*args)


def applied():
    model = mlp()
    return lowmem.apply(model, [], optimizer=sgd(model), forward_fn=classify)


def test_backward_on_a_steps_loss():
    with pytest.raises(lowmem.ConfigError, match=r"Remove your own backward\(\)"), applied() as runner:
        runner.step(labelled()).backward()
    with pytest.raises(RuntimeError, match=r"Remove your own backward\(\)"), applied() as runner:
        (runner.step(labelled()) / 4).backward()


def test_a_steps_loss_is_still_a_plain_tensor():
    with applied() as runner:
        loss = runner.step(labelled())
    assert type(loss) is torch.Tensor
    assert not loss.requires_grad
    torch.save([loss, copy.deepcopy(loss)], file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True) == [loss, loss]
