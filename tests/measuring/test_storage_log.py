"""The log for a device whose allocator keeps none, tried on a CPU, where the allocator's own can judge it."""

import pytest

import lowmem
from lowmem.measuring.storage_log import StorageLog
from lowmem.trials import recording
from tests.support import classify, labelled, mlp


@pytest.mark.parametrize("strategies", [[], [lowmem.CheckpointSequential()]], ids=repr)
def test_a_profile_without_the_allocators_events_is_near_the_one_with_them(strategies, monkeypatch):
    model, batch = mlp(8, 64), labelled(2048)
    real = lowmem.profile(model, batch, strategies, forward_fn=classify)
    monkeypatch.setattr(recording, "_log_for", StorageLog)
    followed = lowmem.profile(model, batch, strategies, forward_fn=classify)
    assert followed.peak_bytes == pytest.approx(real.peak_bytes, rel=0.05)
    assert followed.breakdown["weights"] == real.breakdown["weights"]
