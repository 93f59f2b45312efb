"""Runs a parsed command line."""

import json
import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from lowmem.base.display import check_plot_path
from lowmem.base.sizes import parse_size
from lowmem.cli.sources import load
from lowmem.cli.strategy_code import parse_named, parse_strategies
from lowmem.errors import LowmemWarning
from lowmem.planning.budgets import parse_budget
from lowmem.planning.planner import plan
from lowmem.reports.comparison import compare
from lowmem.reports.profiling import estimate, profile

_DEFAULT_SETS = ["CheckpointSequential()", "Autocast()", "CheckpointSequential(), Autocast()"]


def run(options: Namespace) -> str:
    """What to print."""
    if options.plot is not None:
        check_plot_path(options.plot)
    # A model's own prints must not end up inside the JSON.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        show = warnings.showwarning

        def show_briefly(message: Any, category: type[Warning], *where: Any) -> None:
            if issubclass(category, LowmemWarning):
                print(f"lowmem: warning: {message}", file=sys.stderr)
            else:
                show(message, category, *where)

        warnings.showwarning = show_briefly  # type: ignore[assignment]
        return {"compare": _compare, "plan": _plan}.get(options.command, _report)(options)


def _compare(options: Namespace) -> str:
    sets = dict(map(parse_named, options.strategies or _DEFAULT_SETS))
    job = load(options, on_meta=False)
    job.pop("strategies", None)
    comparison = compare(strategies=sets if [] in sets.values() else {"plain": [], **sets}, **job)
    if options.plot is not None:
        comparison.plot(options.plot)
    return json.dumps(comparison.to_dict()) if options.json else str(comparison)


def _plan(options: Namespace) -> str:
    strategies = [strategy for code in options.strategies for strategy in parse_strategies(code)]
    budget, job = parse_budget(options.budget), load(options, on_meta=False)
    if options.strategies:
        job["strategies"] = strategies
    found = plan(budget=budget, lossy=options.lossy, **job)
    if options.plot is not None:
        found.plot(options.plot)
    return json.dumps(found.to_dict()) if options.json else str(found)


def _report(options: Namespace) -> str:
    strategies = [strategy for code in options.strategies for strategy in parse_strategies(code)]
    fit = getattr(options, "fit", None)
    size = None if fit is None else parse_size(fit)
    job = load(options, on_meta=options.command == "estimate")
    if options.strategies:
        job["strategies"] = strategies
    if options.inference:
        job["inference"] = True
    report = (estimate if options.command == "estimate" else profile)(**job)
    if options.plot is not None:
        report.plot(options.plot)
    largest = {} if size is None else {"largest_batch": report.largest_batch(size)}
    if options.json:
        return json.dumps(report.to_dict() | largest)
    return "\n\n".join(
        [str(report), *(f"The largest batch that fits in {fit} is {n:,}." for n in largest.values())]
    )
