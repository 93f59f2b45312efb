"""Train a small ResNet on scikit-learn's handwritten digits, plainly and then in less memory.

python recipes/quickstart.py [--epochs 6] [--runs plain ...]
"""

import argparse
import gc
import time
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lowmem
from lowmem import Autocast, CheckpointSequential, GradientAccumulation, Trainer

RUNS: dict[str, dict[str, Any]] = {
    "plain": {},
    "a 96 MiB budget (exact)": {"budget": "96MiB"},
    "checkpointing (exact)": {"strategies": [CheckpointSequential()]},
    "micro-batches (exact)": {"strategies": [GradientAccumulation(micro_batch_size=64)]},
    "checkpointing + autocast": {"strategies": [CheckpointSequential(), Autocast()]},
}


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        # GroupNorm treats each sample alone, so micro-batches are exact. BatchNorm would not be.
        self.norm = nn.GroupNorm(4, channels)
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.gelu(self.first(F.gelu(self.norm(x)))))


def build_model() -> nn.Module:
    blocks = [Residual(16) for _ in range(8)]
    head = [nn.AvgPool2d(4), nn.Flatten(), nn.Linear(16 * 4 * 4, 10)]
    return nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), *blocks, *head)


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,797 real images, enlarged from 8 to 16 pixels a side. Every fifth is held out."""
    data = load_digits()
    images = F.interpolate(torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1, scale_factor=2)
    labels, held_out = torch.tensor(data.target), torch.arange(len(images)) % 5 == 0
    return TensorDataset(images[~held_out], labels[~held_out]), TensorDataset(
        images[held_out], labels[held_out]
    )


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def train(options: dict[str, Any], epochs: int) -> str:
    torch.manual_seed(0)
    train_set, test_set = digits()
    gc.collect()
    held = torch.cuda.memory_allocated()  # cuBLAS keeps its workspaces from the first run, and all use them.
    with lowmem.measure() as memory:  # Two steps, since the optimizer's state only exists in the second.
        trainer = Trainer(
            build_model(),
            train_data=DataLoader(train_set, batch_size=256, shuffle=True),
            loss_fn=F.cross_entropy,
            metrics={"accuracy": accuracy},
            **options,
        )
        trainer.fit(max_steps=2)
    start = time.perf_counter()
    trainer.fit(epochs=epochs)
    seconds = time.perf_counter() - start
    scores = trainer.evaluate(DataLoader(test_set, batch_size=256))
    return f"{scores['accuracy']:10.1%}{(held + memory.peak_bytes) / 2**20:10.1f}{seconds:10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--runs", nargs="+", default=[""], help="only the runs whose names start so")
    asked = parser.parse_args()
    print(f"{'':26}{'accuracy':>10}{'peak MiB':>10}{'seconds':>10}")
    for name, options in RUNS.items():
        if name.startswith(tuple(asked.runs)):
            print(f"{name:26}{train(options, asked.epochs)}")


if __name__ == "__main__":
    main()
