"""Other ways to train in less memory, each written as its own documentation would have it."""

import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import IterableDataset

from benchmarks.harness import not_installed, plain_loop, sixteen_bits
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Alternative:
    """A `Loop`.

    Attributes:
        host: Who owns the loop: "torch", "Lightning" or "transformers Trainer".
        segments: For torch's `checkpoint_sequential`.
        own_checkpoints: A transformers model's own checkpointing.
        compile_budget: Compiles, with this `activation_memory_budget`.
        pieces: How many micro-batches are accumulated. It needs a host other than torch, as `half` does.
        half: The host's smallest 16-bit mode.
        eight_bits: The optimizer's counterpart in bitsandbytes.
    """

    host: str = "torch"
    segments: int = 0
    own_checkpoints: bool = False
    compile_budget: float | None = None
    pieces: int = 1
    half: bool = False
    eight_bits: bool = False

    def __str__(self) -> str:
        parts = [
            self.host != "torch" and self.host,
            self.compile_budget is not None and f"torch.compile, budget {self.compile_budget}",
            self.pieces > 1 and f"{self.pieces} micro-batches",
            self.segments and f"checkpoint_sequential, {self.segments} segments",
            self.own_checkpoints and "transformers' checkpointing",
            self.half and "16 bits",
            self.eight_bits and "bitsandbytes",
        ]
        return ", ".join(part for part in parts if part) or "plain loop"

    @property
    def missing(self) -> list[str]:
        """The packages that it needs and that are not installed."""
        hosts = {"Lightning": ["lightning"], "transformers Trainer": ["transformers"]}
        return not_installed(*hosts.get(self.host, []), *["bitsandbytes"] * self.eight_bits)

    @property
    def rounds(self) -> bool:
        return self.half or self.eight_bits

    def splits_statistics(self, model: nn.Module) -> bool:
        return self.pieces > 1 and _has_batch_norm(model)

    def is_exact(self, model: nn.Module) -> bool:
        """torch's checkpoints count BatchNorm's statistics twice."""
        return not (
            self.rounds or self.splits_statistics(model) or (self.segments and _has_batch_norm(model))
        )

    def __call__(self, job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
        if self.own_checkpoints:
            job.model.gradient_checkpointing_enable()
        if self.segments:
            job = replace(job, model=Segmented(job.model, self.segments))
        job = compiled(job, self.compile_budget)
        if self.eight_bits:
            job = _in_eight_bits(job)
        if self.host == "torch":
            plain_loop(job, device, after_update)
        else:
            (_in_lightning if self.host == "Lightning" else _in_transformers)(self, job, device, after_update)


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())


def compiled(job: Workload, budget: float | None) -> Workload:
    """With this `activation_memory_budget`, or as it is for None."""
    if budget is None:
        return job
    torch._functorch.config.activation_memory_budget = budget
    return replace(job, model=torch.compile(job.model))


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


def _in_eight_bits(job: Workload) -> Workload:
    import bitsandbytes

    kind = getattr(bitsandbytes.optim, f"{type(job.optimizer).__name__}8bit")
    return job.with_optimizer(kind)


class _Pieces(IterableDataset):
    """The one batch over and over, as micro-batches."""

    def __init__(self, batch: Any, count: int) -> None:
        if isinstance(batch, dict):
            columns = zip(*(value.chunk(count) for value in batch.values()), strict=True)
            self.pieces = [dict(zip(batch, values, strict=True)) for values in columns]
        else:
            self.pieces = list(zip(*(value.chunk(count) for value in batch), strict=True))

    def __iter__(self) -> Iterator[Any]:
        return itertools.cycle(self.pieces)


def _in_lightning(
    way: Alternative, job: Workload, device: torch.device, after_update: Callable[[], None]
) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Any) -> Tensor:
            return job.loss(batch, device)

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % way.pieces == 0:
                after_update()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return job.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    half = "bf16-true" if sixteen_bits(device) == torch.bfloat16 else "16-mixed"
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        accumulate_grad_batches=way.pieces,
        precision=half if way.half else "32-true",
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(Module(), iter(_Pieces(job.batch, way.pieces)))


def _in_transformers(
    way: Alternative, job: Workload, device: torch.device, after_update: Callable[[], None]
) -> None:
    import transformers

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def forward(self, batch: Any) -> dict[str, Tensor]:
            return {"loss": job.loss(batch, device)}

    class AfterUpdate(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_update()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # Each item is a micro-batch already.
            gradient_accumulation_steps=way.pieces,
            bf16=way.half and sixteen_bits(device) == torch.bfloat16,
            fp16=way.half and sixteen_bits(device) == torch.float16,
            use_cpu=device.type == "cpu",
            accelerator_config={"dispatch_batches": False},
            max_steps=10**9,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            remove_unused_columns=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        transformers.Trainer(
            WithLoss(),
            arguments,
            train_dataset=_Pieces(job.batch, way.pieces),
            data_collator=lambda items: {"batch": items[0]},
            optimizers=(job.optimizer, None),
            callbacks=[AfterUpdate()],
        ).train()
