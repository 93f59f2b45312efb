"""Walks values that are nested in tuples, lists, namedtuples, dataclasses, mappings and plain objects."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

_DEEPEST_OBJECT = 4
_LEAVES = (Tensor, torch.Size, types.NoneType, bool)  # The commonest, which need no slower test.
_NOT_DATA = (Tensor, enum.Enum, types.ModuleType)
_NOT_HOLDERS = (*_NOT_DATA, type, types.FunctionType, types.MethodType, nn.Module, Dataset, DataLoader)


def children(node: Any) -> list[Any] | None:
    """What a container holds, or None for anything else."""
    if isinstance(node, _LEAVES):
        return None
    if isinstance(node, (tuple, list)):
        return list(node)
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type | nn.Module):
        return [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, values: list[Any]) -> Any:
    """A new container of `node`'s type, which holds `values` in place of its children."""
    kind: Any = type(node)
    if kind is dict:
        return dict(zip(node, values, strict=True))
    if isinstance(node, tuple):
        return kind._make(values) if hasattr(node, "_make") else kind(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return kind(dict(zip(node, values, strict=True)))
    if isinstance(node, MutableMapping):
        rebuilt = _copy_mapping(node)
        for key, value in zip(list(node), values, strict=True):
            rebuilt[key] = value
        return rebuilt
    other = copy.copy(node)
    if isinstance(node, list):
        other[:] = values
    else:
        for field, value in zip(dataclasses.fields(node), values, strict=True):
            object.__setattr__(other, field.name, value)  # Also when it is frozen.
    return other


def _copy_mapping(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    other = copy.copy(mapping)
    if not isinstance(mapping, dict):
        # A shallow copy would share the dict that the mapping keeps its items in.
        for name, value in getattr(other, "__dict__", {}).items():
            if isinstance(value, dict):
                vars(other)[name] = copy.copy(value)
    return other


def map_leaves(convert: Callable[[Any], Any], node: Any) -> Any:
    """Convert whatever is not a container. A container with no change inside is returned itself."""
    # A PackedSequence is a namedtuple whose fields must not be converted one by one.
    before = None if isinstance(node, PackedSequence) else children(node)
    if before is None:
        return convert(node)
    after = [map_leaves(convert, child) for child in before]
    return node if all(a is b for a, b in zip(before, after, strict=True)) else rebuild(node, after)


def map_tensors(convert: Callable[[Tensor], Any], node: Any) -> Any:
    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=convert(leaf.data))
        return convert(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(convert_leaf, node)


def tensors_in(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    for child in children(node) or ():
        yield from tensors_in(child)


def copy_structure(node: Any, convert: Callable[[Any, bool], Any]) -> Any:
    """Like `map_leaves`, but it copies every container, and also plain objects such as a key-value cache.

    Each leaf becomes `convert(leaf, whether it lies inside a plain object)`. What is shared stays shared.
    """
    return _copy(node, convert, copies={}, depth=0)


def _copy(value: Any, convert: Callable[[Any, bool], Any], copies: dict[int, Any], depth: int) -> Any:
    if isinstance(value, _LEAVES):
        return convert(value, depth > 0)
    if id(value) in copies:
        return copies[id(value)]
    is_collection = isinstance(value, tuple | list | Mapping)
    if not is_collection and depth < _DEEPEST_OBJECT and (blank := blank_like(value)) is not None:
        copies[id(value)] = blank
        for name, part in vars(value).items():
            vars(blank)[name] = _copy(part, convert, copies, depth + 1)
        return blank
    if (parts := children(value)) is None:
        return convert(value, depth > 0)
    copies[id(value)] = value  # A container that holds itself is left with the original.
    copies[id(value)] = rebuild(value, [_copy(part, convert, copies, depth) for part in parts])
    return copies[id(value)]


def blank_like(value: Any) -> Any:
    """An empty object of the same class, or None unless `value` is plain data that its `__dict__` holds."""
    kind = type(value)
    if isinstance(value, _NOT_DATA) or callable(value) or not getattr(value, "__dict__", None):
        return None
    if hasattr(kind, "__del__") or any(getattr(base, "__slots__", ()) for base in kind.__mro__):
        return None
    try:
        return kind() if kind is types.SimpleNamespace else object.__new__(kind)
    except TypeError:  # It extends a built-in type, as random generators do.
        return None


def leaves_of(node: Any) -> list[Any]:
    """All that containers and plain objects hold, in the order in which `copy_structure` converts it."""
    found: list[Any] = []
    copy_structure(node, lambda leaf, _: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return found


def held_tensors(holder: Any) -> list[Tensor]:
    """Like `tensors_in`, but it also looks into objects of any class, such as a graph. Each comes once."""
    return [leaf for leaf in _held_leaves(holder) if isinstance(leaf, Tensor)]


def copy_batch(batch: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of every container and object that holds the batch's tensors, with those converted."""

    def copy_leaf(value: Any, _: bool) -> Any:
        if isinstance(value, Tensor):
            return convert(value)
        leaves = _held_leaves(value)
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            return value
        # Such an object knows best how to copy itself, and takes what it holds from the memo.
        memo = {id(leaf): convert(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves}
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):
            return value

    return copy_structure(batch, copy_leaf)


def _held_leaves(holder: Any) -> list[Any]:
    leaves, seen, met = [], set(), [(holder, 0)]
    for value, depth in met:  # It grows meanwhile, and keeps the ids in use.
        if id(value) in seen:
            continue
        seen.add(id(value))
        items = children(value)
        attributes = _attributes_of(value) if depth < _DEEPEST_OBJECT else []
        met += [(item, depth) for item in items or ()]
        met += [(attribute, depth + 1) for attribute in attributes]
        if items is None and not attributes:
            leaves.append(value)
    return leaves


def _attributes_of(value: Any) -> list[Any]:
    """They are read past the object's own `__getattr__`, which may compute or load something."""
    found: list[Any] = []
    if not isinstance(value, _NOT_HOLDERS):
        with suppress(AttributeError):
            found += object.__getattribute__(value, "__dict__").values()
        for name in slot_names(type(value)):  # type: ignore[arg-type]
            with suppress(AttributeError):
                found.append(object.__getattribute__(value, name))
    return found


@lru_cache(maxsize=4096)
def slot_names(kind: type) -> list[str]:
    owners = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for own in owners for name, each in own.items() if type(each) is types.MemberDescriptorType]


def to_device(batch: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # Only a copy from the host to a CUDA device is safe to leave unawaited.
            return leaf.to(device, non_blocking=device.type == "cuda")
        movable = callable(getattr(leaf, "to", None)) and not isinstance(leaf, type | nn.Module)
        return leaf.to(device) if movable else leaf

    return map_leaves(move, batch)


def describe(value: Any) -> str:
    """A few words on what a batch or an output is, for error messages."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
