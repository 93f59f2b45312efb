"""The demo and the first examples, each in a process of its own."""

import pytest

from tests.cuda.support import gpu, workspace_bytes
from tests.support import long_cases
from tests.test_examples import EXAMPLE, ROOT, peak_and_weights, quickstart_rows, run

pytestmark = pytest.mark.cuda
LARGEST_WORKSPACES = "h100"


@pytest.mark.parametrize(
    "card", [LARGEST_WORKSPACES, *long_cases("rtx4090", "t4")] if gpu is not None else ["its own"]
)
def test_the_demo_trains_on_real_images_within_its_budget(card):
    plain, budgeted = quickstart_rows("--runs", "plain", "a 96 MiB", SIM_GPU_CARD=card)
    assert budgeted.peak <= 96 < plain.peak
    assert budgeted.accuracy == pytest.approx(plain.accuracy, abs=3)
    assert budgeted.accuracy > 30  # Guessing gets 10.


@pytest.mark.parametrize(("page", "budget"), [("README.md", 192), ("docs/budgets.md", 160)])
def test_the_first_examples_keep_their_budgets_beside_the_largest_workspaces(page, budget):
    example = EXAMPLE.search((ROOT / page).read_text())[1]
    assert f'budget="{budget}MiB"' in example
    meter = "assert trainer.added_strategies; print(torch.cuda.max_memory_allocated())"
    printed = run("-c", example + meter, SIM_GPU_CARD=LARGEST_WORKSPACES)
    assert int(printed.split()[-1]) <= budget * 2**20


@pytest.mark.long
def test_the_large_model_recipe_keeps_its_weights_off_the_gpu():
    peak, weights = peak_and_weights(run("recipes/large_model.py", "--small"))
    assert peak < weights + workspace_bytes() / 2**20
