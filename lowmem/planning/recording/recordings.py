"""The records of a model's calls. An input of a new shape gets a scaled record, and not a new rehearsal."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from lowmem._torch.hooks import is_observer
from lowmem._torch.modules import FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS, tree_of
from lowmem.base.nested import held_tensors, leaves_of
from lowmem.base.samples import count_rows
from lowmem.core.record import CallRecord
from lowmem.planning.recording.rehearsal import Batch, Rehearser, Scene

_LARGEST_SWITCH, _MOST_SWITCHINGS = 64, 8
MOST_GROWTH = 2.5  # Scaling further would be too rough.
_STEP = 1.03  # Sizes are rounded up by this factor, so that similar shapes share a plan.
_MOST_COMPARED = 12  # More tensors than this are a list of samples, which need not line up with another.


class InputSize(NamedTuple):
    """How large an input is: its first dimension, and the elements of each of its tensors."""

    rows: int
    elements: tuple[int, ...]

    @classmethod
    def of(cls, value: Any) -> "InputSize":
        tensors = held_tensors(value)
        return cls(count_rows(tensors), tuple(each.numel() for each in tensors if each.numel() != 1))

    def growth_to(self, other: "InputSize") -> tuple[float, float]:
        """At most how many times as large the other is, and how many times as long each of its samples."""
        ours, theirs = self.elements, other.elements
        if len(ours) != len(theirs) or not 0 < len(ours) <= _MOST_COMPARED:
            ours, theirs = (sum(ours),), (sum(theirs),)
        growth = max(max(1, after) / max(1, before) for before, after in zip(ours, theirs, strict=True))
        return _rounded(growth), _rounded(growth * self.rows / other.rows)


def _rounded(factor: float) -> float:
    return _STEP ** math.ceil(math.log(factor, _STEP) - 1e-9)


def _condition_of(root: nn.Module) -> Hashable:
    """What a loop may change between two calls. A new hook may keep activations, or forbid tiles."""
    parts = [vars(each) for each in tree_of(root)]
    hooks = (
        hook for each in parts for name in (FORWARD_HOOKS, FORWARD_PRE_HOOKS) for hook in each[name].values()
    )
    weights = (weight for each in parts for weight in each[PARAMETERS].values() if weight is not None)
    return sum(not is_observer(each) for each in hooks), sum(each.requires_grad for each in weights)


def _switches_in(inputs: Any) -> Hashable:
    """The arguments that may choose what a forward does, such as a depth or `output_attentions`."""
    arguments = leaves_of(inputs.value if isinstance(inputs, Batch) else inputs)
    found = [each for each in arguments if isinstance(each, int) and 0 <= each <= _LARGEST_SWITCH]
    return tuple(found) if len(found) <= _MOST_SWITCHINGS else ()


class Recordings:
    """For each module that the step calls from outside, the records of its calls.

    Attributes:
        scaled: Gives the same object for the same record and factors, so that it can key a plan.
    """

    def __init__(self) -> None:
        self._known: defaultdict[Hashable, list[tuple[InputSize, CallRecord]]] = defaultdict(list)
        self._switches: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self.scaled = lru_cache(maxsize=256)(CallRecord.scaled)

    @property
    def kinds(self) -> int:
        """How many kinds of call there have been, whatever their sizes."""
        return len(self._known)

    def record_of(self, scene: Scene, rehearser: Rehearser, *, exactly: bool = False) -> CallRecord:
        """With `exactly`, a record that is scaled from another size will not do."""
        device, size = rehearser.context.device, InputSize.of(scene.inputs)
        modes = scene.module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)
        kind = scene.module, scene.forward is None, modes, _condition_of(scene.module)
        # An argument with ever new values is a counter, and not a switch.
        values, switches = self._switches[kind], _switches_in(scene.inputs)
        if len(values) < _MOST_SWITCHINGS:
            values.add(switches)
        known = self._known[kind, switches if switches in values else None]
        factors = ((record, recorded.growth_to(size)) for recorded, record in known)
        usable = [
            self.scaled(record, *growth)
            for record, growth in factors
            if (growth == (1, 1) if exactly else growth[0] <= MOST_GROWTH)
        ]
        if not usable:
            known.append((size, rehearser.record(scene)[0]))
            usable = [self.scaled(known[-1][1], 1.0, 1.0)]
        return min(usable, key=lambda record: record.size)
