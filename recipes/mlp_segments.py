"""A deep MLP in 2 to 16 segments and in blocks named by hand. More segments are not always better.

python recipes/mlp_segments.py [--small]
"""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from lowmem import CheckpointBlocks, CheckpointSequential, Half

samples, shrink = (2000, 10) if "--small" in sys.argv else (25_000, 1)
widths = [2, *(width // shrink for width in [200, 500, *[1000] * 9, 500, 200, 100, 50]), 2]
layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
model = nn.Sequential(*layers[:-1])
bits = torch.randint(2, (samples, 2))
batch = bits.float(), bits.sum(1) % 2

sets = {
    "plain": [],
    **{f"{count} segments": [CheckpointSequential(count)] for count in range(2, 17)},
    "blocks by hand": [CheckpointBlocks("0..7", "8..15", "16..23")],
    "chosen by lowmem": [CheckpointSequential()],
}
print(f"{'peak MiB':18}{'fp32':>9}{'half':>9}")
peaks = {}
for name, strategies in sets.items():
    reports = [
        lowmem.profile(model, batch, [*strategies, *precision], loss_fn=F.cross_entropy)
        for precision in ([], [Half(torch.bfloat16)])
    ]
    peaks[name] = [report.peak_bytes / 2**20 for report in reports]
    print(f"{name:18}{peaks[name][0]:9,.1f}{peaks[name][1]:9,.1f}", flush=True)

best = min((name for name in peaks if "segments" in name), key=lambda name: round(peaks[name][0], 1))
print(f"The best count is {best}: fewer recompute too much at once, and more keep too many inputs.")
