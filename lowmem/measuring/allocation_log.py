"""The base of all logs of allocations, and the CPU's log, which comes from torch's profiler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch.allocators import is_allocation, profiler_is_running, start_profiler, stop_profiler
from lowmem._torch.modes import has_values
from lowmem._torch.tensors import is_streamed
from lowmem.errors import ConfigError


class Allocation(NamedTuple):
    """A block of memory was allocated or freed."""

    address: int
    size: int  # Negative when the block is freed.
    operation: int | None = None  # The same for all events within one operator's call.


class Overhead(NamedTuple):
    """Bytes that the device's libraries hold from their first use on, whatever the batch."""

    size: int


def address_of(tensor: Tensor) -> int | None:
    """Where its storage begins. Asking for the storage would keep autograd from summing into it in place."""
    try:
        start = tensor.data_ptr() if has_values(tensor) and not is_streamed(tensor) else 0
        return start - int(tensor.storage_offset()) * tensor.element_size() if start else None
    except RuntimeError:  # A sparse or opaque tensor, or a subclass that only wraps others.
        return None


class AllocationLog:
    """The allocations on one device, in order, with the caller's marks among them.

    Attributes:
        events: They are complete once recording has ended.
        in_model: The caller sets it while the user's forward is running.
        between_nodes: The caller sets it when autograd has finished one node and not begun the next.
    """

    is_dry = False  # Whether the tensors are fake.
    address = staticmethod(address_of)

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.events: list[Any] = []
        self.in_model = self.between_nodes = False

    def recording(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def mark(self, note: Any) -> None:
        self.events.append(note)


class _SharedProfiler:
    """The one profiler that a process can run, shared by all open logs."""

    def __init__(self) -> None:
        self.logs: list[CpuLog] = []
        # Each mark is a byte that stays allocated, so the last allocation at its address is the mark.
        self.marks: dict[int, tuple[CpuLog, Any, torch.UntypedStorage]] = {}
        self._operations = 0

    def start(self) -> None:
        if not profiler_is_running():
            with suppress(RuntimeError):  # An older torch raises it while another profiler is warming up.
                start_profiler(any(log.with_operations for log in self.logs))
                return
        raise ConfigError(
            "A CPU's memory is measured through torch's profiler, and another profiler is running; "
            "they do not nest. Measure outside the `torch.profiler.profile` block."
        )

    def stop(self) -> None:
        """Hand the events so far to the logs."""
        marks, self.marks = self.marks, {}
        if not profiler_is_running():
            raise ConfigError(
                "Another profiler ran inside the measurement and stopped it, since profilers do not nest. "
                "Use `torch.profiler.profile` and lowmem's measurements one at a time."
            )
        found = sorted(self._read(), key=lambda entry: entry[0])
        places = {event.address: index for index, (_, _, event) in enumerate(found) if event.address in marks}
        for index, (_, device, event) in enumerate(found):
            if places.get(event.address) == index:
                log, note, _ = marks[event.address]
                log.events.append(note)
                continue
            for log in self.logs:
                if device.type == log.device.type and device.index in (None, log.device.index):
                    log.events.append(event)

    def _read(self) -> Iterator[tuple[int, torch.device, Allocation]]:
        roots = stop_profiler()
        pending: list[tuple[Any, int | None]] = [(event, None) for event in reversed(roots)]
        while pending:
            event, operation = pending.pop()
            fields = event.extra_fields
            if is_allocation(fields):
                yield event.start_time_ns, fields.device, Allocation(fields.ptr, fields.alloc_size, operation)
            else:
                if operation is None and event.name.startswith("aten::"):
                    operation = self._operations = self._operations + 1
                pending += [(child, operation) for child in reversed(event.children)]


_profiler = _SharedProfiler()


def inside_users_profiler() -> bool:
    """Whether a profiler other than lowmem's is running, so that a `CpuLog` cannot record."""
    return profiler_is_running() and not _profiler.logs


class CpuLog(AllocationLog):
    """The log of the CPU's allocator. `with_operations` also notes which operator made each allocation."""

    def __init__(self, device: torch.device, *, with_operations: bool = False) -> None:
        super().__init__(device)
        self.with_operations = with_operations

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Events can only be read from a stopped profiler, so a nested log stops it and starts it again.
        if _profiler.logs:
            _profiler.stop()
        _profiler.logs.append(self)
        try:
            _profiler.start()
            try:
                yield
            finally:
                _profiler.stop()
        finally:
            _profiler.logs.remove(self)
            if _profiler.logs:
                _profiler.start()

    def mark(self, note: Any) -> None:
        byte = torch.UntypedStorage(1, device="cpu")
        _profiler.marks[byte.data_ptr()] = self, note, byte
