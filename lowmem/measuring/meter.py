"""`measure()`: the most memory that a piece of code holds at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from lowmem.core.devices import Device, choose_device
from lowmem.measuring.cpu_events import AllocationLog

_POLL_SECONDS = 0.0005


class Measurement:
    """What `measure` found. `peak_bytes` is final once its block has ended."""

    def __init__(self) -> None:
        self.peak_bytes = 0

    def __repr__(self) -> str:
        return f"Measurement(peak_bytes={self.peak_bytes:_})"


class _Gauge(Protocol):
    """Watches one device on behalf of all the measurements open on it."""

    def open(self, measurement: Measurement) -> None: ...

    def close(self, measurement: Measurement) -> None: ...


class _CpuGauge:
    """Replays the allocator's own events, which include the workspaces of kernels."""

    def __init__(self) -> None:
        self._log = AllocationLog()
        self._live: dict[Measurement, dict[int, int]] = {}

    def open(self, measurement: Measurement) -> None:
        # A log can only be read once stopped, so a nested measurement stops it and starts another.
        if self._live:
            self._drain()
        self._log.start()
        self._live[measurement] = {}

    def close(self, measurement: Measurement) -> None:
        try:
            self._drain()
        finally:
            del self._live[measurement]
        if self._live:
            self._log.start()

    def _drain(self) -> None:
        events = self._log.stop()
        for measurement, live in self._live.items():
            held = sum(live.values())
            for event in events:
                held -= live.pop(event.address, 0)
                if event.size > 0:
                    live[event.address] = event.size
                    held += event.size
                    measurement.peak_bytes = max(measurement.peak_bytes, held)


class _AllocatorGauge:
    """Reads the peak that a caching allocator keeps, as CUDA's does."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._baselines: dict[Measurement, int] = {}

    def open(self, measurement: Measurement) -> None:
        self._record()
        self._backend.reset_peak_memory_stats(self._device)
        self._baselines[measurement] = self._backend.memory_allocated(self._device)

    def close(self, measurement: Measurement) -> None:
        self._record()
        del self._baselines[measurement]

    def _record(self) -> None:
        for measurement, baseline in self._baselines.items():
            peak = self._backend.max_memory_allocated(self._device)
            measurement.peak_bytes = max(measurement.peak_bytes, peak - baseline)


class _PollingGauge:
    """MPS reports no peak, so a thread samples it. A short spike can be missed."""

    def __init__(self) -> None:
        self._pollers: dict[Measurement, tuple[threading.Thread, threading.Event]] = {}

    def open(self, measurement: Measurement) -> None:
        baseline, done = torch.mps.current_allocated_memory(), threading.Event()

        def poll() -> None:
            finished = False
            while not finished:
                finished = done.wait(_POLL_SECONDS)
                held = torch.mps.current_allocated_memory() - baseline
                measurement.peak_bytes = max(measurement.peak_bytes, held)

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        self._pollers[measurement] = thread, done

    def close(self, measurement: Measurement) -> None:
        thread, done = self._pollers.pop(measurement)
        done.set()
        thread.join()


_gauges: dict[torch.device, _Gauge] = {}


def _gauge(device: torch.device) -> _Gauge:
    if device not in _gauges:
        if device.type == "cpu":
            _gauges[device] = _CpuGauge()
        else:
            _gauges[device] = _PollingGauge() if device.type == "mps" else _AllocatorGauge(device)
    return _gauges[device]


@contextmanager
def measure(device: Device = None) -> Iterator[Measurement]:
    """Measure the most memory allocated inside the block at once, on the best device unless given.

        with lowmem.measure() as memory:
            trainer.fit()
        print(memory.peak_bytes)

    What was allocated before the block does not count. Measurements nest.
    """
    gauge, measurement = _gauge(choose_device(device)), Measurement()
    gauge.open(measurement)
    try:
        yield measurement
    finally:
        gauge.close(measurement)
