"""Budgets and reports against the device's allocator, from a process's first byte, with planning included.

python -m benchmarks.budgets [--quick] [--workloads resnet18 ...] [--device cuda] [--out FOLDER]
"""

import warnings
from functools import partial
from typing import Any

import torch

import lowmem
from benchmarks import harness
from benchmarks.workloads import WORKLOADS

SHARES = (0.5, 0.3)


def train(workload: str, budget: int | None, device: torch.device, quick: bool) -> dict[str, Any]:
    loop = partial(harness.lowmem_loop, [], budget=budget)
    try:
        return {"budget": budget, **harness.measured(loop, partial(WORKLOADS[workload], quick), device)}
    except lowmem.BudgetError as error:
        return {"budget": budget, "error": f"refused: needs {error.minimum_bytes / harness.MIB:,.0f} MiB"}


def report(workload: str, device: torch.device, quick: bool) -> dict[str, Any]:
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    job = WORKLOADS[workload](quick)
    return {
        each.__name__: each(job.model, job.batch, device=device, **job.options).peak_bytes
        for each in (lowmem.profile, lowmem.estimate)
    }


def describe(workload: str, result: dict[str, Any]) -> list[str]:
    plain, cells = result["plain"], [workload, harness.figures(result["plain"])]
    cells += [f"{peak / plain['peak_bytes'] - 1:+.1%}" for peak in result["reports"].values()]
    for row in result["budgets"]:
        verdict = "BROKEN " if row.get("peak_bytes", 0) > row.get("budget", 0) else ""
        cells.append(f"{verdict}{row.get('budget', 0) / harness.MIB:,.0f}: {harness.figures(row)}")
    return cells


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    setting, results = (options.device, options.quick), {}
    headings = [
        "",
        "Trainer, no budget",
        "`profile`",
        "`estimate`",
        *(f"Budget of {each:.0%}" for each in SHARES),
    ]
    for workload in options.workloads:  # Saved as it goes, in case the machine's time runs out.
        plain = harness.in_own_process(train, workload, None, *setting)
        if "error" in plain:
            print(f"Skipped {workload}, whose plain step does not fit.")
            continue
        budgets = [int(share * plain["peak_bytes"]) for share in SHARES]
        results[workload] = {
            "plain": plain,
            "reports": harness.in_own_process(report, workload, *setting),
            "budgets": [harness.in_own_process(train, workload, budget, *setting) for budget in budgets],
        }
        table = harness.table(headings, map(describe, results, results.values()))
        harness.save("budgets", options, results, table)
    return not results or "BROKEN" in table


if __name__ == "__main__":
    raise SystemExit(main())
