"""Saves memory in a training loop without changing a line of it.

python recipes/untouched_loop.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import lowmem

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def your_loop(model: nn.Module) -> float:
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        inputs = torch.randn(4096, 64, device=device)
        loss = F.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


for strategies in ([], [lowmem.CheckpointSequential()], [lowmem.OffloadActivations()]):
    torch.manual_seed(0)
    with lowmem.measure(device) as memory:
        layers = [layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1))]
        model = nn.Sequential(*layers).to(device)
        with lowmem.apply(model, strategies):  # The one new line.
            loss = your_loop(model)
    print(f"{strategies!s:26} loss {loss:.7f}  peak {memory.peak_bytes / 2**20:.1f} MiB")
