"""A later torch that lacks private names."""

import subprocess
import sys

# Every lookup of a private name fails while lowmem is imported.
WITHOUT_ANY = """
import pkgutil, torch
def lacking(path): raise AttributeError(path)
pkgutil.resolve_name = lacking
import lowmem
model, batch = torch.nn.Linear(4, 1), (torch.ones(2, 4), torch.ones(2, 1))
options = {"loss_fn": torch.nn.MSELoss(), "device": "cpu"}
print(len(lowmem.Trainer(model, **options).fit([batch] * 3).losses))
try:
    lowmem.estimate(model, batch, **options)
except lowmem.LowmemError as error:
    print(error)
"""


def test_lowmem_imports_and_trains_and_the_feature_that_needs_one_says_so():
    done = subprocess.run([sys.executable, "-c", WITHOUT_ANY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    updates, error = done.stdout.splitlines()
    assert updates == "3"
    assert "lacks torch.utils._python_dispatch" in error
    assert "which lowmem needs for watching the operators" in error
