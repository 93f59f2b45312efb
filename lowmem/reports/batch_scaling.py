"""How memory grows with the batch: the rule of thumb, and the largest batch that fits."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from lowmem._torch.dry.known_values import KNOWN_DTYPES, MOST_KNOWN_BYTES
from lowmem.base.findings import collecting_findings
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.base.samples import count_samples, is_time_first
from lowmem.errors import ConfigError
from lowmem.trials.job import Job
from lowmem.trials.recording import step_memory
from lowmem.trials.step_memory import StepMemory

_MOST_SAMPLES = 2**24


@dataclass(frozen=True)
class Terms:
    """The terms of the rule of thumb, in bytes. Each is its own highest point, and workspaces are left out.

    Attributes:
        samples: How many run at once: the batch, or one micro-batch.
        per_sample: A sample's activations, and the sample itself.
        total: weights + per_sample * samples + gradients + optimizer.
        total_under_ddp: The total with the second copy of the gradients that DistributedDataParallel keeps.
    """

    weights: int
    per_sample: int
    samples: int
    gradients: int
    optimizer: int
    total: int
    total_under_ddp: int


def rule_of_thumb(job: Job, memory: StepMemory, measured: bool) -> dict[str, Terms]:
    if job.inference:
        return {"inference": _terms(job, memory)}
    terms = {"training": _terms(job, memory)}
    # A forward_fn that is written for training may not run in eval mode, as with a detector.
    with collecting_findings(), suppress(Exception):
        terms["inference"] = _terms(job, step_memory(dataclasses.replace(job, inference=True), real=measured))
    return terms


def _terms(job: Job, memory: StepMemory) -> Terms:
    samples, highest = max(job.micro_batch_sizes), memory.highest
    per_sample = (highest["activations"] + highest["batch"]) // samples
    # Gradients are read at the update, since backward briefly holds a tied or accumulated one twice.
    gradients = max((m.breakdown["gradients"] for m in memory.timeline if m.phase == "update"), default=0)
    total = highest["weights"] + per_sample * samples + gradients + highest["optimizer"]
    return Terms(
        highest["weights"], per_sample, samples, gradients, highest["optimizer"], total, total + gradients
    )


def largest_batch(job: Job, memory: StepMemory, size: int) -> int:
    samples = count_samples(job.batch)
    if not _has_samples_first(job, memory, samples):
        raise ConfigError(
            "largest_batch resizes the batch's tensors along their first dimension, and this batch keeps its "
            "samples another way. Call estimate on batches of the sizes that you have in mind."
        )

    def peak(count: int) -> int:
        resized = {
            id(tensor): _resized(tensor, count)
            for tensor in tensors_in(job.batch)
            if tensor.shape[:1] == (samples,)
        }
        batch = map_tensors(lambda tensor: resized.get(id(tensor), tensor), job.batch)
        with collecting_findings():
            return step_memory(dataclasses.replace(job, batch=batch), real=False).peak.bytes

    # The search starts at two samples or more, since BatchNorm cannot train on one.
    return _search(peak, size, start=max(2, samples))


def _resized(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Tokens and masks are repeated, since a dry run follows their values."""
    size = count * tensor[:1].numel() * tensor.element_size()
    if tensor.dtype in KNOWN_DTYPES and size <= MOST_KNOWN_BYTES and not tensor.is_meta:
        return tensor.cpu()[torch.arange(count) % len(tensor)].to(tensor.device)
    return torch.empty(count, *tensor.shape[1:], dtype=tensor.dtype, device="meta")


def _has_samples_first(job: Job, memory: StepMemory, samples: int) -> bool:
    time_first = {name for name, module in job.setup.model.named_modules() if is_time_first(module)}
    shapes = [call.output_shape or () for call in memory.modules if call.name in time_first]
    if any(len(shape) == 3 and shape[0] == samples != shape[1] for shape in shapes):
        return False
    lengths = {tensor.shape[0] for tensor in tensors_in(job.batch) if tensor.ndim}
    return samples in lengths and lengths <= {1, samples}


def _search(peak: Callable[[int], int], size: int, start: int) -> int:
    """The peak is nearly linear in the samples, so each guess follows the line through the last two."""
    known: list[tuple[int, int]] = []
    fits, too_many, guess = 0, _MOST_SAMPLES + 1, start
    while too_many - fits > 1:
        try:
            known.append((guess, peak(guess)))
        except ConfigError:
            if guess > 1:
                raise
            return 0
        fits, too_many = (guess, too_many) if known[-1][1] <= size else (fits, guess)
        (x0, y0), (x1, y1) = known[-2] if len(known) > 1 else (0, 0), known[-1]
        rising = (y1 - y0) * (x1 - x0) > 0
        if rising and len(known) % 4:  # Every fourth guess halves the range, in case the line misleads.
            guess = x1 + (size - y1) * (x1 - x0) // (y1 - y0)
        else:
            guess = min(4 * fits, (fits + too_many) // 2) if fits else too_many // 8
        guess = min(max(guess, fits + 1), too_many - 1)
    return fits
