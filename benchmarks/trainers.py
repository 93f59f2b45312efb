"""Other libraries' trainers, each run on a workload's one batch for ever."""

import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from benchmarks.harness import sixteen_bits
from benchmarks.workloads import Workload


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


def in_lightning(
    job: Workload, device: torch.device, after_update: Callable[[], None], pieces: int, half: bool
) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Any) -> Tensor:
            return job.loss(batch, device)

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % pieces == 0:
                after_update()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return job.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    smallest = "bf16-true" if sixteen_bits(device) == torch.bfloat16 else "16-mixed"
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        accumulate_grad_batches=pieces,
        precision=smallest if half else "32-true",
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(Module(), iter(_Pieces(job.batch, pieces)))


def _arguments(device: torch.device, half: bool) -> dict[str, Any]:
    """These leave a transformers Trainer the same work as a plain loop."""
    return {
        "bf16": half and sixteen_bits(device) == torch.bfloat16,
        "fp16": half and sixteen_bits(device) == torch.float16,
        "use_cpu": device.type == "cpu",
        "max_steps": 10**9,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _callback(after_update: Callable[[], None]) -> Any:
    import transformers

    class AfterUpdate(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_update()

    return AfterUpdate()


def in_transformers(
    job: Workload, device: torch.device, after_update: Callable[[], None], pieces: int, half: bool
) -> None:
    import transformers

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def forward(self, batch: Any) -> dict[str, Tensor]:
            return {"loss": job.loss(batch, device)}

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # Each item is a micro-batch already.
            gradient_accumulation_steps=pieces,
            accelerator_config={"dispatch_batches": False},
            remove_unused_columns=False,
            **_arguments(device, half),
        )
        transformers.Trainer(
            WithLoss(),
            arguments,
            train_dataset=_Pieces(job.batch, pieces),
            data_collator=lambda items: {"batch": items[0]},
            optimizers=(job.optimizer, None),
            callbacks=[_callback(after_update)],
        ).train()


def in_trl(
    job: Workload, device: torch.device, after_update: Callable[[], None], pieces: int, half: bool
) -> None:
    """By default, its SFTTrainer checkpoints every layer, and computes the logits in tiles."""
    import datasets
    import tokenizers
    import transformers
    import trl

    ids = job.batch["input_ids"]
    # The trainer wants a tokenizer, though the data are tokens already.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            per_device_train_batch_size=len(ids) // pieces,
            gradient_accumulation_steps=pieces,
            max_length=None,
            **_arguments(device, half),
        )
        trl.SFTTrainer(
            job.model,
            arguments,
            train_dataset=datasets.Dataset.from_dict({"input_ids": ids.tolist()}),
            processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
            optimizers=(job.optimizer, None),
            callbacks=[_callback(after_update)],
        ).train()


def in_trl_without_triton(*arguments: Any) -> None:
    """TRL then computes its tiles with torch's operators, as it does where Triton is not installed."""
    with mock.patch("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False):
        in_trl(*arguments)
