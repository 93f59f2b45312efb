"""What CheckpointTiles offers to a budget: to run a module, or a short run of them, in tiles or in slabs."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from lowmem.core.options import Chain, NamedSpan, Offer, Option, Reluctance, Remedy, Situation, offered
from lowmem.core.record import CallRecord, RecordedCall
from lowmem.core.strategy import Strategy
from lowmem.strategies.checkpoint.options import Recomputing, snapshot_bytes
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.strategies.tiles.choice import LONGEST_RUN, MOST_NORMS_IN_A_BLOCK
from lowmem.strategies.tiles.tileability import MOST_TILES, TILE_SHARE
from lowmem.strategies.tiles.tiler import FEW_SAMPLES

_RUN_SECONDS = 3e-4  # Python's time for one run of one tile.
_WITH_WORKSPACES = 1.5  # Kernels' scratch memory shrinks less than their tensors do.
_TILE_COUNTS = (3, 8)  # Beside the default, which makes the smallest tiles that are worth their launches.
_SLAB_COUNTS, _LONGEST_LOCAL_RUN, _SMALLEST_INPUT = (4, 12, 32), 7, 2**14
_THICKEST, _WITH_ALIGNMENT = 0.6, 1.3  # A slab must begin on a position of each of its tensors.
_TRIED_SAMPLES = 5  # A block's first call tries it on three samples and on two.


@offered
class Tiling(Offer):
    """Keeps a span's inputs, and never holds what lies inside it for more than a few samples."""

    kind, rank, needs_trial = CheckpointTiles, 21, True

    def options(self, chain: Chain) -> Iterator[Option]:
        if not chain.situation.is_differentiated:
            for span in filter(_may_tile, chain.spans):
                if (samples := round(span.calls[0].rows * chain.record.more_rows)) > 1:
                    # Powers of two stay the same for batches of similar sizes.
                    sizes = {
                        2 ** int(math.log2(samples / count)) for count in _TILE_COUNTS if samples >= count
                    }
                    for size in (None, *sorted(sizes)):
                        yield _option(self, chain, span, _in_samples(chain, span, samples, size), size)

    def strategy(self, names: Sequence[str], argument: int | None) -> Strategy:
        return CheckpointTiles(*names, tile_size=argument)

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterator[Remedy]:
        """Without BatchNorm, micro-batches do the same more simply."""
        if not any(call.norms for record in situation.records for call in record.timeline.calls):
            return
        yield Remedy(
            _TilingUnnamed(),
            "Tiling",
            "Runs blocks on a few samples at a time.",
            unnamed=CheckpointTiles(),
            stops_compiling=bool(situation.compiled),
        )


@offered
class CuttingSlabs(Offer):
    """The same for the positions or pixels of a few samples. Its runs follow the order of calls."""

    kind, rank, needs_trial, helps_inference = CheckpointTiles, 22, True, True

    def options(self, chain: Chain) -> Iterator[Option]:
        if chain.situation.is_differentiated:
            return
        record = chain.record
        for span in _local_runs(chain):
            blocks, shape = record.timeline.localities[span.start : span.end], span.calls[0].input_shape
            dim = 1 if len(shape) == 3 and not any(each.convolves for each in blocks) else 2
            overlap = sum(each.overlap for each in blocks)
            if overlap and any(call.draws_noise for call in span.calls):
                continue
            length = shape[dim] * min(1.0, record.growth / record.more_rows)
            norms = sum(call.norms for call in span.calls) + sum(each.group_norms for each in blocks)
            sizes = {2 ** round(math.log2(length / count)) for count in _SLAB_COUNTS if length >= 2 * count}
            for size in sorted(sizes) if norms <= MOST_NORMS_IN_A_BLOCK else ():
                share = size / length + _WITH_ALIGNMENT * overlap
                if share < _THICKEST and size / length >= overlap / 2:
                    yield _option(
                        self, chain, span, _Tiles(math.ceil(length / size), share, norms), (dim, size)
                    )

    def strategy(self, names: Sequence[str], argument: tuple[int, int]) -> Strategy:
        return CheckpointTiles(*names, dim=argument[0], tile_size=argument[1])

    def for_inference(self) -> Strategy:
        return CheckpointTiles()

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterator[Remedy]:
        if 0 < situation.samples < FEW_SAMPLES:
            effect = "Runs blocks on a slab of positions or pixels at a time."
            yield Remedy(self, "Tiling inside a sample", effect, stops_compiling=bool(situation.compiled))


def _local_runs(chain: Chain) -> Iterator[NamedSpan]:
    """Each series of calls on a few samples that hand one result on, at most through a concatenation."""
    record, timeline = chain.record, chain.record.timeline
    calls = [each for each in timeline.calls if _may_cut_slabs(each, record)]
    outermost = {call.start: call for call in reversed(calls)}
    for first in calls:
        run = [first] * (not first.overwrites_input)
        while 0 < len(run) <= _LONGEST_LOCAL_RUN:
            start, last = first.start, run[-1]
            if all(timeline.buffers[each].block >= last.start - 1 for each in chain.outputs(start, last.end)):
                yield NamedSpan(_name_of(run), tuple(run), start, last.end)
            joins = last.end < timeline.blocks and timeline.localities[last.end].only_concatenates
            following = outermost.get(last.end) or (outermost.get(last.end + 1) if joins else None)
            taken = chain.inputs(last.end, following.end) if following else ()
            if following is None or all(timeline.buffers[each].block < start for each in taken):
                break
            run.append(following)


def _may_cut_slabs(call: RecordedCall, record: CallRecord) -> bool:
    """A trial has the last word."""
    if len(call.input_shape) < 3 or call.end == call.start or call.is_opaque or call.is_shared:
        return False
    is_few = call.input_shape[0] * record.more_rows < FEW_SAMPLES
    blocks = record.timeline.localities[call.start : call.end]
    return (
        is_few
        and call.input_bytes * record.growth >= _SMALLEST_INPUT
        and all(each.is_local for each in blocks)
    )


def _name_of(run: list[RecordedCall]) -> str:
    if len(run) > 1 and all(each.following is after for each, after in pairwise(run)):
        return f"{run[0].name}..{run[-1].name.rpartition('.')[2]}"
    return "+".join(each.name for each in run) or "forward"


class _Tiles(NamedTuple):
    """How a span would be cut.

    Attributes:
        share: A tile's size, against that of the whole.
        tried_share: The same for what the first call tries.
    """

    tiles: int
    share: float
    norms: int
    tried_share: float = 0.0


def _in_samples(chain: Chain, span: NamedSpan, samples: int, tile_size: int | None) -> _Tiles:
    start, end = span.start, span.end
    inputs, outputs = (chain.bytes_of(edge(start, end)) for edge in (chain.inputs, chain.outputs))
    whole = max(inputs, span.calls[0].input_bytes * chain.record.growth) + outputs
    whole, kept = whole + chain.gradient_bytes(start, end), max(1, chain.plain(start, end).kept)
    size = tile_size or math.ceil(
        min(max(TILE_SHARE * whole * samples // kept, samples / MOST_TILES), samples / 2)
    )
    norms = sum(call.norms for call in span.calls)
    return _Tiles(math.ceil(samples / size), size / samples, norms, _TRIED_SAMPLES / samples)


def _option(offer: Offer, chain: Chain, span: NamedSpan, cut: _Tiles, argument: Hashable) -> Option:
    start, end, situation = span.start, span.end, chain.situation
    plain, carried = chain.plain(start, end), chain.carried[start]
    inputs, outputs = (chain.bytes_of(edge(start, end)) for edge in (chain.inputs, chain.outputs))
    gradients, lean = chain.gradient_bytes(start, end), chain.lean_peaks(start, end)[0] - carried + inputs
    tiles, share, norms, tried_share = cut
    # With BatchNorm, products are cached in as much memory as the inputs' gradient will take.
    forward = carried + max(outputs + inputs * bool(norms) + share * lean, tried_share * lean)
    tile = _WITH_WORKSPACES * share * max(plain.forward_peak, plain.backward_peak)
    backward = 2 * inputs + chain.flowing[end - 1] + tile + gradients
    runs = tiles * (2 + 2 * norms)
    host = runs * (_RUN_SECONDS + 2 * chain.operators(start, end) * situation.launch_seconds)
    # Each tile reads the weights again, and adds into their gradients.
    copies = 2 * (inputs + outputs) + 5 * tiles * gradients
    # Slabs overlap, so each pass over them, also the two of backward, does more than the whole's work.
    passes = (1 + 1.5 * norms) + (4 + 1.5 * norms) * max(0.0, tiles * share - 1) * (not tried_share)
    busy = passes * chain.busy_seconds(start, end) + copies / situation.bandwidth
    seconds = chain.added_seconds(start, end, host, busy)
    changes_masks = situation.has_users_loss and any(call.draws_noise for call in span.calls)
    reluctance = Reluctance.DOUBTFUL if situation.compiled else Reluctance.NONE
    reluctance = Reluctance.LAST_RESORT if changes_masks else reluctance
    state, large_buffers = snapshot_bytes(chain, span)
    costs = inputs + state, forward + 2 * (state + large_buffers), backward + 2 * state, seconds
    return Option(start, end, *costs, span, (offer,), argument, unsaved=state, reluctance=reluctance)


class _TilingUnnamed(Tiling):
    """What CheckpointTiles chooses from when it is given no names: tiles of its own size, and checkpoints."""

    def options(self, chain: Chain) -> Iterator[Option]:
        yield from (each for each in super().options(chain) if each.argument is None)
        yield from (each._replace(offers=(self,)) for each in Recomputing().options(chain))


def _may_tile(span: NamedSpan) -> bool:
    """A trial has the last word. A function between two modules would end their run."""
    calls = span.calls
    if len(calls) > LONGEST_RUN or sum(call.norms for call in calls) > MOST_NORMS_IN_A_BLOCK:
        return False
    if calls[0].overwrites_input or any(call.is_opaque or call.is_shared for call in calls):
        return False
    return all(call.rows == calls[0].rows > 1 for call in calls) and all(
        before.end == after.start for before, after in pairwise(calls)
    )
