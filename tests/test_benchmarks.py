"""Each benchmark runs at its smallest size, and its results make sense."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import harness
from benchmarks.alternatives import Alternative
from benchmarks.workloads import ALL_WORKLOADS, trained_parameters
from tests.test_examples import ROOT, peak_and_weights, run

pytestmark = pytest.mark.long


@pytest.fixture
def results_of(tmp_path):
    def results_of(module, *arguments):
        run("-m", module, "--quick", "--out", tmp_path, *arguments)
        (saved,) = tmp_path.glob("*.json")
        return json.loads(saved.read_text())["results"]

    return results_of


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


def test_every_benchmark_is_run_here():
    names = [path.stem for path in ROOT.glob("benchmarks/*.py") if "def main(" in path.read_text()]
    assert [name for name in names if f'"benchmarks.{name}"' not in Path(__file__).read_text()] == []


def test_accuracy_learns_more_than_guessing(results_of):
    row = results_of("benchmarks.accuracy", "--tasks", "text", "--runs", "Plain", "--seeds", 1)["text"][
        "Plain"
    ]
    assert row["loss"][0] < math.log(256) - 1
    assert row["peak_bytes"] > 0


def test_architectures_finds_no_difference(results_of):
    results = results_of("benchmarks.architectures")
    assert [each["has_images"] for each in results.values()] == [False, True]
    assert {outcome for each in results.values() for outcome in each["outcomes"].values()} == {"equal"}


def test_budgets_are_kept_and_reports_agree(results_of):
    result = results_of("benchmarks.budgets", "--workloads", "wide_heads")["wide_heads"]
    plain, half = result["plain"]["peak_bytes"], result["budgets"][0]
    assert half["peak_bytes"] <= half["budget"] == plain // 2
    assert list(result["reports"].values()) == pytest.approx([plain, plain], rel=0.05)


def test_differential_finds_no_silent_difference(results_of):
    outcomes = list(results_of("benchmarks.differential").values())
    assert len(outcomes) == 20
    assert outcomes.count("equal") > 10


def test_footprint_ranks_the_strategies(results_of, tmp_path):
    rows = results_of("benchmarks.footprint", "--workloads", "wide_heads", "--cases", "StepInBackward +")
    plain, quantized, offloaded = rows["wide_heads"].values()
    assert offloaded["peak_bytes"] < quantized["peak_bytes"] < plain["peak_bytes"]
    assert (quantized["exact"], offloaded["exact"]) == (False, True)
    assert is_picture(tmp_path / "footprint.png")


def test_one_sample_fits_more_under_a_budget(results_of):
    found = results_of("benchmarks.one_sample", "--samples", "sequence")["sequence"]
    assert 0 < found["Plain"]["size"] <= found["Stock checkpointing"]["size"] < found["lowmem"]["size"]


def test_plans_fit_each_budget(results_of):
    ((_, *cells),) = results_of("benchmarks.plans", "--models", "wide_heads")["sweep"]
    assert len(cells) == 5
    assert all("%" in cell and "BROKEN" not in cell for cell in cells[:4])


def test_processes_need_no_more_memory_than_ddp(results_of):
    row = results_of("benchmarks.processes", "--device", "cpu", "--workloads", "blocks", "--pairs", 2)[
        "blocks"
    ]
    assert row["peak_bytes"] <= row["ddp_peak_bytes"]
    assert row["slowdown"] > 0


def test_report_accuracy_finds_the_plain_peak(results_of):
    plain, *others = results_of("benchmarks.report_accuracy", "--models", "wide_heads")["wide_heads"]
    assert plain == pytest.approx([0, 0], abs=0.05)
    assert len(others) == 4


def test_scaling_takes_more_memory_for_more_work(results_of):
    results = results_of("benchmarks.scaling")
    assert "CheckpointSequential" in results
    for small, *larger in results.values():
        assert all(each["peak_bytes"] > small["peak_bytes"] for each in larger)


def test_under_limit_trains_the_large_model():
    printed = run("-m", "benchmarks.under_limit", "--small")
    peak, weights = peak_and_weights(printed)
    assert peak < 1.2 * weights
    assert "Finished under 8 GiB" in printed


def test_side_by_side_measures_lowmem_in_a_saved_peak(results_of, tmp_path):
    only = ["benchmarks.side_by_side", "--workloads", "long_sequence", "--only", "^checkpoints$", "--sides"]
    before = results_of(*only, "alternatives")["long_sequence"]
    after = results_of(*only, "lowmem")["long_sequence"]
    ours = after["checkpoints"].pop("lowmem")
    assert after == before
    assert ours["peak_bytes"] <= after["checkpoints"]["peak_bytes"] < after["plain loop"]["peak_bytes"]
    assert ours["plan"] != "[]"
    assert is_picture(tmp_path / "side-by-side.png")


def test_side_by_side_reports_an_alternative_that_fails(results_of):
    pytest.importorskip("torchao")
    only = ["--workloads", "wide_heads", "--only", "torchao", "--device", "cpu"]
    rows = results_of("benchmarks.side_by_side", *only)["wide_heads"]
    assert rows["torchao"]["error"].startswith("fails: ")  # It needs a GPU.
    assert rows["plain loop"]["peak_bytes"] > 0


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("workload", "way"),
    [
        ("wide_heads", Alternative(torchao=True)),
        ("wide_heads", Alternative(ramtorch_window=2)),
        ("lora", Alternative(ramtorch_window=2, checkpoints=True)),
        ("lora", Alternative(keeps="products")),
        ("long_sequence", Alternative(mlp_tiles=4)),
        ("long_sequence", Alternative("TRL without Triton")),
        ("one_volume", Alternative(checkpoints=True, save_on_cpu=True)),
        ("one_image", Alternative(keeps="products")),
    ],
    ids=str,
)
def test_an_exact_alternative_makes_the_plain_updates(workload, way):
    if way.missing:
        pytest.skip(f"needs {way.missing}")
    device = torch.device("cuda")

    def updates(loop):
        torch.manual_seed(0)
        job = ALL_WORKLOADS[workload](True)
        job = job.with_optimizer(torch.optim.SGD, fused=True)  # Adam would magnify the rounding.
        job.optimizer.param_groups[0]["lr"] = job.optimizer.defaults["lr"] = 0.01
        parameters = trained_parameters(job.model)
        before = torch.cat([each.detach().flatten() for each in parameters])
        harness.drive(loop, lambda: job, device, lambda count: count == 2)
        return torch.cat([each.detach().cpu().flatten() for each in parameters]) - before

    plain = updates(Alternative())
    assert (updates(way) - plain).norm() < 1e-2 * plain.norm()


@pytest.mark.cuda
def test_side_by_side_times_a_gpu(results_of):
    only = ["--workloads", "long_sequence", "--only", "save_on_cpu"]
    plain, theirs = results_of("benchmarks.side_by_side", *only)["long_sequence"].values()
    assert theirs["lowmem"]["peak_bytes"] <= theirs["peak_bytes"] < plain["peak_bytes"]
    assert theirs["lowmem"]["step_seconds"] > 0


@pytest.mark.cuda
def test_rates_has_the_cards_figures(results_of):
    assert all(figure > 0 for figure in results_of("benchmarks.rates").values())


@pytest.mark.cuda
def test_weights_keeps_its_budget_and_deletes_its_shards(results_of, tmp_path):
    folder, overlap = results_of("benchmarks.weights", "--directory", tmp_path).values()
    assert folder["peak_bytes"] <= folder["budget"] < folder["weight_bytes"]
    assert overlap["Frozen"]["moved_bytes"] > 2**21  # Those are its weights.
    assert sorted(path.name for path in tmp_path.iterdir()) == ["weights.json", "weights.md"]


@pytest.mark.cuda
def test_make_gpu_writes_where_it_is_told(tmp_path):
    assert run("-m", "benchmarks.gpu", "rates", "--quick", LOWMEM_RESULTS=str(tmp_path)) == "rates: passed\n"
    assert json.loads((tmp_path / "rates" / "rates.json").read_text())["results"]["reading a number"] > 0


def test_make_gpu_names_its_parts_for_one_that_it_lacks():
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", "rats"], cwd=ROOT, capture_output=True)
    assert done.returncode == 2
    assert b"no part 'rats'. Choose from: tests, budgets, rates" in done.stderr
