"""The CPU allocator's events. Only torch's profiler reports them."""

import os
from typing import NamedTuple

import torch
from torch._C import _profiler

from lowmem.core.errors import ConfigError


class Allocation(NamedTuple):
    time: int
    address: int
    size: int  # Negative when the block is freed.


class AllocationLog:
    """Drives the profiler below `torch.profiler.profile`, which would record every operator too."""

    def start(self) -> None:
        if torch.autograd._profiler_enabled():
            raise ConfigError(
                "CPU memory is measured through torch's profiler, and another profiler is running; "
                "they do not nest. Measure outside the `torch.profiler.profile` block."
            )
        config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
        activities = {_profiler.ProfilerActivity.CPU}
        # Kineto reads this once, as it starts. Without it, it logs each start and stop to stderr.
        quieted = "KINETO_LOG_LEVEL" not in os.environ
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        try:
            torch.autograd._prepare_profiler(config, activities)
            torch.autograd._enable_profiler(config, activities, {_profiler.RecordScope.USER_SCOPE})  # type: ignore[call-arg]
        finally:
            if quieted:
                del os.environ["KINETO_LOG_LEVEL"]

    def stop(self) -> list[Allocation]:
        if not torch.autograd._profiler_enabled():
            raise ConfigError(
                "Another profiler ran inside the measurement and stopped it, since profilers do not nest. "
                "Use `torch.profiler.profile` and lowmem's measurements one at a time."
            )
        pending = list(torch.autograd._disable_profiler().experimental_event_tree())[::-1]
        allocations = []
        while pending:
            event = pending.pop()
            fields = event.extra_fields
            if isinstance(fields, _profiler._ExtraFields_Allocation):
                if fields.device.type == "cpu":
                    allocations.append(Allocation(event.start_time_ns, fields.ptr, fields.alloc_size))
            else:
                pending += event.children[::-1]
        return sorted(allocations, key=lambda allocation: allocation.time)
