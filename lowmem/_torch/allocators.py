"""The events of the CPU's allocator, which reports only to torch's profiler, and the history of CUDA's."""

import os
from typing import Any

import torch

from lowmem._torch.lookup import private

_CPU, _CUDA = "measuring a CPU's memory", "reports and budgets on CUDA"
_profiler = private("torch._C:_profiler", _CPU)
_prepare_profiler = private("torch.autograd:_prepare_profiler", _CPU)
_enable_profiler = private("torch.autograd:_enable_profiler", _CPU)
_disable_profiler = private("torch.autograd:_disable_profiler", _CPU)
profiler_is_running = private("torch.autograd:_profiler_enabled", _CPU)

cuda_history_is_on = private("torch._C:_cuda_isHistoryEnabled", _CUDA)
record_cuda_history = private("torch.cuda.memory:_record_memory_history", _CUDA)
cuda_snapshot = private("torch.cuda.memory:_snapshot", _CUDA)
release_pinned_cache = private("torch._C:_host_emptyCache", "releasing pinned memory")


def start_profiler(with_operators: bool) -> None:
    """This goes below torch.profiler.profile, which cannot leave out the operators' events."""
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
    # A log may end inside a `record_function`, as in `optimizer.step`, whose end would then write to freed
    # memory. So those are left out. No scope at all would mean every scope, and this one never occurs.
    scope = _profiler.RecordScope.FUNCTION if with_operators else _profiler.RecordScope.LITE_INTERPRETER
    activities, scopes = {_profiler.ProfilerActivity.CPU}, {scope}
    # Kineto reads this once, as it starts. Without it, it logs each start and stop to stderr.
    quieted = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        _prepare_profiler(config, activities)
        _enable_profiler(config, activities, scopes)
    finally:
        if quieted:
            del os.environ["KINETO_LOG_LEVEL"]


def stop_profiler() -> list[Any]:
    """The roots of the tree of events."""
    return _disable_profiler().experimental_event_tree()


def is_allocation(fields: Any) -> bool:
    return isinstance(fields, _profiler._ExtraFields_Allocation)
