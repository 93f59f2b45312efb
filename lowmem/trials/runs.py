"""One account of a job, from real steps or dry ones."""

from lowmem.trials.account import Account, account
from lowmem.trials.job import Job
from lowmem.trials.marks import record_dry, record_real


def account_of(job: Job, *, real: bool) -> Account:
    return account(record_real(job)[0] if real else record_dry(job))
