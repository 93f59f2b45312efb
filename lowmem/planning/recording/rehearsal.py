"""Rehearses a model's forward in isolation, and makes a record of it."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from lowmem._torch.autograd import next_sequence_number
from lowmem._torch.modes import quiet_fake_tensors, without_dispatch_modes
from lowmem._torch.modules import child_slots
from lowmem._torch.tensors import is_weight, version
from lowmem.base.devices import is_out_of_memory
from lowmem.base.findings import Finding, collecting_findings
from lowmem.base.nested import copy_batch, leaves_of, tensors_in, to_device
from lowmem.base.samples import count_rows
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.core import deferred
from lowmem.core.claims import Claims
from lowmem.core.record import CallRecord, RecordedCall, Timeline, Work
from lowmem.core.strategy import Context, Strategy
from lowmem.loss.objective import call_model, find_loss
from lowmem.measuring.calibration import Rates
from lowmem.model.blocks import has_forward, outer_modules
from lowmem.model.compiling import all_eager
from lowmem.model.isolation import isolated
from lowmem.model.patching import chain, patched, remove_patches
from lowmem.planning.recording.backward_model import BackwardModel
from lowmem.planning.recording.tape import Tape
from lowmem.step.setup import Setup

_FEW_BLOCKS, _MOST_OPENED_TWICE, _MOST_OPENED, _LARGE_INPUT = 4, 12, 48, 2**20
_COPIES_IN_A_LOSS = 2  # Beside the output and its gradient, cross-entropy holds two tensors of that size.


@dataclass(frozen=True)
class Scene:
    """A forward to rehearse: `run(inputs)`, which calls `module` and no code of the user's outside it.

    Attributes:
        forward: The module's method as it was before lowmem and then a host wrapped it.
    """

    module: nn.Module
    run: Callable[[Any], Any]
    inputs: Any
    forward: Callable[..., Any] | None = None

    @property
    def differentiates_inputs(self) -> bool:
        """A physics-informed loss or a gradient penalty asks for the gradient of an input of its own."""
        return any(
            each.requires_grad and each.is_leaf and not is_weight(each) for each in tensors_in(self.inputs)
        )


def scene_of_batch(setup: Setup, batch: Any) -> Scene | None:
    """The step's forward, without a loss of the user's. None if a function of the user's calls the model."""
    model, objective = setup.model, setup.objective
    if objective.outer_function(model) is not None:
        return None
    if objective.calls_only(model):
        return Scene(model, lambda moved: objective(model, moved.value, _directly).loss, Batch(batch))
    return Scene(model, lambda moved: objective.output_of(model, moved.value), Batch(batch))


def scene_with_loss(setup: Setup, batch: Any, inference: bool = False) -> Scene:
    """The step's forward with all of the user's code around it, which only a trial may run."""
    model, objective = setup.model, setup.objective

    def forward(moved: Batch) -> Any:
        if not inference or objective.loss_fn is not None:
            return objective(model, moved.value, _directly).loss
        if objective.forward_fn is not None:
            return objective.forward_fn(model, moved.value)
        return call_model(model, moved.value, "")

    return Scene(model, forward, Batch(batch))


def _directly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@dataclass(frozen=True)
class Rehearser:
    """Rehearses the forwards of one model under the user's strategies.

    Attributes:
        largest: The most bytes that one floating-point tensor may take in a rehearsal.
        dry_mode: The fake mode of the model's tensors, if they are a dry run's. Nothing is then allocated.
    """

    context: Context
    given: Sequence[Strategy]
    rates: Rates
    largest: float
    dry_mode: Any = None

    def record(self, scene: Scene, added: Sequence[Strategy] = ()) -> tuple[CallRecord, list[Finding]]:
        """The record, and what the strategies found. Values are made up only if the model can take that."""
        try:
            with _without_garbage_collection():
                return self._record(scene, added, self.largest)
        except Exception as error:
            if is_out_of_memory(error):
                raise
        return self._record(scene, added, math.inf)

    def record_of_nothing(self) -> CallRecord:
        """For a step that calls no module with children."""
        return self._record(Scene(nn.Identity(), lambda _: None, ()), (), math.inf)[0]

    def try_on(self, scene: Scene, added: Sequence[Strategy]) -> None:
        """Run the forward with true values, and let it raise."""
        tape = self._tape(scene, math.inf)
        with self._staged(scene, added, tape) as (run, inputs, _):
            tape.is_noting = True
            run(inputs)

    def _tape(self, scene: Scene, largest: float) -> Tape:
        weights = [*scene.module.parameters(), *scene.module.buffers()]
        return Tape(self.context.device, self.rates, largest, weights, self.dry_mode)

    def _record(
        self, scene: Scene, added: Sequence[Strategy], largest: float
    ) -> tuple[CallRecord, list[Finding]]:
        tape = self._tape(scene, largest)
        marks = _Marks(self.context.model, tape)
        with self._staged(scene, added, tape, marks, plainly=largest < math.inf) as (run, inputs, findings):
            first_node, tape.is_noting = next_sequence_number(), True
            output = run(inputs)
            tape.is_noting = False
            results = [each for each in leaves_of(output) if isinstance(each, Tensor) and each.requires_grad]
            loss = find_loss(output)
            sees_loss = isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad
            sees_loss = sees_loss or bool(results and all(each.numel() == 1 for each in results))
            results = [each for each in results if each.numel() == 1 or not sees_loss]
            results = [each for each in results if not isinstance(each, deferred.Deferred)]
            edges = list(map(get_gradient_edge, results))  # In an older torch, only they keep the graph.
            roots = [(edge.node, edge.output_nr) for edge in edges]
            unseen = _add_loss_block(tape, [] if sees_loss else list(_main_outputs(output)))
            del output, results, loss
            tape.close()
            names: dict[Tensor, str] = {
                each: name for name, each in self.context.model.named_parameters() if each.requires_grad
            }
            forward_starts = [*(block.tick for block in tape.blocks), tape.tick + 1]
            backward = BackwardModel(tape, list(dict.fromkeys(roots)), first_node, names)
            gradients = backward.gradients
        tape.buffers[unseen[1]].savers.append((len(tape.blocks) - 1, backward.starts[-1] + 1, ""))
        timeline = Timeline(
            tape.buffers,
            marks.calls(),
            gradients,
            forward_starts,
            backward.starts,
            tape.tick + 1,
            unseen,
            tape.score_sides,
            sees_loss,
            tape.is_differentiated,
            [block.locality for block in tape.blocks],
        )
        work = Work(*(np.array([getattr(block, name) for block in tape.blocks]) for name in Work._fields))
        return CallRecord(timeline, np.array([float(each.bytes) for each in tape.buffers]), work), findings

    @contextmanager
    def _staged(
        self,
        scene: Scene,
        added: Sequence[Strategy],
        tape: Tape,
        marks: "_Marks | None" = None,
        plainly: bool = False,
    ) -> Iterator[tuple[Callable[[Any], Any], Any, list[Finding]]]:
        """The strategies get parts of their own, so that those in use count and learn nothing here."""
        device, strategies = self.context.device, [*self.given, *added]
        others = [leaf for leaf in leaves_of(scene.inputs) if not isinstance(leaf, Tensor)]
        with ExitStack() as stack:
            findings = stack.enter_context(collecting_findings())
            for context in (without_dispatch_modes(), all_eager(), quiet_fake_tensors()):
                stack.enter_context(context)
            if torch.is_inference_mode_enabled():  # Operators would reach the tape whole, without rules.
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            if self.dry_mode is not None:
                stack.enter_context(self.dry_mode)
            stack.enter_context(isolated([scene.module, *strategies, *others], [device]))
            remove_patches(scene.module)
            if scene.forward is not None:
                vars(scene.module)["forward"] = scene.forward
            claims, inside = Claims(strategies, self.context), set(scene.module.modules())
            for (module, name), wrappers in claims.wrappers().items():
                if module in inside:
                    stack.enter_context(patched(module, name, wrappers))
            if marks is not None:
                marks.install(stack, scene.module)
            # The cache of cast weights must neither serve the rehearsal nor keep its tensors.
            dtype = claims.parts.autocast or torch.get_autocast_dtype(device.type)
            casts = claims.parts.autocast is not None or torch.is_autocast_enabled(device.type)
            stack.enter_context(torch.autocast(device.type, dtype, casts, cache_enabled=False))
            inputs = copy_batch(scene.inputs, partial(_stand_in, tape, plainly))
            stack.enter_context(saved_tensors_hooks(tape.pack, tape.unpack))
            stack.enter_context(tape)
            inputs = to_device(inputs, device) if isinstance(scene.inputs, Batch) else inputs
            yield chain(claims.around_forward, scene.run), inputs, findings


@dataclass(frozen=True)
class Batch:
    """Inputs that have yet to be moved to the device."""

    value: Any


class _Alias(torch.autograd.Function):
    """Gives a tensor a graph without copying it. It arrives in a list, so that it stays writable."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: list[Tensor]) -> Tensor:
        return tensor[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def _stand_in(tape: Tape, plainly: bool, leaf: Tensor) -> Tensor:
    """The same memory, with a graph and a version of its own. A subclass could not wrap a fake tensor."""
    if isinstance(leaf, nn.Parameter):
        return leaf
    if not is_plain(leaf) or leaf.is_inference():
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    tape.protect(leaf)
    alias = leaf.as_subclass(Tensor).data if plainly else leaf.data
    if leaf.is_leaf:
        return alias.requires_grad_(leaf.requires_grad)
    return _Alias.apply(torch.empty(0, requires_grad=True), [alias])


def _main_outputs(output: Any) -> Iterator[Tensor]:
    """Those that a loss is likely to read, which leaves out a key-value cache."""
    return (each for each in tensors_in(output) if each.requires_grad and not each.is_nested)


def _add_loss_block(tape: Tape, outputs: list[Tensor]) -> tuple[int, int]:
    """A last block for the caller's loss. Returns the two buffers whose sizes are learned from real steps."""
    tape.begin_block(next_sequence_number())
    tape.tick += 1
    end = tape.tick + 2  # The loss's backward has two ticks too.
    for each in outputs:
        tape.add(
            _COPIES_IN_A_LOSS * each.numel() * max(4, each.element_size()), each.shape, each.dtype, True, end
        )
    working, saved = (tape.add(0, (), torch.uint8, grows=True, last=last) for last in (end, tape.tick))
    return tape.buffers.index(working), tape.buffers.index(saved)


class _Marks:
    """The wrapper that divides the tape into blocks, and notes each module's call."""

    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self._tape, self._model = tape, model
        self._names = {module: name for name, module in model.named_modules()}
        self._calls: list[RecordedCall] = []
        self._previous: RecordedCall | None = None
        self._next_slots: dict[str, dict[str, tuple[str, Any]]] = {}

    def install(self, stack: ExitStack, root: nn.Module) -> None:
        self._stack, outer = stack, outer_modules(root)
        self._marked = set(outer)
        closed = [each for each in outer if not self._marked.issuperset(each.children())]
        self._is_small = len(closed) <= _FEW_BLOCKS
        self._levels = dict.fromkeys(
            closed, 2 if len(closed) <= _MOST_OPENED_TWICE else int(len(closed) <= _MOST_OPENED)
        )
        self._mark(outer)

    def _mark(self, modules: Iterable[nn.Module]) -> None:
        for module in filter(has_forward, modules):
            self._stack.enter_context(patched(module, "forward", [partial(self.call, module)]))

    def _open(self, module: nn.Module, input_bytes: int) -> None:
        """A plan may treat a block's parts apart, where that is worth a longer calculation."""
        if (levels := self._levels.pop(module, 0)) and (self._is_small or input_bytes >= _LARGE_INPUT):
            children = [each for each in module.children() if each not in self._marked]
            self._marked.update(children)
            self._levels |= dict.fromkeys(children, levels - 1)
            self._mark(children)

    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tape = self._tape
        call = RecordedCall(self._names.get(module, ""), module, tape.boundary())
        if self._previous is not None and (name := self._as_sibling(self._previous.name, module)):
            call.name, self._previous.following = name, call
        call.is_opaque = tape.is_hidden or not torch.is_grad_enabled()
        inputs, self._previous = list(tensors_in((args, kwargs))), None
        versions, rows = list(map(version, inputs)), count_rows(inputs)
        call.input_bytes = sum(map(size_in_bytes, inputs))
        call.input_shape = tuple(inputs[0].shape) if inputs and not inputs[0].is_nested else ()
        self._calls.append(call)
        self._open(module, call.input_bytes)
        output = forward(*args, **kwargs)
        call.end, self._previous = tape.boundary(), call
        call.overwrites_input = versions != list(map(version, inputs))
        lengths = [each.shape[:1] for each in tensors_in(output) if each.requires_grad and not each.is_nested]
        call.rows = rows if lengths and set(lengths) == {(rows,)} else 1
        return output

    def calls(self) -> list[RecordedCall]:
        counts = Counter(call.module for call in self._calls)
        opaque = [call for call in self._calls if call.is_opaque and call.end > call.start]
        starts = np.array([call.start for call in opaque])
        for call in self._calls:
            blocks = self._tape.blocks[call.start : call.end]
            call.is_shared, call.norms = counts[call.module] > 1, sum(block.norms for block in blocks)
            call.draws_noise = any(block.draws_noise for block in blocks)
            call.is_opaque |= bool(((call.start <= starts) & (starts < call.end)).any())
        return self._calls

    def _as_sibling(self, previous: str, module: nn.Module) -> str | None:
        """The module's name, if it is registered right after `previous`."""
        parent, dot, slot = previous.rpartition(".")
        if parent not in self._next_slots:
            slots = [
                each for each in child_slots(self._model.get_submodule(parent)).items() if each[1] is not None
            ]
            self._next_slots[parent] = {name: after for (name, _), after in pairwise(slots)}
        name, sibling = self._next_slots[parent].get(slot, ("", None))
        return f"{parent}{dot}{name}" if sibling is module else None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A rehearsal's many short-lived objects would start full collections, which take longer than it does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
