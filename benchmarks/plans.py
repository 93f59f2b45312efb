"""Holds plans against a metered run, on many models and budgets, and against a timed exhaustive search.

python -m benchmarks.plans [--quick] [--models resnet18 ...] [--exhaustive] [--deep] [--device cuda]
"""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import lowmem
from benchmarks import harness
from benchmarks.report_accuracy import BUILDERS
from benchmarks.workloads import Workload, chain

SHARES = (1.05, 0.85, 0.7, 0.55, 0.4)


class Subject:
    def __init__(self, build: Callable[[], Workload], device: torch.device) -> None:
        self.build, self.device = build, device

    def peak(self, strategies: list[lowmem.Strategy]) -> int:
        return harness.peak_of(partial(harness.lowmem_loop, strategies), self.build, self.device)

    def step_seconds(self, strategies: list[lowmem.Strategy]) -> float:
        """The fastest of five, since other work on the machine can only add time."""
        ends: list[float] = []

        def is_done(updates: int) -> bool:
            ends.append(time.perf_counter())
            return updates == 6

        harness.drive(partial(harness.lowmem_loop, strategies), self.build, self.device, is_done)
        return min(after - before for before, after in itertools.pairwise(ends))

    def plan(self, budget: int | str) -> tuple[lowmem.Plan | None, float]:
        job, start = self.build(), time.perf_counter()
        try:
            plan = lowmem.plan(job.model, job.batch, budget, device=self.device, **job.options)
        except lowmem.BudgetError:
            plan = None
        return plan, time.perf_counter() - start


def sweep(subject: Subject) -> list[str]:
    peaks, cells = [plain := subject.peak([])], []
    for share in SHARES:
        plan, seconds = subject.plan(int(share * plain))
        if plan is None:
            cells.append(f"refused, {seconds:.0f} s")
            continue
        peaks.append(peak := subject.peak(plan.strategies) if plan.strategies else plain)
        verdict = "" if peak <= min(share * plain, peaks[-2]) else "BROKEN "
        cells.append(f"{verdict}{peak / plain:.2f} ({plan.peak_bytes / peak - 1:+.1%}), {seconds:.0f} s")
    return cells


def exhaustive(name: str, subject: Subject, may_split: bool) -> Iterator[str]:
    samples = len(subject.build().batch[0])
    pieces = [lowmem.GradientAccumulation(micro_batch_size=-(-samples // count)) for count in (2, 3, 4, 8)]
    levers = [
        [lowmem.StepInBackward(), *pieces * may_split],
        [
            lowmem.CheckpointBlocks("0", "1", "2", "3"),
            lowmem.CheckpointBlocks(),
            lowmem.CheckpointSequential(),
            lowmem.CheckpointTiles(),
        ],
        [lowmem.OffloadActivations()],
        [lowmem.OffloadOptimizer()],
    ]
    sets = [list(filter(None, each)) for each in itertools.product(*([None, *lever] for lever in levers))]
    points = [(subject.peak(each), subject.step_seconds(each), each) for each in sets]
    for share in (0.7, 0.45):
        budget = int(share * points[0][0])
        plan, _ = subject.plan(budget)
        fitting = sorted((point for point in points if point[0] <= budget), key=lambda point: point[1])
        if plan is None:
            yield f"{name} at {share:.0%}: refused, and {len(fitting)} of {len(sets)} sets fit"
            continue
        # Timed again and in turn, since the fastest of many noisy times flatters.
        rivals = [plan.strategies, *(point[2] for point in fitting[:3] if point[2] != plan.strategies)]
        rounds = [list(map(subject.step_seconds, rivals)) for _ in range(5)]
        seconds = list(map(min, zip(*rounds, strict=True)))
        best = rivals[seconds.index(min(seconds))]
        ratio = seconds[0] / min(seconds)
        yield f"{name} at {share:.0%}: {plan.strategies} takes {ratio:.2f}x the best of {len(sets)}, {best}"


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--models", nargs="*", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--exhaustive", action="store_true", help="also time every set on small models")
    parser.add_argument("--deep", action="store_true", help="also time planning for 1,000 layers")
    options = parser.parse_args()
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    rows, notes = [], []

    def chained(*sizes: int, norm: type[nn.Module] = nn.Identity) -> Subject:
        return Subject(partial(chain, *sizes, norm), options.device)

    for name in options.models:
        rows.append([name, *sweep(Subject(partial(BUILDERS[name], options.quick), options.device))])
        print(*rows[-1], sep=" | ", flush=True)
    if options.exhaustive:
        notes += exhaustive("Activations", chained(8, 128, 2048), may_split=True)
        notes += exhaustive("BatchNorm", chained(8, 128, 2048, norm=nn.BatchNorm1d), may_split=False)
        notes += exhaustive("Weights", chained(8, 384, 64), may_split=True)
    if options.deep:
        subject = chained(1000, 32, 512)
        for budget in (subject.peak([]) // 2, "min"):
            plan, seconds = subject.plan(budget)
            notes.append(f"1,000 layers, {budget}: {seconds:.0f} s, {plan!r}")
    table = harness.table(["Peak (error), planning", *(f"{share:.0%}" for share in SHARES)], rows)
    harness.save("plans", options, {"sweep": rows, "notes": notes}, "\n\n".join([table, *notes]))
    return "BROKEN" in table


if __name__ == "__main__":
    raise SystemExit(main())
