"""What CheckpointTiles offers to a budget for a few large samples: to cut runs of local calls into slabs."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from lowmem.core.chain import Chain
from lowmem.core.options import NamedSpan, Offer, Option, Remedy, Situation, offered
from lowmem.core.record import CallRecord, RecordedCall
from lowmem.core.strategy import Strategy
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.strategies.tiles.options import TileSizes, tiled
from lowmem.strategies.tiles.tiler import FEW_SAMPLES

_COUNTS, _SMALLEST_INPUT = (4, 12, 32), 2**14
_LONGEST_RUN, _MOST_NORMS, _MOST_RESULTS = 7, 6, 2
_THICKEST, _MOST_OVERLAP = 0.6, 5  # These are a share of the whole, and a multiple of what a slab owns.
_WITH_ALIGNMENT = 1.3  # A slab must begin on a position of each of its tensors.
_WITH_COPIES = 1.2  # A slab's input is a copy, and so is its output's gradient.


@offered
class CuttingSlabs(Offer):
    """Keeps a run's inputs, and never holds what lies inside it for more than a slab."""

    kind, rank, needs_trial, helps_inference = CheckpointTiles, 22, True, True

    def options(self, chain: Chain) -> Iterator[Option]:
        if chain.situation.infers or not chain.situation.is_differentiated:
            for span in _local_runs(chain):
                yield from (tiled(self, chain, span, *each) for each in _cuts(chain, span))

    def strategy(self, names: Sequence[str], argument: tuple[int, int]) -> Strategy:
        return CheckpointTiles(*names, dim=argument[0], tile_size=argument[1])

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterator[Remedy]:
        if 0 < situation.samples < FEW_SAMPLES:
            effect = "Runs blocks on a slab of positions or pixels at a time."
            yield Remedy(self, "Tiling inside a sample", effect, stops_compiling=bool(situation.compiled))


def _cuts(chain: Chain, span: NamedSpan) -> Iterator[tuple[TileSizes, tuple[int, int]]]:
    """Ways to cut the span, each with its dimension and the size of its slabs."""
    record, start, end, shape = chain.record, span.start, span.end, span.calls[0].input_shape
    blocks, outputs = record.timeline.localities[start:end], chain.outputs(start, end)
    overlap = _WITH_ALIGNMENT * sum(each.overlap for each in blocks)
    norms = sum(call.norms for call in span.calls) + sum(each.group_norms for each in blocks)
    made = record.timeline.made_in[outputs]
    results = max(1, sum(any(call.start <= each < call.end for each in made) for call in span.calls))
    if (
        norms > _MOST_NORMS
        or results > _MOST_RESULTS
        or (overlap and any(call.draws_noise for call in span.calls))
    ):
        return
    plain, arriving = chain.plain(start, end), chain.arriving(start, end)
    forward = plain.forward_peak - chain.carried[start] + chain.bytes_of(chain.inputs(start, end))
    own_peak = max(forward, plain.backward_peak - max(0.0, arriving - chain.bytes_of(outputs)))
    dim = 1 if len(shape) == 3 and not any(each.convolves for each in blocks) else 2
    length = shape[dim] * min(1.0, record.growth / record.more_rows)
    # Powers of two stay the same for inputs of similar sizes.
    for size in sorted({2 ** round(math.log2(length / count)) for count in _COUNTS if length >= count}):
        count, share = math.ceil(length / size), size / length + overlap
        if share < _THICKEST and overlap <= _MOST_OVERLAP * size / length:
            held = arriving + _WITH_COPIES * share * own_peak
            yield TileSizes(count, share, norms, held, overlap=count * overlap, results=results), (dim, size)


def _local_runs(chain: Chain) -> Iterator[NamedSpan]:
    """Each series of calls on a few samples in which each takes a result of those before."""
    record, timeline = chain.record, chain.record.timeline
    calls = [each for each in timeline.calls if _may_cut_slabs(each, record, chain.situation.infers)]
    outermost = {call.start: call for call in reversed(calls)}
    for first in calls:
        run = [first] * (not first.overwrites_input)
        while 0 < len(run) <= _LONGEST_RUN:
            start, last = first.start, run[-1]
            yield NamedSpan(_name_of(run), tuple(run), start, last.end)
            joins = last.end < timeline.blocks and timeline.localities[last.end].can_join
            following = outermost.get(last.end) or (outermost.get(last.end + 1) if joins else None)
            taken = chain.inputs(last.end, following.end) if following else ()
            if following is None or all(timeline.buffers[each].block < start for each in taken):
                break
            run.append(following)


def _may_cut_slabs(call: RecordedCall, record: CallRecord, infers: bool) -> bool:
    """A trial has the last word."""
    if (
        len(call.input_shape) < 3
        or call.end == call.start
        or call.is_shared
        or (call.is_opaque and not infers)
    ):
        return False
    is_few = infers or call.input_shape[0] * record.more_rows < FEW_SAMPLES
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
