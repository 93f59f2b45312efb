"""Meters that work on the simulated GPU and on a real one."""

import gc
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

MIB = 2**20
gpu = sys.modules.get("simulated_gpu")  # It is loaded with torch, or not at all.
simulated_only = pytest.mark.skipif(gpu is None, reason="reads the simulated GPU's clock or counters")
real_only = pytest.mark.skipif(gpu is not None, reason="the simulated GPU does not have cuDNN's own kernels")


def on_cuda(batch):
    if isinstance(batch, dict):
        return {name: value.cuda() for name, value in batch.items()}
    return tuple(each.cuda() for each in batch)


def take_workspaces():
    """cuBLAS takes its workspaces at the first products in forward and in backward, and keeps them."""
    layer = nn.Linear(8, 8).cuda()
    layer(torch.ones(8, 8, device="cuda", requires_grad=True)).sum().backward()


@contextmanager
def from_nothing():
    """Gives a function for the allocator's peak since now, with cuBLAS's workspaces yet to be taken."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield lambda: torch.cuda.max_memory_allocated() - before


def workspace_bytes():
    with from_nothing() as peak:
        take_workspaces()
    return peak() // MIB * MIB


def pinned_bytes():
    if gpu is not None:
        return gpu.counters().pinned_bytes
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)


@contextmanager
def counting_waits():
    """Gives a function for how often the host has waited so far: for a stream, and for an event."""
    gc.collect()  # Freeing an earlier job's pinned memory waits for the device.
    if gpu is not None:
        yield lambda: gpu.counters()[:2]
        return
    waits = {"device": 0, "event": 0}

    def counted(kind, wait):
        def call(*args, **kwargs):
            waits[kind] += 1
            return wait(*args, **kwargs)

        return call

    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch("torch.cuda.Event.synchronize", counted("event", torch.cuda.Event.synchronize)),
        mock.patch("torch.accelerator.synchronize", counted("device", torch.accelerator.synchronize)),
    ):
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: (
                waits["device"] + sum("called a synchronizing" in str(each.message) for each in caught),
                waits["event"],
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
