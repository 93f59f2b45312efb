"""Tries a loss on a few samples, whole and in two parts, to see how the parts add up.

The graph alone cannot tell `.sum() / len(x)` from `.sum() / 8`, nor see every way of mixing samples.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowmem._torch.modes import is_fake
from lowmem._torch.modules import BatchNorm
from lowmem.base.constant_noise import ConstantNoise
from lowmem.base.nested import map_tensors
from lowmem.base.samples import count_samples, is_time_first, split_evenly, take
from lowmem.loss.denominators import lead_term, read_terms
from lowmem.loss.objective import Objective
from lowmem.model.isolation import isolated


class Adding(enum.Enum):
    """How the losses of micro-batches make the loss of their batch."""

    BY_DENOMINATOR = enum.auto()
    AS_A_SUM = enum.auto()
    BY_SAMPLES = enum.auto()
    NOT_AT_ALL = enum.auto()


class _Reading(NamedTuple):
    """The loss of some samples, and what it was divided by."""

    value: float
    denominator: float
    counted: bool
    samples: int


def probe(
    model: nn.Module,
    objective: Objective,
    loss_of: Callable[[Any], Tensor],
    batch: Any,
    limit: int,
    tolerance: float,
) -> Adding | None:
    """Runs in the memory of inference, and leaves no trace. None means that it could not tell."""
    if any(map(is_time_first, model.modules())):
        return None
    try:
        whole, *parts = (_read(model, objective, loss_of, each) for each in _whole_and_parts(batch, limit))
    except Exception:  # A model or batch that does not take to being cut is judged by its graph alone.
        return None
    if not (math.isfinite(whole.value) and whole.value):
        return None
    parts = [part for part in parts if part.denominator]
    grows = (whole.counted and len(parts) == 1) or any(
        part.denominator != whole.denominator for part in parts
    )
    by_weights = {
        Adding.BY_DENOMINATOR: [
            part.denominator / whole.denominator if grows else math.nan for part in parts
        ],
        Adding.AS_A_SUM: [1.0 for _ in parts],
        Adding.BY_SAMPLES: [part.samples / whole.samples for part in parts],
    }
    for adding, weights in by_weights.items():
        terms = [part.value * weight for part, weight in zip(parts, weights, strict=True)]
        if abs(sum(terms) - whole.value) <= tolerance * sum(map(abs, terms)):
            return adding
    return Adding.NOT_AT_ALL


def _whole_and_parts(batch: Any, limit: int) -> list[Any]:
    if count_samples(batch) == 1:
        twice = map_tensors(lambda x: torch.cat([x, x]) if x.shape[:1] == (1,) else x, batch)
        return [twice, *split_evenly(twice, 1)] if count_samples(twice) == 2 else []
    whole = split_evenly(batch, max(2, limit))[0]
    samples = count_samples(whole)
    cut = max(1, samples // 3)  # Unequal parts, since equal ones would fit any weights.
    return [whole, take(whole, samples, slice(cut)), take(whole, samples, slice(cut, None))]


def _read(
    model: nn.Module, objective: Objective, loss_of: Callable[[Any], Tensor], micro_batch: Any
) -> _Reading:
    samples = count_samples(micro_batch)
    only_scalars = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach() if tensor.numel() == 1 else None, lambda kept: kept
    )
    with isolated([model, objective.loss_fn, objective.forward_fn]), only_scalars, ConstantNoise():
        for module in model.modules():
            if isinstance(module, BatchNorm):
                module.training = False  # It couples samples too, and has a warning of its own.
        loss = loss_of(map_tensors(torch.clone, micro_batch))
    if is_fake(loss):
        raise ValueError("A dry run has no values to compare.")
    term = lead_term(read_terms(loss, micro_batch, samples))
    return _Reading(loss.item(), term.denominator, term.counted, samples)
