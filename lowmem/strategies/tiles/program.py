"""Describes what is tiled: a block's call, or a series of calls, with named slots in place of its tensors."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from inspect import isroutine
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modules import PARAMETERS
from lowmem.base.nested import copy_structure, leaves_of
from lowmem.errors import LowmemError
from lowmem.strategies.checkpoint.record import AutocastState

_SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MOST_SETTINGS = 256


class Untileable(LowmemError):
    """The error for a call whose tiles would not compute what the whole batch does. It says why."""


class Slot(str):
    """The name of a tensor: an input of the program, or a result of one of its steps."""

    __slots__ = ()


def filled(template: Any, values: dict[Slot, Tensor]) -> Any:
    return copy_structure(template, lambda leaf, _: values[leaf] if isinstance(leaf, Slot) else leaf)


@dataclass(frozen=True, eq=False)
class ProgramStep:
    """A module's call, or a function between two modules, with slots in its arguments."""

    module: nn.Module | None
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    autocast: AutocastState

    @cached_property
    def modules(self) -> list[nn.Module]:
        held = [self.module, *leaves_of(self.arguments)]
        return [inner for each in held if isinstance(each, nn.Module) for inner in each.modules()]

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """Whatever may steer the call, apart from its tensors."""
        leaves = [leaf if isinstance(leaf, _SETTINGS) else type(leaf) for leaf in leaves_of(self.arguments)]
        modes = tuple(map(_mode_of, self.modules))
        return self.module, self.function, tuple(self.arguments[1]), tuple(leaves), modes, self.autocast

    @cached_property
    def settings(self) -> Hashable:
        """The modules' plain attributes and their tensors' shapes, from which a slab's overlap follows."""
        known: dict[int, Any] = {}
        held = [value for module in self.modules for value in vars(module).values()]
        return tuple(_outline(each, 2, known) for each in (*held, *leaves_of(self.arguments)))


def _outline(value: Any, levels: int, known: dict[int, Any]) -> Hashable:
    """Only what is small and near is followed. A configuration that all modules share is read once."""
    if isinstance(value, _SETTINGS):
        return value
    if isinstance(value, Tensor):
        return value.shape
    if id(value) not in known:
        parts = () if isinstance(value, nn.Module) else getattr(value, "__dict__", value)
        parts = list(parts.values()) if isinstance(parts, dict) else parts
        is_followed = levels and isinstance(parts, tuple | list) and len(parts) <= _MOST_SETTINGS
        inner = tuple(_outline(each, levels - 1, known) for each in parts) if is_followed else ()
        known[id(value)] = type(value), value.__name__ if isroutine(value) else None, inner
    return known[id(value)]


def _mode_of(module: nn.Module) -> Hashable:
    # A rate counts only as on or off, so that one which is scheduled does not make every call new.
    switches = [bool(value) for value in vars(module).values() if isinstance(value, bool | float)]
    trained = [weight.requires_grad for weight in vars(module)[PARAMETERS].values() if weight is not None]
    return *switches, *trained


@dataclass(frozen=True, eq=False)
class Program:
    """A series of calls that can be run again on any tile of its inputs."""

    steps: tuple[ProgramStep, ...] = ()
    inputs: tuple[Slot, ...] = ()

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(module for step in self.steps for module in step.modules))

    @property
    def name(self) -> str:
        return "..".join(
            dict.fromkeys(type(step.module).__name__ for step in self.steps if step.module is not None)
        )

    def then(
        self,
        module: nn.Module | None,
        function: Callable[..., Any],
        arguments: tuple[Any, Any],
        given: list[Tensor],
    ) -> tuple["Program", list[Tensor]]:
        """This program with one more step, and the inputs that it adds to those `given` so far."""
        inputs = dict(zip(self.inputs, given, strict=True))
        template = _with_slots(arguments, inputs, f"input of step {len(self.steps)}")
        step = ProgramStep(
            module, function, template, AutocastState.now(each.device for each in inputs.values())
        )
        return Program((*self.steps, step), tuple(inputs)), list(inputs.values())[len(given) :]

    def run(
        self, inputs: Iterable[Tensor], *, watch_arguments: bool = False
    ) -> tuple[Any, dict[Slot, Tensor]]:
        """The last step's result, with slots for its tensors, and the tensor of every slot."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for index, step in enumerate(self.steps):
            args, kwargs = filled(step.arguments, values)
            before = leaves_of((args, kwargs)) if watch_arguments else []
            with step.autocast.restored():
                output = step.function(*args, **kwargs)
            if watch_arguments and list(map(id, leaves_of((args, kwargs)))) != list(map(id, before)):
                raise Untileable(
                    "it writes into an argument, such as a key-value cache, which use_cache=False turns off"
                )
            result = _with_slots(output, values, f"result of step {index}")
        return result, values


def _with_slots(structure: Any, values: dict[Slot, Tensor], origin: str) -> Any:
    """A copy with slots for its tensors. A tensor in `values` keeps its slot, and any other is added."""
    known, positions = {id(tensor): slot for slot, tensor in values.items()}, count()

    def to_slot(leaf: Any, _: bool) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in known:
            known[id(leaf)] = Slot(f"{origin}, number {next(positions)}")
            values[known[id(leaf)]] = leaf
        return known[id(leaf)]

    return copy_structure(structure, to_slot)


def slots_in(template: Any) -> list[Slot]:
    return list(dict.fromkeys(leaf for leaf in leaves_of(template) if isinstance(leaf, Slot)))
