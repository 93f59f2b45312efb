"""What CheckpointTiles offers to a budget: to run a module, or a short run of them, in tiles."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from lowmem.core.options import Chain, Offer, Option, Reluctance, Span, offered
from lowmem.core.strategy import Strategy
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.strategies.tiles.choice import LONGEST_RUN, MOST_NORMS_IN_A_BLOCK
from lowmem.strategies.tiles.tileability import MOST_TILES, TILE_SHARE

_RUN_SECONDS = 3e-4  # Python's time for one run of one tile.
_WITH_WORKSPACES = 1.5  # Kernels' scratch memory shrinks less than their tensors do.
_TRIED_SAMPLES = 5  # A block's first call tries it on three samples and on two.


@offered
class Tiling(Offer):
    """Keeps a span's inputs, and never holds what lies inside it for more than a few samples."""

    kind, rank, needs_trial = CheckpointTiles, 21, True

    def options(self, chain: Chain) -> Iterator[Option]:
        if not chain.situation.is_differentiated:
            for span in filter(_may_tile, chain.spans):
                if (samples := round(span.calls[0].rows * chain.record.more_rows)) > 1:
                    yield self._option(chain, span, samples)

    def strategy(self, names: Sequence[str]) -> Strategy:
        return CheckpointTiles(*names)

    def _option(self, chain: Chain, span: Span, samples: int) -> Option:
        start, end, situation = span.start, span.end, chain.situation
        plain, carried = chain.plain(start, end), chain.carried[start]
        inputs, outputs = (chain.bytes_of(edge(start, end)) for edge in (chain.inputs, chain.outputs))
        gradients = chain.gradient_bytes(start, end)
        whole = max(inputs, span.calls[0].input_bytes * chain.record.growth) + outputs + gradients
        size = min(max(TILE_SHARE * whole * samples // max(1, plain.kept), samples / MOST_TILES), samples / 2)
        share, lean = math.ceil(size) / samples, chain.lean_peaks(start, end)[0] - carried + inputs
        norms, tiles = sum(call.norms for call in span.calls), math.ceil(samples / math.ceil(size))
        # With BatchNorm, products are cached in as much memory as the inputs' gradient will take.
        forward = carried + max(
            outputs + inputs * bool(norms) + share * lean, _TRIED_SAMPLES / samples * lean
        )
        tile = _WITH_WORKSPACES * share * max(plain.forward_peak, plain.backward_peak)
        backward = 2 * inputs + chain.flowing[end - 1] + tile + gradients
        runs = tiles * (2 + 2 * norms)
        seconds = (1 + 1.5 * norms) * chain.busy_seconds(start, end) + runs * _RUN_SECONDS
        seconds += 2 * runs * chain.operators(start, end) * situation.launch_seconds
        changes_masks = situation.has_users_loss and any(call.draws_noise for call in span.calls)
        is_doubtful = changes_masks or bool(situation.compiled)
        reluctance = Reluctance.LAST_RESORT if is_doubtful else Reluctance.NONE
        return Option(start, end, inputs, forward, backward, seconds, span, (self,), reluctance=reluctance)


def _may_tile(span: Span) -> bool:
    """A trial has the last word. A function between two modules would end their run."""
    calls = span.calls
    if len(calls) > LONGEST_RUN or sum(call.norms for call in calls) > MOST_NORMS_IN_A_BLOCK:
        return False
    if calls[0].overwrites_input or any(call.is_opaque or call.is_shared for call in calls):
        return False
    return all(call.rows == calls[0].rows > 1 for call in calls) and all(
        before.end == after.start for before, after in pairwise(calls)
    )
