"""The longest sequence and the largest image that train in a fixed memory, with a batch of one.

python -m benchmarks.one_sample [--quick] [--samples sequence image] [--out FOLDER]

Dry runs suggest each size. Real steps then move it, until it fits and the next size does not.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import lowmem
from benchmarks import harness
from benchmarks.rewrites import with_checkpoints
from benchmarks.workloads import Workload

PLAIN, STOCK, BUDGET = WAYS = "Plain", "Stock checkpointing", "lowmem"


def decoder(length: int, checkpointed: bool, quick: bool) -> Workload:
    """Mistral 7B's proportions at a sixteenth of its width, with four layers."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (64, 2) if quick else (256, 4)
    config = LlamaConfig(
        vocab_size=2000,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        max_position_embeddings=length,
        use_cache=False,
    )
    model, tokens = LlamaForCausalLM(config).train(), torch.randint(config.vocab_size, (1, length))
    if checkpointed:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return Workload(model, {"input_ids": tokens, "labels": tokens}, optimizer)


def classifier(side: int, checkpointed: bool, quick: bool) -> Workload:
    """ResNet-18, whose stem and eight residual blocks are what a user would checkpoint."""
    from torchvision.models import resnet18

    model = resnet18(num_classes=4)
    if checkpointed:
        model = with_checkpoints(model)
    batch = torch.randn(1, 3, side, side), torch.randint(4, (1,))
    return Workload(model, batch, torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=True), F.cross_entropy)


class Sample(NamedTuple):
    """A kind of sample, whose sizes are the multiples of `step`, and the memory that it must fit in."""

    build: Callable[[int, bool, bool], Workload]
    step: int
    mib: int
    dimensions: int


SAMPLES = {"sequence": Sample(decoder, 256, 128, 1), "image": Sample(classifier, 64, 384, 2)}
QUICK_SAMPLES = {"sequence": Sample(decoder, 256, 40, 1), "image": Sample(classifier, 128, 200, 2)}
MOST_STEPS = 63


def seems_to_fit(sample: Sample, way: str, size: int, device: torch.device, quick: bool) -> bool:
    with torch.device("meta"):
        job = sample.build(size, way == STOCK, quick)
    limit, options = sample.mib * harness.MIB, {"device": device, **job.options}
    if way != BUDGET:
        return lowmem.estimate(job.model, job.batch, **options).peak_bytes <= limit
    try:
        lowmem.plan(job.model, job.batch, limit, **options)
    except lowmem.BudgetError:
        return False
    return True


def trained(sample: Sample, way: str, size: int, device: torch.device, quick: bool) -> dict[str, Any]:
    loop = (
        partial(harness.lowmem_loop, [], budget=sample.mib * harness.MIB)
        if way == BUDGET
        else harness.plain_loop
    )
    try:
        peak = harness.peak_of(loop, partial(sample.build, size, way == STOCK, quick), device)
    except lowmem.BudgetError:
        return {}
    return {"size": size, "peak_bytes": peak} if peak <= sample.mib * harness.MIB else {}


def largest(sample: Sample, way: str, device: torch.device, quick: bool) -> dict[str, Any]:
    def attempt(steps: int) -> dict[str, Any]:
        found = harness.in_own_process(trained, sample, way, steps * sample.step, device, quick)
        return {} if "error" in found else found

    sizes = range(sample.step, (MOST_STEPS + 1) * sample.step, sample.step)
    steps = max(
        1, bisect_left(sizes, True, key=lambda size: not seems_to_fit(sample, way, size, device, quick))
    )
    if best := attempt(steps):
        while larger := attempt(steps := steps + 1):
            best = larger
    while not best and (steps := steps - 1):
        best = attempt(steps)
    return best or {"size": 0, "peak_bytes": 0}


def describe(name: str, sample: Sample, found: dict[str, Any]) -> list[str]:
    cells = [" x ".join([f"{found[way]['size']:,}"] * sample.dimensions) for way in WAYS]
    gain = (found[BUDGET]["size"] / max(1, found[STOCK]["size"])) ** sample.dimensions
    return [f"{name} in {sample.mib} MiB", *cells, f"{gain:.1f}x"]


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--samples", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    options = parser.parse_args()
    results, rows = {}, []
    for name in options.samples:
        sample = (QUICK_SAMPLES if options.quick else SAMPLES)[name]
        results[name] = {way: largest(sample, way, options.device, options.quick) for way in WAYS}
        rows.append(describe(name, sample, results[name]))
        harness.save("one_sample", options, results, harness.table(["", *WAYS, "Against stock"], rows))


if __name__ == "__main__":
    main()
