import pytest
import torch


@pytest.fixture
def nothing_compiled_yet():
    yield
    torch.compiler.reset()
