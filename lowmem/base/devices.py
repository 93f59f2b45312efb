"""What differs between kinds of device: choosing one, its free memory, its generator and its settings."""

import cmath
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.dry.assumed_cuda import cuda_is_assumed
from lowmem.errors import ConfigError

CPU = torch.device("cpu")
Device = torch.device | str | int | None
# The files of a control group, in version 2 and in version 1: its limit, its use, and its idle cache.
_CONTROL_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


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


def is_absent_gpu(requested: Device) -> bool:
    """Whether it names a CUDA device, and the machine has none."""
    return re.fullmatch(r"cuda(:\d+)?", str(requested)) is not None and not torch.cuda.is_available()


def kind_of(device: torch.device) -> str:
    """The type of device whose kernels and allocator count. In a dry run, the CPU may stand for a GPU."""
    return "cuda" if device.type == "cpu" and cuda_is_assumed() else device.type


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
    # oneDNN says only this. With "descriptor" after it, the message is about the operation's settings.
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


def free_host_bytes() -> int:
    """What more this process may take of host memory, within its own limits and its container's."""
    import psutil

    return max(
        0, min(psutil.virtual_memory().available, *_under_own_limits(), *under_container_limits(), 2**62)
    )


def _under_own_limits() -> Iterator[int]:
    import psutil

    with suppress(ImportError):  # Windows has none.
        import resource

        used = psutil.Process().memory_info()
        for kind, taken in ((resource.RLIMIT_DATA, getattr(used, "data", 0)), (resource.RLIMIT_AS, used.vms)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - taken


def under_container_limits(
    root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    lines = groups.read_text().splitlines() if groups.exists() else []
    own = {kinds: Path(path.lstrip("/")) for _, kinds, path in (line.split(":", 2) for line in lines)}
    for controller, limit, use, cache in _CONTROL_FILES:
        inner = own.get(controller, Path())
        for folder in (root / controller / each for each in (inner, *inner.parents)):
            with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                taken = int((folder / use).read_text()) - int(statistics.get(cache, 0))
                yield int((folder / limit).read_text()) - taken


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Turn off TF32, whose 10 bits would make the mere order of a sum show as a difference of 1e-3."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        if device.type == "cuda":
            kernels = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
            for each in (*kernels, backends.mkldnn.matmul):
                undo.callback(_put_back, each, each.fp32_precision)
            # torch has older flags for the same, and raises on reading one that disagrees with the newer.
            with suppress(RuntimeError):
                undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                backends.cudnn.allow_tf32 = False
            with suppress(RuntimeError):
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            for each in kernels:
                each.fp32_precision = "ieee"
        yield


def _put_back(kernels: Any, precision: str) -> None:
    kernels.fp32_precision = "none"  # It then follows the general setting, as it may have before.
    if kernels.fp32_precision != precision:
        kernels.fp32_precision = precision


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Turn off `cudnn.benchmark`, which tries each new shape in the largest workspace that fits."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
