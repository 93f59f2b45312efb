"""Without an optional package, the error names a command that installs it. lowmem is not on PyPI."""

import sys

import pytest
import torch.nn.functional as F

import lowmem
from lowmem.cli.main import main
from tests.support import labelled, mlp


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("torchvision", ["torchvision:resnet18"]),
        ("timm", ["timm:resnet18"]),
        ("transformers", ["hf:gpt2"]),
        ("matplotlib", ["net.py:job", "--plot", "memory.png"]),
    ],
)
def test_the_command_line_names_what_to_install(package, arguments, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["estimate", *arguments]) == 1
    assert capsys.readouterr().err.endswith(f"Run: pip install {package}\n")


def test_only_pictures_need_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    model, batch, options = mlp(1), labelled(), {"loss_fn": F.cross_entropy, "device": "cpu"}
    comparison = lowmem.compare(model, batch, {"plain": []}, **options)
    results = [
        comparison,
        lowmem.profile(model, batch, **options),
        lowmem.plan(model, batch, "1GiB", **options),
        lowmem.Trainer(model, train_data=[batch], **options).fit(),
    ]
    for result in results:
        with pytest.raises(lowmem.ConfigError, match=r"Run: pip install matplotlib$"):
            result.plot()
    assert "plain" in comparison._repr_html_()


def test_a_tracker_names_what_to_install(monkeypatch):
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", list)
    with pytest.raises(lowmem.ConfigError, match=r"Run: pip install tensorboard$"):
        lowmem.LogTo()
