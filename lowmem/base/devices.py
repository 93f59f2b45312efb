"""Everything that differs between kinds of device, apart from the memory meter."""

import cmath
import os
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lowmem.base.host_memory import free_host_bytes
from lowmem.errors import ConfigError

CPU = torch.device("cpu")
Device = torch.device | str | int | None


def choose_device(requested: Device) -> torch.device:
    """The requested device, checked; otherwise the best one available."""
    if requested is None:
        # Unlike Accelerator, PartialState holds no settings that could leak between Trainers.
        from accelerate import PartialState

        only_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        requested = CPU if only_cpu else PartialState().device
    elif str(requested) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.device_count():
        requested = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    try:
        return torch.empty(0, device=requested).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ConfigError(
            f"The device {requested!r} cannot be used: {str(error).splitlines()[0]} "
            "Name another, such as 'cpu', or leave `device` out to get the best one available."
        ) from error


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), CPU)


def fast_low_precision(device: torch.device) -> torch.dtype:
    """bf16, which needs no loss scaling, unless the device would only emulate it."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.float16 if device.type == "mps" else torch.bfloat16


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only CUDA has a type for that; a CPU and MPS raise RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")
    by_text = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    # All that oneDNN says. With "descriptor" after it, it is about the operation's settings.
    by_text |= isinstance(error, RuntimeError) and str(error).strip() == "could not create a primitive"
    return by_text or isinstance(error, torch.OutOfMemoryError | MemoryError)


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


class LateRead:
    """Numbers on their way to the host. On CUDA, reading waits for no work that was queued after them."""

    def __init__(self, numbers: Tensor) -> None:
        self._numbers, self._arrived = numbers, None
        if numbers.is_cuda:
            self._numbers = numbers.to(CPU, non_blocking=True)
            self._arrived = torch.cuda.current_stream(numbers.device).record_event()

    def value(self) -> Any:
        """A number, or a list of them."""
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        self._arrived = None
        return 0 if self._numbers.is_meta else self._numbers.tolist()

    def is_finite(self) -> bool:
        return cmath.isfinite(self.value())


def used_bytes(device: torch.device) -> int:
    """The allocator's peak on CUDA. Elsewhere, what the process holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    import psutil

    return int(psutil.Process().memory_info().rss)


def free_bytes(device: torch.device) -> int:
    """What more this process could allocate on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
        return min(free + cached, allowed - torch.cuda.memory_allocated(device))
    if device.type == "mps":
        return min(
            free_host_bytes(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        )
    return free_host_bytes()


def release_cache(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).empty_cache()


def get_rng_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_rng_state(device: torch.device, state: Tensor) -> None:
    if device.type in ("cpu", "meta"):
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
