"""The answer to "what fills my memory?"."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lowmem.base.devices import Device, is_out_of_memory
from lowmem.base.display import PlotPath, as_html, as_text
from lowmem.base.findings import warn
from lowmem.base.samples import count_samples
from lowmem.base.sizes import format_size, parse_size
from lowmem.core.strategy import Strategy
from lowmem.reports import plots, render
from lowmem.reports.advice import Advice, advise
from lowmem.reports.batch_scaling import Terms, largest_batch, rule_of_thumb
from lowmem.trials.job import Job
from lowmem.trials.recording import record_dry, record_real
from lowmem.trials.step_memory import ModuleCall, Moment, StepMemory, summarize

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MemoryReport:
    """The memory of one steady-state step. Print it, or show it in a notebook.

    `advice`, `rule_of_thumb` and `largest_batch` run more steps when first asked for, so a report
    keeps its model and batch alive.

    Attributes:
        peak_bytes: The most that is allocated at once.
        measured: True from `profile`, False from `estimate`.
        breakdown: The bytes at the peak by category. They sum to `peak_bytes`.
        offloaded_bytes: The most that strategies keep in host memory or files, outside `peak_bytes`.
        peak: The moment of the peak, with its `phase` and `module`.
        timeline: Memory before and after each module's forward, and after its backward.
        modules: Each call in the forward that holds the peak, with its change in bytes, its output's
            shape and what it keeps for backward.
        device: The device that it ran on, or whose kernels it assumes.
        samples: The batch's size.
        cuda: On a GPU, the peak as "allocated", "reserved" and seen by the "driver".
    """

    def __init__(
        self, job: Job, account: StepMemory, measured: bool, cuda: dict[str, int] | None = None
    ) -> None:
        self._job, self._account = job, account
        self.peak: Moment = account.peak
        self.peak_bytes: int = account.peak.bytes
        self.breakdown: dict[str, int] = account.peak.breakdown
        self.offloaded_bytes: int = account.offloaded
        self.timeline: list[Moment] = account.timeline
        self.modules: list[ModuleCall] = account.modules
        self.measured, self.cuda = measured, cuda
        self.device = job.device
        self.samples = count_samples(job.batch)

    @cached_property
    def advice(self) -> list[Advice]:
        """What would help, most first, and then what would not."""
        return advise(self._job, self._account, self.measured)

    @cached_property
    def rule_of_thumb(self) -> dict[str, Terms]:
        """The terms of a back-of-the-envelope figure, for "training" and for "inference"."""
        return rule_of_thumb(self._job, self._account, self.measured)

    def largest_batch(self, size: int | str) -> int:
        """The most samples whose estimated step fits in `size`, such as "8GiB": from 0 to 2**24."""
        return largest_batch(self._job, self._account, parse_size(size))

    def tree(self, depth: int | None = None) -> str:
        """Every module down to `depth`. Printing the report shows only as many as fit a page."""
        return as_text([render.tree(self, depth)])

    def plot(self, path: PlotPath = None) -> "Figure":
        """The stacked timeline, with the peak marked. It is saved if `path` is given, as PNG or SVG."""
        return plots.timeline(self, path)

    def to_dict(self) -> dict[str, Any]:
        """Everything, ready for JSON."""
        return {
            **self._figures(),
            "advice": [asdict(advice) for advice in self.advice],
            "rule_of_thumb": {name: asdict(terms) for name, terms in self.rule_of_thumb.items()},
        }

    def _figures(self) -> dict[str, Any]:
        return {
            "peak_bytes": self.peak_bytes,
            "measured": self.measured,
            "device": str(self.device),
            "samples": self.samples,
            "inference": self._job.inference,
            "strategies": list(map(repr, self._job.strategies)),
            "breakdown": dict(self.breakdown),
            "offloaded_bytes": self.offloaded_bytes,
            "peak": {"phase": self.peak.phase, "module": self.peak.module},
            "cuda": self.cuda,
            "modules": [
                asdict(call) | {"output_shape": call.output_shape and list(call.output_shape)}
                for call in self.modules
            ],
            "timeline": [asdict(moment) for moment in self.timeline],
        }

    def __repr__(self) -> str:
        how = "measured" if self.measured else "estimated"
        return f"<MemoryReport: {format_size(self.peak_bytes)} {how} on {self.device}; print it for the rest>"

    def __str__(self) -> str:
        return as_text(render.report(self))

    def _repr_html_(self) -> str:
        return as_html(render.report(self), self.plot)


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
    return MemoryReport(job, summarize(events), measured=True, cuda=cuda)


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
    return MemoryReport(job, summarize(record_dry(job)), measured=False)
