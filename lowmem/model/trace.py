"""Runs a forward pass once, to learn which modules it calls and what each saves for backward."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.compiling import never_compiled
from lowmem._torch.modules import FORWARD_HOOKS
from lowmem._torch.tensors import version
from lowmem.base.nested import copy_structure, tensors_in
from lowmem.base.tensors import storage_of
from lowmem.errors import LowmemError
from lowmem.model.isolation import isolated
from lowmem.model.patching import patched


@dataclass(eq=False)
class Activation:
    """The memory of one tensor and its views. An in-place change makes it a new activation."""

    size: int
    overwritten: bool = False


@dataclass(eq=False)
class Operation:
    """A function that a module's own code applied to activations."""

    function: Any
    inputs: list[Activation]
    outputs: list[Activation]


@dataclass(eq=False)
class Call:
    """One call of a module. `body` has, in order, what its own code saved and the calls it made.

    `operations` is filled only on request. It holds the functions that ran after each number of calls.
    """

    module: nn.Module
    inputs: list[Activation] = field(default_factory=list)
    outputs: list[Activation] = field(default_factory=list)
    body: list["Activation | Call"] = field(default_factory=list)
    operations: dict[int, list[Operation]] = field(default_factory=dict)
    divisible: bool = True  # It is False if part of the call runs under someone else's checkpoint.

    @property
    def children(self) -> list["Call"]:
        return [event for event in self.body if isinstance(event, Call)]

    def saved(self) -> Iterator[Activation]:
        for event in self.body:
            if isinstance(event, Call):
                yield from event.saved()
            else:
                yield event

    def with_inner_calls(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.with_inner_calls()


def bytes_of(activations: Iterable[Activation]) -> int:
    """Their size in all, where each counts once."""
    return sum(activation.size for activation in set(activations))


class NeedsBackward(LowmemError):
    """The forward differentiates through itself, so it cannot be traced, as a trace saves no tensor."""


def trace(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, *, with_operations: bool = False
) -> Call:
    """Run `forward` once, in no more memory than inference, and undo all that it changed.

    Forward hooks are left out, since they often collect features, unless the forward needs them.
    """
    if any(vars(each)[FORWARD_HOOKS] for each in module.modules()):
        with suppress(Exception):
            return _trace(module, forward, args, kwargs, with_operations, with_hooks=False)
    return _trace(module, forward, args, kwargs, with_operations, with_hooks=True)


def _trace(
    module: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: Any,
    with_operations: bool,
    with_hooks: bool,
) -> Call:
    copies: list[Tensor] = []
    roots = [module, forward]

    def copy(leaf: Any, _: bool) -> Any:
        if not isinstance(leaf, Tensor):
            roots.append(leaf)
            return leaf
        # The model may change its inputs in place.
        copies.append(leaf.detach().requires_grad_(leaf.requires_grad).clone())
        return copies[-1]

    args, kwargs = copy_structure((args, kwargs), copy)
    with ExitStack() as stack:
        stack.enter_context(isolated(roots, {tensor.device for tensor in copies}))
        tracer = _Tracer(module, resident=[*copies, *module.parameters(), *module.buffers()])
        for inner in module.modules():
            if not with_hooks:
                vars(inner)[FORWARD_HOOKS] = {}
            if inner is not module:
                stack.enter_context(patched(inner, "forward", [partial(tracer.call, inner)]))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(tracer.pack, _refuse))
        if with_operations:
            stack.enter_context(_Operations(tracer))
        tracer.root.outputs = tracer.activations(forward(*args, **kwargs))
    return tracer.root


def _refuse(_: Any) -> Tensor:
    raise NeedsBackward(
        "The loss uses a tensor from the forward that lowmem traced, which a hook or a "
        "global variable must have kept. Keep only the latest call's tensors, or use CheckpointBlocks()."
    )


class _Tracer:
    """Builds the tree of calls while the forward runs."""

    def __init__(self, module: nn.Module, resident: list[Tensor]) -> None:
        self.root = Call(module)
        self._open = [self.root]
        self._resident = weakref.WeakSet(s for s in map(storage_of, resident) if s is not None)
        self._known: weakref.WeakKeyDictionary[Any, dict[int, Activation]] = weakref.WeakKeyDictionary()

    def activations(self, value: Any) -> list[Activation]:
        found = []
        for tensor in tensors_in(value):
            storage = storage_of(tensor)
            if storage is not None and storage not in self._resident:
                versions = self._known.setdefault(storage, {})
                for earlier, activation in versions.items():
                    activation.overwritten |= earlier != version(tensor)
                found.append(versions.setdefault(version(tensor), Activation(storage.nbytes())))
        return list(dict.fromkeys(found))

    def pack(self, tensor: Tensor) -> None:
        self._open[-1].body += self.activations(tensor)

    def note(self, operation: Operation) -> None:
        call = self._open[-1]
        call.operations.setdefault(len(call.children), []).append(operation)

    @never_compiled
    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if active_pack_hook() != self.pack:
            self._open[-1].divisible = False
            return forward(*args, **kwargs)
        call = Call(module, inputs=self.activations((args, kwargs)))
        self._open[-1].body.append(call)
        self._open.append(call)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._open.pop()
        call.outputs = self.activations(output)
        return output


class _Operations(TorchFunctionMode):
    """Tells the tracer of each function that returns an activation."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        inputs = self._tracer.activations((args, kwargs))
        output = func(*args, **(kwargs or {}))
        if outputs := self._tracer.activations(output):
            self._tracer.note(Operation(func, inputs, outputs))
        return output
