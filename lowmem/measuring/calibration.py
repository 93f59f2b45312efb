"""How fast a device computes and moves memory. A CUDA card is timed once, and its rates are kept on disk."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem._torch.cpu import cpu_has_bf16
from lowmem._torch.modes import DisableTorchFunction, without_dispatch_modes
from lowmem.base.devices import (
    fast_low_precision,
    is_out_of_memory,
    kind_of,
    release_cache,
    without_autotuning,
)
from lowmem.measuring.workspaces import cublas_workspaces
from lowmem.storage.arena import PinnedSlab

_VERSION = 1
_MIB = 2**20
_SMALLEST_BUFFER, _LARGE_BUFFER, _COPIED = 9 * _MIB, 64 * _MIB, 8 * _MIB
_ROUNDING = 3 * _MIB  # The allocator may add 1 MiB to each of the buffer, an output and a workspace.
_LONG_ENOUGH = 12e-6  # A shorter kernel leaves much of the card idle, so a larger one is timed too.
_CHANNELS, _PIXELS = 256, 32
_LAUNCHES = 50

_Kernel = Callable[[], object]


class Rates(NamedTuple):
    """How much a device does in a second.

    Attributes:
        flops: In fp32 matrix products, under the present TF32 setting.
        convolution_flops: In fp32 convolutions, under cuDNN's present TF32 setting.
        half_flops: In 16-bit matrix products.
        bytes: Read from or written to the device's own memory.
        link: The bytes moved to or from the offload store.
        launch: The seconds that one operator takes, however small it is.
    """

    flops: float
    convolution_flops: float
    half_flops: float
    bytes: float
    link: float
    launch: float


DEFAULT_RATES = Rates(15e12, 15e12, 30e12, 400e9, 12e9, 4e-6)  # From a mid-range card's data sheet.


class _Calibration(NamedTuple):
    """A card's rates, and the size of the buffer that they were measured on."""

    rates: Rates
    buffer_bytes: int


_known: dict[str, _Calibration] = {}


def rates_of(device: torch.device, room: int) -> Rates:
    """The device's rates. Timing a CUDA card allocates at most `room` bytes of it at once.

    A card that has not been timed, and has too little room for that now, gets `DEFAULT_RATES`. So does
    any other accelerator, and a card that is only assumed.
    """
    if kind_of(device) == "cpu":
        return _cpu_rates()
    if device.type != "cuda":
        return DEFAULT_RATES
    key, size = _key(device), _buffer_bytes(device, room)
    known = _known.get(key) or _load().get(key)
    # A small buffer fits the card's cache and flatters its bandwidth, so a much larger one is tried again.
    if size >= (2 * known.buffer_bytes if known else _SMALLEST_BUFFER) and (rates := _try(device, size)):
        known = _Calibration(rates, size)
        _save(key, known)
    if known is None:
        return DEFAULT_RATES
    _known[key] = known
    return known.rates


def _cpu_rates() -> Rates:
    """These were fitted to the benchmarks. A CPU is shared with other work, so a short timing misleads."""
    threads = min(torch.get_num_threads(), 16)
    flops = 65e9 * threads
    return Rates(flops, flops, flops * (2 if cpu_has_bf16() else 0.1), 6e9 * min(threads, 4), 1.5e9, 4e-6)


def _key(device: torch.device) -> str:
    backends: Any = torch.backends
    settings = {"products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
    in_tf32 = [f"TF32 {name}" for name, each in settings.items() if each.fp32_precision == "tf32"]
    return ", ".join([torch.cuda.get_device_name(device), f"torch {torch.__version__}", *in_tf32])


def _buffer_bytes(device: torch.device, room: int) -> int:
    """The size of the one buffer that all kernels work on. A convolution needs room beside it."""
    wanted = max(_LARGE_BUFFER, 4 * getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0))
    free = room - sum(cublas_workspaces(device)) - _ROUNDING
    return int(min(wanted, max(free // 2, free - _LARGE_BUFFER))) // _MIB * _MIB


def _try(device: torch.device, size: int) -> Rates | None:
    # The caller may be in the middle of a forward, whose modes must neither see nor change these kernels.
    with (
        without_dispatch_modes(),
        DisableTorchFunction(),
        torch.no_grad(),
        torch.autocast("cuda", enabled=False),
        torch.cuda.device(device),
        without_autotuning(),
    ):
        if torch.cuda.is_current_stream_capturing():
            return None
        try:
            rates = _Bench(device, size).rates()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            rates = None
        release_cache(device)  # Smaller tensors would settle in the buffer's block, and keep all of it.
    return rates


class _Bench:
    """A buffer on the card, and the kernels that are timed on it."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._buffer = torch.zeros(size // 4, dtype=torch.float32, device=device)
        self._copy = partial(
            PinnedSlab(_COPIED, device).transfer, self._buffer.view(torch.uint8)[:_COPIED], 0, write=True
        )

    def rates(self) -> Rates:
        return Rates(
            flops=self._rate(self._products(torch.float32)),
            convolution_flops=self._rate(self._convolutions()),
            half_flops=self._rate(self._products(fast_low_precision(self._buffer.device))),
            bytes=2 * self._buffer.nbytes / self._seconds(self._buffer.neg_),
            link=_COPIED / self._seconds(self._copy),
            launch=self._launch(),
        )

    def _products(self, dtype: torch.dtype) -> Iterator[tuple[_Kernel, int]]:
        flat = self._buffer.view(dtype)
        for side in (1024, 2048):
            if 2 * side**2 <= len(flat):
                factor, product = flat[: 2 * side**2].view(2, side, side)
                yield partial(torch.mm, factor, factor.T, out=product), 2 * side**3

    def _convolutions(self) -> Iterator[tuple[_Kernel, int]]:
        # With channels last, cuDNN needs no transposed copies, so its workspace stays small.
        weight = self._channels_last(_CHANNELS, 3)
        for samples in (2, 16):
            if 3 * 4 * samples * _CHANNELS * _PIXELS**2 + weight.nbytes <= self._buffer.nbytes:
                images = self._channels_last(samples, _PIXELS)
                yield partial(F.conv2d, images, weight, padding=1), 2 * samples * _PIXELS**2 * weight.numel()

    def _channels_last(self, count: int, side: int) -> Tensor:
        flat = self._buffer[: count * side**2 * _CHANNELS]
        return flat.view(count, side, side, _CHANNELS).permute(0, 3, 1, 2)

    def _rate(self, growing: Iterable[tuple[_Kernel, int]]) -> float:
        for kernel, flops in growing:
            seconds = self._seconds(kernel)
            rate = flops / seconds
            if seconds >= _LONG_ENOUGH:
                break
        return rate

    def _seconds(self, kernel: _Kernel) -> float:
        kernel()  # The first call loads the library's code.
        # The card is kept busy while the host queues the kernels, so that their launches are not timed.
        for _ in range(4):
            self._copy()
        return _shortest_of_two(kernel)

    def _launch(self) -> float:
        few = self._buffer[:8]

        def launch_many() -> None:
            for _ in range(_LAUNCHES):
                few.neg()

        return _shortest_of_two(launch_many) / _LAUNCHES


def _shortest_of_two(kernel: _Kernel) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    events[0].record()
    for event in events[1:]:
        kernel()
        event.record()
    events[-1].synchronize()
    return max(1e-6, min(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3)


def _cache_file() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lowmem")
    return Path(os.environ.get("LOWMEM_CACHE") or usual, "rates.json")


def _load() -> dict[str, _Calibration]:
    """The calibrations on disk. A file that is damaged, or of another version, holds none."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        saved = json.loads(_cache_file().read_text())
        found = {
            key: _Calibration(Rates(**each["rates"]), each["buffer_bytes"])
            for key, each in saved["cards"].items()
        }
        numbers = [number for each in found.values() for number in (*each.rates, each.buffer_bytes)]
        if saved["version"] == _VERSION and all(0 < number < math.inf for number in numbers):
            return found
    return {}


def _save(key: str, calibration: _Calibration) -> None:
    file, calibrations = _cache_file(), _load() | {key: calibration}
    cards = {name: each._asdict() | {"rates": each.rates._asdict()} for name, each in calibrations.items()}
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        # Other processes may read the file meanwhile, so it is replaced whole.
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_text(json.dumps({"version": _VERSION, "cards": cards}, indent=1))
            draft.replace(file)
