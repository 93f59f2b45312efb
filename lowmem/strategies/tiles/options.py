"""What CheckpointTiles offers to a budget: to run a module, or a short run of them, in tiles."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from lowmem.core.options import Chain, NamedSpan, Offer, Option, Reluctance, Remedy, Situation, offered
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
                    yield from (self._option(chain, span, samples, size) for size in (None, *sorted(sizes)))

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

    def _option(self, chain: Chain, span: NamedSpan, samples: int, tile_size: int | None) -> Option:
        start, end, situation = span.start, span.end, chain.situation
        plain, carried = chain.plain(start, end), chain.carried[start]
        inputs, outputs = (chain.bytes_of(edge(start, end)) for edge in (chain.inputs, chain.outputs))
        gradients = chain.gradient_bytes(start, end)
        whole = max(inputs, span.calls[0].input_bytes * chain.record.growth) + outputs + gradients
        size = min(max(TILE_SHARE * whole * samples // max(1, plain.kept), samples / MOST_TILES), samples / 2)
        size = tile_size or size
        share, lean = math.ceil(size) / samples, chain.lean_peaks(start, end)[0] - carried + inputs
        norms, tiles = sum(call.norms for call in span.calls), math.ceil(samples / math.ceil(size))
        # With BatchNorm, products are cached in as much memory as the inputs' gradient will take.
        forward = carried + max(
            outputs + inputs * bool(norms) + share * lean, _TRIED_SAMPLES / samples * lean
        )
        tile = _WITH_WORKSPACES * share * max(plain.forward_peak, plain.backward_peak)
        backward = 2 * inputs + chain.flowing[end - 1] + tile + gradients
        runs = tiles * (2 + 2 * norms)
        host = runs * (_RUN_SECONDS + 2 * chain.operators(start, end) * situation.launch_seconds)
        # Each tile reads the weights again, and adds into their gradients.
        copies = 2 * (inputs + outputs) + 5 * tiles * gradients
        busy = (1 + 1.5 * norms) * chain.busy_seconds(start, end) + copies / situation.bandwidth
        seconds = chain.added_seconds(start, end, host, busy)
        changes_masks = situation.has_users_loss and any(call.draws_noise for call in span.calls)
        reluctance = Reluctance.DOUBTFUL if situation.compiled else Reluctance.NONE
        reluctance = Reluctance.LAST_RESORT if changes_masks else reluctance
        state, large_buffers = snapshot_bytes(chain, span)
        costs = inputs + state, forward + 2 * (state + large_buffers), backward + 2 * state, seconds
        return Option(start, end, *costs, span, (self,), tile_size, unsaved=state, reluctance=reluctance)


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
