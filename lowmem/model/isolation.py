"""Runs the user's code without side effects. Every trial and rehearsal goes through `isolated`.

The objects stay the same, so closures over them and blocks named by object still work. Inside, each
place that the code can reach holds stand-ins for its tensors, and on exit it gets its contents back.
"""

import ast
import itertools
import sys
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.loaders import LoaderIterator
from lowmem._torch.modes import active_fake_mode, has_values, without_dispatch_modes
from lowmem._torch.tensors import is_streamed
from lowmem.base.nested import rebuild, tensors_in
from lowmem.base.randomness import RandomState, generator_types, global_generators
from lowmem.base.tensors import is_plain, storage_of
from lowmem.model.reach import CACHED_FUNCTION, Place, is_followed, reach_of
from lowmem.storage.backup import Backup

_COPIED_BYTES, _LARGEST_COPY, _LARGEST_ARRAY, _BACKUP_IN_MEMORY = 2**20, 2**16, 2**24, 2**24
_COLLECTIONS = {dict, OrderedDict, list, set}
_IMMUTABLE = {
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    object,
    torch.Size,
    torch.dtype,
    torch.device,
}
_ASSIGNMENTS = {
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ifloordiv", "imod", "ipow")
} | {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}


_open: list[None] = []  # It has an entry for each isolation that has begun and not ended.


def is_isolated() -> bool:
    return bool(_open)


@contextmanager
def isolated(
    roots: Iterable[Any], devices: Iterable[torch.device] = (), lent: Iterable[Tensor] = ()
) -> Iterator["Isolation"]:
    """Throw away all that is written to `roots`, to what they can reach, and to the random state.

    `lent` are tensors that the caller protects itself, as with `Isolation.standing_in`.
    """
    with ExitStack() as undo:
        _open.append(None)
        undo.callback(_open.pop)
        isolation = Isolation(undo, list(roots), lent)
        undo.enter_context(RandomState({*devices, *isolation.devices}, isolation.generators).rewound())
        if isolation.shared:
            backup = undo.enter_context(Backup(_BACKUP_IN_MEMORY))
            undo.enter_context(_BeforeWrites(isolation.shared, backup))
        try:
            yield isolation
        except BaseException as error:
            # Its frames hold the step's tensors, which after running out of memory is all there is.
            traceback.clear_frames(error.__traceback__)
            raise


class Isolation:
    """All that some objects can reach, with what it takes to put each part back.

    Attributes:
        shared: The tensors that have no stand-in, by their storage.
    """

    def __init__(self, undo: ExitStack, roots: list[Any], lent: Iterable[Tensor]) -> None:
        self._undo, self._lent = undo, {id(tensor): tensor for tensor in lent}
        self._replacements: dict[int, Any] = dict(self._lent)
        self._met: list[tuple[Any, int]] = []
        self._before: list[tuple[Place, list[Any]]] = []
        self._empty: list[Any] = []
        self._room = _COPIED_BYTES
        self.generators = global_generators()
        self.devices: set[torch.device] = set()
        self.shared: defaultdict[Any, list[Tensor]] = defaultdict(list)
        undo.callback(vars(self).clear)  # Whoever still holds this must not hold the user's old tensors.
        undo.callback(self._restore)
        self._replaced(roots, 0)
        for value, depth in self._met:  # It grows meanwhile.
            places, others, depth = reach_of(value, depth)
            for place in places:
                self._before.append((place, contents := place.read()))
                if not _same(replaced := self._replaced(contents, depth), contents):
                    place.write(replaced)
            for other in others:
                self._replacement(other, depth)

    @contextmanager
    def standing_in(self, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Replace the lent tensors wherever they are held. The isolation ends with this."""

        def swap(value: Any) -> Any:
            if issubclass(type(value), tuple) and is_followed(value):
                return value if _same(items := list(map(swap, value)), value) else rebuild(value, items)
            return stand_in(value) if id(value) in self._lent else value

        try:
            for place in (place for place, contents in self._before if contents):
                if not _same(swapped := list(map(swap, now := place.read())), now):
                    place.write(swapped)
            swapped = []  # A stand-in that a cast replaces must be freed.
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        while self._empty:
            self._empty.pop().clear()
        while self._before:
            place, contents = self._before.pop()
            if not _same(now := place.read(), contents):
                resumed = {id(each.source): each.resumed for each in now if type(each) is _Replayed}
                place.write([resumed.get(id(each), each) for each in contents])

    def _replaced(self, contents: Any, depth: int) -> Any:
        if not (contents and is_followed(contents)):
            return contents
        return [each if type(each) in _IMMUTABLE else self._replacement(each, depth) for each in contents]

    def _replacement(self, value: Any, depth: int) -> Any:
        if type(value) in _COLLECTIONS and not value:  # Each module has a dozen empty tables of hooks.
            self._empty.append(value)
            return value
        if id(value) not in self._replacements:
            self._replacements[id(value)] = other = self._meet(value, depth)
            self._replacements[id(other)] = other  # It is met again where two places overlap.
            self._met.append((value, depth))
        return self._replacements[id(value)]

    def _meet(self, value: Any, depth: int) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, Tensor):
            return self._meet_tensor(value)
        if issubclass(kind, tuple):
            return value if _same(items := self._replaced(value, depth), value) else rebuild(value, items)
        if issubclass(kind, generator_types()):
            self.generators.append(value)
        elif kind is CACHED_FUNCTION:
            self._undo.callback(_forget_new_results, value, value.cache_info().misses)
        elif numpy and kind is numpy.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
            self._undo.callback(numpy.copyto, value, value.copy())
        elif kind is itertools.count:
            return itertools.count(*ast.literal_eval(repr(value).removeprefix("count")[:-1] + ",)"))
        elif _is_data_stream(kind):
            return _Replayed(value)
        return value

    def _meet_tensor(self, tensor: Tensor) -> Tensor:
        """A small constant is copied. Any other tensor is shared, and saved if it is written to."""
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            lazy: Any = type(tensor)
            return lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        if not (is_streamed(tensor) or (is_plain(tensor) and has_values(tensor))) or tensor.is_inference():
            return tensor
        self.devices.add(tensor.device)
        is_small = tensor.nbytes <= min(_LARGEST_COPY, self._room)
        with without_dispatch_modes():
            if type(tensor) is Tensor and is_small and not tensor.requires_grad:
                self._room -= tensor.nbytes
                return tensor.clone()
            if tensor.is_leaf:
                self._undo.callback(_reattach, tensor, tensor.data, tensor.grad, tensor.requires_grad)
        self.shared[storage_of(tensor)].append(tensor)
        return tensor


class _BeforeWrites(TorchFunctionMode):
    """Saves a shared tensor's values just before the first write to it, so that a frozen model costs none."""

    def __init__(self, unsaved: dict[Any, list[Tensor]], backup: Backup) -> None:
        super().__init__()
        self._unsaved, self._backup = unsaved, backup

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            for target in tensors_in(_written_by(getattr(func, "__name__", ""), args, kwargs or {})):
                for tensor in () if active_fake_mode() else self._unsaved.pop(storage_of(target), ()):
                    self._backup.save(tensor)
        return func(*args, **(kwargs or {}))


def _written_by(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name.endswith(("batch_norm", "instance_norm")):
        return args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _ASSIGNMENTS or kwargs.get("inplace") or kwargs.get("max_norm"):
        return args[: 2 if name == "embedding" else 1], kwargs.get("tensor")
    return kwargs.get("out")


class _Replayed:
    """Stands in for a stream that cannot be rewound, and keeps what is taken for the real run."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source, self._taken = source, list[Any]()

    def __iter__(self) -> "_Replayed":
        return self

    def __next__(self) -> Any:
        with without_dispatch_modes():
            self._taken.append(next(self.source))
        return self._taken[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    @cached_property
    def resumed(self) -> Iterator[Any]:
        return itertools.chain(self._taken, self.source) if self._taken else self.source


def _is_data_stream(kind: type) -> bool:
    is_built_in = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
    return is_built_in or issubclass(kind, LoaderIterator)


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _forget_new_results(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()


def _reattach(tensor: Tensor, values: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    with without_dispatch_modes():
        if not tensor.is_leaf:  # Something with a gradient was added to it in place.
            tensor.detach_()
        if storage_of(tensor) is not storage_of(values):
            tensor.data = values
        if tensor.grad is not gradient:
            tensor.grad = gradient
        tensor.requires_grad = requires_grad
