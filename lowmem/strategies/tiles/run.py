"""A program that grows call by call as the model's forward runs, and is computed when it ends."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.tensors import version
from lowmem.base.tensors import size_in_bytes
from lowmem.errors import LowmemError
from lowmem.model.snapshot import copy_structure
from lowmem.strategies.tiles.anatomy import Anatomy, count_rows
from lowmem.strategies.tiles.deferred import PendingOutput
from lowmem.strategies.tiles.examination import Examiner
from lowmem.strategies.tiles.node import compute
from lowmem.strategies.tiles.passes import Passes
from lowmem.strategies.tiles.program import Program, Slot, Untileable, filled, leaves_of, slots_in
from lowmem.strategies.tiles.sandbox import has_inner_hooks


@dataclass(frozen=True)
class Settings:
    """Attributes:
    tile_size: None leaves the choice to each program.
    spare_bytes: Memory that the passes may spend on time.
    on_computed: Is told how many bytes a call did not keep for backward.
    """

    examine: Examiner
    tile_size: int | None
    on_computed: Callable[[int], None]
    spare_bytes: int = 0


class Run:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._program = Program()
        self._inputs: list[Tensor] = []
        self._versions: list[int] = []
        self._anatomy: Anatomy | None = None
        self._passes: Passes | None = None
        self._values: dict[Slot, Tensor] = {}
        self._handed_out: list[weakref.ref[PendingOutput]] = []

    @property
    def is_open(self) -> bool:
        return self._passes is None

    def feeds(self, arguments: Any) -> bool:
        """Whether a call with these arguments would carry this run on."""
        deferred = (leaf for leaf in leaves_of(arguments) if isinstance(leaf, PendingOutput))
        return self.is_open and any(each.source is self for each in deferred)

    def add(
        self, module: nn.Module | None, function: Callable[..., Any], args: Any, kwargs: Any, *, last: bool
    ) -> Any:
        """The call's result. If the call cannot be tiled, this raises Untileable and the run is as it was."""
        if module is not None and has_inner_hooks(module):
            raise Untileable("a module inside it has a hook, which would be handed tiles")

        def resolve(leaf: Any, _: bool) -> Any:
            if isinstance(leaf, PendingOutput):
                return leaf.slot if leaf.source is self else leaf.source.value_of(leaf.slot)
            return leaf

        program, added = self._program.then(
            module, function, copy_structure((args, kwargs), resolve), self._inputs
        )
        anatomy = self._settings.examine(program, [*self._inputs, *added])
        self._program, self._anatomy = program, anatomy
        self._inputs += added
        self._versions += map(version, added)
        slot = anatomy.result
        defers = isinstance(slot, Slot) and slot not in (*program.inputs, *anatomy.division.shared)
        if last or anatomy.changed or not defers:
            return self.finish()
        deferred = PendingOutput(
            self, slot, anatomy.shape_of(slot, count_rows(self._inputs)), anatomy.forms[slot]
        )
        self._handed_out.append(weakref.ref(deferred))
        return deferred

    def join(self, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return self.add(None, function, args, kwargs, last=False) if self.is_open else None
        except Untileable:
            return None

    def finish(self) -> Any:
        """Compute the last call's result."""
        program, anatomy, inputs = self._program, self._anatomy, self._inputs
        if anatomy is None or not self.is_open:
            return None
        self._check_inputs()
        samples = count_rows(inputs)
        weights = sum(
            size_in_bytes(weight) for module in program.modules for weight in module.parameters(False)
        )
        size = self._settings.tile_size or anatomy.tile_size(program.inputs, samples, weights)
        self._passes = passes = Passes(program, anatomy, inputs, size, self._settings.spare_bytes)
        given = dict(zip(program.inputs, inputs, strict=True))
        with torch.enable_grad():
            # Backward needs an input as it was, and the caller needs it as the block leaves it.
            self._inputs = [each.clone() if slot in anatomy.changed else each for slot, each in given.items()]
            self._versions = list(map(version, self._inputs))
            made = [slot for slot in slots_in(anatomy.result) if slot not in given]
            self._values = compute(passes, self._inputs, [*made, *anatomy.changed])
            for slot in anatomy.changed:
                given[slot].copy_(self._values[slot])
        self._values |= given
        self._settings.on_computed(samples * (anatomy.saved_bytes - anatomy.bytes_of(program.inputs)))
        return filled(passes.result, self._values)

    def value_of(self, slot: Slot) -> Tensor:
        self.finish()
        if slot not in self._values:  # From the middle of the run, as for a skip connection.
            assert self._passes is not None
            self._check_inputs()
            self._values |= compute(self._passes, self._inputs, [slot])
        return self._values[slot]

    def compute_what_is_held(self) -> None:
        """What an attribute or a hook has kept may be read after the weights have changed."""
        for reference in self._handed_out:
            if (deferred := reference()) is not None:
                self.value_of(deferred.slot)

    def _check_inputs(self) -> None:
        if list(map(version, self._inputs)) != self._versions:
            raise LowmemError(
                f"An input of the tiled run {self._program.name} was modified by an inplace operation before "
                "the run was computed. Write that operation out of place (x = x + y), or name shorter runs."
            )
