"""Copies of modules' attributes, which are made once and serve for as long as the modules stay the same.

Copying a block's many small tables would take longer than its forward. Seeing that none has changed is quick.
"""

import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from lowmem._torch.compiling import is_compiled
from lowmem._torch.modules import BUFFERS, CHILDREN, FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS, tree_of
from lowmem.base.nested import blank_like
from lowmem.base.randomness import generator_types, has_cudnn_dropout
from lowmem.model.patching import beneath
from lowmem.model.replay.leaks import user_code_of
from lowmem.model.replay.mutation_scan import may_write_weights

_BOOKKEEPING = frozenset(vars(nn.Module()))
_MOST_PARTS = 32
_MOST_WATCHED = 1000  # A longer collection is quicker to copy than to compare.
_NO_GENERATORS = {dict, OrderedDict, set, tuple, bool, int, float, str, type(None)}
_PLAIN_VALUES = (int, float, str, tuple, type(None))

_Place = tuple[Any, Any]  # A collection, and a key or index in it.


class _Hole:
    """Stands for a tensor in a copy, which so keeps no tensor alive."""

    __slots__ = ()


_HOLE = _Hole()


class _Watch:
    """Tells whether some collections still hold the same objects. Others must keep those alive."""

    def __init__(self, tables: list[dict[str, Any]], collections: list[Any]) -> None:
        # Most are tables of hooks, and empty, which is quicker to see than a length.
        self._empty = [each for each in (*tables, *collections) if not each]
        self._filled = list(filter(None, (*tables, *collections)))
        self._lengths = list(map(len, self._filled))
        mappings = (each for each in collections if isinstance(each, Mapping))
        self._views = [
            *(each.values() for each in chain(tables, mappings) if each),
            *filter(None, collections),
        ]
        self._ids = self._read() if max(self._lengths, default=0) <= _MOST_WATCHED else None

    def _read(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._views)))

    @property
    def has_same_lengths(self) -> bool:
        return (
            self._ids is not None and not any(self._empty) and list(map(len, self._filled)) == self._lengths
        )

    @property
    def has_same_objects(self) -> bool:
        return self._read() == self._ids


class _Copy:
    """Each `__dict__` with its own collections and small objects, and with holes for its tensors.

    What the modules share stays shared.

    Attributes:
        holes: For each tensor, the number of its `__dict__`, its place there, and its place in the copy.
        objects: Each small object that was copied, with its `__dict__`.
        shared: The ids of the objects that were not copied. A copy of this copy must leave them out too.
    """

    def __init__(self, originals: Iterable[dict[str, Any]], shared: Iterable[int] = ()) -> None:
        self.shared = set(shared)
        self.holes: list[tuple[int, _Place, _Place]] = []
        self.dicts: list[dict[str, Any]] = []
        self.objects: list[tuple[Any, Any]] = []
        self._tables: list[tuple[Any, Any]] = []
        self._collections: list[tuple[Any, Any]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}
        for original in originals:
            self.dicts.append(self._of_module(original))

    def watch(self, *, the_copy: bool) -> _Watch:
        return _Watch(*([pair[the_copy] for pair in each] for each in (self._tables, self._collections)))

    def _of_module(self, original: dict[str, Any]) -> dict[str, Any]:
        copied = dict(original)
        self._tables.append((original, copied))
        for name, value in original.items():
            if name not in _BOOKKEEPING:
                self._follow(original, copied, name, levels=2)
            elif isinstance(value, dict):  # Empty ones too, since a first call may register hooks.
                copied[name] = value.copy()
                # A ModuleDict's children may change their names alone.
                (self._collections if name == CHILDREN else self._tables).append((value, copied[name]))
                for key in value if name in (PARAMETERS, BUFFERS) else ():
                    self._follow(value, copied[name], key, levels=0)
        return copied

    def _follow(self, original: Any, copied: Any, key: Any, levels: int) -> None:
        """Only what is small and near is followed, as a module may also refer to a dataset or a trainer."""
        value = copied[key]
        if isinstance(value, _PLAIN_VALUES):
            return
        if value is _HOLE or isinstance(value, Tensor):
            copied[key] = _HOLE
            self.holes.append((len(self.dicts), (original, key), (copied, key)))
        elif levels and id(value) not in self.shared:
            copied[key] = self._copies[id(value)][1] if id(value) in self._copies else self._of(value, levels)

    def _of(self, value: Any, levels: int) -> Any:
        if _is_plain_collection(value):
            twin, parts = (copied := value.copy()), value
        elif (
            len(parts := getattr(value, "__dict__", ())) <= _MOST_PARTS
            and (twin := blank_like(value)) is not None
        ):
            (copied := vars(twin)).update(parts)
            self.objects.append((value, parts))
        else:
            if parts == {}:  # It is followed once it has attributes.
                self._collections.append((parts, parts))
            self.shared.add(id(value))
            return value
        self._copies[id(value)] = value, twin
        self._collections.append((parts, copied))
        if isinstance(copied, dict | list) and len(copied) <= _MOST_PARTS:
            for key in list(copied) if isinstance(copied, dict) else range(len(copied)):
                self._follow(parts, copied, key, levels - 1)
        return twin


class Attributes:
    """The attributes, modes and hooks of some modules and all beneath them, apart from their tensors.

    Attributes:
        owners: The module of each of `tensors()`.
        is_parameter: For each of those, whether it is one of its module's parameters.
        may_be_written: For each of those, whether its module's code, or the parent's, writes to weights.
        may_be_state: For each of those, whether it could be running state if it is small and frozen.
        is_stock: Whether only torch's own code runs.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.modules = modules = list(dict.fromkeys(module for root in roots for module in tree_of(root)))
        self._dicts = list(map(vars, modules))
        self._then = _Copy(self._dicts)
        self._watch = self._then.watch(the_copy=False)
        self._spare: tuple[_Copy, _Watch | None] | None = None
        self._has_served = False
        writers = (each for each in modules if may_write_weights(type(each)))  # type: ignore[arg-type]
        written = {owner for each in writers for owner in (each, *each.children())}
        self.owners = [modules[number] for number, _, _ in self._then.holes]
        self.is_parameter = [table is self._dicts[n][PARAMETERS] for n, (table, _), _ in self._then.holes]
        self.may_be_written = [owner in written for owner in self.owners]
        self.may_be_state = [not _is_stock(owner) for owner in self.owners]
        self.is_stock = all(map(_is_stock, modules))
        self.has_cudnn_dropout = any(map(has_cudnn_dropout, modules))
        self.has_compiled_parts = any(map(is_compiled, modules))
        self.user_code = user_code_of(modules)
        self._generators = _generators_among(chain.from_iterable(map(dict.values, self._dicts)))
        self._kinds = list(dict.fromkeys(map(type, modules)))

    @property
    def is_current(self) -> bool:
        return (
            all(map(is_, map(vars, self.modules), self._dicts))
            and all(vars(each) is parts for each, parts in self._then.objects)
            and self._watch.has_same_lengths
            and self._watch.has_same_objects
            # Nothing keeps a tensor alive, so another object may have taken its id.
            and all(isinstance(each, Tensor) for each in self.tensors())
        )

    def tensors(self) -> list[Tensor]:
        """What the modules hold now, which needs `is_current`. A shared tensor comes once for each holder."""
        return [collection[key] for _, (collection, key), _ in self._then.holes]

    def generators(self) -> list[Any]:
        return [
            *self._generators,
            *_generators_among(chain.from_iterable(map(_named_in_forward, self._kinds))),
        ]

    @contextmanager
    def lent(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Inside, the modules have a copy of these attributes, with other tensors."""
        (twin, watch), self._spare = self._spare or (_Copy(self._then.dicts, self._then.shared), None), None
        if watch is None and self._has_served:
            watch = twin.watch(the_copy=True)
        self._has_served = True
        for (_, _, (collection, key)), tensor in zip(twin.holes, tensors, strict=True):
            collection[key] = tensor
        present = list(map(vars, self.modules))
        try:
            _give_dicts(self.modules, twin.dicts)
            yield
        finally:
            _give_dicts(self.modules, present)
            if watch is not None and watch.has_same_lengths:
                for _, _, (collection, key) in twin.holes:
                    collection[key] = _HOLE
                if watch.has_same_objects:
                    self._spare = twin, watch


class KnownAttributes(dict[tuple[nn.Module, ...], Attributes]):
    """The latest copy for each set of modules."""

    def of(self, roots: tuple[nn.Module, ...]) -> Attributes:
        if roots not in self or not self[roots].is_current:
            self[roots] = Attributes(roots)
        return self[roots]


def _give_dicts(modules: list[nn.Module], dicts: list[dict[str, Any]]) -> None:
    give = object.__setattr__
    for module, attributes in zip(modules, dicts, strict=True):
        give(module, "__dict__", attributes)


def tensors_near(module: nn.Module) -> list[Tensor]:
    """Its own parameters and buffers, and the tensors in its small attributes."""
    if isinstance(module, ScriptModule):  # Its tables are views of a compiled object.
        return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    table = vars(module)
    found = [each for name in (PARAMETERS, BUFFERS) for each in table[name].values() if each is not None]
    others = {
        name: value
        for name, value in table.items()
        if name not in _BOOKKEEPING and not isinstance(value, _PLAIN_VALUES)
    }
    return found + [collection[key] for _, (collection, key), _ in _Copy([others]).holes] if others else found


def generators_of(module: nn.Module) -> list[Any]:
    return _generators_among(chain(vars(module).values(), _named_in_forward(type(module))))


def _generators_among(values: Iterable[Any]) -> list[Any]:
    kinds = generator_types()
    return [value for value in values if type(value) not in _NO_GENERATORS and isinstance(value, kinds)]


def _named_in_forward(kind: type) -> Iterator[Any]:
    """The globals and closure variables that a class's own forward names."""
    forward = getattr(kind, "forward", None)
    if isinstance(forward, types.FunctionType) and not forward.__module__.startswith("torch."):
        yield from map(forward.__globals__.get, forward.__code__.co_names)
        for cell in forward.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable is not assigned yet.
                continue


def _is_stock(module: nn.Module) -> bool:
    """Whether it runs torch's code alone. The transformer layers may be given any function."""
    hooked = vars(module)[FORWARD_HOOKS] or vars(module)[FORWARD_PRE_HOOKS]
    replaced = beneath(vars(module).get("forward")) is not None
    origin = type(module).__module__
    return origin.startswith("torch.nn.modules.") and not (
        hooked or replaced or origin.endswith("transformer")
    )


def _is_plain_collection(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "collections") and hasattr(value, "copy")
