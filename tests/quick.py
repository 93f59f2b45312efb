"""Chooses the tests of `make quick`, by a rule that names no file, so that every new file takes part."""

from collections import defaultdict

TESTS_PER_FILE = 5
# Each takes over five seconds. `make quick` prints its slowest tests, to show any that belong here.
SLOW = {
    "test_a_budget_holds_from_the_first_step",
    "test_advice_on_splitting_follows_the_loss",
    "test_as_a_fallback_the_cuda_tests_are_skipped_with_the_reason",
    "test_batch_norm_is_tiled_only_as_far_as_the_budget_needs",
    "test_examples_run_without_a_warning",
    "test_measured_cuts_beat_every_equal_split",
    "test_quickstart_learns_the_same_in_less_memory",
    "test_the_example_batch_is_planned_for_and_too_little_fails_before_training",
    "test_transformers_models_need_only_a_config",
}


def choose(items):
    """The first case of each file's first few tests, and every case that is marked `quick`."""
    first_cases = defaultdict(dict)
    for item in items:
        # The tests of a group share a costly set-up, such as a compilation or a launch of processes.
        if not item.get_closest_marker("xdist_group"):
            first_cases[item.path].setdefault(item.originalname, item)
    leading = [item for cases in first_cases.values() for item in list(cases.values())[:TESTS_PER_FILE]]
    chosen = {item for item in leading if item.originalname not in SLOW}
    return [item for item in items if item in chosen or item.get_closest_marker("quick")]
