"""Runs the large model's recipe on a CPU, in a process that the system refuses more than a set amount.

python -m benchmarks.under_limit [--gib 8] [the recipe's arguments]
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=8.0, help="the process's RLIMIT_DATA")
    options, for_recipe = parser.parse_known_args()
    limit, start = int(options.gib * 2**30), time.perf_counter()
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "recipes/large_model.py", *for_recipe],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
    )
    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10
    outcome = "Failed" if done.returncode else "Finished"
    seconds = time.perf_counter() - start
    print(f"{outcome} under {options.gib:g} GiB in {seconds:.0f} s, at most {resident:.0f} MiB resident")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
