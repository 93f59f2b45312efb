import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lowmem
from tests.support import assert_same_state, assert_trains_as_plain, labelled, mlp
from tests.training.two_processes import CASES, steady_run

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("one launch")
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
]


def launch(*arguments):
    command = [sys.executable, *map(str, arguments)]
    on_loopback = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | on_loopback, capture_output=True, text=True, timeout=400
    )


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    alone = steady_run([], 8)
    alone.fit(max_steps=2)
    alone.save(folder / "from one")
    done = launch(*TORCHRUN, "--local-addr=127.0.0.1", "-m", "tests.training.two_processes", folder)
    return folder, done


@pytest.mark.parametrize("name", CASES)
def test_two_processes(launched, name):
    folder, done = launched
    for rank in (0, 1):
        failure = json.loads((folder / f"outcomes-{rank}.json").read_text()).get(name, done.stderr[-3000:])
        assert failure is None, failure


def test_only_the_main_process_prints(launched):
    _, done = launched
    assert done.returncode == 0
    assert (done.stdout.count("is_main True"), done.stdout.count("is_main False")) == (1, 1)
    assert done.stderr.count("epoch 1  loss") == 1


def test_a_run_goes_from_one_process_to_two_shards_and_back(launched):
    unbroken = steady_run([], 8)
    unbroken.fit(epochs=3)
    resumed = steady_run([], 8)
    resumed.load(launched[0] / "from two")
    assert resumed.fit(epochs=3).losses == pytest.approx(unbroken.history.losses, rel=1e-4)
    assert_same_state(resumed.model, unbroken.model, 1e-4)


def test_shard_in_one_process_trains_plainly_and_says_so():
    with pytest.warns(lowmem.LowmemWarning, match="only one process"):
        assert_trains_as_plain(mlp(), [lowmem.Shard()], [labelled()])
