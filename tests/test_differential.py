"""A sample of the random jobs of benchmarks/differential.py."""

from collections import Counter

import pytest

from benchmarks import differential
from tests.support import long_cases


@pytest.mark.parametrize("first", [0, *long_cases(40, 80)])
def test_random_jobs_never_differ_in_silence(first):
    outcomes = Counter(map(differential.outcome, range(first, first + 40)))
    assert outcomes[differential.EQUAL] > 20
