"""The code that the docs and recipes show keeps running."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lowmem._torch.cpu import cpu_stops_at_avx2

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())
]


def run(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "LowmemWarning" not in done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, str(page), "exec"), namespace)
    assert "lowmem" in namespace


def quickstart_rows(*arguments, **variables):
    lines = run("recipes/quickstart.py", "--epochs", 1, *arguments, **variables).splitlines()[1:]
    rows = [line.replace("%", "").split()[-3:-1] for line in lines]
    return [SimpleNamespace(accuracy=float(accuracy), peak=float(peak)) for accuracy, peak in rows]


def test_quickstart_learns_the_same_in_less_memory():
    plain, *others = quickstart_rows()
    assert len(others) == 4
    for each in others:
        assert each.accuracy == pytest.approx(plain.accuracy, abs=3)
        assert each.accuracy > 30  # Guessing gets 10.
        assert each.peak < 0.8 * plain.peak


@pytest.mark.skipif(cpu_stops_at_avx2(), reason="its bf16 convolutions take minutes without AVX-512")
@pytest.mark.long
def test_resnet_recipe(tmp_path):
    printed = run("recipes/resnet_layers.py", "--small", "--out", tmp_path)
    assert "maxpool (MaxPool2d)" in printed
    assert re.search(r"checkpointing .* yes", printed)
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.long
def test_mlp_recipe_shows_an_optimum_that_lowmem_finds():
    rows = re.findall(r"^(.+?) +([\d.]+) +([\d.]+)$", run("recipes/mlp_segments.py", "--small"), re.MULTILINE)
    peaks = {name: float(fp32) for name, fp32, _ in rows}
    assert peaks["chosen by lowmem"] <= 1.02 * min(peaks.values())
    assert peaks["chosen by lowmem"] < min(peaks["2 segments"], peaks["16 segments"])


@pytest.mark.long
def test_wide_heads_recipe(tmp_path):
    assert "Checkpointing saves almost nothing" in run("recipes/wide_heads.py", "--small", "--out", tmp_path)


@pytest.mark.long
def test_step_stages_recipe():
    rows = [line.split() for line in run("recipes/step_stages.py", "--small").splitlines()[1:]]
    sgd, rmsprop, adam, inference = (int(row[1]) for row in rows)
    assert (rmsprop - sgd, adam - sgd, inference) == pytest.approx((45, 90, sgd), abs=1)


@pytest.mark.long
def test_image_recipe_resumes(tmp_path):
    run("recipes/image_classification.py", "--epochs", 1, "--out", tmp_path)
    printed = run("recipes/image_classification.py", "--epochs", 2, "--out", tmp_path)
    assert float(re.fullmatch(r"2 epochs; .* ([\d.]+)%\n", printed)[1]) > 80
    assert sorted(path.name for path in tmp_path.glob("0*")) == ["000001-step-23", "000002-step-46"]


@pytest.mark.long
def test_language_model_recipe_lowers_perplexity(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except Exception:
        pytest.skip("needs distilgpt2 from the Hugging Face hub")
    printed = run("recipes/finetune_language_model.py", "--steps", 1, "--length", 128, "--out", tmp_path)
    before, after = map(float, re.findall(r"([\d.]+) (?:before|after)", printed))
    assert after < before < 500


def peak_and_weights(printed):
    return map(int, re.search(r"Peak (\d+) MiB, for (\d+) MiB of weights", printed).groups())


@pytest.mark.long
def test_lora_recipe_learns_in_less_memory_than_its_weights(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except Exception:
        pytest.skip("needs SmolLM2-135M-Instruct from the Hugging Face hub")
    printed = run("recipes/lora_under_budget.py", "--small", "--out", tmp_path)
    before, after = map(float, re.findall(r"([\d.]+) (?:before|after)", printed))
    peak, weights = peak_and_weights(printed)
    assert after < before < 6
    assert peak <= 256 < weights
    assert (tmp_path / "adapter_model.safetensors").stat().st_size < 2**21


@pytest.mark.long
def test_folder_recipe_trains_in_less_memory_than_its_weights(tmp_path):
    peak, weights = peak_and_weights(run("recipes/model_from_folder.py", "--small", "--out", tmp_path))
    assert peak <= 96 < weights
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.long
@pytest.mark.parametrize(("recipe", "share"), [("long_context", 5), ("whole_volume", 2)])
def test_one_sample_recipes_learn_the_same_in_less_memory(recipe, share):
    if recipe == "whole_volume":
        pytest.importorskip("monai")
    plain, ours = re.findall(r"loss ([\d.]+) +peak (\d+)", run(f"recipes/{recipe}.py", "--small"))
    assert float(ours[0]) == pytest.approx(float(plain[0]), abs=1e-3)
    assert int(ours[1]) <= int(plain[1]) / share + 1


def test_untouched_loop_recipe():
    plain, *others = re.findall(r"loss ([\d.]+) +peak ([\d.]+)", run("recipes/untouched_loop.py"))
    assert [loss for loss, _ in others] == [plain[0]] * 2
    assert all(float(peak) < 0.5 * float(plain[1]) for _, peak in others)


@pytest.mark.long
def test_two_process_recipe_under_accelerate():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    printed = run(*launcher, "recipes/two_processes.py", "--shard", "--epochs", 2, CUDA_VISIBLE_DEVICES="")
    if "[Gloo]" in printed:  # An older torch announces its connections on stdout.
        printed = printed.splitlines(keepends=True)[-1]
    assert float(re.fullmatch(r"46 updates; accuracy ([\d.]+)%\n", printed)[1]) > 70


def test_large_model_recipe():
    peak, weights = peak_and_weights(run("recipes/large_model.py", "--small"))
    assert peak < 1.2 * weights
