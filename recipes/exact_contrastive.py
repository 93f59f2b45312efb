"""Contrastive and Dice losses couple the samples of a batch. Micro-batches change them; tiles do not.

python recipes/exact_contrastive.py [--small]
"""

import argparse
import copy
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from lowmem import CheckpointTiles, GradientAccumulation

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true")
small = parser.parse_args().small
side, batch_sizes = (24, [16]) if small else (32, [64, 256, 1024])
TILE = 4 if small else 16


def layers(inputs, outputs, norm):
    return [nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.GELU()]


def contrastive_job(samples):
    """Two views of each image. Every other image of the batch is a negative."""
    trunk = [*layers(3, 32, nn.GroupNorm(4, 32)), *layers(32, 32, nn.GroupNorm(4, 32))]
    model = nn.Sequential(*trunk, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 32))
    images = torch.randn(samples, 3, side, side)

    def loss(model, views):
        first, second = (F.normalize(model(view), dim=1) for view in views)
        return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))

    return model, (images, images + 0.5 * torch.randn_like(images)), loss


def dice_job(samples):
    """The overlap is pooled over the whole batch, and so are BatchNorm's statistics."""
    trunk = [*layers(3, 32, nn.BatchNorm2d(32)), *layers(32, 32, nn.BatchNorm2d(32))]
    model = nn.Sequential(*trunk, nn.Conv2d(32, 1, 1), nn.Sigmoid())
    images = torch.randn(samples, 3, side, side) + torch.randn(samples, 1, 1, 1)

    def loss(model, batch):
        predicted, masks = model(batch[0]), batch[1]
        return 1 - 2 * (predicted * masks).sum() / (predicted.sum() + masks.sum())

    return model, (images, (images[:, :1] > 1.5).float()), loss


def step(model, batch, loss, strategies):
    """The gradients of one step, and its peak in MiB."""
    gradients = []
    with lowmem.measure("cpu") as memory:
        model, batch = copy.deepcopy((model, batch))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.register_step_pre_hook(lambda *_: gradients.extend(w.grad for w in model.parameters()))
        with lowmem.apply(model, strategies, optimizer=optimizer, forward_fn=loss) as runner:
            runner.step(batch)
    return torch.cat([each.flatten() for each in gradients]), memory.peak_bytes / 2**20


# Accumulation rightly warns that it changes these losses. The table shows by how much.
warnings.simplefilter("ignore", lowmem.LowmemWarning)
print(f"{'loss':<12}{'batch':>6}  {'strategy':<15}{'peak MiB':>9}{'gradient error':>16}")
for name, job in (("contrastive", contrastive_job), ("Dice", dice_job)):
    for samples in batch_sizes:
        torch.manual_seed(0)
        model, batch, loss = job(samples)
        sets = {
            "plain": [],
            "micro-batches": [GradientAccumulation(micro_batch_size=TILE)],
            "tiles": [CheckpointTiles("forward", tile_size=TILE)],  # The whole model is one block.
        }
        results = {label: step(model, batch, loss, strategies) for label, strategies in sets.items()}
        exact = results["plain"][0]
        for label, (gradient, peak) in results.items():
            error = (gradient - exact).norm() / exact.norm()
            print(f"{name:<12}{samples:>6}  {label:<15}{peak:>9.1f}{error:>16.1e}")
