"""Chooses what to tile, what to checkpoint and what to leave plain.

Tiling BatchNorm costs more time than checkpointing it, so the lowest peak is not worth its last few
bytes. The choice is the one with the least extra work among those that come near that peak.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from lowmem._torch.modules import BatchNorm, Convolution, NormWithStatistics
from lowmem.model.chain import Layer, flatten
from lowmem.model.trace import Activation, Call, bytes_of
from lowmem.strategies.checkpoint.cuts import CutSearch, SegmentCosts, Span, Treatment, working_bytes
from lowmem.strategies.tiles.sandbox import has_hooks, has_inner_hooks
from lowmem.strategies.tiles.tileability import MOST_TILES, TILE_SHARE
from lowmem.strategies.tiles.tiler import may_join

# Each BatchNorm adds a pass to forward and one to backward.
MOST_NORMS_IN_A_BLOCK, _MOST_NORMS_IN_A_RUN = 4, 3
LONGEST_RUN = 12
_SLACK = 0.15  # How far the choice may exceed the whole step's lowest peak, as a share of that.
_MOST_SLACK = 0.25  # The limit on that, as a share of what tiles could save beyond checkpoints.
_ENOUGH = 0.75  # Tiles that stay above this share of checkpointing's peak are put inside checkpoints too.
_PRECISION = 0.005
_SEARCH_WIDTH = 6


class TileChoice:
    """The ways to run each span of a traced forward, with their costs, and the choice among them.

    Args:
        untileable: The modules that are known not to work in tiles.
        tile_size: The user's, or None.
        in_slabs: Whether samples are cut, so that InstanceNorm and GroupNorm cost passes too.
    """

    def __init__(
        self,
        root: Call,
        blocks: set[nn.Module],
        untileable: set[nn.Module],
        samples: int,
        tile_size: int | None,
        *,
        in_slabs: bool,
    ) -> None:
        self._count_norms = partial(_count_norms, in_slabs=in_slabs)
        self._root, self._untileable, self._samples, self._tile_size = root, untileable, samples, tile_size
        self._output_layer = _large_output_layer(root)
        holder = Call(root.module, outputs=root.outputs, body=[root])
        self.layers = layers = flatten(holder, blocks, lambda _: True, self._opens)
        self._norms = [self._count_norms(layer.call) for layer in layers]
        self._tileable = [self._is_tileable(layer.call) for layer in layers]
        self._waiting = _waiting_gradients(layers)
        working = [_deep_working_bytes(layer) + self._waiting[index] for index, layer in enumerate(layers)]
        self._costs = SegmentCosts(layers, working)
        self._last_reader = dict.fromkeys(root.outputs, len(layers))
        for index, layer in reversed(list(enumerate(layers))):
            for activation in (*layer.inputs, *(a for each in layer.operations for a in each.inputs)):
                self._last_reader.setdefault(activation, index)
        self._after_glue = list(map(self._outputs_after_glue, range(len(layers))))

    def choose(self, fixed_bytes: int, effort: float) -> list[Span]:
        """`fixed_bytes` is what no choice changes: the parameters, the optimizer's state and the batch."""
        # Bytes stand in for time.
        work = [1 + bytes_of([*layer.saved, *layer.outputs]) for layer in self.layers]
        search = CutSearch(self._costs, work)
        *_, plain = self._costs.of_segments_from(0)
        highest = plain.peak
        while plain.end < len(self.layers):  # No span reaches across a fence.
            *_, plain = self._costs.of_segments_from(plain.end)
            highest += plain.peak
        search.allow(self._plain_from)
        checkpointed = search.lowest_peak(0, highest, _PRECISION)
        search.allow(self._tiled_from, self._plain_from)
        lowest = search.lowest_peak(0, checkpointed, _PRECISION)
        if lowest > _ENOUGH * checkpointed:
            search.allow(self._tiled_from, self._nested_from, self._plain_from)
            lowest = search.lowest_peak(0, lowest, _PRECISION)
        slack = min(_SLACK * (lowest + fixed_bytes), _MOST_SLACK * (checkpointed - lowest))
        slack = max(slack, (1 - effort) * (checkpointed - lowest))
        return search.within(lowest + int(slack), _SEARCH_WIDTH)

    def _plain_from(self, start: int) -> Iterator[Span]:
        if start + 1 < len(self.layers):
            peak = next(self._costs.of_segments_from(start)).peak
            yield Span(Treatment.PLAIN, start, start + 1, bytes_of(self.layers[start].saved), peak, passes=0)

    def _tiled_from(self, start: int) -> Iterator[Span]:
        norms, inputs, made, saved = 0, set[Activation](), set[Activation](), set[Activation]()
        for index in range(start, min(start + LONGEST_RUN, len(self.layers))):
            layer, norms = self.layers[index], norms + self._norms[index]
            if not self._tileable[index] or (index > start and not self._joins(index, norms)):
                return
            inputs.update(set(layer.inputs) - made)
            if any(each.overwritten for each in inputs):  # Backward would need a copy, as a checkpoint keeps.
                return
            saved.update(layer.saved)
            outputs = set(self._after_glue[index] or layer.outputs)
            made.update(outputs)
            left_out = (
                set(layer.saved) - set(layer.call.saved()) if self._after_glue[index] is None else set()
            )
            kept = bytes_of(inputs | left_out)
            flowing = bytes_of(inputs) + bytes_of(outputs)
            # A tile's gradients and workspaces take about as much again as it saves.
            tile = 2 * self._tile_bytes(bytes_of(saved | inputs | outputs), flowing)
            peak = kept + flowing + tile + self._costs.later_gradients[start] + self._waiting[index]
            passes = 1.1 + 1.5 * norms + 0.3 * norms**2
            takes_glue = bool(layer.operations) and self._after_glue[index] is not None
            yield Span(Treatment.TILED, start, index + 1, kept, peak, passes, takes_glue)

    def _nested_from(self, start: int) -> Iterator[Span]:
        held = peak = kept = 0
        made: set[Activation] = set()
        passes = []
        for index in range(start, min(start + LONGEST_RUN, len(self.layers) - 1)):
            layer, alone = self.layers[index], next(self._tiled_from(index), None)
            if alone is None or not layer.call.children or layer.operations:
                return
            if layer.follows_fence and index > start:
                return
            peak, held = max(peak, held + alone.peak), held + alone.kept
            kept += bytes_of(set(layer.inputs) - made)
            made.update(layer.inputs, layer.outputs)
            passes.append(alone.passes + 1 + self._norms[index] / 2)
            if index > start:
                yield Span(Treatment.NESTED, start, index + 1, kept, peak, sum(passes) / len(passes))

    def _tile_bytes(self, whole: int, flowing: int) -> int:
        if self._tile_size is not None:
            return whole * self._tile_size // self._samples
        return max(whole // min(MOST_TILES, self._samples), int(flowing * TILE_SHARE))

    def _opens(self, call: Call) -> bool | None:
        """Whether to cut inside this call. None leaves that to the rules for checkpoints."""
        norms = self._count_norms(call)
        if has_inner_hooks(call.module) or norms > MOST_NORMS_IN_A_BLOCK:
            return True
        if not norms and self._is_tileable(call):
            return False
        return True if call is self._root else None

    def _is_tileable(self, call: Call) -> bool:
        fits_one_tile = self._samples <= (self._tile_size or 1)
        if fits_one_tile or call.module in self._untileable or has_inner_hooks(call.module):
            return False
        return all(each is not self._output_layer for each in call.with_inner_calls())

    def _outputs_after_glue(self, index: int) -> list[Activation] | None:
        """The outputs of the functions after a layer, or None if one of them cannot join a run."""
        flowing = self.layers[index].outputs
        for operation in self.layers[index].operations:
            only_reader = all(self._last_reader.get(each, index) <= index for each in flowing)
            if not (may_join(operation.function) and operation.inputs == flowing and only_reader):
                return None
            flowing = operation.outputs
        return flowing

    def _joins(self, index: int, norms: int) -> bool:
        """Whether this layer can carry on the run of the one before."""
        flowing = self._after_glue[index - 1]
        if self.layers[index].follows_fence:
            return False
        if norms > _MOST_NORMS_IN_A_RUN or max(self._norms[index - 1 : index + 1]) > 1:
            return False
        if flowing is None or len(flowing) != 1 or has_hooks(self.layers[index - 1].call.module):
            return False
        # A layer that returns its input, or a view of it, hands on the same activation.
        passes_through = flowing == self.layers[index].outputs
        return flowing[0] in self.layers[index].inputs and (
            passes_through or self._last_reader[flowing[0]] == index
        )


def _large_output_layer(root: Call) -> Call | None:
    """An output layer with large logits. Tiles cannot shrink those, and another strategy may want to."""
    last = root
    while last.children:
        last = last.children[-1]
    widens = isinstance(last.module, nn.Linear) and last.module.out_features > last.module.in_features
    return last if widens and bytes_of(last.outputs) * MOST_TILES > bytes_of(root.saved()) else None


def _count_norms(call: Call, in_slabs: bool) -> int:
    kinds = NormWithStatistics if in_slabs else BatchNorm
    return sum(
        (isinstance(each, kinds) and (each.training or each.running_mean is None))
        or (in_slabs and isinstance(each, nn.GroupNorm))
        for each in (inner.module for inner in call.with_inner_calls())
    )


def _deep_working_bytes(layer: Layer) -> int:
    """Like `working_bytes`, but it also counts each module inside a block."""
    inner = (
        bytes_of({*call.inputs, *call.outputs}) * (2 if isinstance(call.module, Convolution) else 1)
        for call in layer.call.with_inner_calls()
        if not call.children
    )
    return max(working_bytes(layer), *inner)


def _waiting_gradients(layers: list[Layer]) -> list[int]:
    """For each layer, the bytes of the gradients that wait on the connections that skip it."""
    made: dict[Activation, int] = {}
    skipped: dict[Activation, range] = {}

    def read(activation: Activation, index: int, holder: Activation) -> None:
        start = made.get(activation, index) + 1
        skipped[holder] = range(min(start, skipped[holder].start) if holder in skipped else start, index)

    for index, layer in enumerate(layers):
        for activation in layer.inputs:
            read(activation, index, activation)
        made |= dict.fromkeys(set(layer.outputs) - made.keys(), index)
        for operation in layer.operations:
            for activation in operation.inputs:
                # The gradient of one part of a concatenation is a view, which holds the gradient of all.
                holder = operation.outputs[0] if operation.function is torch.cat else activation
                read(activation, index + 1, holder)
            made |= dict.fromkeys(set(operation.outputs) - made.keys(), index)
    waiting = [0] * len(layers)
    for holder, indices in skipped.items():
        for index in indices:
            waiting[index] += holder.size
    return waiting
