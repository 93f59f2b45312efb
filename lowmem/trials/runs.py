"""One account of a job, from real steps or dry ones."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lowmem.errors import LowmemWarning, with_every_warning
from lowmem.trials.account import Account, account
from lowmem.trials.job import Job
from lowmem.trials.marks import record_dry, record_real


def account_of(job: Job, *, real: bool) -> Account:
    return account(record_real(job)[0] if real else record_dry(job))


@contextmanager
def kept_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """For a trial that the user did not ask for, whose warnings are findings and not news."""
    with warnings.catch_warnings(record=True) as caught, with_every_warning():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", LowmemWarning)
        yield caught
