"""`profile` and `estimate`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lowmem.base.devices import Device, is_out_of_memory
from lowmem.base.findings import warn
from lowmem.core.strategy import Strategy
from lowmem.reports.report import MemoryReport
from lowmem.trials.account import account
from lowmem.trials.job import Job
from lowmem.trials.marks import record_dry, record_real


def profile(
    model: nn.Module,
    batch: Any,
    strategies: Iterable[Strategy] = (),
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
    device: Device = None,
    inference: bool = False,
) -> MemoryReport:
    """Run real steps and report where the memory of a steady one goes.

    The arguments are as on `Trainer`. Weights, buffers, the optimizer and random state stay as they
    were. With `inference=True` it is one forward in eval mode without gradients, and a batch is all
    input unless `loss_fn` is given.
    """
    job = Job.of(model, batch, strategies, loss_fn, forward_fn, optimizer, max_grad_norm, device, inference)
    try:
        return profile_job(job)
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(
                "lowmem.estimate gives the same report without allocating, and says what would fit."
            )
        raise


def profile_job(job: Job) -> MemoryReport:
    events, cuda = record_real(job)
    return MemoryReport(job, account(events), measured=True, cuda=cuda)


def estimate(
    model: nn.Module,
    batch: Any,
    strategies: Iterable[Strategy] = (),
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
    device: Device = None,
    inference: bool = False,
) -> MemoryReport:
    """`profile`'s report, from steps on tensors that have shapes but no memory.

    The model and the batch may be on the meta device. A model whose forward reads its tensors' values
    raises `ConfigError`.
    """
    if str(device).startswith("cuda") and not torch.cuda.is_available():
        warn(
            "This machine has no GPU, and torch cannot trace CUDA's backward without one, so the estimate "
            "assumes a CPU's kernels. Attention and workspaces will differ. To accept, pass device='cpu'."
        )
        device = "cpu"
    job = Job.of(model, batch, strategies, loss_fn, forward_fn, optimizer, max_grad_norm, device, inference)
    return MemoryReport(job, account(record_dry(job)), measured=False)
