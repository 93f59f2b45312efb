"""Finds each micro-batch's share of the loss, and warns where no shares could add up to the batch's loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem.base import gradients
from lowmem.base.devices import LateRead
from lowmem.base.findings import Inexact, WarnOnce
from lowmem.errors import ConfigError
from lowmem.loss.counts import CountWatch, Guard
from lowmem.loss.coupling import couples_samples, may_pair_samples
from lowmem.loss.denominators import Term, find_terms, form_of, lead_term
from lowmem.loss.probe import Adding
from lowmem.loss.sample_flow import Doubt

EXACT_ALTERNATIVE = (
    "For the whole batch's gradients, pass the whole batch and save memory with "
    "CheckpointTiles(), which runs a few samples at a time, or with CheckpointSequential()."
)
_GIVE_WEIGHT_FN = "pass weight_fn=lambda batch: ... to GradientAccumulation, to give the loss's denominator."
_MIXES = Inexact(
    "The loss mixes the samples of a batch, as contrastive and Dice losses do, so accumulating over "
    "micro-batches trains on a different loss.",
    EXACT_ALTERNATIVE,
)
_DOES_NOT_ADD_UP = Inexact(
    "The losses of a batch's micro-batches do not add up to the batch's loss, so accumulating trains on a "
    "different loss.",
    f"If it is a weighted mean, {_GIVE_WEIGHT_FN} If it mixes samples, as contrastive and "
    f"Dice losses do, no share can help. {EXACT_ALTERNATIVE}",
)
_UNREADABLE = Inexact(
    "lowmem cannot read the loss as a mean or a sum, so it weights each micro-batch by its samples.",
    f"Unless it is a mean over samples, {_GIVE_WEIGHT_FN} {EXACT_ALTERNATIVE}",
)
_MIXED_TERMS = Inexact(
    "The loss adds terms with different denominators, such as tokens and sentences, or a sum and a mean "
    "or a penalty, so no one share for each micro-batch gives the whole batch's gradients.",
    f"Reduce all terms alike. {EXACT_ALTERNATIVE}",
)
_GUESSED = Inexact(
    "The loss is a sum divided by a Python number, and lowmem cannot tell whether that is a constant or a "
    "count.",
    f"If it is a count, {_GIVE_WEIGHT_FN}",
)
_HIDDEN_ZERO = Inexact(
    "A micro-batch has nothing to count, and the loss then divides by something else, as max(1, count) does. "
    "That makes the batch's denominator too large.",
    f"Write count.clamp(min=1), which lowmem can follow, or {_GIVE_WEIGHT_FN}",
)
_UNWATCHED_ONE = Inexact(
    "A micro-batch's loss is divided by a 1 that may stand for a count of 0, as after count.clamp(min=1). "
    "lowmem follows such counts from the next micro-batch on, so only this update may be off.",
    f"To be sure of it too, {_GIVE_WEIGHT_FN}",
)
_MOST_PROBES = 3


class PendingShare:
    """A micro-batch's share that is still on a GPU, where reading it would leave the device idle.

    Attributes:
        share: The largest of the terms' `denominators`.
        most: What it is if no label is masked.
        share_of: Gives the share as a number, from the denominators on their way to the host.
    """

    def __init__(self, denominators: Tensor, most: float, share_of: Callable[[LateRead], float]) -> None:
        self.denominators, self.share, self.most, self.share_of = (
            denominators,
            denominators.amax(),
            most,
            share_of,
        )

    def or_zero(self, value: Tensor | float) -> Tensor | float:
        """The loss of a fully masked micro-batch is 0/0."""
        if isinstance(value, Tensor):
            return torch.where(self.share > 0, value, 0)
        return value * (self.share > 0).double()


class Share(NamedTuple):
    """A micro-batch's denominator, whether that is known to grow with the batch, and what keeps it from 0."""

    size: float
    counted: bool = True
    guard: Guard | None = None


@dataclass
class _Known:
    """What has been found out about one form of the loss."""

    adding: Adding | None = None
    checked_coupling: bool = False
    probes: int = 0


class LossShares:
    """Finds the share of each micro-batch in a run, and remembers how its loss was seen to add up."""

    def __init__(self, weight_fn: Callable[[Any], float | Tensor] | None, is_compiled: bool) -> None:
        self._weight_fn = weight_fn
        self._warn = WarnOnce()
        self._first: list[float] = []  # The denominators of the window's first micro-batch.
        self._lead = 0
        self._known = _Known()
        self._forms: defaultdict[Hashable, _Known] = defaultdict(_Known)
        self._counts = CountWatch()
        self._watches_counts = weight_fn is None and not is_compiled  # Watching would compile once more.

    def turn_to(self, loss: Tensor) -> Hashable:
        """Return the form of a batch's loss. A run has several if tasks take turns, or a term starts late."""
        self._known = self._forms[form := form_of(loss)]
        return form

    def learn(self, verdict: Adding | Doubt) -> None:
        """Take in what the operators have shown, which then needs no probe."""
        if isinstance(verdict, Adding):
            self._known.adding, self._known.checked_coupling = verdict, True
        elif verdict.is_certain:
            self._warn("loss", replace(_MIXES, cause=f"In this forward, {verdict.reason}. {_MIXES.cause}"))

    def watching_counts(self) -> AbstractContextManager[Any]:
        """Around a micro-batch's forward. It is free once the loss is known to be one of torch's own."""
        self._counts = CountWatch()
        return self._counts if self._watches_counts else nullcontext()

    def share_of(
        self,
        loss: Tensor,
        micro_batch: Any,
        samples: int,
        opens_window: bool,
        probe: Callable[[], Adding | None],
        most_unread: float,
    ) -> Share | PendingShare:
        """A denominator that is on a GPU stays there, unless it could be over `most_unread`."""
        if self._weight_fn is not None:
            if not self._known.checked_coupling:
                self._check_coupling(find_terms(loss, micro_batch, samples), samples)
            return Share(checked_share(self._weight_fn(micro_batch)))
        terms = find_terms(loss, micro_batch, samples)
        was_watched, is_custom = self._watches_counts, not all(term.standard for term in terms)
        self._watches_counts = is_custom or len(self._forms) > 1  # The next batch may have another form.
        doubtful = is_custom or any(may_pair_samples(term, samples) for term in terms)
        if doubtful and opens_window and self._known.adding is None and self._known.probes < _MOST_PROBES:
            self._known.probes += 1
            self._known.adding = probe()
        if self._known.adding is None and not self._known.checked_coupling:
            self._check_coupling(terms, samples)
        most = max(term.denominator * term.most for term in terms)
        by_denominator = self._known.adding not in (Adding.AS_A_SUM, Adding.BY_SAMPLES)
        are_means = all(term.counted and term.understood and term.denominator for term in terms)
        may_wait = most <= most_unread and all(self._counts.is_plain(term.divisor) for term in terms)
        if by_denominator and are_means and may_wait and any(term.unread for term in terms):
            return self._count(terms, loss.device, most, samples, opens_window)
        terms = [term.read() for term in terms]
        self._check(terms, samples, opens_window)
        # Where terms disagree, follow the one that led in the window's first micro-batch.
        lead = terms[self._lead] if len(self._first) == len(terms) else terms[0]
        lead = lead if lead.denominator else lead_term(terms)
        if guard := self._counts.guard_of(lead.divisor, lead.denominator):
            return Share(lead.denominator, guard=guard)
        if by_denominator and not lead.standard:
            if self._counts.may_hide_a_zero(lead.divisor, lead.denominator):
                self._warn("loss", _HIDDEN_ZERO)
            elif not was_watched and isinstance(lead.divisor, Tensor) and lead.denominator == 1:
                self._warn("unwatched count", _UNWATCHED_ONE)
        return _share_from(lead, samples, self._known.adding)

    def _count(
        self, terms: list[Term], device: torch.device, most: float, samples: int, opens_window: bool
    ) -> PendingShare:
        denominators = torch.stack([term.denominator_on(device) for term in terms])
        for term, denominator in zip(terms, denominators, strict=True):
            for node in term.divisions:
                node.register_hook(partial(_zero_where, denominator == 0))
        # These wait for the numbers, and must hold neither the graph nor any of the device's memory.
        bare = [replace(term.given(0.0), node=None, divisor=None) for term in terms]

        def share_of(arriving: LateRead) -> float:
            read = [term.given(each) for term, each in zip(bare, arriving.value(), strict=True)]
            self._check(read, samples, opens_window or not any(self._first))
            return lead_term(read).denominator

        return PendingShare(denominators, most, share_of)

    def check_precision(self, micro_batches: int, parameters: list[Tensor]) -> None:
        if micro_batches <= 32 or "rounding" in self._warn.given:
            return
        for dtype in {gradient.dtype for gradient in gradients.gradients_of(parameters)}:
            if micro_batches * torch.finfo(dtype).eps > 0.25:
                cause = (
                    f"{micro_batches} micro-batches are summed into {dtype} gradients, whose rounding "
                    "loses more of each as the sum grows."
                )
                remedy = "Use fewer, larger micro-batches, or fp32 weights with Autocast()."
                self._warn("rounding", Inexact(cause, remedy))

    def _check_coupling(self, terms: list[Term], samples: int) -> None:
        self._known.checked_coupling = samples > 1
        if any(
            couples_samples(term, samples) or (samples > 1 and may_pair_samples(term, samples))
            for term in terms
        ):
            self._warn("loss", _MIXES)

    def _check(self, terms: list[Term], samples: int, opens_window: bool) -> None:
        if opens_window:
            self._first = [term.denominator for term in terms]
            self._lead = list(map(id, terms)).index(id(lead_term(terms)))
        read = self._known.adding in (None, Adding.BY_DENOMINATOR, Adding.NOT_AT_ALL)
        penalty_repeats = any(
            t.beside_penalty and not _share_from(t, samples, self._known.adding).counted for t in terms
        )
        if not all(term.understood for term in terms) and self._known.adding is not Adding.AS_A_SUM:
            self._warn("loss", _UNREADABLE)
        elif self._known.adding is Adding.NOT_AT_ALL:
            self._warn("loss", _DOES_NOT_ADD_UP)
        elif penalty_repeats or (
            read and not _in_proportion(terms, self._first, self._known.adding is not None)
        ):
            self._warn("loss", _MIXED_TERMS)
        elif self._known.adding is None and any(term.is_guess for term in terms):
            self._warn("loss", _GUESSED)


def _zero_where(masked: Tensor, gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    """Zero the 0/0 gradients of a fully masked micro-batch, whose backward runs before the host can know."""
    return tuple(None if each is None else each.masked_fill(masked, 0) for each in gradients)


def _share_from(term: Term, samples: int, adding: Adding | None) -> Share:
    if not term.denominator:
        return Share(0.0)
    if adding is Adding.AS_A_SUM:
        return Share(1.0, counted=False)
    if adding is Adding.BY_SAMPLES:
        return Share(samples)
    return Share(term.denominator, term.counted or adding is Adding.BY_DENOMINATOR)


def checked_share(given: Any) -> float:
    try:
        share = float(given)
    except (TypeError, ValueError, RuntimeError):
        share = math.nan
    if not 0 <= share < math.inf:
        raise ConfigError(
            f"weight_fn returned {given!r}, which cannot be a denominator. "
            "Return one number from 0 up, such as the count of labelled tokens."
        )
    return share


def _in_proportion(terms: list[Term], first: list[float], probed: bool) -> bool:
    if not probed and len({term.counted for term in terms}) > 1:
        return False
    now = [term.denominator for term in terms]
    if len(now) != len(first):  # One term for each time step, say.
        return len(set(now)) == 1
    return all(
        math.isclose(a * sum(first), b * sum(now), rel_tol=1e-4) for a, b in zip(now, first, strict=True)
    )
