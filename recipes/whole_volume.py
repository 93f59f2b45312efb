"""Trains a MONAI network on one whole scan, and then segments a larger one, with no patches and no seams.

python recipes/whole_volume.py [--small] [--budget 512MiB]
"""

import argparse

import torch
from monai.losses import DiceLoss
from monai.networks.nets import BasicUNet
from torch import Tensor

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true")
parser.add_argument("--budget", help="by default, half of the plain peak in training")
options = parser.parse_args()
shape, larger_shape = ((128, 128, 16), (256, 160, 16)) if options.small else ((128, 128, 64), (192, 192, 64))
width = 8 if options.small else 16


def scan(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """A bright ellipsoid in noise, and its mask. For one of MONAI's MetaTensors, call `as_tensor()`."""
    axes = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in shape), indexing="ij")
    mask = (sum(axis**2 for axis in axes) < 0.5).float()[None, None]
    return mask + 0.5 * torch.randn_like(mask), mask


def run(name: str, budget: int | str | None) -> tuple[int, Tensor]:
    torch.manual_seed(0)
    with lowmem.measure() as training:
        model = BasicUNet(in_channels=1, out_channels=1, features=[width * n for n in (1, 1, 2, 4, 8, 1)])
        trainer = lowmem.Trainer(model, loss_fn=DiceLoss(sigmoid=True), budget=budget, progress=False)
        history = trainer.fit([scan(shape)], max_steps=2)
    image, _ = scan(larger_shape)
    with lowmem.measure() as predicting:
        (logits,) = trainer.predict([image])
    print(
        f"{name:<9} Dice loss {history.losses[-1]:.4f}  peak {training.peak_bytes / 2**20:.0f} MiB"
        f"  predicting takes {predicting.peak_bytes / 2**20:.0f} MiB"
    )
    if trainer.added_strategies:
        print("Added:", trainer.added_strategies)
    return training.peak_bytes, logits


print(f"Training on {shape} voxels, and predicting on {larger_shape}")
plain_peak, plain_logits = run("Plain", None)
_, logits = run("Budgeted", options.budget or plain_peak // 2)
print(f"The predictions differ by at most {(logits - plain_logits).abs().max():.1e}")
