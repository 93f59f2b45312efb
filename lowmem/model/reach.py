"""Finds the places where a Python object keeps state, and where the code that it runs could."""

import dis
import enum
import functools
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from torch import nn, optim

from lowmem.base.nested import slot_names
from lowmem.model.patching import beneath

CACHED_FUNCTION: Any = type(cache(len))
_UNSET = object()
_MOST_FOLLOWED = 1000  # A longer collection is a dataset or a log.
_DEEPEST_IN_LIBRARIES = 3
_RESOURCES = {"_io", "_thread", "asyncio", "multiprocessing", "queue", "socket", "subprocess", "threading"}
_RECORDS = {"types.SimpleNamespace", "argparse.Namespace", "collections.UserDict", "collections.UserList"}


class _Origin(enum.Enum):
    """Who wrote a class or a function."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()
    LOWMEM = enum.auto()


class Place(NamedTuple):
    """Some references that can be changed in place, such as a list's items or an object's attributes."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]
    names: Sequence[str] = ()
    has_keys: bool = False  # Whether `read` gives keys and values in turn.

    def named(self) -> list[tuple[Any, Any]]:
        """Each reference with its name, key or index."""
        contents = self.read()
        if self.has_keys:
            return list(zip(contents[::2], contents[1::2], strict=True))
        return list(zip(self.names or range(len(contents)), contents, strict=True))


class Reach(NamedTuple):
    """One object's own places, and other objects that it refers to.

    `depth` counts the libraries' objects on the way here, since those refer to ever more of them.
    """

    places: Iterable[Place] = ()
    others: Iterable[Any] = ()
    depth: int = 0


def is_followed(references: list[Any] | tuple[Any, ...]) -> bool:
    return len(references) <= 2 * _MOST_FOLLOWED


def is_from_user(code: Any) -> bool:
    """Whether a class, function or callable object is neither a library's nor Python's own."""
    return _origin(getattr(code.func if type(code) is partial else code, "__module__", None)) is _Origin.USER


def reach_of(value: Any, depth: int) -> Reach:
    kind = type(value)
    if kind in (dict, OrderedDict, list, set):
        return Reach([_items(value)], depth=depth)
    if kind is types.FunctionType:
        return _of_function(value, depth)
    if issubclass(kind, type):
        return _of_class(value, depth)
    if kind is partial:
        if _origin(getattr(value.func, "__module__", None)) is _Origin.LOWMEM:
            return Reach()
        arguments = Place(lambda: list(value.__reduce__()[2]), lambda state: value.__setstate__(tuple(state)))
        return Reach([arguments], depth=depth)
    if kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property):
        names = "__self__", "__func__", "fget", "fset"
        return Reach(others=[getattr(value, name, None) for name in names], depth=depth)
    if kind in (CACHED_FUNCTION, functools.cached_property):
        return Reach(others=[value.__wrapped__ if kind is CACHED_FUNCTION else value.func], depth=depth)
    return _of_instance(value, depth)


def _of_instance(value: Any, depth: int) -> Reach:
    kind, origin = type(value), _origin(type(value).__module__)
    places = [_items(value)] if issubclass(kind, dict | list | set | deque) else []
    if origin is _Origin.LOWMEM:
        return Reach(others=[beneath(value)], depth=depth)
    if issubclass(kind, nn.Module):
        # A lazy module changes its class in its first call.
        places.append(_attributes(value, ["__class__"]))
        return Reach([_items(vars(value)), *places, *_slots(value)], value.children(), depth)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        attributes = {}
    if issubclass(kind, optim.Optimizer | optim.lr_scheduler.LRScheduler):
        return Reach([_items(attributes)], [kind, *getattr(value, "state", {}).values()], depth)
    if origin is _Origin.LIBRARY:
        depth += 1
        is_state = depth <= _DEEPEST_IN_LIBRARIES and not _holds_a_resource(kind, attributes)
    else:
        is_state = origin is _Origin.USER or f"{kind.__module__}.{kind.__name__}" in _RECORDS
    if not is_state or issubclass(kind, threading.Thread | enum.Enum | types.ModuleType):
        return Reach(places, depth=depth)
    return Reach([_items(attributes), *places, *_slots(value)], [kind], depth)


def _holds_a_resource(kind: type, attributes: dict[str, Any]) -> bool:
    """Such an object mirrors something outside the process or thread, and must stay in step with it."""
    packages = (str(type(each).__module__).partition(".")[0] for each in attributes.values())
    return hasattr(kind, "__del__") or not _RESOURCES.isdisjoint(packages)


def _of_class(kind: type, depth: int) -> Reach:
    origin = _origin(kind.__module__)
    if origin is _Origin.USER and not issubclass(kind, enum.Enum):
        return Reach([_class_attributes(kind)], [*kind.__bases__, *_methods(kind)], depth)
    # A library's modules are searched for caches alone, which would keep a trial's tensors.
    is_searched = origin is _Origin.LIBRARY and issubclass(kind, nn.Module)
    return Reach(others=[*kind.__bases__, *_methods(kind)] if is_searched else (), depth=depth)


def _methods(kind: type) -> list[Any]:
    kinds = types.FunctionType, staticmethod, classmethod, CACHED_FUNCTION
    return [each for each in vars(kind).values() if type(each) in kinds]


def _of_function(function: types.FunctionType, depth: int) -> Reach:
    space, code = function.__globals__, function.__code__
    origin = _origin(space.get("__name__"))
    if origin not in (_Origin.USER, _Origin.LIBRARY):
        return Reach(others=[vars(function).get("__wrapped__")], depth=depth)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    places = [_attributes(cell, ["cell_contents"])._replace(names=[name]) for name, cell in cells]
    if origin is _Origin.LIBRARY:
        named = [space[name] for name in code.co_names if name in space]
        helpers = [each for each in named if type(each) is types.FunctionType and each.__globals__ is space]
        return Reach(places, [*helpers, *(each for each in named if type(each) is CACHED_FUNCTION)], depth)
    variables, attributes = _names_in(code)
    places += [
        _attributes(function, ["__defaults__", "__kwdefaults__", "__dict__"]),
        _entries(space, variables),
    ]
    for each in map(space.get, variables):
        if type(each) is types.ModuleType and _origin(each.__name__) is _Origin.USER:
            places.append(_entries(vars(each), attributes))
    return Reach(places, depth=depth)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The global variables that it and its inner functions name, and the attributes."""
    variables = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    attributes = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            variables.update(_names_in(inner)[0])
            attributes.update(_names_in(inner)[1])
    return sorted(variables), sorted(attributes)


@cache
def _origin(module_name: str | None) -> _Origin:
    package = (module_name or "__main__").partition(".")[0]
    if package in ("torch", "lowmem"):
        return _Origin[package.upper()]
    if package in sys.stdlib_module_names:
        return _Origin.PYTHON
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return _Origin.LIBRARY if "site-packages" in file or "dist-packages" in file else _Origin.USER


def _items(collection: Any) -> Place:
    # A subclass may refuse changes or convert what it is given, so the built-in's own methods are used.
    base: Any = next(each for each in (OrderedDict, dict, list, set, deque) if isinstance(collection, each))

    def read() -> list[Any]:
        is_mapping = isinstance(collection, dict)
        return list(chain.from_iterable(base.items(collection)) if is_mapping else base.__iter__(collection))

    def write(items: list[Any]) -> None:
        base.clear(collection)
        if isinstance(collection, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(collection, key, value)
        else:
            (set.update if base is set else base.extend)(collection, items)

    return Place(read, write, has_keys=isinstance(collection, dict))


def _entries(space: dict[str, Any], names: list[str]) -> Place:
    def write(values: list[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            space.pop(name, None) if value is _UNSET else space.update({name: value})

    return Place(lambda: [space.get(name, _UNSET) for name in names], write, names)


def _attributes(owner: Any, names: list[str]) -> Place:
    """Attributes that are read and set past the owner's own `__getattr__` and `__setattr__`."""

    def get(name: str) -> Any:
        try:
            return object.__getattribute__(owner, name)
        except (AttributeError, ValueError):  # An empty slot, or a variable that is not assigned yet.
            return _UNSET

    def write(values: list[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            if value is not get(name):
                object.__delattr__(owner, name) if value is _UNSET else object.__setattr__(owner, name, value)

    return Place(lambda: list(map(get, names)), write, names)


def _class_attributes(kind: type) -> Place:
    def read() -> list[Any]:
        return [part for item in vars(kind).items() if not item[0].startswith("__") for part in item]

    def write(items: list[Any]) -> None:
        for name in set(read()[::2]) - set(items[::2]):
            type.__delattr__(kind, name)
        for name, value in zip(items[::2], items[1::2], strict=True):
            if vars(kind).get(name, _UNSET) is not value:
                type.__setattr__(kind, name, value)

    return Place(read, write, has_keys=True)


def _slots(value: Any) -> Iterator[Place]:
    if names := slot_names(type(value)):  # type: ignore[arg-type]
        yield _attributes(value, names)
