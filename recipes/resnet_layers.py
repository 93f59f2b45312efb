"""ResNet-18's memory layer by layer, then under mixed precision, checkpointing and both.

python recipes/resnet_layers.py [--small] [--out FOLDER]
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torchvision.models import resnet18

import lowmem
from lowmem import Autocast, CheckpointSequential

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true")
parser.add_argument("--out", type=Path, default=Path(), help="the folder for the pictures")
options = parser.parse_args()

samples, side = (16, 64) if options.small else (128, 224)
model = resnet18()
batch = torch.randn(samples, 3, side, side), torch.randint(1000, (samples,))
job = {"loss_fn": F.cross_entropy, "optimizer": torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)}

report = lowmem.profile(model, batch, **job)
print(report, end="\n\n")
report.plot(options.out / "resnet18-timeline.png")

sets = {
    "plain": [],
    "mixed precision": [Autocast()],
    "checkpointing": [CheckpointSequential()],
    "both": [CheckpointSequential(), Autocast()],
}
comparison = lowmem.compare(model, batch, sets, **job)
print(comparison)
comparison.plot(options.out / "resnet18-strategies.png")
