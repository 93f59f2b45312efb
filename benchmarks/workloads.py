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
        return replace(self, optimizer=kind(trained_parameters(self.model), **kept, **settings))

    def loss(self, batch: Any, device: torch.device) -> Tensor:
        if self.loss_fn is None:
            return self.model(**{name: value.to(device) for name, value in batch.items()}).loss
        return self.loss_fn(self.model(batch[0].to(device)), batch[1].to(device))


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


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


def _llama(width: int, inner_width: int, layers: int, vocabulary: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": inner_width, "vocab_size": vocabulary}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 256)}
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=2**15, **sizes, **heads)
    return LlamaForCausalLM(config).train()


def lora(quick: bool) -> Workload:
    """Mostly frozen weights: 1,083 MiB, of which 3 MiB train."""
    from peft import LoraConfig, get_peft_model

    base = _llama(256, 896, 6, 2000) if quick else _llama(1024, 3584, 16, 32_000)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    ids = torch.randint(base.config.vocab_size, (2, 64 if quick else 256))
    optimizer = torch.optim.AdamW(trained_parameters(model), 1e-4)
    return Workload(model, {"input_ids": ids, "labels": ids}, optimizer)


def long_sequence(quick: bool) -> Workload:
    """One sequence, so there is no batch to split."""
    model = _llama(128, 512, 2, 1024) if quick else _llama(256, 1024, 4, 4096)
    ids = torch.randint(model.config.vocab_size, (1, 1024 if quick else 8192))
    return Workload(model, {"input_ids": ids, "labels": ids}, torch.optim.AdamW(model.parameters(), 1e-3))


class UNet3d(nn.Module):
    """Three levels, with two convolutions in each stage."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._stage(*channels) for channels in pairwise([1, 16, 32, 64]))
        self.grow = nn.ModuleList(nn.ConvTranspose3d(wide, wide // 2, 2, 2) for wide in (64, 32))
        self.up = nn.ModuleList(self._stage(wide, wide // 2) for wide in (64, 32))
        self.head = nn.Conv3d(16, 2, 1)

    @staticmethod
    def _stage(channels_in: int, channels_out: int) -> nn.Module:
        stage = nn.Sequential()
        for channels in (channels_in, channels_out):
            stage.append(nn.Conv3d(channels, channels_out, 3, padding=1))
            stage.extend([nn.InstanceNorm3d(channels_out, affine=True), nn.LeakyReLU(inplace=True)])
        return stage

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = F.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([grow(x), skips.pop()], dim=1))
        return self.head(x)


def one_volume(quick: bool) -> Workload:
    """One scan. InstanceNorm couples all its voxels, and skips cross the network."""
    model, scan = UNet3d(), torch.randn(1, 1, *[32 if quick else 96] * 3)
    batch = scan, (scan[:, 0] > 0).long()
    return Workload(model, batch, torch.optim.Adam(model.parameters(), 1e-3), F.cross_entropy)


def one_image(quick: bool) -> Workload:
    """One large image. BatchNorm couples all its pixels."""
    from torchvision.models import resnet18

    model, side = resnet18(num_classes=4), 512 if quick else 2048
    batch = torch.randn(1, 3, side, side), torch.randint(4, (1,))
    return Workload(model, batch, torch.optim.SGD(model.parameters(), 1e-4, 0.9), F.cross_entropy)


def chain(depth: int, width: int, samples: int, norm: type[nn.Module] = nn.Identity) -> Workload:
    """Equal blocks, for varying one size at a time."""
    blocks = [nn.Sequential(nn.Linear(width, width), norm(width), nn.GELU()) for _ in range(depth)]
    model, batch = nn.Sequential(*blocks), (torch.randn(samples, width), torch.randn(samples, width))
    return Workload(model, batch, torch.optim.Adam(model.parameters()), F.mse_loss)


WORKLOADS = {build.__name__: build for build in (resnet18, deep_mlp, wide_heads, gpt2)}
ALL_WORKLOADS = WORKLOADS | {build.__name__: build for build in (lora, long_sequence, one_volume, one_image)}
MICRO_BATCH = {"resnet18": 16, "deep_mlp": 1000, "wide_heads": 25, "gpt2": 1}
