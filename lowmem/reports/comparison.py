"""`compare`: several sets of strategies on one job."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lowmem.base.devices import Device, is_out_of_memory, synchronize
from lowmem.base.display import PlotPath, as_html, as_text
from lowmem.base.findings import collecting_findings
from lowmem.base.nested import describe
from lowmem.core.claims import as_strategies
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError
from lowmem.reports import plots, render
from lowmem.reports.profiling import MemoryReport, profile_job
from lowmem.reports.verification import Verdict, verify_job
from lowmem.trials.job import Job, staged, undisturbed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIMED_STEPS = 3


@dataclass(frozen=True)
class Entry:
    """One row of a comparison. One that ran out of memory has an `error`, and None for its figures.

    Attributes:
        seconds: The fastest of three steps, for one batch.
        exact: Whether it gave the plain step's result. None if not even a slice fits plainly.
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
    """Maps each name to its `peak_bytes`, `seconds`, `exact`, `report`, `verdict`, `warnings` and `error`."""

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
        return plots.comparison(self, path)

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
        return as_text(render.comparison(self))

    def _repr_html_(self) -> str:
        return as_html(render.comparison(self), self.plot)


def compare(
    model: nn.Module,
    batch: Any,
    strategies: Mapping[str, Iterable[Strategy]],
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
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
            report = profile_job(job)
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
    """Apart from the profile, which slows steps down. Other work on the machine can only add time."""
    times = []
    with undisturbed(job), staged(job) as stage:
        for _ in range(1 + _TIMED_STEPS):
            synchronize(job.device)
            start = time.perf_counter()
            stage.update()
            synchronize(job.device)
            times.append((time.perf_counter() - start) / stage.batches_per_update)
    return min(times[1:])
