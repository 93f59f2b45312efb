"""`measure()`: the most memory that a block of code holds at once."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from lowmem.base.devices import Device, choose_device
from lowmem.measuring.allocation_log import CpuLog

_POLL_SECONDS = 0.0005


class Measurement:
    """The result of `measure`. `peak_bytes` is final once its block has ended."""

    def __init__(self) -> None:
        self.peak_bytes = 0

    def __repr__(self) -> str:
        return f"Measurement(peak_bytes={self.peak_bytes:_})"

    def _saw(self, held: int) -> None:
        self.peak_bytes = max(self.peak_bytes, held)


def measure(device: Device = None) -> AbstractContextManager[Measurement]:
    """Measure the most memory allocated inside the block at once, on the best device unless given.

        with lowmem.measure() as memory:
            trainer.fit()
        print(memory.peak_bytes)

    What was allocated before the block does not count. Measurements nest.
    """
    chosen = choose_device(device)
    return {"cpu": _from_events, "mps": _by_polling}.get(chosen.type, _from_statistics)(chosen)


@contextmanager
def _from_events(device: torch.device) -> Iterator[Measurement]:
    """Replays the allocator's own events, which include the workspaces of kernels."""
    measurement, log = Measurement(), CpuLog(device)
    try:
        with log.recording():
            yield measurement
    finally:
        live: dict[int, int] = {}
        held = 0
        for event in log.events:
            held -= live.pop(event.address, 0)
            if event.size > 0:
                live[event.address] = event.size
                held += event.size
                measurement._saw(held)


_baselines: defaultdict[torch.device, dict[Measurement, int]] = defaultdict(dict)


def reset_allocator_peak(device: torch.device) -> None:
    """Start a caching allocator's peak anew, after the open measurements have taken note of it."""
    backend = torch.get_device_module(device)
    for measurement, baseline in _baselines[device].items():
        measurement._saw(backend.max_memory_allocated(device) - baseline)
    backend.reset_peak_memory_stats(device)


@contextmanager
def _from_statistics(device: torch.device) -> Iterator[Measurement]:
    """Reads the peak that a caching allocator keeps, as CUDA's does."""
    measurement, backend = Measurement(), torch.get_device_module(device)
    reset_allocator_peak(device)
    _baselines[device][measurement] = backend.memory_allocated(device)
    try:
        yield measurement
    finally:
        measurement._saw(backend.max_memory_allocated(device) - _baselines[device].pop(measurement))


@contextmanager
def _by_polling(_: torch.device) -> Iterator[Measurement]:
    """MPS reports no peak, so a thread samples it. A short spike can be missed."""
    measurement, baseline, done = Measurement(), torch.mps.current_allocated_memory(), threading.Event()

    def poll() -> None:
        finished = False
        while not finished:
            finished = done.wait(_POLL_SECONDS)
            measurement._saw(torch.mps.current_allocated_memory() - baseline)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield measurement
    finally:
        done.set()
        thread.join()


def cuda_figures(device: torch.device) -> dict[str, int]:
    """The three figures that people quote for one GPU, since the allocator's peak was reset."""
    free, total = torch.cuda.mem_get_info(device)
    return {
        "allocated": torch.cuda.max_memory_allocated(device),
        "reserved": torch.cuda.max_memory_reserved(device),
        "driver": total - free,
    }
