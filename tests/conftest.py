import gc
import os
import random
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from lowmem.measuring.calibration import rates_of
from tests import quick

settings.register_profile(
    "repeatable",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run only the tests that tests/quick.py chooses.")


def pytest_configure(config):
    """Workers and child processes inherit the folder, so the card is timed once for all of them."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="lowmem-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["LOWMEM_CACHE"] = folder.name


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        chosen = quick.choose(items)
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    if not torch.cuda.is_available():
        pytest.skip(f"There is no CUDA device. {os.environ.get('SIM_GPU_MISSING', 'Run make test-cuda.')}")
    # Otherwise a test's plans and peak would depend on whether an earlier test had timed the card.
    rates_of(torch.device("cuda", 0), 2**30)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Tests collect garbage before they measure. Walking the imports each time would take minutes."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def without_onednn(monkeypatch):
    """Its 16-bit products take scratch memory that differs by CPU, and that outweighs a tiny model."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
