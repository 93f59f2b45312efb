"""What OffloadActivations and CompressActivations offer to a budget: to pack some blocks' tensors, or all."""

from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lowmem.base.devices import kind_of
from lowmem.core.chain import Chain
from lowmem.core.options import Offer, Option, Reluctance, Remedy, Setting, Situation, offered
from lowmem.core.record import Buffer, Timeline
from lowmem.core.strategy import Strategy
from lowmem.strategies.activations.compress_activations import CompressActivations
from lowmem.strategies.activations.offload_activations import OffloadActivations

_OPERATOR_SECONDS = 2e-5  # Python's time for each operator whose tensors are packed.
_IN_TRANSIT = 1.5  # From a GPU, tensors of about this many times the largest are on their way at once.
_UNHIDDEN = 0.5  # The share of a copy's time that compute beside it does not hide.
_READ_A_SIGN = {"Relu", "Threshold", "LeakyRelu", "Hardtanh"}
_WORTHWHILE = 0.9
_known_shares: WeakKeyDictionary[Timeline, dict[int | None, np.ndarray]] = WeakKeyDictionary()


def _is_nameable(chain: Chain, option: Option) -> bool:
    if option.span is None or chain.situation.is_one_graph:
        return False
    first = option.span.calls[0]
    return not (first.is_opaque or first.module in chain.situation.compiled)


@offered
class Offloading(Offer):
    """Moves what a span keeps off the device, also the inputs of a checkpoint."""

    kind, rank, offloads = OffloadActivations, 41, True
    name, effect = "Offloading", "Keeps activations off the device."

    def variant(self, chain: Chain, option: Option) -> Option | None:
        if not (option.kept > option.unsaved and _is_nameable(chain, option)):
            return None
        return _offloaded(chain, option)._replace(offers=(*option.offers, self))

    def strategy(self, names: Sequence[str], argument: None) -> Strategy:
        return OffloadActivations(blocks=tuple(names))

    def settings(self, situation: Situation) -> Iterator[Setting]:
        if not situation.is_one_graph:
            yield Setting(OffloadActivations(), option=_offloaded, reluctance=Reluctance.COARSE)

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting | None:
        is_whole = isinstance(strategy, OffloadActivations) and not strategy.blocks
        return Setting(strategy, option=_offloaded) if is_whole and not situation.is_one_graph else None


def _offloaded(chain: Chain, option: Option) -> Option:
    if not (moved := option.kept - option.unsaved):
        return option
    start, end, situation = option.start, option.end, chain.situation
    forward, backward, largest = option.forward_peak, option.backward_peak, moved
    if not option.offers:
        largest, lean = min(largest, chain.largest_saved(start, end)), chain.lean_peaks(start, end)
        # A tensor is packed one operator after the forward has let go of it.
        forward, backward = min(forward, lean[0] + largest), min(backward, lean[1])
    copy, busy = moved / situation.link, chain.busy_seconds(start, end)
    overlaps = kind_of(situation.context.device) == "cuda"
    seconds = max(0, copy - busy) + max(0, copy - 2 * busy) + _UNHIDDEN * copy if overlaps else copy
    packed = 1 if option.offers else chain.operators(start, end)
    return option._replace(
        kept=option.unsaved,
        forward_peak=forward,
        backward_peak=backward,
        seconds=option.seconds + seconds + packed * _OPERATOR_SECONDS,
        reserve=_IN_TRANSIT * largest * overlaps,
        offloaded=moved,
    )


@offered
class Compressing(Offer):
    """Keeps a bit for each sign and a byte for each index, where backward reads no more."""

    kind, rank = CompressActivations, 40

    def variant(self, chain: Chain, option: Option) -> Option | None:
        if option.offers or not _is_nameable(chain, option):
            return None
        smaller = _compressed(None, chain, option)
        return smaller._replace(offers=(self,)) if smaller.kept < _WORTHWHILE * option.kept else None

    def strategy(self, names: Sequence[str], argument: None) -> Strategy:
        return CompressActivations(blocks=tuple(names))

    def settings(self, situation: Situation) -> Iterator[Setting]:
        if situation.lossy and not situation.is_one_graph:
            yield Setting(CompressActivations(8), option=partial(_compressed, 8))

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting | None:
        if not isinstance(strategy, CompressActivations) or strategy.blocks or situation.is_one_graph:
            return None
        return Setting(strategy, option=partial(_compressed, strategy.bits))

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterator[Remedy]:
        """The figures for 8 bits are too rough to advise by, without the trial that a plan has."""
        if setting := self.setting_for(CompressActivations(), situation):
            yield Remedy(self, "Compressing", "Keeps only what backward reads.", setting)


def _compressed(bits: int | None, chain: Chain, option: Option) -> Option:
    if option.offers:  # The inputs of a checkpoint stay exact.
        return option
    start, end, timeline = option.start, option.end, chain.record.timeline
    own = (start <= timeline.owners) & (timeline.owners < end)
    sizes, shares = chain.record.sizes[own], _shares(timeline, bits)[own]
    kept, packed = float(sizes @ shares), float(sizes[shares < 1].sum())
    lean, largest = chain.lean_peaks(start, end), chain.largest_saved(start, end)
    scratch = largest / 4 if packed else 0.0
    seconds = (12 if bits else 6) * packed / chain.situation.bandwidth
    return option._replace(
        kept=kept,
        forward_peak=min(option.forward_peak + scratch, lean[0] + kept + largest),
        backward_peak=min(option.backward_peak + scratch, lean[1] + kept),
        seconds=option.seconds + seconds + 3 * chain.operators(start, end) * _OPERATOR_SECONDS,
    )


def _shares(timeline: Timeline, bits: int | None) -> np.ndarray:
    if bits not in (known := _known_shares.setdefault(timeline, {})):
        known[bits] = np.array([_share(each, bits) if each.savers else 1.0 for each in timeline.buffers])
    return known[bits]


def _share(buffer: Buffer, bits: int | None) -> float:
    """How much of a saved tensor is left."""
    kinds = {kind for _, _, kind in buffer.savers}
    pools = {kind for kind in kinds if "Pool" in kind}
    if buffer.dtype == torch.bool:
        return 1 / 8
    if not buffer.dtype.is_floating_point:
        return 1 / 8 if kinds == pools else 1.0
    if kinds <= _READ_A_SIGN | pools:
        return 1 / 8 / buffer.dtype.itemsize
    return 1.0 if bits is None else min(1.0, 1.2 * bits / 8 / buffer.dtype.itemsize)
