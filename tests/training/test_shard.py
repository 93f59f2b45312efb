import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import lowmem
from tests.support import train_plainly
from tests.training import two_nodes
from tests.training.sharded_processes import CASES, adam
from tests.training.test_processes import TORCHRUN, launch

pytestmark = pytest.mark.xdist_group("sharded launch")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @cache
    def outcomes_of(kind):
        folder = tmp_path_factory.mktemp(kind)
        done = launch(
            *TORCHRUN, "--local-addr=127.0.0.1", "-m", "tests.training.sharded_processes", folder, kind
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return [json.loads((folder / f"outcomes-{rank}.json").read_text()) for rank in (0, 1)]

    return outcomes_of


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, id=name, marks=[pytest.mark.long] * (kind == "long"))
        for kind in CASES
        for name in CASES[kind]
    ],
)
def test_two_shards(launched, kind, name):
    for outcomes in launched(kind):
        assert outcomes[name] is None, outcomes[name]


def on_two_nodes(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"

    def start(node):
        layout = "--nnodes=2", "--nproc-per-node=2", f"--node-rank={node}", "--local-addr=127.0.0.1"
        return launch("-m", "torch.distributed.run", *layout, *meeting, "-m", two_nodes.__name__, *arguments)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(start, (0, 1)))


@pytest.mark.long
def test_four_processes_on_two_nodes_resume_after_one_is_killed(tmp_path):
    lowmem.save_weights(reference := two_nodes.build(), tmp_path / "start")
    first, second = on_two_nodes(tmp_path, "first")
    assert "SIGKILL" in second.stderr, second.stderr[-3000:]
    assert first.returncode != 0  # The other node does not wait for ever.
    assert not (tmp_path / "resumed").exists()
    assert max(tmp_path.glob("saves of resumed/*-step-*")).name.endswith(f"-step-{two_nodes.KILLED_AFTER}")

    (tmp_path / "start").unlink()
    lowmem.save_weights(two_nodes.build(), tmp_path / "start")  # A run that began anew would end elsewhere.
    for done in on_two_nodes(tmp_path, "again"):
        assert done.returncode == 0, done.stderr[-3000:]
    resumed = load_file(tmp_path / "resumed")
    torch.testing.assert_close(resumed, load_file(tmp_path / "unbroken"), rtol=0, atol=0)

    loader, optimizer = (
        DataLoader(two_nodes.samples(), 4 * two_nodes.BATCH_SIZE, shuffle=True),
        adam(reference),
    )
    for _ in range(two_nodes.EPOCHS):
        train_plainly(reference, loader, optimizer=optimizer)
    torch.testing.assert_close(resumed, reference.state_dict(), rtol=0, atol=1e-4)
