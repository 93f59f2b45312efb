"""Tries a loss on a few samples, whole and in two parts, to see how the parts add up.

The graph alone cannot tell `.sum() / len(x)` from `.sum() / 8`, nor see every way of mixing samples.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.modes import is_fake
from lowmem._torch.modules import BatchNorm
from lowmem.base.constant_noise import ConstantNoise
from lowmem.base.nested import map_tensors
from lowmem.base.samples import count_samples, is_time_first, split_evenly, take
from lowmem.loss.coupling import couples_samples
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
    terms: list["_Reading"]  # Each term on its own, where its value was seen.
    pools: bool = False  # Whether one of several terms sums over the samples before its end.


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
    # A small term would be lost in the rounding of the rest.
    if all(len(part.terms) == len(whole.terms) for part in parts):
        for term, *of_parts in zip(whole.terms, *(part.terms for part in parts), strict=True):
            if term.value and term.denominator and _adding(term, of_parts, tolerance) is Adding.NOT_AT_ALL:
                return Adding.NOT_AT_ALL
    if not (whole.pools or whole.counted or all(part.denominator and part.value for part in parts)):
        return None  # With one part empty, a sum and a mean give the same value.
    if not (whole.pools or all(term.value or term.counted for term in whole.terms)):
        return None  # A sum that is 0 on these samples fits any shares.
    # A mixture of experts' balancing loss starts out nearly constant, so its value would agree.
    return Adding.NOT_AT_ALL if whole.pools else _adding(whole, parts, tolerance)


def _adding(whole: _Reading, parts: list[_Reading], tolerance: float) -> Adding:
    parts = [part for part in parts if part.denominator]
    grows = (whole.counted and len(parts) == 1) or any(
        part.denominator != whole.denominator for part in parts
    )
    by_shares = {
        Adding.BY_DENOMINATOR: [
            part.denominator / whole.denominator if grows else math.nan for part in parts
        ],
        Adding.AS_A_SUM: [1.0 for _ in parts],
        Adding.BY_SAMPLES: [part.samples / whole.samples for part in parts],
    }
    for adding, shares in by_shares.items():
        terms = [part.value * share for part, share in zip(parts, shares, strict=True)]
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
    with isolated(objective.user_code(model)), only_scalars, ConstantNoise(), _Scalars() as scalars:
        for module in model.modules():
            if isinstance(module, BatchNorm):
                module.training = False  # It couples samples too, and has a warning of its own.
        loss = loss_of(map_tensors(torch.clone, micro_batch))
    if is_fake(loss):
        raise ValueError("A dry run has no values to compare.")
    terms = read_terms(loss, micro_batch, samples)
    seen = [each for each in terms if len(terms) > 1 and each.understood and each.node in scalars.values]
    alone = [_Reading(scalars.values[t.node].item(), t.denominator, t.counted, samples, []) for t in seen]
    lead, pools = lead_term(terms), any(couples_samples(term, samples) for term in seen)
    return _Reading(loss.item(), lead.denominator, lead.counted, samples, alone, pools)


class _Scalars(TorchFunctionMode):
    """Keeps the value that each node of the graph with a single number computed."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Any, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if (
            not torch.compiler.is_compiling()
            and type(output) is Tensor
            and not output.ndim
            and output.grad_fn
        ):
            self.values.setdefault(output.grad_fn, output.detach().clone())
        return output
