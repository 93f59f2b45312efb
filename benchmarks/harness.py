"""What the benchmarks share: options, a process for each figure, the meter, the clock and saved tables."""

import argparse
import gc
import importlib.util
import json
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

import lowmem
from benchmarks.workloads import Workload

MIB, PLAIN = 2**20, "plain loop"
RESULTS = Path(os.environ.get("LOWMEM_RESULTS") or "benchmarks/results")
_MOST_PAIRS, _FEWEST_PAIRS, _SECONDS_OF_PAIRS = 11, 5, 3

# Trains for ever, and calls its last argument after each update. So a library may own the loop.
Loop = Callable[[Workload, torch.device, Callable[[], None]], None]


class _Finished(Exception):
    pass


def parser_for(description: str | None) -> argparse.ArgumentParser:
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes")
    parser.add_argument("--device", type=torch.device, default=torch.device(best))
    parser.add_argument("--out", type=Path, default=RESULTS, help="for tables and charts")
    return parser


def not_installed(*packages: str) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def stopwatch(device: torch.device) -> Callable[[], float]:
    """Gives the seconds from now until the device has finished. A GPU is timed by its own events."""
    backend = torch.get_device_module(device)
    backend.synchronize()
    is_gpu, started = device.type == "cuda", time.perf_counter()
    start = backend.current_stream().record_event(backend.Event(enable_timing=True)) if is_gpu else None

    def seconds() -> float:
        end = backend.current_stream().record_event(backend.Event(enable_timing=True)) if is_gpu else None
        backend.synchronize()
        return start.elapsed_time(end) / 1e3 if is_gpu else time.perf_counter() - started

    return seconds


def sixteen_bits(device: torch.device) -> torch.dtype:
    """A CPU's fp16 kernels are too slow to say anything about a GPU's."""
    is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if device.type == "mps" or is_old_gpu else torch.bfloat16


def plain_step(job: Workload, device: torch.device) -> None:
    job.loss(job.batch, device).backward()
    job.optimizer.step()
    job.optimizer.zero_grad()


def plain_loop(job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
    job.model.to(device)
    while True:
        plain_step(job, device)
        after_update()


def lowmem_loop(
    strategies: list[lowmem.Strategy],
    job: Workload,
    device: torch.device,
    after_update: Callable[[], None],
    budget: int | None = None,
    callbacks: Sequence[lowmem.Callback] = (),
) -> None:
    class AfterUpdate(lowmem.Callback):
        def on_update(self, trainer: lowmem.Trainer) -> None:
            after_update()

    options = {"budget": budget, "device": device, "progress": False, **job.options}
    trainer = lowmem.Trainer(job.model, strategies, callbacks=[*callbacks, AfterUpdate()], **options)
    trainer.fit([job.batch], max_steps=10**9)
    raise KeyboardInterrupt  # Only a signal ends that.


def drive(
    loop: Loop, build: Callable[[], Workload], device: torch.device, is_done: Callable[[int], bool]
) -> None:
    """Train until `is_done`, which is given the count of updates once the device has finished each."""
    updates = 0

    def after_update() -> None:
        nonlocal updates
        updates += 1
        torch.get_device_module(device).synchronize()
        if is_done(updates):
            raise _Finished

    torch.manual_seed(0)
    with suppress(_Finished):
        loop(build(), device, after_update)


def peak_of(loop: Loop, build: Callable[[], Workload], device: torch.device) -> int:
    """From building the model through two steps, since the optimizer's state only exists in the second."""
    gc.collect()
    with lowmem.measure(device) as memory:
        drive(loop, build, device, lambda updates: updates == 2)
    return memory.peak_bytes


def measured(loop: Loop, build: Callable[[], Workload], device: torch.device) -> dict[str, Any]:
    """The peak as above. Then each step is timed against a plain one just before it, which cancels drift."""
    twin, ratios, seconds = build(), [], []
    metering, elapsed, plain_seconds = ExitStack(), stopwatch(device), 0.0

    def is_done(updates: int) -> bool:
        nonlocal elapsed, plain_seconds
        if updates < 2:
            return False
        if updates == 2:
            metering.close()
            twin.model.to(device)
            plain_step(twin, device)
        else:
            seconds.append(elapsed())
            ratios.append(seconds[-1] / plain_seconds)
        if len(ratios) >= (_FEWEST_PAIRS if sum(seconds) > _SECONDS_OF_PAIRS else _MOST_PAIRS):
            return True
        elapsed = stopwatch(device)
        plain_step(twin, device)
        plain_seconds, elapsed = elapsed(), stopwatch(device)
        return False

    with metering:
        memory = metering.enter_context(lowmem.measure(device))
        drive(loop, build, device, is_done)
    return {
        "peak_bytes": memory.peak_bytes,
        "step_seconds": statistics.median(seconds),
        "slowdown": statistics.median(ratios),
    }


def third_update(loop: Loop, build: Callable[[], Workload], device: torch.device) -> dict[str, Any]:
    """The peak through three updates, and the time of the last. A GPU's meter does not slow a step."""
    elapsed, seconds = stopwatch(device), 0.0

    def is_done(updates: int) -> bool:
        nonlocal elapsed, seconds
        seconds, elapsed = elapsed(), stopwatch(device)
        return updates == 3

    gc.collect()
    with lowmem.measure(device) as memory:
        drive(loop, build, device, is_done)
    return {"peak_bytes": memory.peak_bytes, "step_seconds": seconds}


def slowdown(row: dict[str, Any], plain: dict[str, Any]) -> float | None:
    """A row's own figure if its steps were paired with plain ones. None if the plain loop did not run."""
    return row.get("slowdown") or (None if "error" in plain else row["step_seconds"] / plain["step_seconds"])


def in_own_process(
    function: Callable[..., dict[str, Any]], *arguments: Any, preload: Sequence[str] = ()
) -> dict[str, Any]:
    # A fork server imports torch once, and each case still starts with an untouched allocator.
    can_fork = "forkserver" in multiprocessing.get_all_start_methods() and platform.system() == "Linux"
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(["torch", "torch._dynamo", *preload])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except (torch.OutOfMemoryError, BrokenProcessPool):
            return {"error": "out of memory, or killed"}


def describe_setting(options: argparse.Namespace) -> str:
    device = options.device
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.machine()} {device.type.upper()}, {torch.get_num_threads()} threads"
    return f"{hardware}, torch {torch.__version__}, {'quick' if options.quick else 'full'} sizes"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figures(row: dict[str, Any]) -> str:
    return row.get("error") or f"{row['peak_bytes'] / MIB:,.0f} MiB, {row['slowdown']:.2f}x"


def save(name: str, options: argparse.Namespace, results: Any, text: str, prints: bool = True) -> None:
    """Write NAME.json and NAME.md, and print the second."""
    setting = describe_setting(options)
    options.out.mkdir(parents=True, exist_ok=True)
    saved = json.dumps({"setting": setting, "results": results}, indent=1)
    (options.out / f"{name}.json").write_text(saved + "\n")
    (options.out / f"{name}.md").write_text(f"{setting}\n\n{text}\n")
    if prints:
        print(f"{setting}\n\n{text}\n\nWritten to {options.out / name}.*")
