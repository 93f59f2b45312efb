"""Runs the CUDA tests and the benchmarks on a GPU, in parts that are stopped before nine minutes.

It installs nothing. Each part writes its log and tables into a folder of its own in $LOWMEM_RESULTS.

python -m benchmarks.gpu [PART ...] [--quick]
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness import RESULTS, not_installed
from benchmarks.workloads import ALL_WORKLOADS, WORKLOADS

LONGEST_SECONDS = 530
MODELS = ("torchvision", "transformers", "matplotlib")


class Part(NamedTuple):
    """What `python -m` runs, and the packages that it needs beside lowmem's own."""

    command: str
    needs: tuple[str, ...] = MODELS


# The most telling come first.
PARTS = {
    "tests": Part("pytest -q -m cuda --numprocesses 4", ("pytest", "xdist", "hypothesis", *MODELS)),
    "budgets": Part("benchmarks.budgets"),
    "rates": Part("benchmarks.rates", ()),
    "reports": Part("benchmarks.report_accuracy", (*MODELS, "peft")),
    **{f"footprint-{name}": Part(f"benchmarks.footprint --workloads {name}") for name in WORKLOADS},
    **{f"plans-{name}": Part(f"benchmarks.plans --models {name}") for name in WORKLOADS},
    "weights": Part("benchmarks.weights --layers 8", (*MODELS, "peft")),
    **{
        f"one-sample-{name}": Part(f"benchmarks.one_sample --samples {name}")
        for name in ("sequence", "image")
    },
    "scaling": Part("benchmarks.scaling", ()),
    "accuracy-images": Part("benchmarks.accuracy --tasks images --seeds 1", (*MODELS, "mlxtend")),
    "accuracy-text": Part("benchmarks.accuracy --tasks text --seeds 1"),
    **{
        f"side-by-side-{name}": Part(f"benchmarks.side_by_side --workloads {name}", (*MODELS, "peft"))
        for name in ALL_WORKLOADS
    },
}


def run(part: Part, folder: Path, quick: bool) -> str:
    if missing := not_installed(*part.needs):
        return f"skipped, without {' and '.join(missing)}"
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-u", "-m", *part.command.split()]
    command += ["--quick"] if quick and part.command.startswith("benchmarks") else []
    variables = os.environ | {"LOWMEM_RESULTS": str(folder)}
    with (folder / "log.txt").open("w") as log:
        # In a session of its own, so that its workers can be stopped with it.
        child = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            return "passed" if child.wait(LONGEST_SECONDS) == 0 else f"failed: see {log.name}"
        except subprocess.TimeoutExpired:
            return f"failed: stopped after {LONGEST_SECONDS} s"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", help="the parts, or the starts of their names:\n" + "\n".join(PARTS)
    )
    parser.add_argument("--quick", action="store_true", help="small sizes")
    options = parser.parse_args()
    asked = options.parts or [""]
    if unknown := [start for start in asked if not any(name.startswith(start) for name in PARTS)]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA device. Run this on a machine with one")
    failed = False
    for name in (name for name in PARTS if name.startswith(tuple(asked))):
        outcome = run(PARTS[name], RESULTS / name, options.quick)
        failed |= outcome.startswith("failed")
        print(f"{name}: {outcome}", flush=True)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
