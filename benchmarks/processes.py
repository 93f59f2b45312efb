"""Trainer against stock DDP in two processes: the time of a step, and the peak of the larger process.

python -m benchmarks.processes [--quick] [--device cuda] [--workloads NAME ...] [--pairs N] [--out FOLDER]
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lowmem
from benchmarks import harness, workloads
from benchmarks.workloads import Workload, chain, gpt2

PROCESSES = 2


def blocks(quick: bool) -> Workload:
    """Many weights for little work, so that communication counts."""
    return chain(24, 512, 256, torch.nn.LayerNorm) if quick else chain(24, 2048, 1024, torch.nn.LayerNorm)


def resnet18(quick: bool) -> Workload:
    """With a quarter of its usual batch in each process."""
    job = workloads.resnet18(quick)
    return replace(job, batch=tuple(part[: len(part) // 4].clone() for part in job.batch))


WORKLOADS = {build.__name__: build for build in (blocks, resnet18, gpt2)}


def under_ddp(job: Workload, device: torch.device) -> Workload:
    """With the gradients as views of its buckets, which saves it a copy of them."""
    return replace(job, model=DistributedDataParallel(job.model.to(device), gradient_as_bucket_view=True))


def ddp_loop(job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
    harness.plain_loop(under_ddp(job, device), device, after_update)


def lowmem_loop(job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
    class AfterUpdate(lowmem.Callback):
        def on_update(self, trainer: lowmem.Trainer) -> None:
            after_update()

    trainer = lowmem.Trainer(
        job.model, callbacks=[AfterUpdate()], device=device, progress=False, **job.options
    )
    trainer.fit(repeat(job.batch))
    raise KeyboardInterrupt  # Only a signal ends that.


def timed(build: Callable[[], Workload], device: torch.device, pairs: int) -> dict[str, Any]:
    """Each of lowmem's steps is timed against one of DDP's just before it, which cancels drift."""
    twin, elapsed = under_ddp(build(), device), harness.stopwatch(device)
    own: list[float] = []
    stock: list[float] = []

    def start() -> Callable[[], float]:
        dist.barrier()
        return harness.stopwatch(device)

    def is_done(updates: int) -> bool:
        nonlocal elapsed
        own.append(elapsed())
        if updates == pairs + 3:
            return True
        elapsed = start()
        harness.plain_step(twin, device)
        stock.append(elapsed())
        elapsed = start()
        return False

    harness.drive(lowmem_loop, build, device, is_done)
    own, stock = own[-pairs:], stock[-pairs:]  # DDP rebuilds its buckets in its second step.
    ratios = [ours / theirs for ours, theirs in zip(own, stock, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return {"ddp_seconds": statistics.median(stock), "slowdown": middle, "quartiles": [low, high]}


def work(rank: int, options: argparse.Namespace, meeting: str) -> None:
    device = options.device
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    torch.set_num_threads(max(1, torch.get_num_threads() // PROCESSES))
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, meeting, world_size=PROCESSES, rank=rank)
    results = {}
    for name in options.workloads:
        build = partial(WORKLOADS[name], options.quick)
        peaks = [harness.peak_of(loop, build, device) for loop in (ddp_loop, lowmem_loop)]
        dist.all_reduce(largest := torch.tensor(peaks, device=device), dist.ReduceOp.MAX)
        results[name] = dict(zip(("ddp_peak_bytes", "peak_bytes"), largest.tolist(), strict=True))
        results[name] |= timed(build, device, options.pairs)
    if not rank:
        headings = ["Workload", "DDP's peak", "lowmem's peak", "DDP's step", "lowmem's step (quartiles)"]
        lines = [[name, *figures(row)] for name, row in results.items()]
        harness.save("processes", options, results, harness.table(headings, lines))
    dist.destroy_process_group()


def figures(row: dict[str, Any]) -> list[str]:
    peaks = [f"{row[name] / harness.MIB:,.0f} MiB" for name in ("ddp_peak_bytes", "peak_bytes")]
    low, high = row["quartiles"]
    return [
        *peaks,
        f"{1e3 * row['ddp_seconds']:,.0f} ms",
        f"{row['slowdown']:.2f}x ({low:.2f} to {high:.2f})",
    ]


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=11, help="how many steps of each are timed")
    options = parser.parse_args()
    if options.pairs < 2:
        parser.error("--pairs must be at least 2.")
    if options.device.type == "cuda" and torch.cuda.device_count() < PROCESSES:
        parser.error("Each process needs a GPU of its own. Pass --device cpu.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (options, Path(folder, "meeting").as_uri()), PROCESSES)


if __name__ == "__main__":
    main()
