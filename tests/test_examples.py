"""The code that the docs, recipes and benchmarks show keeps running."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())
]


def run(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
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


def test_quickstart_learns_the_same_in_less_memory():
    lines = run("recipes/quickstart.py", "--epochs", 1).splitlines()[1:]
    plain, *others = [[float(word.rstrip("%")) for word in line.split()[-3:]] for line in lines]
    assert len(others) == 3
    for accuracy, peak, _ in others:
        assert accuracy == pytest.approx(plain[0], abs=3)
        assert accuracy > 70
        assert peak < 0.6 * plain[1]


def test_footprint_benchmark_writes_its_results(tmp_path):
    printed = run("-m", "benchmarks.footprint", "--quick", "--workloads", "wide_heads", "--out", tmp_path)
    rows = json.loads((tmp_path / "footprint.json").read_text())["workloads"]["wide_heads"]
    assert "plain loop" in printed
    assert rows["Half"]["peak_bytes"] < rows["plain loop"]["peak_bytes"]
    assert (rows["Half"]["exact"], rows["CheckpointBlocks"]["exact"]) == (False, True)
    assert (tmp_path / "footprint.png").read_bytes().startswith(b"\x89PNG")


def test_resnet_recipe(tmp_path):
    printed = run("recipes/resnet_layers.py", "--small", "--out", tmp_path)
    assert "maxpool (MaxPool2d)" in printed
    assert re.search(r"checkpointing .* yes", printed)
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_mlp_recipe_shows_an_optimum_that_lowmem_finds():
    rows = re.findall(r"^(.+?) +([\d.]+) +([\d.]+)$", run("recipes/mlp_segments.py", "--small"), re.MULTILINE)
    peaks = {name: float(fp32) for name, fp32, _ in rows}
    assert peaks["chosen by lowmem"] <= 1.02 * min(peaks.values())
    assert peaks["chosen by lowmem"] < min(peaks["2 segments"], peaks["16 segments"])


def test_wide_heads_recipe(tmp_path):
    assert "Checkpointing saves almost nothing" in run("recipes/wide_heads.py", "--small", "--out", tmp_path)


def test_step_stages_recipe():
    rows = [line.split() for line in run("recipes/step_stages.py", "--small").splitlines()[1:]]
    sgd, rmsprop, adam, inference = (int(row[1]) for row in rows)
    assert (rmsprop - sgd, adam - sgd, inference) == pytest.approx((45, 90, sgd), abs=1)
