"""Pinned memory, and the order of copies on the side stream."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lowmem
from lowmem.storage import arena
from lowmem.storage.store import Store
from tests.cuda.support import MIB, gpu, pinned_bytes, real_only, simulated_only
from tests.support import classify, labelled, mlp, train

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)


@pytest.fixture
def newly_pinned():
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    before = pinned_bytes()
    return lambda: pinned_bytes() - before


def test_pinned_memory_stays_near_the_activations_and_is_released(newly_pinned):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(5))).cuda()
    with lowmem.apply(model, [lowmem.OffloadActivations()]):
        for rows in (4200, 16800, 8400, 2100):
            model(torch.randn(rows, 64).cuda()).sum().backward()
        assert 4 * 16800 * 64 * 4 <= newly_pinned() < 1.15 * 5 * 16800 * 64 * 4
    assert newly_pinned() == 0


def test_pinned_memory_stays_near_the_state_and_goes_with_it(newly_pinned):
    model = mlp(9, 520).cuda()  # Each moment is just over a power of two.
    optimizer = torch.optim.Adam(model.parameters())
    train(model, [lowmem.OffloadOptimizer()], [labelled()], optimizer=optimizer)
    state = 2 * 8 * model[2].weight.nbytes
    assert state <= newly_pinned() < 1.2 * state
    optimizer.state.clear()
    assert newly_pinned() < MIB


def test_pinned_state_saves_as_ordinary_tensors(tmp_path):
    model = mlp(3, 128).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, [lowmem.OffloadOptimizer(), lowmem.QuantizeOptimizer()], [labelled()], optimizer=optimizer)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    assert (tmp_path / "state.pt").stat().st_size < MIB / 4
    torch.testing.assert_close(torch.load(tmp_path / "state.pt")["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("strategy", [lowmem.OffloadActivations(), lowmem.OffloadOptimizer()], ids=repr)
def test_a_containers_limit_is_an_error_before_any_update(strategy, monkeypatch):
    monkeypatch.setattr("lowmem.base.devices.under_container_limits", lambda: [arena.SMALLEST_SLAB // 2])
    model = mlp(4, 256).cuda()
    before = model[0].weight.clone()
    with pytest.raises(lowmem.ConfigError, match=f"directory=... to {type(strategy).__name__}"):
        train(model, [strategy], [labelled(512)], classify, torch.optim.Adam(model.parameters()))
    assert torch.equal(model[0].weight, before)


def end_of(stream):
    end = torch.cuda.Event(enable_timing=True)
    end.record(stream)
    return end


def milliseconds_between(first, second):
    torch.cuda.synchronize()
    return first.elapsed_time(second)


@simulated_only
@pytest.mark.parametrize("direction", ["to the host", "to the device"])
def test_memory_is_not_freed_under_a_copy(direction):
    """The sanitizer forgets freed memory. Whatever takes that memory next is queued on the compute stream."""
    store = Store(CUDA)
    stored = store.put(torch.ones(MIB, device="cuda"), 0)
    if direction == "to the device":
        stored.copy = None
        gpu.seconds()
        stored.fetch()
    copied, held = end_of(store.side), torch.cuda.memory_allocated()
    stored.copy = None
    assert torch.cuda.memory_allocated() < held
    assert not copied.query()
    assert milliseconds_between(copied, end_of(torch.cuda.current_stream())) >= 0


@simulated_only
def test_a_fetch_does_not_overwrite_freed_memory_that_a_kernel_still_reads():
    store = Store(CUDA)
    stored = store.put(torch.ones(1024, device="cuda"), 0)
    stored.copy, large = None, torch.ones(1024, 1024, device="cuda")
    large @ large
    read = end_of(torch.cuda.current_stream())
    stored.fetch()
    assert milliseconds_between(read, end_of(store.side)) > 0


@real_only
def test_values_survive_a_host_that_runs_far_ahead():
    store, size = Store(CUDA), 16 * MIB
    for _ in range(3):
        torch.cuda._sleep(10**8)
        stored = [
            store.put(torch.full((size + index,), float(index), device="cuda"), index) for index in range(8)
        ]
        sums = [stored.pop()().double().mean() for _ in range(8)]
        assert torch.stack(sums).tolist() == pytest.approx(list(range(7, -1, -1)))


def test_the_stream_sanitizer_finds_no_race():
    """In a process of its own, since the sanitizer cannot be turned off."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.under_sanitizer"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TORCH_CUDA_SANITIZER": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines()[-1] == "The planted race was found."
