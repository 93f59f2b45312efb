"""`compare`: several sets of strategies on one job."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from lowmem.base.devices import Device, is_out_of_memory, synchronize
from lowmem.base.display import Part, PlotPath, Table, as_html, as_text
from lowmem.base.findings import collecting_findings
from lowmem.base.nested import describe
from lowmem.base.optimizers import OptimizerArgument
from lowmem.base.sizes import format_size
from lowmem.core.claims import as_strategies
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError
from lowmem.reports.plots import plot_comparison
from lowmem.reports.profiling import MemoryReport
from lowmem.reports.verification import Verdict, verify_job
from lowmem.trials.job import Job
from lowmem.trials.stage import staged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIMED_STEPS = 3


@dataclass(frozen=True)
class Entry:
    """One row of a comparison. One that ran out of memory has an `error`, and None for its figures.

    Attributes:
        seconds: The fastest of three steps, for one batch.
        exact: Whether it gave the plain step's result. None if no plain step fits to compare with.
    """

    strategies: tuple[Strategy, ...]
    peak_bytes: int | None = None
    seconds: float | None = None
    exact: bool | None = None
    report: MemoryReport | None = None
    verdict: Verdict | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None


class Comparison(Mapping[str, Entry]):
    """The result of `compare`. Print it, or show it in a notebook.

    It maps each name to its `peak_bytes`, `seconds`, `exact`, `report`, `verdict`, `warnings` and `error`.
    """

    def __init__(self, entries: dict[str, Entry]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def plot(self, path: PlotPath = None) -> "Figure":
        """All timelines in one plot, above the peaks. It is saved if `path` is given, as PNG or SVG."""
        return plot_comparison(self, path)

    def to_dict(self) -> dict[str, Any]:
        """Each entry by name, ready for JSON."""
        return {
            name: {
                **vars(entry),
                "strategies": list(map(repr, entry.strategies)),
                "warnings": list(entry.warnings),
                "report": None if entry.report is None else entry.report._figures(),
                "verdict": None if entry.verdict is None else entry.verdict.to_dict(),
            }
            for name, entry in self.items()
        }

    def __repr__(self) -> str:
        return as_text(self._paragraphs())

    def _repr_html_(self) -> str:
        return as_html(self._paragraphs(), self.plot)

    def _paragraphs(self) -> list[Part]:
        table = Table(["", "Peak", "vs first", "Time", "vs first", "Exact", "Gradient error"], "<>>>>>>")
        first = next((entry for entry in self.values() if entry.error is None), None)
        notes = []
        for name, entry in self.items():
            if not (first and first.peak_bytes and first.seconds and entry.peak_bytes and entry.seconds):
                table.rows.append([name, entry.error or "", *[""] * 5])
                continue
            memory = [format_size(entry.peak_bytes), f"{entry.peak_bytes / first.peak_bytes:.2f}x"]
            seconds = [f"{entry.seconds:.3g} s", f"{entry.seconds / first.seconds:.2f}x"]
            exact, verdict = {True: "yes", False: "no", None: "unknown"}[entry.exact], entry.verdict
            error = "" if verdict is None else f"{verdict.grad_error:.1e}"
            table.rows.append([name, *memory, *seconds, exact, error])
            if entry.warnings:
                notes += [f"{name}: {warning}" for warning in entry.warnings]
            elif verdict is not None and not verdict.ok and all(each.exact for each in entry.strategies):
                notes.append(f"{name}: {verdict.reason}")
        return [table, *notes]


def compare(
    model: nn.Module,
    batch: Any,
    strategies: Mapping[str, Iterable[Strategy]],
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: OptimizerArgument = None,
    max_grad_norm: float | None = None,
    device: Device = None,
) -> Comparison:
    """Profile, time and verify each named set of strategies, such as `{"plain": [], "amp": [Autocast()]}`.

    Weights, buffers, the optimizer and random state stay as they were.
    """
    if not isinstance(strategies, Mapping) or not strategies:
        raise ConfigError(
            f"compare got {describe(strategies)}, where it needs named sets of strategies. "
            "Pass a dict such as {'plain': [], 'checkpointed': [CheckpointSequential()]}."
        )
    plain = Job.of(model, batch, (), loss_fn, forward_fn, optimizer, max_grad_norm, device)
    jobs = {str(name): plain.under(as_strategies(given)) for name, given in strategies.items()}
    return Comparison({name: _entry(job) for name, job in jobs.items()})


def _entry(job: Job) -> Entry:
    try:
        with collecting_findings() as caught:
            report = MemoryReport(job, measured=True)
        with collecting_findings():
            seconds = _seconds(job)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return Entry(job.strategies, error="out of memory")
    try:
        verdict = verify_job(job) if job.strategies else None
        exact: bool | None = verdict is None or verdict.ok
    except ConfigError:  # No plain step fits, or is finite.
        verdict = exact = None
    if not all(strategy.exact for strategy in job.strategies):
        exact = False
    notes = tuple(map(str, caught))
    return Entry(job.strategies, report.peak_bytes, seconds, exact, report, verdict, notes)


def _seconds(job: Job) -> float:
    """Time steps apart from the profile, which slows them. The fastest is the least disturbed."""
    times = []
    with staged(job) as stage:
        for _ in range(1 + _TIMED_STEPS):
            synchronize(job.device)
            start = time.perf_counter()
            stage.update()
            synchronize(job.device)
            times.append((time.perf_counter() - start) / stage.batches_per_update)
    return min(times[1:])
