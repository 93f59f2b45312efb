"""One script for one process or several, on GPUs or CPUs.

python recipes/two_processes.py
torchrun --standalone --nproc-per-node 2 recipes/two_processes.py [--shard]
accelerate launch --multi_gpu --num_processes 2 recipes/two_processes.py [--shard]
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--shard", action="store_true", help="divide the weights and the optimizer's state")
parser.add_argument("--epochs", type=int, default=8)
options = parser.parse_args()

torch.manual_seed(0)  # So that every process splits the data alike.
digits = load_digits()
samples = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
train, validation = random_split(samples, [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10))

trainer = lowmem.Trainer(
    model,
    [lowmem.Shard()] if options.shard else [],
    train_data=DataLoader(train, batch_size=32, shuffle=True),  # 32 in each process.
    val_data=DataLoader(validation, batch_size=128),
    loss_fn=F.cross_entropy,
    metrics={"accuracy": lambda output, target: (output.argmax(1) == target).float().mean()},
)
history = trainer.fit(epochs=options.epochs)
if trainer.is_main:
    print(f"{trainer.step} updates; accuracy {history.epochs[-1]['val_accuracy']:.1%}")
