"""Trains random jobs with lowmem and with a plain loop, and looks for a difference that nothing announced.

python -m benchmarks.differential [--quick] [--cases 5000] [--first-seed 0] [--out FOLDER]
"""

import warnings
from collections import Counter

import torch
from torch import nn

import lowmem
from benchmarks import harness
from benchmarks.random_jobs import Job, build_job

EQUAL, WARNED, REFUSED = "equal", "different, with a warning", "refused with a lowmem error"


def train_plainly(job: Job) -> None:
    for inputs, labels in job.batches:
        job.optimizer.zero_grad()
        job.loss_fn(job.model(inputs), labels).backward()
        if job.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(job.model.parameters(), job.max_grad_norm)
        job.optimizer.step()


def outcome(seed: int) -> str:
    """One of the three that are allowed. Any other raises."""
    train_plainly(plain := build_job(seed))
    expected, job = plain.state(), build_job(seed)
    options = {"loss_fn": job.loss_fn, "optimizer": job.optimizer, "max_grad_norm": job.max_grad_norm}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # That a strategy saves nothing on so small a model excuses no difference.
        warnings.filterwarnings("ignore", ".*(saves next to nothing|saves nothing)")
        try:
            lowmem.Trainer(job.model, device="cpu", progress=False, **options, **job.way).fit(job.batches)
        except lowmem.LowmemError:
            return REFUSED
    try:
        torch.testing.assert_close(job.state(), expected, rtol=1e-6, atol=1e-7)
    except AssertionError as difference:
        # A budget chooses for itself, so it must be exact.
        if "budget" not in job.way and any(each.category is lowmem.LowmemWarning for each in caught):
            return WARNED
        raise AssertionError(f"Seed {seed} differs under {job.way}: {difference}") from None
    return EQUAL


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    options.device, outcomes = torch.device("cpu"), {}
    for seed in range(options.first_seed, options.first_seed + (20 if options.quick else options.cases)):
        try:
            outcomes[seed] = outcome(seed)
        except Exception as error:
            outcomes[seed] = "silently different" if isinstance(error, AssertionError) else "another error"
            print(f"Seed {seed}: {error!r}", flush=True)
    counts = Counter(outcomes.values())
    rows = [[name, f"{count:,}"] for name, count in counts.most_common()]
    harness.save("differential", options, outcomes, harness.table(["Outcome", "Jobs"], rows))
    return not {EQUAL, WARNED, REFUSED}.issuperset(counts)


if __name__ == "__main__":
    raise SystemExit(main())
