import json
import subprocess
import sys

import pytest
import torch

import lowmem
from lowmem.cli.commands import parse_named, parse_strategies
from lowmem.cli.main import main
from tests import architectures
from tests.support import long_cases

MODEL_FILE = """
import torch
from torch import nn

def job(batch_size=500):
    print("building")
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.Tanh())))
    return model, (torch.randn(batch_size, 32), torch.randn(batch_size, 32)), nn.MSELoss()

def with_options():
    model, batch, loss_fn = job()
    return dict(model=model, batch=batch, loss_fn=loss_fn, optimizer=torch.optim.SGD(model.parameters()))

def only_a_model():
    return nn.Linear(1, 1)

def broken():
    raise KeyError("two\\nlines")
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (tmp_path / "net.py").write_text(MODEL_FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        try:
            code = main([*arguments, "--device", "cpu"])
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return run


def test_profile_prints_json_alone_and_saves_a_picture(cli, tmp_path):
    report = json.loads(
        cli("profile", "net.py:with_options", "-s", "Autocast(bf16)", "--json", "--plot", "m.svg")
    )
    assert (report["measured"], report["strategies"]) == (True, ["Autocast(dtype=torch.bfloat16)"])
    assert report["breakdown"]["optimizer"] == 0
    assert (tmp_path / "m.svg").stat().st_size


def test_estimate_finds_the_largest_batch(cli):
    printed = cli("estimate", "net.py:job", "-b", "100000000", "--fit", "1GiB", "--optimizer", "sgd")
    assert "batch of 100000000, estimated" in printed
    assert "Rule of thumb" in printed
    assert "The largest batch that fits in 1GiB is" in printed


def test_compare_adds_the_plain_loop(cli):
    entries = json.loads(
        cli("compare", "net.py:job", "-s", "cut=CheckpointSequential(3)", "-s", "Autocast()", "--json")
    )
    assert {name: entry["exact"] for name, entry in entries.items()} == {
        "plain": True,
        "cut": True,
        "Autocast()": False,
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["estimate", "torchvision:squeezenet1_1", "--inference"],
        ["estimate", "torchvision:lraspp_mobilenet_v3_large", "--inference"],
        *long_cases(["profile", "timm:test_vit", "-b", "2"]),
    ],
)
def test_library_models(cli, arguments):
    report = json.loads(cli(*arguments, "--json"))
    assert report["breakdown"]["weights"] > 2**20
    assert report["modules"][0]["output_shape"][0] == report["samples"]


@pytest.mark.parametrize(
    "build",
    [
        architectures.gpt2,
        *long_cases(architectures.bert, architectures.t5, lambda: architectures.bert().bert),
    ],
)
def test_transformers_models_need_only_a_config(cli, tmp_path, build):
    model = build()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "config")
    report = json.loads(cli("estimate", "hf:config", "--seq-len", "8", "--json"))
    assert report["modules"][0]["kind"] == type(model).__name__
    assert report["rule_of_thumb"]["training"]["gradients"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["profile", "resnet18"], "torchvision:NAME"),
        (["profile", "torchvision:resnet19"], "resnet18"),
        (["profile", "absent.py:job"], "no file"),
        (["profile", "net.py:jb"], "nearest names are job"),
        (["profile", "net.py:only_a_model"], "Return (model, batch)"),
        (["profile", "net.py:broken"], "KeyError"),
        (["profile", "net.py:job", "--seq-len", "3"], "seq_len"),
        (["profile", "net.py:job", "--plot", "x.doc"], ".png"),
        (["profile", "net.py:job", "-s", "Autocast(), Half()"], "Keep one"),
        (["profile", "net.py:job", "-s", "Autocats()"], "Use Autocast"),
        (["estimate", "net.py:job", "--fit", "8"], "Add a unit"),
    ],
)
def test_errors_take_one_line(cli, arguments, message):
    lines = [line for line in cli(*arguments, status=1).splitlines() if line != "building"]
    assert len(lines) == 1
    assert message in lines[0]


def test_usage_errors_take_one_line(cli):
    assert len(cli("profile", "net.py:job", "-b", "0", status=2).splitlines()) == 1


def test_strategies_are_parsed():
    expected = [lowmem.CheckpointBlocks("a..b", "c.*"), lowmem.Half(torch.bfloat16), lowmem.NoGrad()]
    assert (
        parse_strategies("CheckpointBlocks(['a..b', 'c.*']), lowmem.Half(torch.bfloat16), NoGrad") == expected
    )
    assert parse_strategies(f"strategies={expected}") == expected
    code = "GradientAccumulation(steps=2)"
    assert parse_named(code) == (code, [lowmem.GradientAccumulation(steps=2)])


@pytest.mark.parametrize(
    "code",
    ["open('ran', 'w')", "Autocast(open('ran', 'w'))", "Autocast(**{'dtype': 1})", "Autocast(", "Half(1, 2)"],
)
def test_strategies_are_never_evaluated(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lowmem.ConfigError):
        parse_strategies(code)
    assert not list(tmp_path.iterdir())


def test_help_does_not_import_torch():
    script = "import sys, lowmem.cli.main as cli\ntry: cli.main()\nfinally: print('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "estimate", "--help"], capture_output=True, text=True, check=True
    )
    assert "--fit" in done.stdout
    assert done.stdout.endswith("False\n")


def test_plan_prints_a_line_to_paste_and_draws_all_budgets(cli, tmp_path):
    found = json.loads(cli("plan", "net.py:job", "--budget", "500KiB", "--json", "--plot", "plan.png"))
    assert found["peak_bytes"] <= found["budget_bytes"] == 500 * 1024
    assert list(map(repr, parse_strategies(", ".join(found["strategies"])))) == found["strategies"] != []
    assert (tmp_path / "plan.png").exists()
    assert "Add a unit" in cli("plan", "net.py:job", "--budget", "8", status=1)
