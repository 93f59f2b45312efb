"""Reads the state that the user's code keeps, to tell whether a forward changes it."""

import itertools
import pickle
from collections.abc import Hashable, Iterable
from numbers import Number
from typing import Any

from torch import Tensor, nn

from lowmem._torch.modes import has_values, without_dispatch_modes
from lowmem._torch.tensors import version
from lowmem.base.randomness import generator_state, generator_types, global_generators
from lowmem.base.tensors import is_plain
from lowmem.model.reach import is_followed, reach_of

_LARGEST_COMPARED = 2**16


class PythonState:
    """The counters, tensors and collections that some objects can reach, at one moment.

    `by_value` compares the values of small tensors. It also leaves out what a forward rarely reads
    again, or may rightly advance: logs that grow, tensors with a graph, and random generators.
    `is_sharded` leaves out the parameters, which each forward then swaps for gathered ones.
    """

    def __init__(self, roots: Iterable[Any], by_value: bool, is_sharded: bool = False) -> None:
        self._by_value, self._is_sharded = by_value, is_sharded
        self._entries: dict[Hashable, tuple[str, Any]] = {}
        self._met: list[tuple[Any, str, int]] = [(root, "its state", 0) for root in roots]
        for generator in global_generators():
            self._note_generator(generator)
        seen = set()
        for value, name, depth in self._met:  # It grows meanwhile, and keeps the ids in use.
            if id(value) not in seen and not issubclass(type(value), Tensor):
                seen.add(id(value))
                self._look_into(value, name, depth)

    def changes_since(self, earlier: "PythonState") -> dict[Hashable, str]:
        """The name of each part that is new or has changed."""
        return {key: entry[0] for key, entry in self._entries.items() if entry != earlier._entries.get(key)}  # noqa: SLF001

    def _look_into(self, value: Any, name: str, depth: int) -> None:
        places, others, depth = reach_of(value, depth)
        self._met += [(other, name, depth) for other in others]
        for index, place in enumerate(places):
            self._note((id(value), index), place.named(), name, depth)
        kind = type(value)
        if issubclass(kind, tuple):
            self._note(id(value), list(enumerate(value)), name, depth)
        elif issubclass(kind, generator_types()):
            self._note_generator(value)
        elif kind is itertools.count:
            self._entries[id(value)] = name, repr(value)
        elif (kind.__module__, kind.__name__) == ("numpy", "ndarray") and value.nbytes <= _LARGEST_COMPARED:
            self._entries[id(value)] = name, value.tobytes()

    def _note(self, owner: Hashable, items: list[tuple[Any, Any]], name: str, depth: int) -> None:
        if not self._by_value:
            self._entries[owner] = name, len(items)
        for key, value in items if is_followed(items) else ():
            label = repr(key) if isinstance(key, str) else name
            if issubclass(type(value), Number):
                self._entries[owner, key] = label, repr(value)
            elif not (value is None or type(value) is str):
                self._met.append((value, label, depth))
            if issubclass(type(value), Tensor) and not (self._by_value and value.grad_fn):
                self._entries[owner, key] = label, self._digest(value)

    def _note_generator(self, generator: Any) -> None:
        if not self._by_value:
            with without_dispatch_modes():
                state = generator_state(generator)
                plain = state.tolist() if isinstance(state, Tensor) else state
            self._entries[id(generator)] = "a random generator", pickle.dumps(plain)

    def _digest(self, tensor: Tensor) -> Any:
        if nn.parameter.is_lazy(tensor) or (self._is_sharded and isinstance(tensor, nn.Parameter)):
            return None
        is_constant = is_plain(tensor) and has_values(tensor) and not tensor.requires_grad
        if not (self._by_value and is_constant and tensor.nbytes <= _LARGEST_COMPARED):
            return id(tensor), version(tensor)
        with without_dispatch_modes():
            return pickle.dumps(tensor.tolist())
