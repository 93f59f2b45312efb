"""Peak memory and step time of the plain loop, each strategy, and their combinations.

python -m benchmarks.footprint [--quick] [--workloads resnet18 ...] [--device cuda] [--out FOLDER]
"""

import argparse
import json
import multiprocessing
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

import lowmem
from benchmarks.charts import draw_chart, print_table
from benchmarks.workloads import WORKLOADS, Workload

MICRO_BATCH = {"resnet18": 16, "deep_mlp": 1000, "wide_heads": 25, "gpt2": 1}


def cases(workload: str, device: torch.device) -> dict[str, list[lowmem.Strategy] | None]:
    """None is the plain loop. A CPU's fp16 kernels are too slow to say anything about a GPU's."""
    dtype = torch.float16 if device.type == "mps" or _is_old_gpu(device) else torch.bfloat16
    sequential, autocast, half = lowmem.CheckpointSequential(), lowmem.Autocast(dtype), lowmem.Half(dtype)
    micro = lowmem.GradientAccumulation(micro_batch_size=MICRO_BATCH[workload])
    return {
        "plain loop": None,
        "CheckpointSequential": [sequential],
        "CheckpointBlocks": [lowmem.CheckpointBlocks()],
        "GradientAccumulation": [micro],
        "Autocast": [autocast],
        "Half": [half],
        "Sequential + Autocast": [sequential, autocast],
        "Sequential + Accum. + Half": [sequential, micro, half],
    }


def _is_old_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


@contextmanager
def stepper(
    job: Workload, strategies: list[lowmem.Strategy] | None, device: str
) -> Iterator[Callable[[], Any]]:
    job.model.to(device)
    if strategies is not None:
        with lowmem.apply(job.model, strategies, optimizer=job.optimizer, loss_fn=job.loss_fn) as runner:
            yield lambda: runner.step(job.batch).item()
        return

    def plain_step() -> float:
        if job.loss_fn is None:
            loss = job.model(**{name: value.to(device) for name, value in job.batch.items()}).loss
        else:
            loss = job.loss_fn(job.model(job.batch[0].to(device)), job.batch[1].to(device))
        loss.backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
        return loss.item()

    yield plain_step


def run_case(workload: str, case: str, device: str, quick: bool) -> dict[str, Any]:
    """The peak from building the model through two steps; then the time of further steps, unmetered."""
    strategies = cases(workload, torch.device(device))[case]
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
        warnings.simplefilter("always", lowmem.LowmemWarning)
        with lowmem.measure(device) as memory:
            step = stack.enter_context(stepper(WORKLOADS[workload](quick), strategies, device))
            step(), step()
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            step()  # Reading the loss waits for the device.
            seconds.append(time.perf_counter() - start)
    notes = [str(each.message) for each in caught if issubclass(each.category, lowmem.LowmemWarning)]
    coupled = any("changes what this model learns" in note for note in notes)
    return {
        "peak_bytes": memory.peak_bytes,
        "step_seconds": min(seconds),  # Other work on the machine can only add time.
        "exact": all(strategy.exact for strategy in strategies or ()) and not coupled,
        "warnings": notes,
    }


def in_own_process(workload: str, case: str, device: str, quick: bool) -> dict[str, Any]:
    # A fork server imports torch once, and each case still starts with an untouched allocator.
    can_fork = "forkserver" in multiprocessing.get_all_start_methods() and platform.system() == "Linux"
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        try:
            return pool.submit(run_case, workload, case, device, quick).result()
        except (torch.OutOfMemoryError, BrokenProcessPool):
            return {"error": "out of memory, or killed"}


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type.upper()}, {torch.get_num_threads()} threads"


def main() -> None:
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes, for a run of a few minutes")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", type=torch.device, default=torch.device(best))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="for the JSON and chart")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {
        "hardware": describe_hardware(options.device),
        "torch": torch.__version__,
        "quick": options.quick,
        "workloads": {},
    }
    for workload in options.workloads:
        results["workloads"][workload] = rows = {
            case: in_own_process(workload, case, str(options.device), options.quick)
            for case in cases(workload, options.device)
        }
        print_table(workload, rows)
        (options.out / "footprint.json").write_text(json.dumps(results, indent=1) + "\n")
    draw_chart(results, options.out / "footprint.png")
    print(f"Wrote footprint.json and footprint.png to {options.out}")


if __name__ == "__main__":
    main()
