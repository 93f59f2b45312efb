"""One process of a sharded run, which test_shard.py starts on two nodes, kills, and starts again."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import lowmem
from tests.support import labelled, seed
from tests.training.sharded_processes import adam, blocks, trainer_for

EPOCHS, BATCH_SIZE, KILLED_AFTER = 2, 3, 5


def build():
    return blocks(71, 2)


def samples():
    """The last update of an epoch has a full batch, a short one, and none for two processes."""
    seed()
    return TensorDataset(*labelled(40))


def train(folder, name, *, is_killed=False):
    def die_in_backward(_, __, output):
        if trainer.step == KILLED_AFTER:
            output.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))

    with torch.device("meta"):
        model = build()
    lowmem.load_weights(model, folder / "start")
    if is_killed:
        model[-1].register_forward_hook(die_in_backward)
    strategies = [lowmem.CheckpointSequential(), lowmem.OffloadOptimizer()]
    saver = lowmem.SaveState(folder / f"saves of {name}", every_steps=1, resume=True)
    trainer = trainer_for(model, strategies, adam, callbacks=[saver])
    trainer.fit(DataLoader(samples(), BATCH_SIZE, shuffle=True), epochs=EPOCHS)
    lowmem.save_weights(model, folder / name)


def main(root, attempt):
    if attempt == "first":
        train(Path(root), "unbroken")
    train(Path(root), "resumed", is_killed=attempt == "first" and os.environ["RANK"] == "3")


if __name__ == "__main__":
    main(*sys.argv[1:])
