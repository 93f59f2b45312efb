"""Finds the stretches of a traced forward that could be tiled as one, and what each would cost."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lowmem.measuring.trace import Activation, Call
from lowmem.strategies.layout.chain import flatten
from lowmem.strategies.tiling.anatomy import MOST_TILES, TILE_SHARE
from lowmem.strategies.tiling.deferred import may_join
from lowmem.strategies.tiling.sandbox import has_hooks, has_inner_hooks

# Each BatchNorm adds a pass to forward and one to backward.
_MOST_NORMS_IN_A_BLOCK, _MOST_NORMS_IN_A_RUN = 4, 3
_LONGEST_RUN = 12


class Stretch(NamedTuple):
    end: int
    kept: int  # Stays until backward reaches it.
    peak: int
    passes: float  # The extra work, in forward passes.


class Candidates:
    """Args:
    may_tile: False for a module that is known not to work in tiles.
    tile_share: The part of the batch in one tile, where the user has set that.
    """

    def __init__(
        self,
        root: Call,
        blocks: set[nn.Module],
        may_tile: Callable[[nn.Module], bool],
        tile_share: float | None,
    ) -> None:
        self._may_tile, self._tile_share, self._root = may_tile, tile_share, root
        last = root
        while last.children:
            last = last.children[-1]
        # Tiles cannot shrink the logits, and another strategy may want to.
        widens = isinstance(last.module, nn.Linear) and last.module.out_features > last.module.in_features
        self._head = last if widens else None
        holder = Call(root.module, outputs=root.outputs, body=[root])
        self.layers = layers = flatten(holder, blocks, lambda _: True, self._opens)
        self._norms = [_count_norms(layer.call) for layer in layers]
        self._tileable = [self._is_tileable(layer.call) for layer in layers]
        self._later_gradients = [*accumulate(layer.gradient_bytes for layer in reversed(layers))][::-1]
        self._last_reader = dict.fromkeys(root.outputs, len(layers))
        for index, layer in reversed(list(enumerate(layers))):
            for activation in (*layer.inputs, *(a for each in layer.operations for a in each.inputs)):
                self._last_reader.setdefault(activation, index)
        self._handed_on = list(map(self._after_functions, range(len(layers))))

    def takes_its_functions(self, index: int) -> bool:
        """Whether functions follow this layer that belong in its run."""
        return bool(self.layers[index].operations) and self._handed_on[index] is not None

    def starting_at(self, start: int) -> Iterator[Stretch]:
        norms, inputs, made, saved = 0, set[Activation](), set[Activation](), set[Activation]()
        for index in range(start, min(start + _LONGEST_RUN, len(self.layers))):
            layer, norms = self.layers[index], norms + self._norms[index]
            if not self._tileable[index] or (index > start and not self._joins(index, norms)):
                return
            inputs.update(set(layer.inputs) - made)
            saved.update(layer.saved)
            outputs = set(self._handed_on[index] or layer.outputs)
            made.update(outputs)
            left_out = set(layer.saved) - set(layer.call.saved()) if self._handed_on[index] is None else set()
            kept = _bytes(inputs | left_out)
            flowing = _bytes(inputs) + _bytes(outputs)
            tile = (
                _bytes(saved) * self._tile_share
                if self._tile_share
                else max(_bytes(saved) / MOST_TILES, flowing * TILE_SHARE)
            )
            # A tile's gradients and workspaces take about as much again as it saves.
            peak = kept + flowing + int(2 * tile) + self._later_gradients[start]
            yield Stretch(index + 1, kept, peak, 1.1 + 1.5 * norms + 0.3 * norms**2)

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
        return all(each is not self._head for each in _calls_in(call))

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


def _bytes(activations: set[Activation]) -> int:
    return sum(activation.size for activation in activations)


def _calls_in(call: Call) -> Iterator[Call]:
    yield call
    for child in call.children:
        yield from _calls_in(child)


def _count_norms(call: Call) -> int:
    modules = (each.module for each in _calls_in(call))
    return sum(
        isinstance(each, _BatchNorm) and (each.training or each.running_mean is None) for each in modules
    )
