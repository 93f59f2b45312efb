"""A sample of the random jobs of benchmarks/differential.py."""

from collections import Counter

import pytest

from benchmarks import differential


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_jobs_never_differ_in_silence(first):
    outcomes = Counter(map(differential.outcome, range(first, first + 40)))
    assert outcomes[differential.EQUAL] > 20
