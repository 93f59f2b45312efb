import pytest
import torch

from lowmem.base.devices import without_tf32


@pytest.fixture
def repeatable(monkeypatch):
    """A real card's convolutions otherwise sum in no fixed order, and round to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with without_tf32(torch.device("cuda")):
        yield
