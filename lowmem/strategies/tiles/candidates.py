"""Finds the stretches of a traced forward that could be tiled as one, and what each would cost."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from lowmem._torch.modules import BatchNorm
from lowmem.model.chain import flatten
from lowmem.model.trace import Activation, Call
from lowmem.strategies.tiles.anatomy import MOST_TILES, TILE_SHARE
from lowmem.strategies.tiles.deferred import may_join
from lowmem.strategies.tiles.flow import bytes_of, calls_in, waiting_gradients
from lowmem.strategies.tiles.sandbox import has_hooks, has_inner_hooks

# Each BatchNorm adds a pass to forward and one to backward.
_MOST_NORMS_IN_A_BLOCK, _MOST_NORMS_IN_A_RUN = 4, 3
_LONGEST_RUN = 12


class Treatment(Enum):
    PLAIN = auto()
    CHECKPOINTED = auto()
    TILED = auto()
    NESTED = auto()  # Each layer is tiled, and one checkpoint around them drops the inputs between them.


class Stretch(NamedTuple):
    treatment: Treatment
    end: int
    kept: int  # Stays until backward reaches it.
    peak: int
    passes: float  # The extra work, in forward passes.


class Candidates:
    """Args:
    may_tile: False for a module that is known not to work in tiles.
    tile_size: As the user has set it, if at all.
    """

    def __init__(
        self,
        root: Call,
        blocks: set[nn.Module],
        may_tile: Callable[[nn.Module], bool],
        samples: int,
        tile_size: int | None,
    ) -> None:
        self._root, self._may_tile, self._samples, self._tile_size = root, may_tile, samples, tile_size
        self._head = _large_head(root)
        holder = Call(root.module, outputs=root.outputs, body=[root])
        self.layers = layers = flatten(holder, blocks, lambda _: True, self._opens)
        self._norms = [_count_norms(layer.call) for layer in layers]
        self._tileable = [self._is_tileable(layer.call) for layer in layers]
        self._later_gradients = [*accumulate(layer.gradient_bytes for layer in reversed(layers))][::-1]
        self.waiting = waiting_gradients(layers)
        self._last_reader = dict.fromkeys(root.outputs, len(layers))
        for index, layer in reversed(list(enumerate(layers))):
            for activation in (*layer.inputs, *(a for each in layer.operations for a in each.inputs)):
                self._last_reader.setdefault(activation, index)
        self._handed_on = list(map(self._after_functions, range(len(layers))))

    def takes_its_functions(self, index: int) -> bool:
        """Whether functions follow this layer that belong in its run."""
        return bool(self.layers[index].operations) and self._handed_on[index] is not None

    def tiled_from(self, start: int) -> Iterator[Stretch]:
        norms, inputs, made, saved = 0, set[Activation](), set[Activation](), set[Activation]()
        for index in range(start, min(start + _LONGEST_RUN, len(self.layers))):
            layer, norms = self.layers[index], norms + self._norms[index]
            if not self._tileable[index] or (index > start and not self._joins(index, norms)):
                return
            inputs.update(set(layer.inputs) - made)
            if any(each.overwritten for each in inputs):  # Backward would need a copy, as a checkpoint keeps.
                return
            saved.update(layer.saved)
            outputs = set(self._handed_on[index] or layer.outputs)
            made.update(outputs)
            left_out = set(layer.saved) - set(layer.call.saved()) if self._handed_on[index] is None else set()
            kept = bytes_of(inputs | left_out)
            flowing = bytes_of(inputs) + bytes_of(outputs)
            # A tile's gradients and workspaces take about as much again as it saves.
            tile = 2 * self._tile_bytes(bytes_of(saved | inputs | outputs), flowing)
            peak = kept + flowing + tile + self._later_gradients[start] + self.waiting[index]
            yield Stretch(Treatment.TILED, index + 1, kept, peak, 1.1 + 1.5 * norms + 0.3 * norms**2)

    def nested_from(self, start: int) -> Iterator[Stretch]:
        held = peak = kept = 0
        made: set[Activation] = set()
        passes = []
        for index in range(start, min(start + _LONGEST_RUN, len(self.layers) - 1)):
            layer, alone = self.layers[index], next(self.tiled_from(index), None)
            if alone is None or not layer.call.children or layer.operations:
                return
            peak, held = max(peak, held + alone.peak), held + alone.kept
            kept += bytes_of(set(layer.inputs) - made)
            made.update(layer.inputs, layer.outputs)
            passes.append(alone.passes + 1 + self._norms[index] / 2)
            if index > start:
                yield Stretch(Treatment.NESTED, index + 1, kept, peak, sum(passes) / len(passes))

    def _tile_bytes(self, whole: int, flowing: int) -> int:
        if self._tile_size is not None:
            return whole * self._tile_size // self._samples
        return max(whole // min(MOST_TILES, self._samples), int(flowing * TILE_SHARE))

    def _opens(self, call: Call) -> bool | None:
        """None leaves it to the rules for checkpoints."""
        norms = _count_norms(call)
        if has_inner_hooks(call.module) or norms > _MOST_NORMS_IN_A_BLOCK:
            return True
        if not norms and self._is_tileable(call):
            return False
        return True if call is self._root else None

    def _is_tileable(self, call: Call) -> bool:
        if not self._may_tile(call.module) or has_inner_hooks(call.module):
            return False
        return all(each is not self._head for each in calls_in(call))

    def _after_functions(self, index: int) -> list[Activation] | None:
        """What the layer hands on, unless a function after it cannot join a run."""
        flowing = self.layers[index].outputs
        for operation in self.layers[index].operations:
            only_reader = all(self._last_reader.get(each, index) <= index for each in flowing)
            if not (may_join(operation.function) and operation.inputs == flowing and only_reader):
                return None
            flowing = operation.outputs
        return flowing

    def _joins(self, index: int, norms: int) -> bool:
        """Whether this layer can carry on the run of the one before."""
        flowing = self._handed_on[index - 1]
        if norms > _MOST_NORMS_IN_A_RUN or max(self._norms[index - 1 : index + 1]) > 1:
            return False
        if flowing is None or len(flowing) != 1 or has_hooks(self.layers[index - 1].call.module):
            return False
        # A layer that returns its input, or a view of it, hands on the same activation.
        passes_through = flowing == self.layers[index].outputs
        return flowing[0] in self.layers[index].inputs and (
            passes_through or self._last_reader[flowing[0]] == index
        )


def _large_head(root: Call) -> Call | None:
    """An output layer whose logits count. Tiles cannot shrink those, and another strategy may want to."""
    last = root
    while last.children:
        last = last.children[-1]
    widens = isinstance(last.module, nn.Linear) and last.module.out_features > last.module.in_features
    return last if widens and bytes_of(set(last.outputs)) * MOST_TILES > bytes_of(set(root.saved())) else None


def _count_norms(call: Call) -> int:
    modules = (each.module for each in calls_in(call))
    return sum(
        isinstance(each, BatchNorm) and (each.training or each.running_mean is None) for each in modules
    )
