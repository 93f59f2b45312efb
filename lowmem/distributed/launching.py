"""Joins the processes that torchrun or accelerate started."""

import atexit
import os
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lowmem.distributed.processes import ALONE, Processes
from lowmem.errors import ConfigError

# Each variable that a launcher sets, its flag, and what to do instead.
_NOT_HONOURED = {
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", "add Autocast() to the strategies"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (
        "gradient_accumulation_steps",
        "add GradientAccumulation(steps=...) to the strategies",
    ),
    "ACCELERATE_GRADIENT_CLIPPING": ("gradient_clipping", "pass max_grad_norm=... to Trainer"),
    "ACCELERATE_USE_FSDP": ("use_fsdp", "add Shard() to the strategies"),
    "ACCELERATE_USE_DEEPSPEED": ("use_deepspeed", "add Shard() to the strategies"),
    "ACCELERATE_USE_MEGATRON_LM": ("use_megatron_lm", "add Shard() to the strategies"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("use_parallelism_config", "add Shard() to the strategies"),
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo_backend", "call torch.compile on the model yourself"),
}
_SWITCHED_OFF = ("", "no", "false", "none", "auto", "0")
_joined: WeakKeyDictionary[Any, Processes] = WeakKeyDictionary()


def refuse_launcher_settings() -> None:
    for variable, (flag, instead) in _NOT_HONOURED.items():
        value = os.environ.get(variable, "")
        if value.lower() not in _SWITCHED_OFF and (flag, value) != ("gradient_accumulation_steps", "1"):
            raise ConfigError(
                f"The launcher set {flag} ({variable}={value}), which lowmem does not honour. "
                f"Take it off the command line or out of accelerate's config, and {instead}."
            )


def launched_count() -> int:
    """How many processes there are, whether or not they have joined yet."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def join(device: torch.device) -> Processes:
    """Join the other processes, which must all call this. A group that the script has started is kept."""
    if launched_count() == 1:
        return ALONE
    if not dist.is_initialized():
        _start(device)
    world = dist.group.WORLD
    if world not in _joined:
        _joined[world] = Processes(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    return _joined[world]


def _start(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    except ValueError as error:
        raise ConfigError(
            f"WORLD_SIZE says that there are several processes, but they cannot be joined: {error}. "
            "Start the script with torchrun or accelerate launch, or unset WORLD_SIZE."
        ) from error
    atexit.register(_finish)


def _finish() -> None:
    _joined.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
