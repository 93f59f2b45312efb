"""Runs that release 0.1.0 saved must resume as they did under it."""

import json
import shutil
import zlib
from functools import reduce
from operator import getitem

import pytest
import torch
from safetensors.torch import load_file

from lowmem.planning.solver import Solver
from tests.released.jobs import FIXTURES, JOBS, Planned, flat_weights

# It is a share of how far the weights move after the save. CPUs differ by far less.
TOLERANCE = 2e-4
CONTROL_MARGIN = 10
PLANNED = [name for name in JOBS if name.startswith("plans-")]
NEW_WINDOW = {"weighted_sum": 0.0, "total_weight": 0.0, "constant": None, "pieces": 0}

# Each control names a fixture, a part of its state, and what that part would be if it were not loaded.
CONTROLS = [
    *((name, "optimizer/state", {}) for name in [*PLANNED, "quantized", "half", "offloaded"]),
    ("quantized", "runner/strategies/QuantizeOptimizer/rounds", 0),
    ("half", "runner/strategies/Half/rounds", 0),
    ("strategies", "runner/strategies/CompressActivations/tensors", 0),
    ("strategies", "runner/strategies/FadeIn/count", 0),
    ("callbacks", "callbacks/EarlyStopping/waited", 0),
    ("callbacks", "callbacks/EarlyStopping/best", None),
    ("callbacks", "processes/0/data/used", 0),
    ("callbacks", "processes/0/data/epoch_start", {}),
    ("callbacks", "processes/0/random", {}),
    ("runner-window", "runner/gradients", [None] * 4),
    ("runner-window", "runner/window/tally", NEW_WINDOW),
    ("runner-window", "runner/window/batches", 0),
    ("runner-window", "runner/window/unit", 0.0),
    ("runner-scale", "runner/scaler", None),
    ("runner-scale", "runner/strategies/Half/rounds", 0),
    ("runner-scale", "optimizer/state", {}),
]


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def expected_model(name):
    model = JOBS[name].model()
    model.load_state_dict(load_file(FIXTURES / name / "expected.safetensors"))
    return model


def miss(name, resumed):
    """It is a mean, since one weight that rounds the other way on some CPU must not decide the result."""
    target = flat_weights(expected_model(name))
    moved = (target - resumed.weights_at_load).abs().mean()
    return float((flat_weights(resumed.model) - target).abs().mean() / moved)


def altered(name, part, value, tmp_path):
    """This copies a save, and replaces one part of its state."""
    copy = shutil.copytree(FIXTURES / name / "saved", tmp_path / "saved")
    (file,) = copy.rglob("*.pt")
    state = torch.load(file, weights_only=True)
    *parents, last = (int(key) if key.isdigit() else key for key in part.split("/"))
    holder = reduce(getitem, parents, state)
    assert last in holder
    holder[last] = value
    torch.save(state, file)
    for path in copy.rglob("lowmem-run.json"):
        manifest, content = json.loads(path.read_text()), file.read_bytes()
        manifest["files"]["state"].update(bytes=len(content), crc32=zlib.crc32(content))
        path.write_text(json.dumps(manifest))
    return copy


def leaves(value):
    if isinstance(value, dict):
        return [leaf for item in value.items() for leaf in leaves(item)]
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [value.tolist() if isinstance(value, torch.Tensor) else value]


@pytest.fixture
def no_planning(monkeypatch):
    def refuse(*_):
        raise Planned

    monkeypatch.setattr(Solver, "__init__", refuse)


@pytest.mark.parametrize("name", JOBS)
def test_a_released_run_loads_exactly_and_trains_on_as_it_did(name, no_planning):
    recorded = expected(name)
    try:
        resumed = JOBS[name].resume(FIXTURES / name / "saved")
    except Planned:
        pytest.fail("A plan was made anew, though the save has one for each batch.")
    assert resumed.loaded == recorded["saved"]

    assert miss(name, resumed) < TOLERANCE
    buffers = dict(expected_model(name).named_buffers())
    torch.testing.assert_close(dict(resumed.model.named_buffers()), buffers, rtol=1e-3, atol=1e-4)
    for fact, value in recorded["ended"].items():
        if fact == "losses":
            value = pytest.approx(value, rel=1e-4)
        elif fact == "epochs":
            value = [pytest.approx(each, rel=1e-4) for each in value]
        assert resumed.ended[fact] == value, fact


@pytest.mark.parametrize(("name", "part", "value"), CONTROLS, ids=[f"{n}-{part}" for n, part, _ in CONTROLS])
def test_without_its_saved_state_a_run_misses_the_recorded_weights(name, part, value, tmp_path):
    resumed = JOBS[name].resume(altered(name, part, value, tmp_path))
    assert miss(name, resumed) > CONTROL_MARGIN * TOLERANCE


@pytest.mark.parametrize("name", PLANNED)
def test_without_its_saved_plans_a_run_is_seen_to_plan(name, tmp_path, no_planning):
    """Plans are exact, so the weights cannot show whether they were loaded."""
    with pytest.raises(Planned):
        JOBS[name].resume(altered(name, "plans", None, tmp_path))


@pytest.mark.parametrize(("name", "part"), [("runner-window", "window"), ("runner-scale", "scaler")])
def test_a_runner_keeps_the_state_that_moves_no_weight_yet(name, part):
    """Named scalars and the count towards a larger scale show only in the next save, whose layout is free."""
    saved = torch.load(FIXTURES / name / "saved" / "loop.pt", weights_only=True)["runner"]
    # The count of updates would otherwise hide the loss of another number that equals it.
    saved["updates"], saved["strategies"] = 1000, {}
    _, _, applied = JOBS[name].build()
    with applied as runner:
        runner.load_state_dict(saved)
        kept = leaves(runner.state_dict())
    figures = [leaf for leaf in leaves(saved[part]) if isinstance(leaf, int | float)]
    names = list(saved["window"]["scalars"])
    assert [each for each in [*figures, *names] if each not in kept] == []


def test_each_fixture_has_a_job_and_a_control():
    folders = {path.name for path in FIXTURES.iterdir() if path.is_dir()}
    assert folders == set(JOBS) == {name for name, _, _ in CONTROLS}


def test_the_fixtures_hold_what_they_are_meant_to():
    files = [FIXTURES / name / "saved" / "state.lowmem-1.pt" for name in PLANNED]
    plans = [plan[1] for file in files for plan in torch.load(file, weights_only=True)["plans"]["known"]]
    # A Trainer adds only exact strategies, so none of its plans sets the precision.
    assert [lever for lever in plans[0] if len({plan[lever] for plan in plans}) == 1] == ["precision"]
    quantized, half = (expected(name)["saved"]["tensors"] for name in ("quantized", "half"))
    assert quantized["large: exp_avg.codes"].startswith("torch.int8")
    assert quantized["large: exp_avg_sq.codes"].startswith("torch.uint8")
    assert half["large: exp_avg"].startswith("torch.bfloat16")
