"""Whether overheads grow faster than the work, at ten times the batch and ten times the depth.

python -m benchmarks.scaling [--quick] [--device cuda] [--out FOLDER]
"""

import time
import warnings
from functools import partial
from typing import Any

import torch

import lowmem
from benchmarks import harness
from benchmarks.workloads import chain

SIZES = {"12 blocks": (12, 1), "10 times the batch": (12, 10), "10 times the depth": (120, 1)}


def strategies_for(samples: int) -> list[lowmem.Strategy]:
    return [
        lowmem.CheckpointSequential(),
        lowmem.CheckpointBlocks(),
        lowmem.CheckpointTiles(),
        lowmem.GradientAccumulation(micro_batch_size=samples // 4),
        lowmem.CompressActivations(8),
        lowmem.OffloadActivations(),
        lowmem.StepInBackward(),
        lowmem.OffloadOptimizer(),
        lowmem.QuantizeOptimizer(),
    ]


def run(strategy: lowmem.Strategy, depth: int, samples: int, device: torch.device) -> dict[str, Any]:
    # Without norms, a deep chain's gradients sink to denormal numbers, on which a CPU crawls.
    build = partial(chain, depth, 256, samples, torch.nn.LayerNorm)
    loop = partial(harness.lowmem_loop, [strategy])
    row = harness.measured(loop, build, device)
    start = time.perf_counter()
    harness.drive(loop, build, device, lambda updates: True)
    return {**row, "start_seconds": time.perf_counter() - start}


def main() -> None:
    options = harness.parser_for(__doc__).parse_args()
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    samples = 128 if options.quick else 1024
    results: dict[str, list[dict[str, Any]]] = {}
    for depth, times in SIZES.values():
        for strategy in strategies_for(times * samples):
            row = run(strategy, depth, times * samples, options.device)
            results.setdefault(type(strategy).__name__, []).append(row)
    lines = [
        [f"`{name}`", *(f"{harness.figures(row)}, {row['start_seconds']:.1f} s" for row in rows)]
        for name, rows in results.items()
    ]
    harness.save("scaling", options, results, harness.table(["Peak, step time, start", *SIZES], lines))


if __name__ == "__main__":
    main()
