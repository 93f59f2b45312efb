"""Small random training jobs in float64, each built from a seed, with the habits that break memory savers."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowmem

WIDTH, POSITIONS, CLASSES = 8, 3, 6  # Activations are (samples, POSITIONS, WIDTH).


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class OverPositions(nn.Sequential):
    """Runs layers that take (samples, channels, positions)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Attention(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(super().forward(x), x, x)


class InPlace(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        y[:, 0] *= 0.5
        y += x
        return y.relu_()


class Scheduled(nn.Linear):
    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return super().forward(x) * (1 + 1 / self.calls)


class Centred(nn.Linear):
    """Keeps a running mean in a buffer, which it writes past the version counter."""

    def __init__(self, *sizes: int) -> None:
        super().__init__(*sizes)
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        self.centre.data.lerp_(x.detach().mean((0, 1)), 0.5)
        return super().forward(x - self.centre)


class Cached(nn.Linear):
    """Builds a table and hooks itself in its first call."""

    table: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.table is None:
            self.table = torch.linspace(0.5, 1, WIDTH, dtype=x.dtype)
            self.register_forward_pre_hook(lambda _, args: args[0].tanh())
        return super().forward(x) * self.table


class AcrossSamples(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x + 0.3 * x.roll(1, 0))


class Gated(nn.Linear):
    """Branches on a value, so that it cannot be traced without one."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if x.isfinite().all() else x


def with_auxiliary_loss(collected: list[Tensor]) -> nn.Module:
    class Auxiliary(nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            collected.append((y := super().forward(x)).square().mean())
            return y.tanh()

    return Auxiliary(WIDTH, WIDTH)


def hooked(hook: Callable[..., Any]) -> nn.Module:
    block = nn.Sequential(linear(), nn.Tanh(), linear())
    block[1].register_forward_hook(hook)
    return block


def with_gradient_hook() -> nn.Module:
    layer = linear()
    layer.weight.register_hook(lambda gradient: 0.5 * gradient)
    return layer


def linear() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH)


def build_model(draw: random.Random, collected: list[Tensor]) -> nn.Module:
    shared = linear()
    plain: list[Callable[[], nn.Module]] = [
        lambda: nn.Sequential(linear(), nn.ReLU(inplace=True)),
        lambda: Residual(nn.LayerNorm(WIDTH), linear(), nn.GELU(), linear()),
        lambda: OverPositions(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.MaxPool1d(3, 1, 1)),
        lambda: nn.Sequential(shared, nn.Tanh()),
        lambda: linear().requires_grad_(False),
        lambda: Attention(WIDTH, WIDTH),
        lambda: InPlace(WIDTH, WIDTH),
    ]
    awkward: list[Callable[[], nn.Module]] = [
        lambda: OverPositions(nn.Conv1d(WIDTH, WIDTH, 1, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh()),
        lambda: nn.utils.spectral_norm(linear()),
        lambda: nn.utils.parametrizations.weight_norm(linear()),
        lambda: hooked(lambda _, __, output: 2 * output),
        lambda: hooked(lambda _, __, output: collected.append(output.abs().mean())),
        lambda: with_auxiliary_loss(collected),
        with_gradient_hook,
        *(
            lambda kind=kind: kind(WIDTH, WIDTH)
            for kind in (Scheduled, Centred, Cached, AcrossSamples, Gated)
        ),
    ]
    blocks = [draw.choice(awkward if draw.random() < 0.25 else plain)() for _ in range(draw.randint(2, 5))]
    return nn.Sequential(
        linear(), *(nn.Sequential(each) for each in blocks), nn.Linear(WIDTH, CLASSES)
    ).double()


def each_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def tokens(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def contrastive(logits: Tensor, _: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits), device=logits.device))


def dice(logits: Tensor, labels: Tensor) -> Tensor:
    predicted, truth = logits[..., 0].sigmoid(), labels > 0
    return 1 - 2 * (predicted * truth).sum() / (predicted.sum() + truth.sum())


LOSSES: list[Callable[[Tensor, Tensor], Tensor]] = [
    tokens,
    lambda logits, labels: tokens(logits, labels, label_smoothing=0.1),
    lambda logits, labels: tokens(logits, labels, reduction="sum") / 16,
    lambda logits, labels: F.mse_loss(logits, labels.clamp(min=0)[..., None].expand_as(logits).double()),
    lambda logits, labels: each_loss(logits, labels).sum() / (labels >= 0).sum().clamp(min=1),
    lambda logits, labels: each_loss(logits, labels).sum() / ((labels > 3).sum() + 1),
    lambda logits, labels: each_loss(logits, labels).sum() / max(1, int((labels >= 0).sum())),
    lambda logits, labels: each_loss(logits, labels)[labels >= 0].mean(),
    lambda logits, labels: each_loss(logits, labels).mean(1).topk(min(4, len(labels))).values.mean(),
    lambda logits, labels: tokens(logits, labels) + 1e-3 * logits.softmax(2).mean((0, 1)).square().sum(),
    lambda logits, labels: logits.square().mean().sqrt(),
    contrastive,
    dice,
]


class Objective:
    """A loss with the state that users keep: collected terms, and perhaps a warm-up and a log."""

    def __init__(self, draw: random.Random, collected: list[Tensor]) -> None:
        self.loss, self.collected = draw.choice(LOSSES), collected
        self.has_state, self.calls, self.average = draw.random() < 0.15, 0, torch.zeros(())

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = sum(self.collected, self.loss(logits, labels))
        self.collected.clear()
        if self.has_state:
            self.calls += 1
            self.average = 0.5 * self.average + 0.5 * loss.detach()
            return loss * min(1, self.calls / 4)
        return loss


class ReadsAttributes(torch.optim.Optimizer):
    def __init__(self, parameters: list[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})
        parameters[0].lr_scale = 0.1

    @torch.no_grad()
    def step(self) -> None:
        for each in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            each -= self.param_groups[0]["lr"] * getattr(each, "lr_scale", 1) * each.grad


class Averaging(torch.optim.Adam):
    """Does more in each step than its base class."""

    def __init__(self, parameters: list[Tensor], lr: float) -> None:
        super().__init__(parameters, lr, eps=1e-4)
        self.steps, self.pairs = 0, [(each, each.detach().clone()) for each in parameters]

    def step(self) -> None:
        super().step()
        self.steps += 1
        for parameter, average in self.pairs:
            average.lerp_(parameter.detach(), 0.5)


class Normalised(torch.optim.SGD):
    def step(self) -> None:
        gradients = [each.grad for each in self.param_groups[0]["params"] if each.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient /= norm + 1
        super().step()


# A large eps keeps a gradient that is only rounding noise from becoming a full step.
OPTIMIZERS: list[Callable[[list[Tensor]], torch.optim.Optimizer]] = [
    lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=0.01),
    lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-4),
    lambda weights: torch.optim.RMSprop(weights, 0.01, eps=1e-4, centered=True),
    lambda weights: torch.optim.Adagrad(weights, 0.01, eps=1e-4),
    lambda weights: torch.optim.Adafactor(weights, 0.01, eps=(1e-4, 1e-3)),
    lambda weights: ReadsAttributes(weights, 0.05),
    lambda weights: Averaging(weights, 0.01),
    lambda weights: Normalised(weights, 0.05),
]


def choose_way(draw: random.Random) -> dict[str, Any]:
    """The arguments that ask a Trainer to save memory. All of them claim to be exact."""
    if draw.random() < 0.08:
        return {"budget": draw.choice(["min", "1GiB"])}
    recomputing = [
        lowmem.CheckpointSequential(),
        lowmem.CheckpointSequential(segments=2),
        lowmem.CheckpointBlocks("1", "2"),
        lowmem.CheckpointTiles(),
        lowmem.CheckpointTiles("1", tile_size=2),
    ]
    families = [
        recomputing,
        [lowmem.GradientAccumulation(micro_batch_size=draw.randint(1, 5)), lowmem.StepInBackward()],
        [lowmem.CompressActivations(), lowmem.OffloadActivations(), lowmem.ChunkedLoss(chunk_size=4)],
        [lowmem.OffloadOptimizer()],
    ]
    return {"strategies": [draw.choice(family) for family in draw.sample(families, draw.randint(1, 3))]}


@dataclass
class Job:
    model: nn.Module
    loss_fn: Objective
    optimizer: torch.optim.Optimizer
    batches: list[tuple[Tensor, Tensor]]
    max_grad_norm: float | None
    way: dict[str, Any]

    def state(self) -> dict[str, Any]:
        """All that a user could look at afterwards."""
        modules = dict(self.model.named_modules())
        return {
            **self.model.state_dict(),
            **{f"{name}.calls": getattr(each, "calls", 0) for name, each in modules.items()},
            **{f"{name}.hooks": len(each._forward_pre_hooks) for name, each in modules.items()},
            "loss": (self.loss_fn.calls, self.loss_fn.average, len(self.loss_fn.collected)),
            "optimizer": (getattr(self.optimizer, "steps", 0), getattr(self.optimizer, "pairs", [])),
            "batches": self.batches,
            "random": (torch.rand(1), random.random()),
        }


def build_job(seed: int) -> Job:
    draw, collected = random.Random(seed), list[Tensor]()
    torch.manual_seed(seed)
    random.seed(seed)
    model, batches = build_model(draw, collected), []
    for samples in draw.choices([6, 7, 12], k=3):
        labels = torch.randint(CLASSES, (samples, POSITIONS))
        masked = (torch.rand(samples, 1) < 0.3) | (torch.rand(samples, POSITIONS) < 0.3)
        masked[-1] = False
        batches.append((torch.randn(samples, POSITIONS, WIDTH).double(), labels.masked_fill(masked, -100)))
    optimizer = draw.choice(OPTIMIZERS)([each for each in model.parameters() if each.requires_grad])
    loss_fn, clipping = Objective(draw, collected), draw.choice([None, None, 0.5])
    return Job(model, loss_fn, optimizer, batches, clipping, choose_way(draw))
