"""Why checkpointing does nothing for a model whose memory is its weights.

python recipes/wide_heads.py [--small] [--out FOLDER]
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true")
parser.add_argument("--out", type=Path, default=Path(), help="the folder for the picture")
options = parser.parse_args()
samples, outputs = (10, 400) if options.small else (100, 3258)


class WideHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(a, b, 3, padding=1) for a, b in [(20, 50), (50, 25), (25, 10)]]
        self.body = nn.Sequential(
            *(layer for each in convolutions for layer in (each, nn.ReLU())), nn.Flatten()
        )
        self.heads = nn.ModuleList(nn.Linear(10 * 19 * 22, outputs) for _ in range(3))

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images)
        return torch.cat([head(features) for head in self.heads], dim=1)


model = WideHeads()
batch = torch.randn(samples, 20, 19, 22), torch.randn(samples, 3 * outputs)
job = {"loss_fn": F.mse_loss, "optimizer": torch.optim.Adam(model.parameters())}

report = lowmem.profile(model, batch, **job)
print(report, end="\n\n")
report.plot(options.out / "wide-heads-timeline.png")

sets = {"plain": [], "checkpointing": [lowmem.CheckpointSequential()], "half": [lowmem.Half(torch.bfloat16)]}
print(lowmem.compare(model, batch, sets, **job))
