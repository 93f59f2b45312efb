"""What lowmem imports on first use leaves a seeded run as it was. Each case needs a fresh process."""

import subprocess
import sys

import pytest

SCRIPT = """
import random, torch, lowmem
model, batch = torch.nn.Linear(4, 4), torch.randn(2, 4)
job = dict(forward_fn=lambda model, batch: model(batch).sum())
before = random.getstate()
{use}
assert random.getstate() == before
"""


@pytest.mark.parametrize(
    "use",
    [
        "print(lowmem.profile(model, batch, **job))",
        "lowmem.Trainer(model, progress=True, **job).fit([batch])",
    ],
    ids=["report", "progress bar"],
)
def test_no_random_number_is_drawn(use):
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(use=use)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
