"""Applies `--dtype`, `--4bit` and `--lora` to a job. On the meta device, none of them allocates a weight."""

import importlib
import sys
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from lowmem.base.nested import map_tensors
from lowmem.errors import ConfigError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def optional_package(name: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(f"{needed_by} {name} ({error}). Run: pip install {name}") from None


def adapt(job: dict[str, Any], options: Namespace) -> None:
    """Change `profile`'s keyword arguments in place."""
    replaces_weights = options.lora is not None or options.four_bit
    if options.four_bit and options.lora is None and not options.inference:
        raise ConfigError(
            "Weights in 4 bits cannot be trained themselves. Add --lora RANK, such as --lora 16."
        )
    if replaces_weights and job.get("optimizer") is not None and options.optimizer is None:
        raise ConfigError(
            f"The optimizer from {options.model} does not hold the weights that --lora and --4bit make. "
            "Name one with --optimizer, or add the adapters in your function."
        )
    if options.dtype is not None and not options.model.startswith("hf:"):  # That is built in its dtype.
        cast_job(job, DTYPES[options.dtype])
    if options.four_bit:
        _quantize(job["model"])
    if options.lora is not None:
        job["model"] = _with_lora(job["model"], options.lora)


def cast_job(job: dict[str, Any], dtype: torch.dtype) -> None:
    job["model"].to(dtype)
    job["batch"] = cast_batch(job["batch"], dtype)


def cast_batch(batch: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, batch)


def _with_lora(model: nn.Module, rank: int) -> nn.Module:
    peft = optional_package("peft", "--lora needs")
    if not any(_matrix_of(each) is not None for each in model.modules()):
        raise ConfigError("--lora adds adapters to linear layers, and this model has none. Leave it out.")
    settings = peft.LoraConfig(r=rank, target_modules="all-linear")
    with torch.device(next(model.parameters()).device):
        return peft.get_peft_model(model, settings)


def _quantize(model: Any) -> None:
    """As QLoRA does: NF4 with quantized scales, in every linear layer but a language model's last."""
    bnb = optional_package("bitsandbytes", "--4bit needs")
    # It keeps a table for good on the first device that it sees, which must not be the meta device.
    bnb.functional.quantize_blockwise(torch.ones(256, device="cpu"))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # A subclass, such as the one in nn.MultiheadAttention, may have its weight read directly.
            is_stock = type(child) is nn.Linear or not isinstance(child, nn.Linear)
            if child is not head and is_stock and (matrix := _matrix_of(child)) is not None:
                setattr(parent, name, _in_4_bits(bnb, matrix.detach(), child.bias))
    model.is_loaded_in_4bit = True  # peft chooses its layers by this.


def _in_4_bits(bnb: Any, matrix: Tensor, bias: Any) -> nn.Module:
    settings = {"quant_type": "nf4", "compress_statistics": True}
    layer = bnb.nn.Linear4bit(*matrix.shape[::-1], False, matrix.dtype, device="meta", **settings)
    codes, layer.quant_state = bnb.functional.quantize_4bit(matrix.contiguous(), **settings)
    layer.weight = bnb.nn.Params4bit(
        codes, quant_state=layer.quant_state, module=layer, bnb_quantized=True, **settings
    )
    layer.bias = bias
    return layer


def _matrix_of(module: nn.Module) -> Tensor | None:
    """A linear layer's weight, with a row for each output. GPT-2's layers keep it transposed."""
    if isinstance(module, nn.Linear):
        return module.weight
    transposed = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    return module.get_parameter("weight").T if isinstance(module, transposed) else None
