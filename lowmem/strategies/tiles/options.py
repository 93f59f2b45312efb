"""What CheckpointTiles offers to a budget: to run a module, or a short run of them, in tiles."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from lowmem.core.chain import Chain
from lowmem.core.options import NamedSpan, Offer, Option, Reluctance, Remedy, Situation, offered
from lowmem.core.strategy import Strategy
from lowmem.strategies.checkpoint.options import Recomputing, snapshot_bytes
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.strategies.tiles.choice import LONGEST_RUN, MOST_NORMS_IN_A_BLOCK
from lowmem.strategies.tiles.tileability import MOST_TILES, TILE_SHARE

_RUN_SECONDS = 3e-4  # Python's time for one run of one tile.
_WITH_WORKSPACES = 1.5  # Kernels' scratch memory shrinks less than their tensors do.
_TILE_COUNTS = (3, 8)  # Beside the default, which makes the smallest tiles that are worth their launches.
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
                        yield tiled(self, chain, span, _in_samples(chain, span, samples, size), size)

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


class TileSizes(NamedTuple):
    """How a span would be cut.

    Attributes:
        share: A tile's size, against that of the whole.
        backward_bytes: What backward holds beside the inputs, their gradients and those of the parameters.
        tried_share: The share of the whole that the first call tries at once.
        overlap: How much larger all tiles are together than the whole, as a share of that.
        results: How many of its calls hand a tensor to later blocks. Each has passes of its own.
    """

    tiles: int
    share: float
    norms: int
    backward_bytes: float
    tried_share: float = 0.0
    overlap: float = 0.0
    results: int = 1


def _in_samples(chain: Chain, span: NamedSpan, samples: int, tile_size: int | None) -> TileSizes:
    start, end, plain = span.start, span.end, chain.plain(span.start, span.end)
    inputs, outputs = (chain.bytes_of(edge(start, end)) for edge in (chain.inputs, chain.outputs))
    whole = max(inputs, span.calls[0].input_bytes * chain.record.growth) + outputs
    usual = TILE_SHARE * (whole + chain.gradient_bytes(start, end)) * samples // max(1, plain.kept)
    size = tile_size or math.ceil(min(max(usual, samples / MOST_TILES), samples / 2))
    tile = _WITH_WORKSPACES * size / samples * max(plain.forward_peak, plain.backward_peak)
    norms, held = sum(call.norms for call in span.calls), chain.flowing[end - 1] + tile
    return TileSizes(math.ceil(samples / size), size / samples, norms, held, _TRIED_SAMPLES / samples)


def tiled(offer: Offer, chain: Chain, span: NamedSpan, cut: TileSizes, argument: Hashable) -> Option:
    start, end, situation, carried = span.start, span.end, chain.situation, chain.carried[span.start]
    inputs, outputs = (chain.bytes_of(edge(start, end)) for edge in (chain.inputs, chain.outputs))
    gradients, lean = chain.gradient_bytes(start, end), chain.lean_peaks(start, end)[0] - carried + inputs
    # With norms, products are cached in as much memory as the inputs' gradient will take.
    cache = inputs * bool(cut.norms and not situation.infers)
    forward = carried + max(outputs + cache + cut.share * lean, cut.tried_share * lean)
    backward = (1 + cut.results) * inputs + cut.backward_bytes + gradients
    runs = cut.results * cut.tiles * (2 + 2 * cut.norms)
    host = runs * (_RUN_SECONDS + 2 * chain.operators(start, end) * situation.launch_seconds)
    # Each tile reads the weights again, and adds into their gradients.
    copies = 2 * (inputs + outputs) + 5 * cut.tiles * gradients
    # Where tiles overlap, every pass does more than the whole's work, also those that plain training makes.
    passes = cut.results * (1 + 1.5 * cut.norms + (4 + 1.5 * cut.norms) * cut.overlap)
    seconds = chain.added_seconds(
        start, end, host, passes * chain.busy_seconds(start, end) + copies / situation.bandwidth
    )
    if situation.infers:
        return Option(start, end, 0.0, forward, 0.0, seconds, span, (offer,), argument)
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
        yield from (each._replace(offers=(self,)) for each in Recomputing(may_keep=False).options(chain))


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
