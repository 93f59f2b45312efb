"""The passes over a batch's tiles that make one call of a program, and its backward.

BatchNorm is the only link between samples, and it links them through two sums for each channel.
Forward makes one pass for each stage of BatchNorms, which stops there to gather their statistics,
and then one for the outputs. Backward makes one for each stage in reverse, which gathers the sums of
their gradients, and then one for the gradients of the inputs and weights.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import has_values
from lowmem.errors import LowmemError
from lowmem.strategies.checkpoint.record import weights_changed
from lowmem.strategies.checkpoint.slots import Dropped
from lowmem.strategies.tiles.anatomy import Anatomy, count_rows, rows_of
from lowmem.strategies.tiles.memo import Memo
from lowmem.strategies.tiles.norms import NormCall, Norms
from lowmem.strategies.tiles.program import Program, Slot
from lowmem.strategies.tiles.sandbox import Sandbox, discard, tile_graph
from lowmem.strategies.tiles.statistics import GradientSums, Moments, WholeBatchNorm
from lowmem.strategies.tiles.tiles import Tiles
from lowmem.strategies.tiles.totals import Joined, Summed


class _Gathered(BaseException):
    """Ends a tile's run at the last BatchNorm of a stage. No `except Exception` in the block catches it."""


class Passes:
    """Args:
    size: The most samples in a tile.
    spare_bytes: What may be held, beyond the inputs, outputs and their gradients, to spare work.
    """

    def __init__(
        self, program: Program, anatomy: Anatomy, inputs: list[Tensor], size: int, spare_bytes: int
    ) -> None:
        self.program, self.anatomy, self.sandbox = program, anatomy, Sandbox(program, inputs)
        self.result: Any = None  # As the run that counts returned it.
        self.differentiable: set[Slot] = set()
        self._samples, self._spare_bytes = count_rows(inputs), spare_bytes
        smallest, dry = anatomy.division.smallest, not has_values(inputs[0])
        self._tiles = Tiles(self._samples, size, smallest, self.sandbox.random_state, dry)
        self._flowing = [
            slot for slot, each in zip(program.inputs, inputs, strict=True) if each.requires_grad
        ]
        self._memo_sizes = anatomy.product_bytes if anatomy.norms else []
        self._moments: dict[int, Moments] = {}
        self._has_run = False
        self._first_results: dict[Slot, Dropped] = {}

    def forward(self, inputs: list[Tensor], wanted: list[Slot]) -> list[Tensor]:
        """The first call updates the modules' state. Later ones give other slots of the same run."""
        self._require_same_weights()
        first, memo = not self._has_run, Memo(self._memo_sizes, self._samples)
        memo.fit(self._spare_bytes + self._bytes_of([*wanted, *self._flowing]))
        for stage in self.anatomy.stages if first else ():
            self._gather_moments(inputs, stage, memo)
        memo.fit(self._spare_bytes + self._bytes_of(self._flowing))
        outputs = {slot: self._total_for(slot) for slot in wanted}
        for tile in self._tiles.each(moves_on=first):
            counts = first and not tile.start  # The one run whose writes to the modules are kept.
            with (
                self.sandbox.snapshot.watching_writes() if counts else self.sandbox.entered(),
                tile_graph(discard),
            ):
                normalize = partial(self._normalize, defaultdict(GradientSums), {}, counts)
                result, values = self._run(
                    self._leaves(inputs, tile), tile, normalize, memo, storing=lambda: False
                )
            if counts:
                self.result = result
                for slot in () if self.anatomy.verified else wanted:
                    self._first_results[slot] = Dropped(
                        self._checked(slot, values, tile), lambda: None, sampled=True
                    )
            self.differentiable.update(slot for slot, each in values.items() if each.requires_grad)
            for slot, total in outputs.items():
                if slot not in self.anatomy.division.shared or not tile.start:
                    total.add(tile, self._checked(slot, values, tile).detach())
            del values
        if first:
            self._has_run = True
            self.sandbox.snapshot.after_forward()
        return [total.value() for total in outputs.values()]  # type: ignore[misc]

    def backward(self, inputs: list[Tensor], gradients: dict[Slot, Tensor]) -> list[Tensor | None]:
        """The gradients of the inputs, and then of the sandbox's weights."""
        self._require_same_weights()
        sums: dict[int, GradientSums] = defaultdict(GradientSums)
        memo = Memo(self._memo_sizes, self._samples)
        memo.fit(self._spare_bytes + self._bytes_of(self._flowing))
        for stage in reversed(self.anatomy.stages):
            if targets := [index for index in stage if self.anatomy.norms[index].passes_gradient]:
                self._gather_sums(inputs, gradients, targets, sums, memo)
        memo.fit(self._spare_bytes)
        of_inputs = list(map(self._total_for, self.program.inputs))
        of_weights = [Summed(self._tiles.count) for _ in self.sandbox.weights]
        for tile in self._tiles.each():
            # Backward runs in the sandbox too, where a checkpoint inside the block finds the same weights.
            with (
                self.sandbox.entered(lambda index, weight: of_weights[index].collecting(weight)),
                tile_graph(None),
            ):
                leaves = self._leaves(inputs, tile)
                values = self._run(
                    leaves, tile, partial(self._normalize, sums, {}, False), memo, storing=lambda: False
                )[1]
                self._push_back(values, gradients, tile, to=None)
            for total, leaf in zip(of_inputs, leaves, strict=True):
                total.add(tile, leaf.grad)
            del leaves
            for each in sums.values():
                each.handed_on = True
        return [total.value() for total in (*of_inputs, *of_weights)]

    def _gather_moments(self, inputs: list[Tensor], stage: range, memo: Memo) -> None:
        # The first pass learns where each tile's draws begin, for which the tile before must finish.
        noting = self.anatomy.draws and not stage.start
        provisional = False  # Whether the tile has passed a BatchNorm whose statistics are not known yet.

        def is_final() -> bool:
            return not provisional

        def normalize(index: int, call: NormCall) -> Tensor:
            nonlocal provisional
            if index < stage.start:
                return self._normalize(defaultdict(GradientSums), {}, False, index, call)
            provisional, own = True, Moments(call.input)
            if index in stage and self._moments.setdefault(index, own) is not own:
                self._moments[index].merge(own)
            if not noting and index == stage[-1]:
                raise _Gathered
            return WholeBatchNorm.apply(
                call.input, call.weight, call.bias, None, own, GradientSums(), call.eps
            )

        for tile in self._tiles.each(noting=noting):
            provisional = False
            with suppress(_Gathered), self.sandbox.entered(), tile_graph(discard):
                self._run(self._leaves(inputs, tile), tile, normalize, memo, storing=is_final)

    def _gather_sums(
        self,
        inputs: list[Tensor],
        gradients: dict[Slot, Tensor],
        targets: list[int],
        sums: dict[int, GradientSums],
        memo: Memo,
    ) -> None:
        # Asking for this tensor's gradient alone runs backward as far as the targets, and for no weight.
        anchor = torch.zeros((), device=inputs[0].device, requires_grad=True)
        normalize = partial(self._normalize, sums, dict.fromkeys(targets, anchor), False)
        for tile in self._tiles.each():
            with self.sandbox.entered(), tile_graph(None):
                values = self._run(self._leaves(inputs, tile), tile, normalize, memo)[1]
                self._push_back(values, gradients, tile, to=[anchor])
        for index in targets:
            sums[index].complete = True

    def _normalize(
        self,
        sums: dict[int, GradientSums],
        anchors: dict[int, Tensor],
        updates: bool,
        index: int,
        call: NormCall,
    ) -> Tensor:
        if index not in self._moments:
            raise self._varies("makes another number of BatchNorm calls")
        moments = self._moments[index]
        if updates:
            moments.update_running(call.running_mean, call.running_var, call.momentum)
        return WholeBatchNorm.apply(
            call.input, call.weight, call.bias, anchors.get(index), moments, sums[index], call.eps
        )

    def _run(
        self,
        leaves: list[Tensor],
        tile: range,
        normalize: Callable[[int, NormCall], Tensor],
        memo: Memo,
        storing: Callable[[], bool] = lambda: True,
    ) -> tuple[Any, dict[Slot, Tensor]]:
        changed = self.anatomy.changed
        inputs = [
            leaf.clone() if slot in changed else leaf
            for slot, leaf in zip(self.program.inputs, leaves, strict=True)
        ]
        with memo.recalling(tile, storing) if memo else nullcontext(), Norms(normalize) as norms:
            outcome = self.program.run(inputs)
        if norms.calls != len(self.anatomy.norms):
            raise self._varies("makes another number of BatchNorm calls")
        return outcome

    def _push_back(
        self, values: dict[Slot, Tensor], gradients: dict[Slot, Tensor], tile: range, to: list[Tensor] | None
    ) -> None:
        while self._first_results:
            slot, first = self._first_results.popitem()
            first.fill(values[slot], self.program.name)
            self.anatomy.verified = True
        shared = self.anatomy.division.shared
        pairs = [
            (values[slot], gradient if slot in shared else rows_of(gradient, self._samples, tile))
            for slot, gradient in gradients.items()
            if values[slot].requires_grad and not (slot in shared and tile.start)
        ]
        values.clear()
        if pairs:
            outputs, of_outputs = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, of_outputs, inputs=to)

    def _leaves(self, inputs: list[Tensor], tile: range) -> list[Tensor]:
        shared = self.anatomy.division.shared
        return [
            (tensor if slot in shared else rows_of(tensor, self._samples, tile))
            .detach()
            .requires_grad_(slot in self._flowing)
            for slot, tensor in zip(self.program.inputs, inputs, strict=True)
        ]

    def _total_for(self, slot: Slot) -> Joined | Summed:
        return Summed(self._tiles.count) if slot in self.anatomy.division.shared else Joined(self._samples)

    def _bytes_of(self, slots: list[Slot]) -> int:
        return self._samples * self.anatomy.bytes_of(slots)

    def _checked(self, slot: Slot, values: dict[Slot, Tensor], tile: range) -> Tensor:
        expected = self.anatomy.shape_of(slot, len(tile))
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
