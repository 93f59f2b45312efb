"""The passes over the tiles that make one call of a program, and its backward.

Norms are the only link between tiles, and each links them through two sums for each channel.
Forward makes one pass for each stage of norms, which stops there to gather their statistics,
and then one for the outputs. Backward makes one for each stage in reverse, which gathers the sums of
their gradients, and then one for the gradients of the inputs and parameters.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import backward_retains_graph
from lowmem._torch.compiling import never_compiled
from lowmem._torch.modes import has_values
from lowmem.base.graph import LayerFunction
from lowmem.errors import LowmemError
from lowmem.strategies.checkpoint.record import weights_changed
from lowmem.strategies.checkpoint.slots import Dropped
from lowmem.strategies.tiles.norms import GradientSums, Moments, Normalize, NormCall, NormOverride
from lowmem.strategies.tiles.product_cache import ProductCache
from lowmem.strategies.tiles.program import Program, Slot
from lowmem.strategies.tiles.sandbox import Sandbox, discard, tile_graph
from lowmem.strategies.tiles.splitting import Added, Joined, Samples, Summed, Tiles
from lowmem.strategies.tiles.tileability import ProgramFacts


class _Gathered(BaseException):
    """Ends a tile's run at the last BatchNorm of a stage. No `except Exception` in the block catches it."""


class Passes:
    """One call of a program on a batch, computed tile by tile in forward and in backward.

    Args:
        size: The most units in a tile.
        spare_bytes: What may be held, beyond the inputs, outputs and their gradients, to save work.
        has_graph: Whether a backward may follow.
    """

    def __init__(
        self,
        program: Program,
        facts: ProgramFacts,
        inputs: list[Tensor],
        size: int,
        spare_bytes: int,
        has_graph: bool,
    ) -> None:
        self.program, self.facts, self.sandbox = program, facts, Sandbox(program, inputs)
        self.result: Any = None  # The first tile's result, with slots for its tensors.
        self.differentiable: set[Slot] = set()
        self._cut, self._units, self._spare_bytes = facts.cut, facts.cut.units, spare_bytes
        dry = not has_values(inputs[0])
        self._tiles = Tiles(facts.cut, size, self.sandbox.random_state, dry)
        self._need_gradient = [
            slot
            for slot, each in zip(program.inputs, inputs, strict=True)
            if each.requires_grad and has_graph
        ]
        self._product_bytes = facts.product_bytes if facts.norms else []
        self._moments: dict[int, Moments] = {}
        self._has_run, self._has_graph = False, has_graph
        self._first_results: dict[Slot, Dropped] = {}

    def compute(self, inputs: list[Tensor], wanted: list[Slot]) -> dict[Slot, Tensor]:
        """The whole batch's tensors of the `wanted` slots, which come from one node of the outer graph."""
        with torch.set_grad_enabled(self._has_graph):
            outputs = _TiledCall.apply(self, wanted, *inputs, *self.sandbox.weights)
        return dict(zip(wanted, outputs, strict=True))

    def forward(self, inputs: list[Tensor], wanted: list[Slot]) -> list[Tensor]:
        """The first call updates the modules' state. Later ones give other slots of the same run."""
        self._require_same_weights()
        first, cache = not self._has_run, ProductCache(self._product_bytes, self._units)
        # Until the outputs are made, their memory is free.
        cache.fit(self._spare_bytes + self._bytes_of([*wanted, *self._need_gradient]))
        for stage in self.facts.stages if first else ():
            self._gather_moments(inputs, stage, cache)
        cache.fit(self._spare_bytes + self._bytes_of(self._need_gradient))
        outputs = {slot: self._total_for(slot, self._cut.joined) for slot in wanted}
        for tile in self._tiles.each(moves_on=first):
            keeps_writes = first and not tile.start  # Only one run may change the modules.
            with (
                self.sandbox.snapshot.watching_writes() if keeps_writes else self.sandbox.entered(),
                tile_graph(discard),
            ):
                normalize = partial(self._normalize, None, updates=keeps_writes)
                _, result, values = self._run(inputs, tile, normalize, cache, storing=False)
            if keeps_writes:
                self.result = result
                for slot in () if self.facts.verified or not self._has_graph else wanted:
                    self._first_results[slot] = Dropped(
                        self._checked(slot, values, tile), lambda: None, sampled=True
                    )
            self.differentiable.update(slot for slot, each in values.items() if each.requires_grad)
            for slot, total in outputs.items():
                if slot not in self.facts.shared or not tile.start:
                    total.add(tile, self._owned(slot, self._checked(slot, values, tile).detach(), tile))
            del values
        if first:
            self._has_run = True
            self.sandbox.snapshot.after_forward()
        return [total.value() for total in outputs.values()]  # type: ignore[misc]

    def backward(self, inputs: list[Tensor], gradients: dict[Slot, Tensor]) -> list[Tensor | None]:
        """The gradients of the inputs, and then of the sandbox's weights."""
        self._require_same_weights()
        sums = [GradientSums() for _ in self._moments]
        normalize, cache = partial(self._normalize, sums), ProductCache(self._product_bytes, self._units)
        cache.fit(self._spare_bytes + self._bytes_of(self._need_gradient))
        for stage in reversed(self.facts.stages):
            if not (targets := [sums[index] for index in stage if self.facts.norms[index].passes_gradient]):
                continue
            # Asking for this tensor's gradient alone runs backward as far as the targets, and no further.
            anchor = torch.zeros((), device=inputs[0].device, requires_grad=True)
            for each in targets:
                each.anchor = anchor
            for tile in self._tiles.each():
                with self.sandbox.entered(), tile_graph(None):
                    values = self._run(inputs, tile, normalize, cache, storing=True)[-1]
                    self._backward_tile(values, gradients, tile, to=[anchor])
            for each in targets:
                each.anchor, each.complete = None, True
            del anchor
        cache.fit(self._spare_bytes)
        of_inputs = [self._total_for(slot, self._cut.gradient) for slot in self.program.inputs]
        of_weights = [Summed(self._tiles.count) for _ in self.sandbox.weights]
        for tile in self._tiles.each():
            # Backward runs in the sandbox too, where a checkpoint inside the block finds the same weights.
            with (
                self.sandbox.entered(lambda index, weight: of_weights[index].collecting(weight)),
                tile_graph(None),
            ):
                leaves, _, values = self._run(inputs, tile, normalize, cache, storing=False)
                self._backward_tile(values, gradients, tile, to=None)
            for total, leaf in zip(of_inputs, leaves, strict=True):
                total.add(tile, leaf.grad)
            del leaves
            for each in sums:
                each.handed_on = True
        return [total.value() for total in (*of_inputs, *of_weights)]

    def _gather_moments(self, inputs: list[Tensor], stage: range, cache: ProductCache) -> None:
        # The first pass learns where each tile's draws begin, for which the tile before must finish.
        noting = self.facts.draws and not stage.start

        def normalize(index: int, call: NormCall) -> Tensor:
            if index < stage.start:
                return self._normalize(None, index, call)
            cache.storing = False  # What follows is computed with the tile's own statistics.
            own = call.moments()
            if index in stage and self._moments.setdefault(index, own) is not own:
                self._moments[index].merge(own)
            if not noting and index == stage[-1]:
                raise _Gathered
            return call.normalize(own)

        for tile in self._tiles.each(noting=noting):
            with suppress(_Gathered), self.sandbox.entered(), tile_graph(discard):
                self._run(inputs, tile, normalize, cache, storing=True)

    def _normalize(
        self, sums: list[GradientSums] | None, index: int, call: NormCall, updates: bool = False
    ) -> Tensor:
        if index not in self._moments:
            raise self._varies("makes another number of calls of norms")
        if updates:
            self._moments[index].update_running(call.running_mean, call.running_var, call.momentum)
        return call.normalize(self._moments[index], sums[index] if sums else None)

    def _run(
        self, inputs: list[Tensor], tile: range, normalize: Normalize, cache: ProductCache, storing: bool
    ) -> tuple[list[Tensor], Any, dict[Slot, Tensor]]:
        """Run the program on a tile. It returns the tile's inputs, and then what `Program.run` does."""
        leaves, arguments = [], []
        for slot, whole in zip(self.program.inputs, inputs, strict=True):
            part = self._cut.part(slot, whole, tile)
            leaves.append(part.detach().requires_grad_(slot in self._need_gradient))
            arguments.append(leaves[-1].clone() if slot in self.facts.changed else leaves[-1])

        def in_tile(index: int, call: NormCall) -> Tensor:
            call.count_only(self._cut.in_norm(index, tile) if index < len(self.facts.norms) else None)
            return normalize(index, call)

        with cache.serving(tile, storing), NormOverride(in_tile, not isinstance(self._cut, Samples)) as norms:
            result, values = self.program.run(arguments)
        if norms.calls != len(self.facts.norms):
            raise self._varies("makes another number of calls of norms")
        return leaves, result, values

    def _backward_tile(
        self, values: dict[Slot, Tensor], gradients: dict[Slot, Tensor], tile: range, to: list[Tensor] | None
    ) -> None:
        while self._first_results:
            slot, first = self._first_results.popitem()
            first.fill(values[slot], self.program.name)
            self.facts.verified = True
        shared = self.facts.shared
        pairs = [
            (
                self._owned(slot, values[slot], tile),
                gradient if slot in shared else self._cut.in_whole(slot, tile).of(gradient),
            )
            for slot, gradient in gradients.items()
            if values[slot].requires_grad and not (slot in shared and tile.start)
        ]
        values.clear()
        if pairs:
            outputs, of_outputs = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, of_outputs, inputs=to)

    def _owned(self, slot: Slot, result: Tensor, tile: range) -> Tensor:
        return result if slot in self.facts.shared else self._cut.in_tile(slot, tile).of(result)

    def _total_for(self, slot: Slot, of_parts: Callable[[Slot], Joined | Added]) -> Joined | Added | Summed:
        return Summed(self._tiles.count) if slot in self.facts.shared else of_parts(slot)

    def _bytes_of(self, slots: list[Slot]) -> int:
        return self._units * self.facts.bytes_of(slots)

    def _checked(self, slot: Slot, values: dict[Slot, Tensor], tile: range) -> Tensor:
        expected = self._cut.shape(slot, tile)
        if slot not in values or values[slot].shape != expected:
            raise self._varies("returns other shapes")
        return values[slot]

    def _require_same_weights(self) -> None:
        if self._has_run and self.sandbox.snapshot.outdated:
            raise weights_changed(self.program.name)

    def _varies(self, what: str) -> LowmemError:
        return LowmemError(
            f"{self.program.name} {what} on some tiles than on others, so they cannot be joined. Its "
            "forward depends on the samples' values or number. Name other blocks in CheckpointTiles(...), "
            "or use CheckpointBlocks()."
        )


class _TiledCall(LayerFunction):
    """The autograd node from a tiled call's inputs and parameters to its results."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, wanted: list[Slot], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = list(tensors[: len(passes.program.inputs)])
        outputs = passes.forward(inputs, wanted)
        ctx.passes, ctx.wanted = passes, wanted
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        pairs = zip(wanted, outputs, strict=True)
        ctx.mark_non_differentiable(*(each for slot, each in pairs if slot not in passes.differentiable))
        return tuple(outputs)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, passes = _saved_inputs(ctx), ctx.passes
        if torch.is_grad_enabled():
            raise LowmemError(
                f"{passes.program.name} is tiled, and its backward makes no graph, so create_graph=True "
                "cannot differentiate it again. Use CheckpointBlocks() or CheckpointSequential(), which can."
            )
        if not backward_retains_graph():
            ctx.passes = None  # While its snapshot lives, the block counts as one that may run again.
        given = {slot: each for slot, each in zip(ctx.wanted, gradients, strict=True) if each is not None}
        return (None, None, *passes.backward(inputs, given)) if given else (None,) * len(ctx.needs_input_grad)


def _saved_inputs(ctx: Any) -> list[Tensor]:
    try:
        return [each.detach() for each in ctx.saved_tensors]
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        raise LowmemError(
            f"An input of {ctx.passes.program.name} was modified by an inplace operation after the block ran "
            "in tiles, so it cannot be recomputed. Write that operation out of place (x = x + y), or use "
            "CheckpointBlocks() for this block."
        ) from error
