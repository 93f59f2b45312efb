"""What CheckpointBlocks offers to a budget: to recompute any module, or any run of siblings."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from lowmem.core.chain import Chain
from lowmem.core.options import NamedSpan, Offer, Option, Reluctance, Remedy, Situation, offered
from lowmem.core.strategy import Strategy
from lowmem.model.blocks import Block, repeated_blocks
from lowmem.model.replay.snapshot import copied_bytes
from lowmem.strategies.checkpoint.checkpoint_blocks import CheckpointBlocks
from lowmem.strategies.checkpoint.checkpoint_sequential import CheckpointSequential
from lowmem.strategies.checkpoint.kept_results import KEPT_KINDS, Keep

# Python's time for each recomputed call, and for each operator in it.
_CALL_SECONDS, _OPERATOR_SECONDS = 2e-4, 1e-5
_WATCHED_OPERATOR_SECONDS = 1.5e-5  # More for each operator, where some results are kept.
_COMPILERS_GAIN = 0.3  # A guess at the share of time that compiling saves.
_SAMPLE_BYTES = 600  # The first replay is compared with about this much of each tensor.


@offered
class Recomputing(Offer):
    """Keeps a span's inputs, and runs it again in backward."""

    kind, rank = CheckpointBlocks, 20

    def __init__(self, may_keep: bool = True) -> None:
        self._may_keep = may_keep

    def options(self, chain: Chain) -> Iterator[Option]:
        if chain.situation.is_differentiated:  # The second graph would keep all that is recomputed.
            return
        for span in filter(_can_replay, self._spans(chain)):
            start, end = span.start, span.end
            plain, inputs = chain.plain(start, end), chain.bytes_of(chain.inputs(start, end))
            if plain.kept <= inputs:
                continue
            # Until the call has ended, a checkpoint holds a spare copy of its input.
            spare = span.calls[0].input_bytes * chain.record.growth
            forward = chain.lean_peaks(start, end)[0] + spare + inputs * (len(span.calls) > 1)
            replay = plain.forward_peak - chain.carried[start] + inputs + chain.flowing[end - 1]
            backward = max(replay, plain.backward_peak + chain.unsaved_bytes(chain.inputs(start, end)))
            host = len(span.calls) * _CALL_SECONDS
            host += chain.operators(start, end) * (_OPERATOR_SECONDS + chain.situation.launch_seconds)
            seconds = chain.added_seconds(start, end, host, chain.busy_seconds(start, end))
            state, large_buffers = snapshot_bytes(chain, span)
            unsaved = state + _SAMPLE_BYTES * chain.saves(start, end)
            stops_compiling = span.calls[0].module in chain.situation.compiled
            if stops_compiling and (len(span.calls) > 1 or not list(span.calls[0].module.children())):
                seconds += _COMPILERS_GAIN * 3 * chain.seconds(start, end)  # Only a block stays compiled.
            option = Option(
                start,
                end,
                inputs + unsaved,
                forward + unsaved + large_buffers,
                backward + unsaved + state,
                seconds,
                span,
                (self,),
                unsaved=unsaved,
                reluctance=Reluctance.DOUBTFUL if stops_compiling else Reluctance.NONE,
            )
            yield option
            if self._may_keep and len(span.calls) == 1 and not chain.situation.compiled:
                yield from _keeping_results(chain, option, host, plain.kept)

    def strategy(self, names: Sequence[str], argument: Keep | None) -> Strategy:
        return CheckpointBlocks(*names, keep=argument)

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterator[Remedy]:
        """CheckpointSequential measures the model, and so finds the best cuts without names."""
        remedy = partial(Remedy, name="Checkpointing")
        yield remedy(
            Recomputing(may_keep=False),
            effect="Recomputes activations in backward.",
            unnamed=CheckpointSequential(),
            stops_compiling=bool(situation.compiled),
        )
        yield remedy(
            _RecomputingRepeated(repeated_blocks(situation.context.model)),
            effect="Recomputes the repeated blocks in backward.",
            unnamed=CheckpointBlocks(),
            stops_compiling=situation.is_one_graph,
        )

    def _spans(self, chain: Chain) -> Iterable[NamedSpan]:
        return chain.spans


class _RecomputingRepeated(Recomputing):
    """Only the options that CheckpointBlocks takes when it is given no names."""

    def __init__(self, blocks: list[Block]) -> None:
        super().__init__(may_keep=False)
        self._lengths = {block.modules[0]: len(block.modules) for block in blocks}

    def _spans(self, chain: Chain) -> Iterator[NamedSpan]:
        for first in chain.record.timeline.calls:
            if (length := self._lengths.get(first.module)) and first.end > first.start:
                run = [first]
                while len(run) < length and (following := run[-1].following):
                    run.append(following)
                name = f"{first.name}..{run[-1].name.rpartition('.')[2]}" if run[1:] else first.name
                yield NamedSpan(name, tuple(run), first.start, run[-1].end)


def _keeping_results(chain: Chain, whole: Option, host: float, plain_bytes: float) -> Iterator[Option]:
    """The same checkpoint, with the results of its attention kept, and with those of its products too."""
    start, end, record = whole.start, whole.end, chain.record
    buffers, count = record.timeline.buffers, 0
    host += chain.operators(start, end) * _WATCHED_OPERATOR_SECONDS
    for keep, kinds in KEPT_KINDS.items():
        results = [
            each for each in record.timeline.replayed_results(start, end) if buffers[each].costly in kinds
        ]
        size = chain.bytes_of(results)
        if len(results) == count or whole.kept + size >= plain_bytes:
            continue
        count, spared = len(results), record.growth * sum(buffers[each].seconds for each in results)
        seconds = chain.added_seconds(start, end, host, max(0.0, chain.busy_seconds(start, end) - spared))
        if seconds < whole.seconds:
            yield whole._replace(
                kept=whole.kept + size,
                forward_peak=whole.forward_peak + size,
                backward_peak=whole.backward_peak + chain.unsaved_bytes(results),
                seconds=seconds,
                argument=keep,
                unsaved=whole.unsaved + size,
            )


def snapshot_bytes(chain: Chain, span: NamedSpan) -> tuple[int, int]:
    """The copies of its modules' state that are kept for a replay, and the most that last only one call."""
    sizes = [chain.situation.once(call.module, partial(copied_bytes, call.module)) for call in span.calls]
    return sum(kept for kept, _ in sizes), max(passing for _, passing in sizes)


def _can_replay(span: NamedSpan) -> bool:
    """A name stands for every call of its module, so a run may share only modules without weights."""
    first, *others = span.calls
    if first.overwrites_input or any(call.is_opaque for call in span.calls):
        return False
    return not any(call.is_shared and next(call.module.parameters(), None) is not None for call in others)
