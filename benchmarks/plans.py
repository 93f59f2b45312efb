"""Holds plans against a metered run, on many models and budgets, and against a timed exhaustive search.

python -m benchmarks.plans [--models resnet18 ...] [--exhaustive] [--deep]
"""

import argparse
import gc
import itertools
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from benchmarks.report_accuracy import BUILDERS
from benchmarks.workloads import Workload

SHARES = (1.05, 0.85, 0.7, 0.55, 0.4)


def metered(build: Callable[[], Workload], strategies: list[lowmem.Strategy]) -> int:
    gc.collect()
    with lowmem.measure() as memory:
        job = build()
        trainer = lowmem.Trainer(
            job.model, strategies, loss_fn=job.loss_fn, optimizer=job.optimizer, progress=False
        )
        trainer.fit([job.batch], max_steps=2)
    return memory.peak_bytes


def planned(build: Callable[[], Workload], budget: int | str) -> tuple[lowmem.Plan | None, float]:
    job, start = build(), time.perf_counter()
    try:
        plan = lowmem.plan(job.model, job.batch, budget, loss_fn=job.loss_fn, optimizer=job.optimizer)
    except lowmem.BudgetError:
        plan = None
    return plan, time.perf_counter() - start


def sweep(name: str) -> bool:
    build = partial(BUILDERS[name], True)
    peaks, cells, holds = [plain := metered(build, [])], [], True
    for share in SHARES:
        plan, seconds = planned(build, int(share * plain))
        if plan is None:
            cells.append(f"refused, {seconds:.0f} s")
            continue
        peaks.append(metered(build, plan.strategies) if plan.strategies else plain)
        holds &= peaks[-1] <= min(share * plain, peaks[-2])
        cells.append(f"{peaks[-1] / plain:.2f} ({plan.peak_bytes / peaks[-1] - 1:+.1%}), {seconds:.0f} s")
    print(f"{name:20}" + "".join(f"{cell:>22}" for cell in cells) + ("" if holds else "  BROKEN"), flush=True)
    return holds


def chain(depth: int, width: int, samples: int, norm: type[nn.Module] = nn.Identity) -> Workload:
    blocks = [nn.Sequential(nn.Linear(width, width), norm(width), nn.GELU()) for _ in range(depth)]
    model, batch = nn.Sequential(*blocks), (torch.randn(samples, width), torch.randn(samples, width))
    return Workload(model, batch, torch.optim.Adam(model.parameters()), F.mse_loss)


def step_seconds(job: Workload, strategies: list[lowmem.Strategy]) -> float:
    times = []
    with lowmem.apply(job.model, strategies, optimizer=job.optimizer, loss_fn=job.loss_fn) as runner:
        for _ in range(6):
            start = time.perf_counter()
            runner.step(job.batch).item()
            times.append(time.perf_counter() - start)
    return min(times[1:])


def exhaustive(name: str, build: Callable[[], Workload], may_split: bool) -> None:
    samples = len(build().batch[0])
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
    points = [(metered(build, each), step_seconds(build(), each), each) for each in sets]
    for share in (0.7, 0.45):
        budget = int(share * points[0][0])
        plan, _ = planned(build, budget)
        fitting = sorted((point for point in points if point[0] <= budget), key=lambda point: point[1])
        if plan is None:
            print(f"{name} at {share:.0%}: refused, and {len(fitting)} of {len(sets)} sets fit")
            continue
        # Timed again and in turn, since the fastest of many noisy times flatters.
        rivals = [plan.strategies, *(point[2] for point in fitting[:3])]
        rounds = [[step_seconds(build(), each) for each in rivals] for _ in range(3)]
        ours, *others = map(min, zip(*rounds, strict=True))
        ratio = ours / min(others, default=ours)
        print(f"{name} at {share:.0%}: {ratio:.2f}x the fastest of {len(sets)} sets, with {plan.strategies}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--exhaustive", action="store_true", help="also time every set on small models")
    parser.add_argument("--deep", action="store_true", help="also time planning for 1,000 layers")
    options = parser.parse_args()
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    print(f"{'peak (error), time':20}" + "".join(f"{share:>22.0%}" for share in SHARES))
    held = [sweep(name) for name in options.models]
    if options.exhaustive:
        exhaustive("Activations", partial(chain, 8, 128, 2048), may_split=True)
        exhaustive("BatchNorm", partial(chain, 8, 128, 2048, nn.BatchNorm1d), may_split=False)
        exhaustive("Weights", partial(chain, 8, 384, 64), may_split=True)
    if options.deep:
        build = partial(chain, 1000, 32, 512)
        for budget in (metered(build, []) // 2, "min"):
            plan, seconds = planned(build, budget)
            print(f"1,000 layers, {budget}: {seconds:.0f} s, {plan!r}")
    return not all(held)


if __name__ == "__main__":
    raise SystemExit(main())
