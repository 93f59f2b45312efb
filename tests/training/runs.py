"""One run with all that a resume can get wrong. As a script, it trains until it is killed."""

import os
import random
import signal
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lowmem


class Noisy(Dataset):
    def __init__(self, samples=22):
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(samples, 8, generator=generator)
        self.classes = torch.randint(4, (samples,), generator=generator)
        self.reads = 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.reads += 1
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.inputs[index] + 0.1 * noise, self.classes[index]


class Average(lowmem.Callback):
    def on_fit_start(self, trainer):
        if not hasattr(self, "weight"):
            self.weight = trainer.model[0].weight.detach().float().clone()

    def on_update(self, trainer):
        self.weight.lerp_(trainer.model[0].weight.detach().float(), 0.1)

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"].clone()


class StopAt(lowmem.Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, trainer):
        if trainer.step == self.step:
            trainer.stop()


def network():
    norm = nn.BatchNorm1d(16).eval()
    return nn.Sequential(nn.Linear(8, 16), norm, nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 4))


def build(seed=0, strategies=None, callbacks=(), data=None, optimizer=torch.optim.AdamW, **loader):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if strategies is None:
        strategies = [lowmem.GradientAccumulation(steps=2), lowmem.Autocast(torch.float16)]
    model = network()
    optimizer = optimizer(model.parameters(), lr=0.01)
    return lowmem.Trainer(
        model,
        strategies,
        train_data=DataLoader(Noisy(), **{"batch_size": 5, "shuffle": True} | loader)
        if data is None
        else data,
        val_data=DataLoader(Noisy(6), 4),
        loss_fn=F.cross_entropy,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8),
        scheduler_interval="update",
        callbacks=callbacks,
        device="cpu",
    )


def die_at_event(count):
    """SIGKILL at the count-th forward, or opening, linking, renaming or deleting of a saved file."""
    remaining = [count]

    def tick(*_):
        remaining[0] -= 1
        if remaining[0] == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    events = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link")
    sys.addaudithook(lambda event, details: event in events and "saves" in str(details[0]) and tick())
    return tick


def with_table(trainer):
    """Give it something frozen, in a file that its saves share."""
    trainer.model.register_buffer("table", torch.linspace(0, 1, 4096))
    return trainer


def train_until_killed(directory, count):
    trainer = build(callbacks=[lowmem.SaveState(f"{directory}/saves", every_steps=2, resume=True)])
    with_table(trainer).model.register_forward_hook(die_at_event(count))
    trainer.fit(epochs=4)
    lowmem.save_weights(trainer.model, f"{directory}/final.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    build()  # Children are forked with everything imported.
    for count in map(int, sys.argv[2:]):
        if (child := os.fork()) == 0:
            train_until_killed(sys.argv[1], count)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
