"""Writes the fixtures. Run it only with the release that wrote them, which is 0.1.0, at commit 7a8b93d:

    mkdir released && git archive 7a8b93d | tar -x -C released
    PYTHONPATH=released OMP_NUM_THREADS=1 python tests/released/record.py [NAME ...]

A NAME is a job's, or "api". Without any, it writes everything. Fixtures from later code would only show that
this code agrees with itself, so a failing test is never a reason to record again.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import jobs
import surface
import torch
from safetensors.torch import save_file

import lowmem

RELEASED_SOURCES = "e9a8b03a35b8bec3"


def require_release():
    """The version cannot tell, since it stays the same until the next release."""
    package = Path(lowmem.__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    if hashlib.sha256(sources).hexdigest()[:16] != RELEASED_SOURCES:
        sys.exit(
            f"{package} is not the released code. Put that on PYTHONPATH, as this file's docstring says."
        )


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def record(name):
    job, folder = jobs.JOBS[name], jobs.FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    torch.manual_seed(1)
    # The planner's model of time reads the number of threads.
    with mock.patch("torch.get_num_threads", return_value=getattr(job, "planned_for_threads", 1)):
        saved = job.start(folder / "saved")
    resumed = job.resume(folder / "saved")
    assert resumed.loaded == saved, f"The release does not load what it saved for {name}."
    write_json(folder / "expected.json", {"saved": saved, "ended": resumed.ended})
    save_file(resumed.model.state_dict(), folder / "expected.safetensors")


def main(names):
    require_release()
    jobs.FIXTURES.mkdir(parents=True, exist_ok=True)
    for name in names or [*jobs.JOBS, "api"]:
        if name == "api":
            write_json(jobs.FIXTURES / "api.json", {part: find() for part, find in surface.PARTS.items()})
        else:
            record(name)
        print("Recorded", name)


if __name__ == "__main__":
    main(sys.argv[1:])
