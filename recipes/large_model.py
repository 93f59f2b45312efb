"""Trains 1.74 billion parameters with exact fp32 Adam, where the plain loop needs over 26 GiB.

python recipes/large_model.py [--small] [--steps 3] [--directory FOLDER]

A GPU holds neither the weights nor Adam's state, which take 20 GiB of host memory. On a CPU, the weights
take 7 GiB of memory, and the state takes 13 GiB of disk.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--directory", help="keep what is offloaded in files on this folder's disk")
options = parser.parse_args()
samples, height, width, outputs = (8, 19, 22, 1000) if options.small else (100, 45, 43, 29_913)


class WideHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(a, b, 3, padding=1) for a, b in [(20, 50), (50, 25), (25, 10)]]
        self.body = nn.Sequential(
            *(layer for each in convolutions for layer in (each, nn.ReLU())), nn.Flatten()
        )
        self.heads = nn.ModuleList(nn.Linear(10 * height * width, outputs) for _ in range(3))

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images)
        return torch.cat([head(features) for head in self.heads], dim=1)


strategies = [lowmem.StepInBackward(), lowmem.OffloadOptimizer(options.directory)]
if torch.cuda.is_available():  # On a CPU, building the model has taken the weights' memory already.
    strategies.append(lowmem.OffloadWeights(directory=options.directory))

torch.manual_seed(0)
with lowmem.measure() as memory:
    model = WideHeads()
    trainer = lowmem.Trainer(
        model,
        strategies,
        train_data=[(torch.randn(samples, 20, height, width), torch.randn(samples, 3 * outputs))],
        loss_fn=F.mse_loss,
        optimizer=torch.optim.Adam(model.parameters(), lr=1e-4),
    )
    history = trainer.fit(max_steps=options.steps)
weights = sum(weight.nbytes for weight in model.parameters())
print("Losses:", *(f"{loss:.4f}" for loss in history.losses))
print(f"Peak {memory.peak_bytes / 2**20:.0f} MiB, for {weights / 2**20:.0f} MiB of weights")
