"""Tiles a run of sibling modules as one program, although the model's own forward calls them one by one.

Each call but the last returns a tensor that has a shape and no memory. Whatever reads it, other than
the run itself, has it computed first. So the choice of runs affects only memory, never the result.
"""

import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.hooks import observer
from lowmem._torch.modes import DisableTorchFunction, DisableTorchFunctionSubclass
from lowmem._torch.tensors import is_weight, make_wrapper_subclass, version
from lowmem.base.nested import copy_structure, leaves_of, map_tensors, tensors_in
from lowmem.base.samples import count_rows
from lowmem.base.tensors import size_in_bytes
from lowmem.errors import LowmemError
from lowmem.model.compiling import has_compiled_parts, stops_compiling
from lowmem.strategies.checkpoint.checkpointer import Checkpointer
from lowmem.strategies.checkpoint.scope import current_scope, ended_by, without_glue
from lowmem.strategies.tiles.passes import Passes
from lowmem.strategies.tiles.program import Program, Slot, Untileable, filled, slots_in
from lowmem.strategies.tiles.sandbox import has_inner_hooks
from lowmem.strategies.tiles.slabs.cut import Slabs, find_slabs
from lowmem.strategies.tiles.tileability import (
    MOST_REMEMBERED,
    ProgramFacts,
    SampleExaminer,
    TensorSpec,
    is_ordinary,
)

_PROPERTIES = "shape ndim dtype device layout requires_grad is_cuda is_nested is_sparse _base"
_READ_NO_VALUES = (
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.element_size),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
)
# Functions that may join a run between its modules. They take no argument that holds the batch's size.
_ACTIVATIONS = "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardtanh hardsigmoid softplus"
_OTHERS = "sigmoid tanh dropout dropout1d dropout2d dropout3d interpolate flatten contiguous"
_POOLS = [f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)]
_JOINING = frozenset([*_ACTIVATIONS.split(), *_OTHERS.split(), *_POOLS])
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
FEW_SAMPLES, _LARGE_INPUT = 4, 2**18
_THICKEST = 0.7


class Tiler:
    """Adds each tiled call to the run that it continues, or to a new one."""

    def __init__(self, checkpointer: Checkpointer, tile_size: int | None, dim: int | None) -> None:
        self.checkpointer, self.tile_size, self.dim = checkpointer, tile_size, dim
        self.graph_breaks = checkpointer.graph_breaks
        self._by_samples = SampleExaminer()
        self._verdicts: dict[Hashable, ProgramFacts | str] = {}
        self._run: _TiledRun | None = None
        self.pending: weakref.WeakValueDictionary[int, PendingOutput] = weakref.WeakValueDictionary()

    @stops_compiling
    def around_forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.checkpointer.around_forward(partial(self.finishing, call), *args, **kwargs)

    def finishing(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call, and leave no output pending."""
        try:
            with ended_by(self._leave_none_pending):
                return self._leave_none_pending(call(*args, **kwargs))
        finally:
            self._run, self.pending = None, weakref.WeakValueDictionary()

    def _leave_none_pending(self, value: Any) -> Any:
        self.finish()
        held, self.pending = self.pending, weakref.WeakValueDictionary()
        # What an attribute or a hook has kept may be read after the parameters have changed.
        computed(list(held.values()))
        return computed(value)

    def finish(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish()

    def carries_on(self, args: Any, kwargs: Any) -> bool:
        """Whether a call with these arguments takes an output of the open run."""
        if self._run is None or not self._run.is_open:
            return False
        return any(
            isinstance(leaf, PendingOutput) and leaf.run is self._run for leaf in leaves_of((args, kwargs))
        )

    def cuts_slabs(self, arguments: Any) -> bool:
        """Whether to cut inside the samples: since the user said so, or there are too few of them."""
        first = next(
            (each for each in tensors_in(arguments) if not (each.is_nested or is_weight(each))), None
        )
        if first is None or first.ndim < 2 or self.dim is not None:
            return self.dim is not None and (first is None or self.dim not in (0, -first.ndim))
        is_large = size_in_bytes(first) >= _LARGE_INPUT or (len(first) == 1 and torch.is_grad_enabled())
        return self.tile_size is None and len(first) < FEW_SAMPLES and is_large

    def fits_one_tile(self, args: Any, kwargs: Any) -> bool:
        """Whether there is nothing to split, as in the last batch of an epoch."""
        return not self.cuts_slabs((args, kwargs)) and count_rows((args, kwargs)) <= (self.tile_size or 1)

    def examine(self, program: Program, inputs: list[Tensor]) -> ProgramFacts:
        """How to cut these inputs. It raises Untileable if there is no way."""
        if not all(map(is_ordinary, inputs)):
            raise Untileable("it takes a sparse, nested or otherwise special tensor")
        kinds = tuple(
            (each.device, each.shape, each.dtype, each.requires_grad, is_weight(each)) for each in inputs
        )
        settings = tuple(step.settings for step in program.steps) if self.cuts_slabs(inputs) else ()
        key = tuple(step.signature for step in program.steps), settings, kinds, torch.is_grad_enabled()
        if len(self._verdicts) > MOST_REMEMBERED:
            self._verdicts = {}
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._facts_of(program, inputs)
            except Untileable as reason:
                self._verdicts[key] = str(reason)
        if isinstance(verdict := self._verdicts[key], str):
            raise Untileable(verdict)
        if isinstance(verdict.cut, Slabs) and verdict.cut.holds_once:
            del self._verdicts[key]
        return verdict

    def _facts_of(self, program: Program, inputs: list[Tensor]) -> ProgramFacts:
        if not self.cuts_slabs(inputs):
            return self._by_samples(program, inputs)
        has_samples = self.dim is None and count_rows(inputs[:1]) > 1 and torch.is_grad_enabled()
        with suppress(Untileable) if has_samples else nullcontext():
            facts = find_slabs(program, inputs, self.dim, self.tile_size)
            if not has_samples or facts.cut.units > len(inputs[0]):
                return facts
        return self._by_samples(program, inputs)

    def call(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        *,
        last: bool,
        spare_bytes: int = 0,
        must_save: bool = False,
    ) -> Any:
        """Tile a call, or raise Untileable. Unless it is the `last` of its run, its output is pending.

        With `must_save`, slabs that would not be much smaller than the whole are refused too.
        """
        if has_compiled_parts(module):
            self.graph_breaks.say_that_a_strategy_stops_compiling()
        if (scope := current_scope()) is not None:
            scope.close()
        try:
            with without_glue():
                if self._run is not None and self.carries_on(args, kwargs):
                    with suppress(Untileable):  # It may still be tiled by itself.
                        return self._run.add(module, forward, args, kwargs, last=last)
                self.finish()
                self._run = _TiledRun(self, spare_bytes, must_save)
                return self._run.add(module, forward, args, kwargs, last=last)
        finally:
            if self._run is not None and not self._run.is_open:
                self._run = None  # It would keep its outputs alive.


class _TiledRun:
    """A program that grows call by call as the model's forward runs, and is computed when it ends."""

    def __init__(self, tiler: Tiler, spare_bytes: int, must_save: bool) -> None:
        self._tiler, self._spare_bytes, self._must_save = tiler, spare_bytes, must_save
        self.has_graph = torch.is_grad_enabled()
        self._program = Program()
        self._inputs: list[Tensor] = []
        self._versions: list[int] = []
        self._facts: ProgramFacts | None = None
        self._passes: Passes | None = None
        self._values: dict[Slot, Tensor] = {}

    @property
    def is_open(self) -> bool:
        return self._passes is None

    def add(
        self, module: nn.Module | None, function: Callable[..., Any], args: Any, kwargs: Any, *, last: bool
    ) -> Any:
        """The call's result. If the call cannot be tiled, this raises Untileable and the run is as it was."""
        if module is not None and has_inner_hooks(module):
            raise Untileable("a module inside it has a hook, which would be handed tiles")

        def resolve(leaf: Any, _: bool) -> Any:
            if isinstance(leaf, PendingOutput):
                return leaf.slot if leaf.run is self else leaf.run.value_of(leaf.slot)
            return leaf

        program, added = self._program.then(
            module, function, copy_structure((args, kwargs), resolve), self._inputs
        )
        facts = self._tiler.examine(program, [*self._inputs, *added])
        if self._must_save and isinstance(facts.cut, Slabs) and facts.cut.share > _THICKEST:
            raise Untileable("its slabs would overlap too much")
        self._program, self._facts = program, facts
        self._inputs += added
        self._versions += map(version, added)
        slot = facts.result
        defers = isinstance(slot, Slot) and slot not in (*program.inputs, *facts.shared)
        if last or facts.changed or not defers:
            return self.finish()
        pending = PendingOutput(self, slot, facts.cut.shape(slot, None), facts.specs[slot])
        self._tiler.pending[id(pending)] = pending
        return pending

    def join(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A function's result as part of the run, or None if it cannot be part of it."""
        try:
            return self.add(None, function, args, kwargs, last=False) if self.is_open else None
        except Untileable:
            return None

    def finish(self) -> Any:
        """Compute the last call's result."""
        program, facts, inputs = self._program, self._facts, self._inputs
        if facts is None or not self.is_open:
            return None
        self._check_inputs()
        parameters = (each for module in program.modules for each in module.parameters(recurse=False))
        parameter_bytes = sum(map(size_in_bytes, parameters))
        size = self._tiler.tile_size or facts.tile_size(program.inputs, parameter_bytes)
        size = 1 if isinstance(facts.cut, Slabs) else size
        self._passes = passes = Passes(program, facts, inputs, size, self._spare_bytes, self.has_graph)
        given = dict(zip(program.inputs, inputs, strict=True))
        with torch.set_grad_enabled(self.has_graph):
            # Backward needs an input as it was, and the caller needs it as the block leaves it.
            self._inputs = [each.clone() if slot in facts.changed else each for slot, each in given.items()]
            self._versions = list(map(version, self._inputs))
            made = [slot for slot in slots_in(facts.result) if slot not in given]
            self._values = passes.compute(self._inputs, [*made, *facts.changed])
            for slot in facts.changed:
                given[slot].copy_(self._values[slot])
        self._values |= given
        self._tiler.checkpointer.note_tiled(
            facts.cut.units * (facts.saved_bytes - facts.bytes_of(program.inputs))
        )
        return filled(passes.result, self._values)

    def value_of(self, slot: Slot) -> Tensor:
        self.finish()
        if slot not in self._values:  # It is from the middle of the run, as for a skip connection.
            assert self._passes is not None
            self._check_inputs()
            self._values |= self._passes.compute(self._inputs, [slot])
        return self._values[slot]

    def _check_inputs(self) -> None:
        if list(map(version, self._inputs)) != self._versions:
            raise LowmemError(
                f"An input of the tiled run {self._program.name} was modified by an inplace operation before "
                "the run was computed. Write that operation out of place (x = x + y), or name shorter runs."
            )


def may_join(function: Any) -> bool:
    return getattr(function, "__name__", "").rstrip("_") in _JOINING


class PendingOutput(Tensor):
    """An output from the middle of a run, which has the whole batch's shape and no memory."""

    run: _TiledRun
    slot: Slot

    @staticmethod
    def __new__(cls, run: _TiledRun, slot: Slot, shape: tuple[int, ...], spec: TensorSpec) -> "PendingOutput":
        trains = spec.requires_grad and run.has_graph
        with DisableTorchFunction():
            made = make_wrapper_subclass(
                cls, shape, dtype=spec.dtype, device=spec.device, requires_grad=trains
            )
            if trains:
                made.register_hook(_refuse_gradient)
        made.run, made.slot = run, slot
        return made

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READ_NO_VALUES:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        runs = [each.run for each in tensors if isinstance(each, PendingOutput) and each.run.is_open]
        joins = runs and runs[0].has_graph == torch.is_grad_enabled()
        # A skip connection joins as one more input.
        joins = joins and (func in _CONCATENATIONS or (may_join(func) and len(tensors) == 1))
        if joins and (result := runs[0].join(func, args, kwargs)) is not None:
            return result
        return func(*computed(args), **computed(kwargs))

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise _unseen()


def computed(value: Any) -> Any:
    """The same structure, with real tensors in place of pending ones."""
    return map_tensors(
        lambda each: each.run.value_of(each.slot) if isinstance(each, PendingOutput) else each, value
    )


@observer
def _refuse_gradient(_: Tensor) -> None:
    raise _unseen()


def _unseen() -> LowmemError:
    return LowmemError(
        "A custom autograd Function or compiled code took a tensor from the middle of a tiled run of layers, "
        "where the whole batch's values never exist. Name blocks in CheckpointTiles(...) that end before "
        "it, or put it in a module of its own."
    )
