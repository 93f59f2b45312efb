"""lowmem beside the alternatives: each one's peak and time, and lowmem's plan for that same peak.

One plan takes the liberties that the alternative does: compiling, rounding, or splitting BatchNorm's batch.
Another takes none.

python -m benchmarks.side_by_side [--quick] [--workloads resnet18 ...] [--device cuda] [--out FOLDER]
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

import lowmem
from benchmarks import harness
from benchmarks.alternatives import Alternative, compiled, layers_of
from benchmarks.charts import draw_side_by_side
from benchmarks.harness import MIB, figures, in_own_process, lowmem_loop
from benchmarks.workloads import WORKLOADS, Workload

Build = Callable[[], Workload]
SEGMENTS, COMPILE_BUDGETS, PIECES = (2, 3, 4, 5, 6, 8, 12), (1.0, 0.5, 0.2), (4, 32)
_LOGS = 2**16  # A plan leaves a little room for the Trainer's history.


def with_fused_optimizer(workload: str, quick: bool) -> Workload:
    """torch's fastest and smallest optimizer, so that lowmem gets no credit for what one argument does."""
    job = WORKLOADS[workload](quick)
    return job.with_optimizer(type(job.optimizer), fused=True)


def survey(build: Build, device: torch.device) -> dict[str, Any]:
    """The alternatives that apply at their best settings, the liberties that each takes, and the floor."""
    job = build()
    tensors = list(job.batch.values() if isinstance(job.batch, dict) else job.batch)
    counts = [count for count in SEGMENTS if count <= len(layers_of(job.model))]
    best = min(counts, key=lambda n: harness.peak_of(Alternative(segments=n), build, device), default=0)
    checkpoints = Alternative(segments=best, own_checkpoints=hasattr(job.model, "config"))
    few, many = (len(tensors[0].chunk(count)) for count in PIECES)
    ways = [
        Alternative(),
        checkpoints,
        *(Alternative(compile_budget=budget) for budget in COMPILE_BUDGETS),
        Alternative(eight_bits=True),
        Alternative("Lightning", pieces=few),
        replace(checkpoints, host="Lightning", pieces=many, half=True),
        replace(checkpoints, host="transformers Trainer", pieces=many),
        replace(checkpoints, host="transformers Trainer", pieces=many, half=True, eight_bits=True),
    ]
    skipped = {str(way): way.missing for way in ways if way.missing}
    ways = [way for way in ways if not way.missing]
    piece = {way: -(-len(tensors[0]) // way.pieces) for way in ways if way.splits_statistics(job.model)}
    terms = {way: Ask(0, way.rounds, way.compile_budget, piece.get(way)) for way in ways}
    resident = {each.data_ptr(): each.nbytes for each in [*job.model.state_dict().values(), *tensors]}
    exact = {way: way.is_exact(job.model) for way in ways}
    return {"terms": terms, "exact": exact, "skipped": skipped, "floor_bytes": sum(resident.values())}


@dataclass(frozen=True)
class Planned:
    """A `Loop`: lowmem's Trainer under a plan, on a model that may be compiled as an alternative is."""

    strategies: tuple[lowmem.Strategy, ...]
    compile_budget: float | None
    exact: bool

    def __str__(self) -> str:
        on = "" if self.compile_budget is None else f" on {Alternative(compile_budget=self.compile_budget)}"
        return f"{list(self.strategies)}{on}"

    def __call__(self, job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
        lowmem_loop(list(self.strategies), compiled(job, self.compile_budget), device, after_update)


class Ask(NamedTuple):
    """Attributes:
    piece: The size of micro-batches that are given, since the planner never splits BatchNorm's batch.
    """

    budget: int | str
    lossy: bool = False
    compile_budget: float | None = None
    piece: int | None = None


def compile_first(loop: Alternative | Planned, build: Build, device: torch.device) -> None:
    """Compiling is neither metered nor timed. The step that does it may keep the model's outputs."""
    if loop.compile_budget is not None:
        harness.drive(loop, build, device, lambda updates: True)


def run(loop: Alternative | Planned, build: Build, device: torch.device) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    compile_first(loop, build, device)
    return harness.measured(loop, build, device)


def make_plans(build: Build, device: torch.device, asked: list[Ask]) -> dict[Any, Any]:
    warnings.simplefilter("ignore")
    found = {}
    for ask in dict.fromkeys(asked):
        torch.compiler.reset()
        compile_first(Alternative(compile_budget=ask.compile_budget), build, device)
        job = compiled(build(), ask.compile_budget)
        given = [lowmem.GradientAccumulation(micro_batch_size=ask.piece)] if ask.piece else []
        with suppress(lowmem.BudgetError):
            plan = lowmem.plan(
                job.model,
                job.batch,
                ask.budget,
                strategies=given,
                lossy=ask.lossy,
                device=device,
                **job.options,
            )
            exact = not given and all(each.exact for each in plan.strategies)
            found[ask] = Planned(tuple(plan.strategies), ask.compile_budget, exact)
    return found


def compare(build: Build, device: torch.device) -> dict[str, Any]:
    found = in_own_process(survey, build, device)
    others, asked = {}, {}
    for way, exact in found["exact"].items():
        others[str(way)] = row = {**in_own_process(run, way, build, device), "exact": exact}
        print(f"{way}: {figures(row)}", flush=True)
        if "error" not in row:
            budget = row["peak_bytes"] + _LOGS
            asked[str(way), "plan"] = found["terms"][way]._replace(budget=budget)
            asked[str(way), "exact_plan"] = Ask(budget)
    plans = in_own_process(make_plans, build, device, [*asked.values(), Ask("min")])
    ours = {}
    for plan in dict.fromkeys(plans.values()):
        row = in_own_process(run, plan, build, device)
        ours[str(plan)] = {**row, "exact": plan.exact, "compiled": plan.compile_budget is not None}
        print(f"{plan}: {figures(row)}", flush=True)
    for (name, key), ask in asked.items():
        others[name][key] = str(plans[ask]) if ask in plans else None
    smallest = str(plans[Ask("min")])
    surveyed = {key: found[key] for key in ("skipped", "floor_bytes")}
    return {"alternatives": others, "plans": ours, "smallest": smallest, **surveyed}


def outcome(theirs: dict[str, Any], ours: dict[str, Any] | None) -> str:
    """A difference in time counts if the middle halves of the two sets of timings do not overlap."""
    if ours is None or "error" in ours:
        return "**none fits**"
    if ours["quartiles"][0] > theirs["quartiles"][1]:
        return f"{figures(ours)}, **slower**"
    return f"{figures(ours)}, {'faster' if ours['quartiles'][1] < theirs['quartiles'][0] else 'level'}"


def describe(workload: str, result: dict[str, Any]) -> str:
    rows = [
        [
            name,
            figures(row) + ("" if row["exact"] else ", inexact"),
            *(
                outcome(row, result["plans"].get(row[key])) if key in row else ""
                for key in ("plan", "exact_plan")
            ),
        ]
        for name, row in result["alternatives"].items()
    ]
    smallest, floor = result["plans"][result["smallest"]], result["floor_bytes"] / MIB
    summary = f"Smallest exact plan: {figures(smallest)}, `{result['smallest']}`. Floor: {floor:,.0f} MiB."
    headings = [workload, "Peak, time", "lowmem on the same terms", "lowmem exact and uncompiled"]
    skipped = [f"Skipped, without {' and '.join(why)}: {name}." for name, why in result["skipped"].items()]
    return "\n\n".join([harness.table(headings, rows), summary, *skipped])


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    results = {}
    for workload in options.workloads:  # Saved as it goes, since a run is long.
        results[workload] = compare(partial(with_fused_optimizer, workload, options.quick), options.device)
        harness.save("side-by-side", options, results, "\n\n".join(map(describe, results, results.values())))
    draw_side_by_side(results, harness.describe_setting(options), options.out / "side-by-side.png")


if __name__ == "__main__":
    main()
