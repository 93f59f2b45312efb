"""Peak memory and step time of the plain loop, each strategy, combinations, and plans.

python -m benchmarks.footprint [--quick] [--workloads resnet18 ...] [--device cuda] [--out FOLDER]
"""

import warnings
from functools import partial
from typing import Any

import torch

import lowmem
from benchmarks import harness
from benchmarks.charts import draw_footprint
from benchmarks.workloads import MICRO_BATCH, WORKLOADS

Case = list[lowmem.Strategy] | int | str | None  # Strategies, a budget, or None for the plain loop.


def cases(workload: str, device: torch.device) -> dict[str, Case]:
    dtype = harness.sixteen_bits(device)
    sequential, autocast, half = lowmem.CheckpointSequential(), lowmem.Autocast(dtype), lowmem.Half(dtype)
    micro = lowmem.GradientAccumulation(micro_batch_size=MICRO_BATCH[workload])
    tiles, in_backward = lowmem.CheckpointTiles(), lowmem.StepInBackward()
    suited: dict[str, dict[str, Case]] = {
        "resnet18": {
            "CheckpointTiles": [tiles],
            "Tiles + Autocast": [tiles, autocast],
            "CompressActivations": [lowmem.CompressActivations()],
            "CompressActivations, 8 bits": [lowmem.CompressActivations(8)],
            "OffloadActivations": [lowmem.OffloadActivations()],
        },
        "deep_mlp": {
            "CompressActivations, 8 bits": [lowmem.CompressActivations(8)],
            "CompressActivations, 4 bits": [lowmem.CompressActivations(4)],
            "OffloadActivations": [lowmem.OffloadActivations()],
        },
        "wide_heads": {
            "StepInBackward": [in_backward],
            "StepInBackward + Quantize": [in_backward, lowmem.QuantizeOptimizer()],
            "StepInBackward + Offload": [in_backward, lowmem.OffloadOptimizer()],
        },
        "gpt2": {"Blocks + ChunkedLoss": [lowmem.CheckpointBlocks(), lowmem.ChunkedLoss()]},
    }
    return {
        "CheckpointSequential": [sequential],
        "CheckpointBlocks": [lowmem.CheckpointBlocks()],
        "GradientAccumulation": [micro],
        "Autocast": [autocast],
        "Half": [half],
        "Sequential + Autocast": [sequential, autocast],
        "Sequential + Accum. + Half": [sequential, micro, half],
        **suited[workload],
    }


def run_case(workload: str, case: Case, device: torch.device, quick: bool) -> dict[str, Any]:
    build = partial(WORKLOADS[workload], quick)
    if isinstance(case, int | str):
        job = build()
        try:
            case = lowmem.plan(job.model, job.batch, case, device=device, **job.options).strategies
        except lowmem.BudgetError:
            return {"error": "no plan fits"}
        del job
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lowmem.LowmemWarning)
        loop = harness.plain_loop if case is None else partial(harness.lowmem_loop, case)
        row = harness.measured(loop, build, device)
    notes = [str(each.message) for each in caught if issubclass(each.category, lowmem.LowmemWarning)]
    coupled = any("changes what this model learns" in note for note in notes)
    exact = all(strategy.exact for strategy in case or ()) and not coupled
    return {**row, "strategies": str(case), "exact": exact, "warnings": notes}


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cases", nargs="+", help="only the rows whose names start with one of these")
    options = parser.parse_args()
    results = {}
    for workload in options.workloads:
        run = partial(harness.in_own_process, run_case, workload)
        plain = run(None, options.device, options.quick)
        halved = {"Plan for half": plain["peak_bytes"] // 2} if "peak_bytes" in plain else {}
        results[workload] = rows = {"plain loop": plain}
        for name, case in {**cases(workload, options.device), **halved, "Plan for min": "min"}.items():
            if name.startswith(tuple(options.cases or [""])):
                rows[name] = run(case, options.device, options.quick)
                print(f"{workload}, {name}: {harness.figures(rows[name])}", flush=True)
    lines = [
        [name, *(harness.figures(rows[name]) if name in rows else "" for rows in results.values())]
        for name in dict.fromkeys(name for rows in results.values() for name in rows)
    ]
    harness.save("footprint", options, results, harness.table(["", *results], lines))
    draw_footprint(results, harness.describe_setting(options), options.out / "footprint.png")


if __name__ == "__main__":
    main()
