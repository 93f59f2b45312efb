"""Image classification with an average of the weights, early stopping and resume.

python recipes/image_classification.py [--epochs 40] [--out FOLDER]

Stop it with Ctrl-C, or kill it, and run it again: it ends with the same weights.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--out", type=Path, default=Path("runs/digits"))
options = parser.parse_args()


class Average(lowmem.Callback):
    """An exponential moving average of the weights, which is saved and resumed with the run."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(model).eval(), decay

    def on_fit_start(self, trainer: lowmem.Trainer) -> None:
        self.model.to(next(trainer.model.parameters()).device)

    def on_update(self, trainer: lowmem.Trainer) -> None:
        pairs = zip(self.model.state_dict().values(), trainer.model.state_dict().values(), strict=True)
        for average, present in pairs:
            average.lerp_(present, 1 - self.decay) if average.is_floating_point() else average.copy_(present)

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)


def stage(channels_in: int, channels_out: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.BatchNorm2d(channels_out), nn.ReLU()
    )


torch.manual_seed(0)
digits = load_digits()
images = TensorDataset(torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target))
train, validation = random_split(images, [0.8, 0.2])
model = nn.Sequential(
    stage(1, 16), *(stage(16, 16) for _ in range(3)), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1024, 10)
)
average = Average(model, decay=0.8)

trainer = lowmem.Trainer(
    model,
    [lowmem.CheckpointSequential()],
    train_data=DataLoader(train, 64, shuffle=True),
    val_data=DataLoader(validation, 256),
    loss_fn=F.cross_entropy,
    eval_fn=lambda _, batch: (average.model(batch[0]), batch[1]),
    metrics={"accuracy": lambda output, target: (output.argmax(1) == target).float().mean()},
    callbacks=[average, lowmem.EarlyStopping(patience=4), lowmem.SaveState(options.out, resume=True)],
)
history = trainer.fit(epochs=options.epochs)
if not trainer.interrupted:
    lowmem.save_weights(average.model, options.out / "average.safetensors")
    history.plot(options.out / "history.png")
    print(f"{trainer.epoch} epochs; the average's accuracy is {history.epochs[-1]['val_accuracy']:.1%}")
