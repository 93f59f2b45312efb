import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import lowmem

MIB = 2**20
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def block(mib, device="cpu"):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_counts_the_most_held_at_once_and_nests(device):
    earlier = block(64, device)
    with lowmem.measure(device) as outer:
        held = block(2, device)
        block(16, device)
        with lowmem.measure(device) as inner:
            block(4, device)
        assert inner.peak_bytes == 4 * MIB
        del held
        block(16, device)
    assert outer.peak_bytes == 18 * MIB
    del earlier


def test_freeing_what_an_earlier_measurement_saw_does_not_lower_the_peak():
    with lowmem.measure("cpu"):
        earlier = block(8)
    with lowmem.measure("cpu") as memory:
        del earlier
        block(2)
    assert memory.peak_bytes == 2 * MIB


def test_includes_kernel_workspaces_as_the_profiler_does():
    def run():
        x = torch.randn(8, 16, 32, 32, requires_grad=True)
        F.conv2d(x, torch.randn(16, 16, 3, 3, requires_grad=True)).sum().backward()

    run()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)
    with lowmem.measure("cpu") as memory:
        run()
    assert memory.peak_bytes == held.max()


def test_survives_an_error_inside():
    with pytest.raises(ZeroDivisionError), lowmem.measure("cpu") as memory:
        _ = len(block(1)) / 0
    assert memory.peak_bytes == MIB
    assert not torch.autograd._profiler_enabled()


def test_says_that_profilers_do_not_nest():
    with profile(activities=[ProfilerActivity.CPU]), pytest.raises(lowmem.ConfigError, match="do not nest"):
        lowmem.measure("cpu").__enter__()
