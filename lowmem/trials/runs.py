"""One account of a job, from real steps or dry ones."""

from lowmem.trials.job import Job
from lowmem.trials.recording import record_dry, record_real
from lowmem.trials.step_memory import StepMemory


def account_of(job: Job, *, real: bool) -> StepMemory:
    return StepMemory(record_real(job) if real else record_dry(job))
