"""The jobs that record.py saved and that the tests resume. Changing one breaks its fixture.

Stochastic rounding turns a difference in the last bit into a whole step. So the jobs that use it round
only what every CPU computes alike, and no matrix product comes before the rounding.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lowmem

FIXTURES = Path(__file__).parent / "fixtures" / "0.1.0"
SMALLEST_PACKED = 4096  # The state of a smaller weight is neither quantized nor offloaded.

sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
adamw = partial(torch.optim.AdamW, lr=0.01)


def integers(seed, limit, *shape):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(seed))


def numbers(seed, *shape):
    """These are the same on every CPU, which those of randn are not."""
    return (integers(seed, 2**12, *shape) - 2**11) / 2**10


def pairs(sizes, inputs, targets=None):
    return [
        (numbers(2 * seed, size, *inputs), numbers(2 * seed + 1, size, *(targets or inputs)))
        for seed, size in enumerate(sizes)
    ]


def digest(tensor):
    content = bytes(tensor.detach().contiguous().view(-1).view(torch.uint8).tolist())
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(content).hexdigest()[:16]}"


def digests(model, optimizer):
    found = {name: digest(tensor) for name, tensor in model.state_dict().items()}
    for name, weight in model.named_parameters():
        state = optimizer.state.get(weight, {})
        found |= {f"{name}: {key}": digest(value) for key, value in state.items()}
        if weight.grad is not None:
            found[f"{name}: grad"] = digest(weight.grad)
    return found


class Gains(nn.Module):
    """One weight is large enough for its state to be packed, and the other is not."""

    def __init__(self):
        super().__init__()
        self.large = nn.Parameter(numbers(100, SMALLEST_PACKED))
        self.small = nn.Parameter(numbers(101, 16))

    def forward(self, inputs):
        return inputs * torch.cat([self.large, self.small])


class Doubling(nn.Linear):
    def forward(self, inputs):
        return super().forward(2 * inputs)  # This makes an activation, which the batch itself is not.


class Gates(nn.Module):
    """Backward needs only the signs of most activations, and BatchNorm rules out micro-batches."""

    def __init__(self):
        super().__init__()
        self.norm, self.first, self.last = nn.BatchNorm1d(4), nn.Linear(4, 16), nn.Linear(16, 4)

    def forward(self, inputs):
        hidden = self.first(self.norm(inputs))
        for _ in range(8):
            hidden = (hidden + 0.01).relu()
        return self.last(hidden)


def language_model():
    return nn.Sequential(nn.Embedding(32, 8), nn.Tanh(), nn.Linear(8, 512))


def tokens(sizes):
    return [(integers(size, 32, size), integers(size + 1, 512, size)) for size in sizes]


def normed_blocks():
    def block():
        first, last = nn.Linear(4, 32, bias=False), nn.Linear(32, 4, bias=False)
        return nn.Sequential(first, nn.BatchNorm1d(32), nn.GELU(), last)

    return nn.Sequential(*(block() for _ in range(4)))


def uneven_chain():
    def stage():
        return nn.Upsample(scale_factor=16), nn.Tanh(), nn.AvgPool1d(16)

    start = nn.Conv1d(2, 16, 1), nn.Tanh(), nn.AvgPool1d(16), nn.BatchNorm1d(16)
    return nn.Sequential(*start, *stage(), *stage(), *stage(), nn.Conv1d(16, 2, 1))


def wide_layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh()) for _ in range(6)))


def small_network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def shuffled_loader():
    return DataLoader(TensorDataset(*pairs([32], [8], [4])[0]), batch_size=8, shuffle=True)


class Calls:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": torch.tensor(self.count)}

    def load_state_dict(self, state):
        self.count = int(state["count"])


@dataclass(frozen=True)
class FadeIn(lowmem.Strategy):
    """A user's own strategy, whose effect depends on its state."""

    def hooks(self, context):
        calls = Calls()

        def forward(call, *args, **kwargs):
            calls.count += 1
            return call(*args, **kwargs) * (calls.count / 8)

        return lowmem.Hooks(around_forward=forward, state=calls)


class Diary(lowmem.Callback):
    """A user's own callback, which notes what the budget added for each update."""

    def __init__(self):
        self.added = []

    def on_update(self, trainer):
        self.added.append(list(map(repr, trainer.added_strategies)))

    def state_dict(self):
        return {"added": self.added}

    def load_state_dict(self, state):
        self.added = list(state["added"])


class Planned(BaseException):
    """It is no Exception, so that the planner cannot take it for a model that fails to trace."""


@dataclass(frozen=True)
class TrainerJob:
    model: Callable
    data: Callable
    saved_at: int
    ends_at: int
    optimizer: Callable = sgd
    loss_fn: Callable = F.mse_loss
    strategies: tuple = ()
    budget: str | None = None
    planned_for_threads: int = 1
    stops_early: bool = False

    def build(self, callbacks=(), may_plan=True):
        def forward_fn(model, batch):
            loss = self.loss_fn(model(batch[0]), batch[1])
            # Each search for a plan runs backward on tensors without memory, which are of a subclass.
            if not may_plan and type(batch[0]) is not torch.Tensor:
                loss.grad_fn.register_prehook(refuse_to_plan)
            return loss

        def refuse_to_plan(_):
            raise Planned

        model, diary = self.model(), Diary()
        # No epoch improves by this much, so the end depends on the saved count and on no rounding.
        stopping = lowmem.EarlyStopping(3, min_delta=100.0)
        trainer = lowmem.Trainer(
            model,
            self.strategies,
            train_data=self.data(),
            val_data=pairs([8], [8], [4]) if self.stops_early else None,
            forward_fn=forward_fn,
            optimizer=self.optimizer(model.parameters()),
            budget=self.budget,
            callbacks=[diary, *([stopping] if self.stops_early else []), *callbacks],
            device="cpu",
            progress=False,
        )

        def facts():
            return {
                "step": trainer.step,
                "epoch": trainer.epoch,
                "losses": list(trainer.history.losses),
                "epochs": [
                    {name: value for name, value in each.items() if name != "seconds"}
                    for each in trainer.history.epochs
                ],
                "best": stopping.best,
                "added_by_update": list(diary.added),
            }

        return trainer, facts

    def start(self, path):
        """Trains from the beginning, saves into `path`, and returns what was saved."""
        # SaveState puts its saves in numbered folders, which later releases must find too.
        trainer, facts = self.build([lowmem.SaveState(path, keep=1)] if self.stops_early else [])
        trainer.fit(max_steps=self.saved_at)
        if not self.stops_early:
            trainer.save(path)
        return facts() | {"tensors": digests(trainer.model, trainer.optimizer)}

    def resume(self, path, may_plan=False):
        trainer, facts = self.build(may_plan=may_plan)
        trainer.load(path)
        loaded = facts() | {"tensors": digests(trainer.model, trainer.optimizer)}
        before = flat_weights(trainer.model)
        trainer.fit(max_steps=self.ends_at)
        return Resumed(loaded, before, facts(), trainer.model)


@dataclass(frozen=True)
class RunnerJob:
    model: Callable
    data: Callable
    saved_at: int
    forward_fn: Callable
    strategies: tuple
    optimizer: Callable = sgd

    def build(self):
        model = self.model()
        optimizer = self.optimizer(model.parameters())
        applied = lowmem.apply(model, self.strategies, optimizer=optimizer, forward_fn=self.forward_fn)
        return model, optimizer, applied

    def start(self, path):
        model, optimizer, applied = self.build()
        with applied as runner:
            for batch in self.data()[: self.saved_at]:
                runner.step(batch)
            parts = {"model": model, "optimizer": optimizer, "runner": runner}
            path.mkdir()
            torch.save({name: part.state_dict() for name, part in parts.items()}, path / "loop.pt")
            return {"step": runner.updates, "tensors": digests(model, optimizer)}

    def resume(self, path):
        model, optimizer, applied = self.build()
        saved = torch.load(path / "loop.pt", weights_only=True)
        with applied as runner:
            for name, part in {"model": model, "optimizer": optimizer, "runner": runner}.items():
                part.load_state_dict(saved[name])
            loaded = {"step": runner.updates, "tensors": digests(model, optimizer)}
            before = flat_weights(model)
            losses = [float(runner.step(batch)) for batch in self.data()[self.saved_at :]]
        return Resumed(loaded, before, {"step": runner.updates, "losses": losses}, model)


@dataclass(frozen=True)
class Resumed:
    loaded: dict
    weights_at_load: torch.Tensor = field(repr=False)
    ended: dict
    model: nn.Module


def flat_weights(model):
    return torch.cat([weight.detach().double().flatten() for weight in model.parameters()])


def masked_batches():
    """Each batch keeps another number of labels, so each has another weight in its window."""
    batches = [(numbers(seed, 16, 8), integers(seed, 4, 16)) for seed in range(9)]
    for (_, labels), kept in zip(batches, [16, 3, 9, 2, 13, 5, 7, 16, 1], strict=True):
        labels[kept:] = -100
    return batches


def loss_and_scalars(model, batch):
    logits = model(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1]), "spread": logits.std(), "mean_input": batch[0].mean()}


def steep_loss(model, batch):
    """Its gradients overflow at the first scale. The third entry makes the early ones larger still."""
    inputs, targets, steepness = batch
    return F.mse_loss(model(inputs).float(), targets, reduction="sum") * steepness


def steep_batches():
    return [(*pair, 64 if index < 10 else 16) for index, pair in enumerate(gain_batches(14))]


def gain_batches(count=4):
    return pairs([2] * count, [SMALLEST_PACKED + 16])


def planned(model, data, budget, **options):
    """The save follows one epoch and one update, and then each batch is met once more."""
    count = len(data())
    return TrainerJob(model, data, count + 1, 2 * count + 1, budget=budget, **options)


JOBS = {
    "plans-pieces": planned(
        language_model, partial(tokens, [64, 1024, 12288]), "2MiB", loss_fn=F.cross_entropy
    ),
    "plans-blocks": planned(normed_blocks, partial(pairs, [512, 1280, 2048, 3584, 5120], [4]), "2MiB"),
    "plans-chain": planned(uneven_chain, partial(pairs, [8, 48], [2, 256], [2, 16]), "4MiB"),
    # With one thread, the planner takes offloading to be faster than compressing.
    "plans-packing": planned(Gates, partial(pairs, [256, 2048], [4]), "1MiB", planned_for_threads=4),
    "plans-update": planned(wide_layers, partial(pairs, [1, 1], [64]), "min", strategies=(lowmem.NoGrad(),)),
    "quantized": TrainerJob(Gains, gain_batches, 3, 7, adamw, strategies=(lowmem.QuantizeOptimizer(),)),
    "half": TrainerJob(Gains, gain_batches, 3, 7, adamw, strategies=(lowmem.Half(torch.bfloat16),)),
    "offloaded": TrainerJob(Gains, gain_batches, 3, 7, adamw, strategies=(lowmem.OffloadOptimizer(),)),
    "strategies": TrainerJob(
        partial(Doubling, 64, 4),
        partial(pairs, [64] * 4, [64], [4]),
        3,
        7,
        partial(sgd, lr=0.02),
        strategies=(lowmem.CompressActivations(bits=8), FadeIn()),
    ),
    "callbacks": TrainerJob(small_network, shuffled_loader, 10, 40, stops_early=True),
    "runner-window": RunnerJob(
        small_network, masked_batches, 5, loss_and_scalars, (lowmem.GradientAccumulation(steps=3),)
    ),
    "runner-scale": RunnerJob(Gains, steep_batches, 10, steep_loss, (lowmem.Half(torch.float16),), adamw),
}
