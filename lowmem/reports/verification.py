"""`verify`: does a step under these strategies compute what the plain step does?"""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lowmem.base.devices import Device, free_bytes, is_out_of_memory
from lowmem.base.findings import collecting_findings
from lowmem.base.randomness import has_cudnn_dropout
from lowmem.base.samples import count_samples, split_evenly
from lowmem.core.strategy import Context, Hooks, Strategy
from lowmem.errors import ConfigError
from lowmem.reports.verdict import Verdict, judge
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.trials.job import Altered, Job
from lowmem.trials.marks import Untraceable
from lowmem.trials.runs import account_of

_FEWEST_SAMPLES = 4  # Two pieces that BatchNorm can each run on.


def verify(
    model: nn.Module,
    batch: Any,
    strategies: Iterable[Strategy],
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
    device: Device = None,
) -> Verdict:
    """Make one update with and without the strategies, and compare gradients, updates and buffers.

    Where the plain step does not fit, it uses a slice of the batch. Weights, buffers, the optimizer
    and random state stay as they were.
    """
    return verify_job(Job.of(model, batch, strategies, loss_fn, forward_fn, optimizer, max_grad_norm, device))


def verify_job(whole: Job, most_samples: int | None = None) -> Verdict:
    whole.require_values()
    samples = min(count_samples(whole.batch), most_samples or sys.maxsize)
    with collecting_findings():  # The verdict says what they would.
        while True:
            job, is_smallest = _sliced(whole, samples), samples <= _FEWEST_SAMPLES
            try:
                if is_smallest or _may_fit(job):
                    return _verdict(job)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if is_smallest:
                    raise ConfigError(
                        f"verify needs one plain step, which runs out of memory even on {samples} samples. "
                        "Pass device='cpu', or use smaller samples or a smaller model."
                    ) from None
            samples = max(_FEWEST_SAMPLES, samples // 2)


def _may_fit(job: Job) -> bool:
    """A GPU raises when it is full, but the operating system may kill a process that fills a CPU's memory."""
    if job.device.type != "cpu":
        return True
    try:
        account = account_of(job.under([]), real=False)
    except Untraceable:
        return True
    copies_on_host = 4 * account.highest["weights"]
    return account.peak.bytes + copies_on_host < 0.8 * free_bytes(job.device)


def _sliced(job: Job, samples: int) -> Job:
    total = count_samples(job.batch)
    if samples >= total:
        return job
    split: Callable[[Any, int], Iterable[Any]] = split_evenly
    strategies = list(job.strategies)
    for index, strategy in enumerate(strategies):
        if isinstance(strategy, GradientAccumulation) and strategy.micro_batch_size:
            split = strategy.split_fn or split
            # The slice must still be split, or it would pass whatever splitting does.
            strategies[index] = dataclasses.replace(
                strategy, micro_batch_size=min(strategy.micro_batch_size, samples // 2)
            )
    return dataclasses.replace(job, batch=next(iter(split(job.batch, samples))), strategies=tuple(strategies))


def _verdict(job: Job) -> Verdict:
    verdict = judge(job, steady=False)
    setup = job.setup
    context = Context(model=setup.model, device=job.device, optimizer=setup.optimizer)
    splits = any(_unsplit(hooks := each.hooks(context)) != hooks for each in job.strategies)
    accumulation = job.accumulation
    if accumulation and len(job.piece_sizes) == 1 and min(accumulation.steps or 1, verdict.samples) == 1:
        return dataclasses.replace(
            verdict, reason=f"{verdict.reason} But this batch is too small to be split."
        )
    # A checkpoint has to seed cuDNN's masks itself, so they are not the plain step's.
    reseeds = job.device.type == "cuda" and any(map(has_cudnn_dropout, setup.model.modules()))
    if verdict.ok or not (splits or reseeds or not all(each.exact for each in job.strategies)):
        return verdict
    steady = judge(job, steady=True)
    if not steady.ok:
        return steady
    # Holding randomness still would also hide a recomputation that draws anew, so check that apart.
    exact = tuple(Altered(each, _unsplit) for each in job.strategies if each.exact)
    unsplit = steady if reseeds else judge(dataclasses.replace(job, strategies=exact), steady=False)
    if not unsplit.ok:
        return unsplit
    reason = f"{steady.reason} Only the dropout masks or noise differ, and they follow the same distribution."
    return dataclasses.replace(steady, other_masks=True, reason=reason)


def _unsplit(hooks: Hooks) -> Hooks:
    return dataclasses.replace(hooks, split=None, batches_per_update=None)
