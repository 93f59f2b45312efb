"""The edits to a workload's model that the alternatives ask of their users."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

from benchmarks.workloads import UNet3d, WideHeads, Workload

aten = torch.ops.aten
_ATTENTION = [
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_cudnn_attention.default,
]
# The operators whose results a selective checkpoint keeps.
KEPT = {
    "attention": _ATTENTION,
    "products": [*_ATTENTION, aten.mm.default, aten.addmm.default, aten.convolution.default],
}


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The model as the list that `checkpoint_sequential` needs. Empty if it is not one."""
    if isinstance(model, nn.Sequential):
        return list(model)
    if hasattr(model, "layer4"):
        # A segment cannot begin with an in-place ReLU.
        stem = [model.conv1, nn.Sequential(model.bn1, model.relu), model.maxpool]
        blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
        return [*stem, *blocks, nn.Sequential(model.avgpool, nn.Flatten(), model.fc)]
    return []


class Segmented(nn.Module):
    def __init__(self, model: nn.Module, segments: int) -> None:
        super().__init__()
        self.layers, self.segments = nn.Sequential(*layers_of(model)), segments

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint_sequential(self.layers, self.segments, x, use_reentrant=False)


class _Checkpointed(nn.Module):
    def __init__(self, block: nn.Module, options: dict[str, Any], on_cpu: bool) -> None:
        super().__init__()
        self.block, self.options, self.on_cpu = block, options, on_cpu

    def forward(self, x: Tensor) -> Tensor:
        with save_on_cpu(pin_memory=True) if self.on_cpu else nullcontext():
            return checkpoint(self.block, x, **self.options)


def with_checkpoints(model: nn.Module, keeps: str | None = None, on_cpu: bool = False) -> nn.Module:
    """Checkpoints a transformer's layers, a U-Net's stages, or a ResNet's stem and residual blocks.

    With `on_cpu`, each one's input waits in pinned memory.
    """
    options: dict[str, Any] = {"use_reentrant": False}
    if keeps:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, KEPT[keeps])
    if hasattr(model, "config"):
        model.activation_checkpointing_enable(options, offload=on_cpu)
        # transformers turns this on for reentrant checkpoints, and it lengthens a frozen model's backward.
        model.disable_input_require_grads()
    elif isinstance(model, UNet3d):
        for stages in (model.down, model.up):
            for index, stage in enumerate(stages):
                stages[index] = _Checkpointed(stage, options, on_cpu)
    else:
        layers = layers_of(model)
        blocks = [nn.Sequential(*layers[:3]), *layers[3:-1]]
        return nn.Sequential(*(_Checkpointed(block, options, on_cpu) for block in blocks), layers[-1])
    return model


def tile_mlps(model: nn.Module, tiles: int) -> None:
    """Liger's tiling around each MLP's own forward. Its ready-made MLP would also need Triton."""
    from liger_kernel.ops import apply_tiled_mlp

    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.forward = partial(apply_tiled_mlp, type(module).forward, module, num_shards=tiles)


class _Chunk(nn.Module):
    """Calls `function` with its module and the previous chunk's outputs."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.module, *inputs)


def in_chunks(job: Workload, device: torch.device) -> Workload:
    """The wide heads or a Llama as the list of modules that ramtorch streams, with a batch of two tensors."""
    if isinstance(job.model, WideHeads):
        first, second, last = job.model.heads
        chunks = [
            nn.Sequential(job.model.body, nn.Flatten()),
            _Chunk(first, lambda head, x: (x, head(x).sigmoid())),
            _Chunk(second, lambda head, x, y: (x, torch.cat([y, head(x)], dim=1))),
            _Chunk(last, lambda head, x, y: torch.cat([y, head(x)], dim=1)),
        ]
        return Workload(nn.ModuleList(chunks), job.batch, job.optimizer, job.loss_fn)
    llama, ids = job.model.get_base_model(), job.batch["input_ids"]
    _frozen_to_buffers(llama)
    positions = torch.arange(ids.shape[1], device=device)[None]
    rotary = llama.model.rotary_emb.to(device)(positions.float(), positions)
    layers = [
        _Chunk(each, lambda layer, x: layer(x, position_embeddings=rotary)) for each in llama.model.layers
    ]
    chunks = [llama.model.embed_tokens, *layers, nn.Sequential(llama.model.norm, llama.lm_head)]
    loss_fn = partial(llama.loss_function, vocab_size=llama.config.vocab_size)
    return Workload(nn.ModuleList(chunks), (ids, job.batch["labels"]), job.optimizer, loss_fn)


def _frozen_to_buffers(model: nn.Module) -> None:
    """ramtorch computes a gradient for every parameter, even a frozen one."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.data)
