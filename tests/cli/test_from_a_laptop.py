"""`--dtype`, `--lora`, `--4bit` and `--device cuda`, for models that are never allocated."""

import json
import sys

import pytest
import torch
import transformers

import lowmem
from lowmem.cli.main import main

WIDTH, VOCABULARY = 4096, 32_000
IN_LINEARS, IN_TABLES = 7 * WIDTH**2, 2 * VOCABULARY * WIDTH
MODEL_FILE = """
import torch
from torch import nn

def with_optimizer():
    model = nn.Sequential(nn.Linear(64, 64))
    return dict(model=model, batch=(torch.ones(2, 64),) * 2, loss_fn=nn.MSELoss(),
                optimizer=torch.optim.SGD(model.parameters()))

def convolution():
    return nn.Conv1d(2, 2, 1), (torch.ones(2, 2, 2),) * 2, nn.MSELoss()

def reading_values():
    return nn.Linear(4, 4), (torch.ones(2, 4),) * 2, lambda output, _: output[output < 9].mean()
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 1,
    }
    config = transformers.LlamaConfig(**sizes, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path / "llama")
    (tmp_path / "net.py").write_text(MODEL_FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(line, status=0):
        code, printed = main(line.split()), capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else json.loads(printed.out)

    return run


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ("", 2 * (IN_LINEARS + IN_TABLES)),
        ("--dtype fp32", 4 * (IN_LINEARS + IN_TABLES)),
        ("--lora 16 --4bit", 0.516 * IN_LINEARS + 2 * IN_TABLES + 4 * 7 * 2 * 16 * WIDTH),
    ],
)
def test_the_weights_have_the_size_that_the_options_give(cli, options, weights):
    plan = cli(f"plan hf:llama --device cuda --budget 80GiB --json {options}")
    assert plan["breakdown"]["weights"] == pytest.approx(weights, rel=0.001)
    assert not plan["measured"]
    assert torch.get_default_dtype() == torch.float32


def test_lora_is_planned_below_its_weights_and_none_is_allocated(cli):
    with lowmem.measure("cpu") as memory:
        plan = cli("plan hf:llama --lora 16 -b 1 --device cuda --budget 400MiB --json")
    assert "OffloadWeights" in str(plan["strategies"])
    assert plan["peak_bytes"] <= 400 * 2**20
    assert plan["breakdown"]["optimizer"] < 2**23
    assert memory.peak_bytes < 2**22


def test_a_model_that_reads_values_is_planned_by_real_steps(cli):
    assert cli("plan net.py:reading_values --device cpu --budget 1GiB --json")["measured"]


def test_the_options_apply_to_a_model_from_a_file(cli):
    plan = cli("plan net.py:with_optimizer --device cpu --dtype bf16 --lora 2 --optimizer sgd --json")
    assert plan["breakdown"]["weights"] == 2 * 65 * 64 + 4 * 2 * 2 * 64


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("estimate hf:llama --4bit", "Add --lora RANK"),
        ("plan hf:llama --device cuda", "Give the size"),
        ("estimate net.py:with_optimizer --lora 4", "Name one with --optimizer"),
        ("estimate net.py:convolution --lora 4", "has none"),
        ("plan net.py:reading_values --device cuda --budget 1GiB", "real model"),
    ],
)
def test_mistakes_name_the_fix(cli, line, words):
    assert words in cli(line, status=1)


@pytest.mark.parametrize("package", ["peft", "bitsandbytes"])
def test_a_missing_package_is_named(cli, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert cli("estimate hf:llama --lora 4 --4bit", status=1).endswith(f"Run: pip install {package}\n")
