"""Starting the simulated GPU where it cannot be built."""

import os
import subprocess
import sys

from tests.test_examples import ROOT


def launch(*arguments, cache):
    command = [sys.executable, "tests/simulated_gpu", *arguments]
    without_a_compiler = os.environ | {"PATH": "", "XDG_CACHE_HOME": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=without_a_compiler, cwd=ROOT, capture_output=True, text=True)


def test_it_says_what_it_needs(tmp_path):
    done = launch("-c", "print('ran')", cache=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot be built: it needs" in done.stderr


def test_as_a_fallback_the_cuda_tests_are_skipped_with_the_reason(tmp_path):
    done = launch("--as-fallback", "-m", "pytest", "-rs", "tests/cuda/test_not_finite.py", cache=tmp_path)
    assert done.returncode == 0
    assert "cannot be built: it needs" in done.stdout
    assert "passed" not in done.stdout
