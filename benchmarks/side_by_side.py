"""lowmem beside the alternatives: each one's peak and time, and lowmem's time with that peak as its budget.

lowmem takes the liberties that the alternative does: compiling, rounding, or splitting BatchNorm's batch.

python -m benchmarks.side_by_side [--quick] [--workloads resnet18 ...] [--device cuda] [--out FOLDER]

The rows that a run does not measure are kept from the folder's earlier results.
"""

import argparse
import json
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import lowmem
from benchmarks import harness, rewrites
from benchmarks.alternatives import Alternative, compiled
from benchmarks.charts import draw_side_by_side
from benchmarks.harness import MIB, PLAIN, in_own_process
from benchmarks.workloads import ALL_WORKLOADS, Workload, trained_parameters

Build = Callable[[], Workload]
Row = dict[str, Any]
NAME, SIDES = "side-by-side", ("alternatives", "lowmem")
SEGMENTS, COMPILE_BUDGETS = (2, 3, 4, 5, 6, 8, 12), (1.0, 0.5, 0.2)


def tuned(workload: str, quick: bool, device: torch.device) -> Workload:
    """With a fused optimizer and a pinned batch, so that lowmem gets no credit for what one argument does."""
    job = ALL_WORKLOADS[workload](quick)
    if device.type == "cuda":
        job.batch = torch.utils._pytree.tree_map(torch.Tensor.pin_memory, job.batch)
    return job.with_optimizer(type(job.optimizer), fused=True)


def best_segments(workload: str, quick: bool, device: torch.device) -> Row:
    """The count that gives `checkpoint_sequential` its lowest peak in a dry run."""
    with torch.device("meta"):
        job = ALL_WORKLOADS[workload](quick)

    def peak(count: int) -> int:
        model = rewrites.Segmented(job.model, count)
        return lowmem.estimate(model, job.batch, device=device, **job.options).peak_bytes

    return {"count": min(SEGMENTS, key=peak)}


def alternatives_for(workload: str, quick: bool, device: torch.device) -> list[Alternative]:
    """Those that address what fills this workload's memory."""
    blocks, selective = Alternative(checkpoints=True), Alternative(keeps="products")
    on_cpu, ramtorch = Alternative(save_on_cpu=True), Alternative(ramtorch_window=2)
    segments = Alternative()
    if workload in ("resnet18", "deep_mlp", "one_image"):
        segments = Alternative(segments=in_own_process(best_segments, workload, quick, device)["count"])
    convolutional = [selective, on_cpu, replace(on_cpu, checkpoints=True)]
    trl = [Alternative(host, half=half) for host in ("TRL", "TRL without Triton") for half in (False, True)]
    language = [blocks, selective, Alternative(keeps="attention"), replace(on_cpu, checkpoints=True), *trl]
    liger = Alternative(mlp_tiles=2)  # The logits then set the peak, so more tiles would only take longer.
    suited = {
        "resnet18": [segments, *convolutional, Alternative("Lightning", pieces=4)],
        "deep_mlp": [
            segments,
            on_cpu,
            Alternative("Lightning", pieces=4),
            Alternative("transformers Trainer", pieces=25),
            Alternative("Lightning", pieces=25, half=True),
        ],
        "wide_heads": [
            Alternative(torchao=True),
            ramtorch,
            Alternative(ramtorch_window=1),
            Alternative(eight_bits=True),
        ],
        "gpt2": [
            *language,
            replace(blocks, torchao=True),
            replace(blocks, host="transformers Trainer", pieces=4),
            replace(blocks, eight_bits=True),
        ],
        "lora": [*language, liger, *(replace(ramtorch, checkpoints=True, ramtorch_pins=n) for n in (0, 9))],
        "long_sequence": [*language, liger],
        "one_volume": [blocks, *convolutional],
        "one_image": [segments, *convolutional],
    }
    return [*suited[workload], *(Alternative(compile_budget=budget) for budget in COMPILE_BUDGETS)]


def measured(loop: harness.Loop, build: Build, device: torch.device, compiles: bool) -> Row:
    """A peak and a time, or the error of a loop that cannot run here."""
    warnings.simplefilter("ignore")
    try:
        if compiles:  # Compiling is neither metered nor timed.
            harness.drive(loop, build, device, lambda updates: True)
        return (harness.third_update if device.type == "cuda" else harness.measured)(loop, build, device)
    except lowmem.BudgetError as error:
        return {"error": f"does not fit: needs {error.minimum_bytes / MIB:,.0f} MiB"}
    except Exception as error:
        return {"error": f"fails: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"}


def update_seconds_on_cpu(job: Workload) -> float:
    """A simulated clock leaves this out, and a real one shows only the part that nothing overlaps."""
    for parameter in trained_parameters(job.model):
        parameter.grad = torch.ones_like(parameter)
    job.optimizer.step()
    started = time.perf_counter()
    job.optimizer.step()
    return time.perf_counter() - started


def run_alternative(way: Alternative, build: Build, device: torch.device) -> Row:
    job = build()
    row: Row = {"exact": not way.liberties(job, device)}
    if way.updates_on_cpu:
        row["cpu_update_seconds"] = update_seconds_on_cpu(job)
    del job
    return row | measured(way, build, device, way.compile_budget is not None)


def run_lowmem(way: Alternative, budget: int, build: Build, device: torch.device) -> Row:
    plans = []

    class Plans(lowmem.Callback):
        def on_update(self, trainer: lowmem.Trainer) -> None:
            plans.append(str([*trainer.strategies, *trainer.added_strategies]))

    def loop(job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
        given, job = way.liberties(job, device), compiled(job, way.compile_budget)
        harness.lowmem_loop(given, job, device, after_update, budget, callbacks=[Plans()])

    row = measured(loop, build, device, way.compile_budget is not None)
    if row.get("peak_bytes", 0) > budget:
        row["error"] = f"exceeds the budget: {row['peak_bytes'] / MIB:,.0f} MiB"
    return row | {"plan": plans[-1] if plans else None}


def compare(
    workload: str, rows: dict[str, Row], options: argparse.Namespace, save: Callable[[], None]
) -> None:
    """Measures into `rows`. An alternative's row holds lowmem's under "lowmem"."""
    device, setting = (
        options.device,
        (partial(tuned, workload, options.quick, options.device), options.device),
    )
    ways = [way for way in alternatives_for(workload, options.quick, device) if options.only.search(str(way))]

    def record(label: str, row: Row) -> None:
        print(f"{workload}, {label}: {row}", flush=True)
        save()

    if PLAIN not in rows or (options.only.search(PLAIN) and "alternatives" in options.sides):
        rows[PLAIN] = in_own_process(run_alternative, Alternative(), *setting)
        record(PLAIN, rows[PLAIN])
    for way in ways:
        if "alternatives" in options.sides:
            skipped = way.missing and {"error": f"skipped, without {' and '.join(way.missing)}"}
            rows[str(way)] = skipped or in_own_process(run_alternative, way, *setting)
            record(str(way), rows[str(way)])
        row = rows.get(str(way), {})
        saves_memory = 0 < row.get("peak_bytes", 0) < rows[PLAIN].get("peak_bytes", float("inf"))
        if "lowmem" in options.sides and saves_memory:
            row["lowmem"] = in_own_process(run_lowmem, way, row["peak_bytes"], *setting)
            record(f"lowmem in the peak of {way}", row["lowmem"])


def figures(row: Row, plain: Row) -> str:
    if "error" in row:
        return row["error"]
    slowdown = harness.slowdown(row, plain)
    duration = f"{1e3 * row['step_seconds']:,.1f} ms" + (f", {slowdown:.2f}x" if slowdown else "")
    return f"{row['peak_bytes'] / MIB:,.0f} MiB, {duration}"


def describe(workload: str, rows: dict[str, Row]) -> str:
    """It calls nothing faster or slower, since one run on a real device cannot settle a small gap."""
    lines = []
    for name, row in rows.items():
        notes = [] if row.get("exact", True) else ["inexact"]
        if "cpu_update_seconds" in row:
            notes.append(f"its update takes {1e3 * row['cpu_update_seconds']:,.0f} ms on the CPU")
        theirs, ours = "; ".join([figures(row, rows[PLAIN]), *notes]), row.get("lowmem")
        plan = f"`{ours['plan']}`" if ours and ours.get("plan") else ""
        lines.append([name, theirs, figures(ours, rows[PLAIN]) if ours else "", plan])
    return harness.table([workload, "Peak, time", "lowmem in that peak", "Its plan"], lines)


def earlier_results(options: argparse.Namespace) -> dict[str, dict[str, Row]]:
    path = options.out / f"{NAME}.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    return saved["results"] if saved.get("setting") == harness.describe_setting(options) else {}


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the alternatives' names")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="which to measure")
    options = parser.parse_args()
    results = earlier_results(options)

    def save(prints: bool = False) -> None:
        harness.save(NAME, options, results, "\n\n".join(map(describe, results, results.values())), prints)

    for workload in options.workloads:
        compare(workload, results.setdefault(workload, {}), options, save)
    save(prints=True)
    draw_side_by_side(results, harness.describe_setting(options), options.out / f"{NAME}.png")


if __name__ == "__main__":
    main()
