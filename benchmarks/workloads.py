"""The training jobs that the benchmarks measure. `quick` shrinks each to a few seconds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    batch: Any
    optimizer: torch.optim.Optimizer
    loss_fn: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """As lowmem's calls take them."""
        return {"loss_fn": self.loss_fn, "optimizer": self.optimizer}

    def with_optimizer(self, kind: Callable[..., torch.optim.Optimizer], **settings: Any) -> "Workload":
        """Another optimizer, with this one's rate and momentum."""
        kept = {name: value for name, value in self.optimizer.defaults.items() if name in ("lr", "momentum")}
        return replace(self, optimizer=kind(self.model.parameters(), **kept, **settings))

    def loss(self, batch: Any, device: torch.device) -> Tensor:
        if self.loss_fn is None:
            return self.model(**{name: value.to(device) for name, value in batch.items()}).loss
        return self.loss_fn(self.model(batch[0].to(device)), batch[1].to(device))


def resnet18(quick: bool) -> Workload:
    """Mostly activations, with the largest in the stem."""
    from torchvision.models import resnet18

    samples, side = (32, 128) if quick else (128, 224)
    model = resnet18()
    images, classes = torch.randn(samples, 3, side, side), torch.randint(1000, (samples,))
    return Workload(model, (images, classes), torch.optim.SGD(model.parameters(), 0.01, 0.9), F.cross_entropy)


def deep_mlp(quick: bool) -> Workload:
    """Learns XOR through 16 layers of uneven width."""
    model = nn.Sequential()
    for fan_in, fan_out in pairwise([2, 200, 500] + 9 * [1000] + [500, 200, 100, 50, 2]):
        layer = nn.Linear(fan_in, fan_out)
        nn.init.kaiming_normal_(layer.weight)  # The default lets the signal die out at this depth.
        model.extend([layer, nn.ReLU()])
    model.append(nn.Sigmoid())
    pairs = torch.randint(2, (5000 if quick else 25_000, 2))
    batch = pairs.float(), pairs.sum(1) % 2
    return Workload(model, batch, torch.optim.Adam(model.parameters(), 1e-5), F.cross_entropy)


class WideHeads(nn.Module):
    """Three small convolutions under three large linear heads."""

    def __init__(self, pixels: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for channels_in, channels_out in pairwise([20, 50, 25, 10]):
            self.body.extend([nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.ReLU()])
        self.heads = nn.ModuleList(nn.Linear(10 * pixels, outputs) for _ in range(3))

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images).flatten(1)
        outputs = [head(features) for head in self.heads]
        return torch.cat([outputs[0].sigmoid(), *outputs[1:]], dim=1)


def wide_heads(quick: bool) -> Workload:
    """Mostly weights, gradients and Adam's moments."""
    outputs = 1000 if quick else 3258
    model = WideHeads(19 * 22, outputs)
    batch = torch.randn(100, 20, 19, 22), torch.randn(100, 3 * outputs)
    return Workload(model, batch, torch.optim.Adam(model.parameters(), 1e-4), F.mse_loss)


def gpt2(quick: bool) -> Workload:
    """Mostly logits and attention."""
    from transformers import GPT2Config, GPT2LMHeadModel

    small = {"n_embd": 128, "n_head": 4, "vocab_size": 4096, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(n_layer=6, **(small if quick else {}))
    model = GPT2LMHeadModel(config).train()
    ids = torch.randint(config.vocab_size, (4, 256 if quick else 512))
    return Workload(model, {"input_ids": ids, "labels": ids}, torch.optim.AdamW(model.parameters(), 1e-4))


def chain(depth: int, width: int, samples: int, norm: type[nn.Module] = nn.Identity) -> Workload:
    """Equal blocks, for varying one size at a time."""
    blocks = [nn.Sequential(nn.Linear(width, width), norm(width), nn.GELU()) for _ in range(depth)]
    model, batch = nn.Sequential(*blocks), (torch.randn(samples, width), torch.randn(samples, width))
    return Workload(model, batch, torch.optim.Adam(model.parameters()), F.mse_loss)


WORKLOADS = {build.__name__: build for build in (resnet18, deep_mlp, wide_heads, gpt2)}
MICRO_BATCH = {"resnet18": 16, "deep_mlp": 1000, "wide_heads": 25, "gpt2": 1}
