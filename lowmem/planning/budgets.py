"""A budget as the user writes it, and the bytes that it stands for."""

from typing import Literal

import torch

from lowmem.base.devices import free_bytes
from lowmem.base.nested import tensors_in
from lowmem.base.sizes import parse_size
from lowmem.base.tensors import storage_of
from lowmem.errors import ConfigError
from lowmem.measuring.workspaces import held_by_cublas
from lowmem.storage.store import is_offloaded
from lowmem.trials.job import Job

Budget = int | Literal["auto", "min"]
# What is left for the allocator's gaps, and on a CPU for Python and the kernels' own buffers.
_USABLE_SHARE = {"cpu": 0.8}
_USABLE_ELSEWHERE = 0.9


def parse_budget(budget: object) -> Budget:
    word = budget.strip().lower() if isinstance(budget, str) else None
    if word in ("auto", "min"):
        return "auto" if word == "auto" else "min"
    try:
        return parse_size(None if isinstance(budget, bool) else budget)  # type: ignore[arg-type]
    except ConfigError as error:
        raise ConfigError(
            f"The budget {budget!r} cannot be read. {error} 'auto' and 'min' work too."
        ) from None


def available_bytes(job: Job) -> int:
    """The bytes that the device has free, plus those that this job already holds there."""
    setup, device = job.setup, job.device
    if device.type == "cpu":
        torch.ones(256, 256).mm(torch.ones(256, 256))  # The kernels' threads take their stacks now.
    state = list(setup.optimizer.state.values()) if setup.optimizer is not None else []
    buffers = [buffer for module in setup.modules for buffer in module.buffers()]
    held = [each for each in tensors_in((setup.weights, buffers, state, job.batch)) if not is_offloaded(each)]
    storages = {storage_of(each) for each in held if each.device == device}
    usable = _USABLE_SHARE.get(device.type, _USABLE_ELSEWHERE) * free_bytes(device)
    workspaces = sum(held_by_cublas(device).values()) if device.type == "cuda" else 0
    return int(usable) + workspaces + sum(storage.nbytes() for storage in storages if storage is not None)
