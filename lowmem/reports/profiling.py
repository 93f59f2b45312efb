"""`profile` and `estimate`, and the report in which they say what fills memory."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lowmem.base.devices import Device, is_out_of_memory
from lowmem.base.display import Part, PlotPath, Table, as_html, as_text
from lowmem.base.optimizers import OptimizerArgument
from lowmem.base.samples import count_samples
from lowmem.base.sizes import format_size, parse_size
from lowmem.core.strategy import Strategy
from lowmem.reports.advice import Advice, advise
from lowmem.reports.batch_scaling import Terms, largest_batch, rule_of_thumb
from lowmem.reports.plots import plot_timeline
from lowmem.trials.job import ASSUMED_CARD, Job
from lowmem.trials.recording import step_memory
from lowmem.trials.step_memory import ModuleCall, Moment, describe_place

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 100
_WHY_CUDA_DIFFERS = (
    "Allocated is what tensors take. Reserved adds the blocks that torch's allocator keeps for reuse, and "
    "the gaps between them. The driver's figure, which nvidia-smi shows, adds the CUDA context, libraries "
    "and other processes, and does not fall when tensors are freed."
)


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
        samples: The number of samples in the batch.
        cuda: On a GPU, the peak as "allocated", "reserved" and seen by the "driver".
    """

    def __init__(self, job: Job, *, measured: bool) -> None:
        with job.targeting():
            memory = step_memory(job, real=measured)
        self._job, self._memory = job, memory
        self.peak: Moment = memory.peak
        self.peak_bytes: int = memory.peak.bytes
        self.breakdown: dict[str, int] = memory.peak.breakdown
        self.offloaded_bytes: int = memory.offloaded
        self.timeline: list[Moment] = memory.timeline
        self.modules: list[ModuleCall] = memory.modules
        self.measured, self.cuda = measured, memory.cuda
        self.device = torch.device("cuda") if job.assumes_cuda else job.device
        self.samples = count_samples(job.batch)

    @cached_property
    def advice(self) -> list[Advice]:
        """What would help, most first, and then what would not."""
        with self._job.targeting():
            return advise(self._job, self._memory, self.measured)

    @cached_property
    def rule_of_thumb(self) -> dict[str, Terms]:
        """The terms of a back-of-the-envelope figure, for "training" and for "inference"."""
        with self._job.targeting():
            return rule_of_thumb(self._job, self._memory, self.measured)

    def largest_batch(self, size: int | str) -> int:
        """The most samples whose estimated step fits in `size`, such as "8GiB": from 0 to 2**24."""
        with self._job.targeting():
            return largest_batch(self._job, self._memory, parse_size(size))

    def tree(self, depth: int | None = None) -> str:
        """Every module down to `depth`. Printing the report shows only as many as fit a page."""
        return as_text([_tree(self, depth)])

    def plot(self, path: PlotPath = None) -> "Figure":
        """The stacked timeline, with the peak marked. It is saved if `path` is given, as PNG or SVG."""
        model, how = type(self._job.setup.model).__name__, "measured" if self.measured else "estimated"
        return plot_timeline(self._memory, f"{model}, batch of {self.samples}, {how} on {self.device}", path)

    def to_dict(self) -> dict[str, Any]:
        """The whole report, ready for JSON."""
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
        return as_text(_paragraphs(self))

    def _repr_html_(self) -> str:
        return as_html(_paragraphs(self), self.plot)


def profile(
    model: nn.Module,
    batch: Any,
    strategies: Iterable[Strategy] = (),
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: OptimizerArgument = None,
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
        return MemoryReport(job, measured=True)
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(
                "lowmem.estimate gives the same report without allocating, and says what would fit."
            )
        raise


def estimate(
    model: nn.Module,
    batch: Any,
    strategies: Iterable[Strategy] = (),
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: OptimizerArgument = None,
    max_grad_norm: float | None = None,
    device: Device = None,
    inference: bool = False,
) -> MemoryReport:
    """`profile`'s report, from steps on tensors that have shapes but no memory.

    The model and the batch may be on the meta device. A model whose forward reads its tensors' values
    raises `ConfigError`. `device="cuda"` needs no GPU: without one, it assumes an Ampere or later card.
    """
    given = model, batch, strategies, loss_fn, forward_fn, optimizer, max_grad_norm, device, inference
    job = Job.of(*given, may_assume_cuda=True)
    return MemoryReport(job, measured=False)


def _paragraphs(report: MemoryReport) -> list[Part]:
    job, peak = report._job, report.peak_bytes
    how = (
        f"measured on {report.device}"
        if report.measured
        else f"estimated with {report.device.type.upper()} kernels"
    )
    step = "Inference" if job.inference else f"Training with {type(job.setup.optimizer).__name__}"
    under = f" and {list(job.strategies)}" if job.strategies else ""
    breakdown = Table(["At the peak", "Size", "Share"], "<>>")
    breakdown.rows = [
        [name, format_size(size), f"{size / max(1, peak):.0%}"] for name, size in report.breakdown.items()
    ]
    setting = f"{step}{under}, batch of {report.samples}, {how}."
    setting += f"\n{ASSUMED_CARD}" * job.assumes_cuda
    parts: list[Part] = [f"Peak: {format_size(peak)}, {describe_place(report.peak)}.\n{setting}", breakdown]
    if report.offloaded_bytes:
        parts.append(f"Offloaded: {format_size(report.offloaded_bytes)} more, in host memory or files.")
    if report.cuda is not None:
        sizes = list(map(format_size, report.cuda.values()))
        parts += [Table([name.title() for name in report.cuda], ">>>", [sizes]), _WHY_CUDA_DIFFERS]
    parts += _page_of_tree(report)
    if not report.measured:
        parts.append(_rule_of_thumb(report))
    return parts + _advice(report)


def _tree(report: MemoryReport, depth: int | None) -> Table:
    training = not report._job.inference
    table = Table(["Module", "Output", "Change", *["Kept for backward"] * training], "<<>" + ">" * training)
    above: list[ModuleCall] = []
    for call in report.modules:
        above[call.depth :] = [call]
        if depth is None or call.depth <= depth:
            name = call.name.removeprefix(f"{above[-2].name}.") if len(above) > 1 else call.name
            label = "  " * call.depth + (f"{name} ({call.kind})" if name else call.kind)
            shape = "" if call.output_shape is None else "x".join(map(str, call.output_shape)) or "scalar"
            kept = [format_size(call.kept_bytes)] * training
            table.rows.append([label, shape, format_size(call.change_bytes, signed=True), *kept])
    return table


def _page_of_tree(report: MemoryReport) -> list[Part]:
    depth = max((call.depth for call in report.modules), default=0)
    while depth > 1 and sum(call.depth <= depth for call in report.modules) > _MOST_ROWS:
        depth -= 1
    table = _tree(report, depth)
    if len(table.rows) > _MOST_ROWS:
        table.rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [["  ...", *[""] * (len(table.headings) - 1)]]
    hidden = len(table.rows) < len(report.modules)
    return [table, *[f"report.tree() shows all {len(report.modules):,} calls."] * hidden]


def _rule_of_thumb(report: MemoryReport) -> Table:
    columns = report.rule_of_thumb
    table = Table(["Rule of thumb", *map(str.title, columns)], "<" + ">" * len(columns))
    terms: dict[str, Callable[[Any], str]] = {
        "weights": lambda each: format_size(each.weights),
        "+ activations per sample x batch": lambda each: f"{format_size(each.per_sample)} x {each.samples}",
        "+ gradients": lambda each: format_size(each.gradients),
        "+ optimizer moments": lambda each: format_size(each.optimizer),
        "= total": lambda each: format_size(each.total),
        "under DDP, with gradients twice": lambda each: format_size(each.total_under_ddp),
    }
    table.rows = [[name, *map(show, columns.values())] for name, show in terms.items()]
    return table


def _advice(report: MemoryReport) -> list[Part]:
    helpful = [advice for advice in report.advice if advice.helps]
    lines = ["What would help:" if helpful else "No further strategy would help."]
    for rank, advice in enumerate(helpful, 1):
        share, kind = advice.saves_bytes / report.peak_bytes, "exact" if advice.exact else "not exact"
        lines += [
            f"{rank}. {advice.code}",
            f"   Saves {format_size(advice.saves_bytes)} ({share:.0%}), {kind}. {advice.reason}",
        ]
    useless = [line for a in report.advice if not a.helps for line in (f"-  {a.code}", f"   {a.reason}")]
    return ["\n".join(lines), *(["\n".join(["What will not help:", *useless])] if useless else [])]
