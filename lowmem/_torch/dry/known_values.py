"""Fake tensors that know their values where those are few, whole numbers: tokens, positions and masks.

Such values choose kernels. transformers forms an attention mask only if a batch is padded or packed.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowmem._torch.modes import (
    NEEDS_VALUES,
    FakeTensorMode,
    is_fake,
    quiet_fake_tensors,
    without_dispatch_modes,
)
from lowmem._torch.operators import arguments_by_name, written_arguments

aten = torch.ops.aten
MOST_KNOWN_BYTES = 2**23
KNOWN_DTYPES = (torch.bool, torch.int32, torch.int64)
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)  # `torch.tensor([1, 2])` ends in these.


class _KnowingMode(FakeTensorMode):
    """A fake mode that also runs an operator on the host, if it knows all inputs and can keep the results."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        # Values go by storage, so that views share them.
        self._memory: weakref.WeakKeyDictionary[Any, torch.UntypedStorage] = weakref.WeakKeyDictionary()

    def knows(self, tensor: Any) -> bool:
        return _is_knowable(tensor) and tensor.untyped_storage() in self._memory

    def remember(self, fake: Tensor, values: Tensor) -> None:
        if _is_knowable(fake):
            with without_dispatch_modes():
                storage = fake.untyped_storage()
                self._memory[storage] = torch.UntypedStorage(storage.nbytes(), device="cpu")
                if 0 in fake.stride() and fake.numel() > 1:  # It repeats elements, and cannot be written.
                    del self._memory[storage]
                else:
                    self._values(fake).copy_(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            output = super().__torch_dispatch__(func, types, args, kwargs)
        except NEEDS_VALUES:
            if not self._knows_all(args, kwargs):
                raise
            return tree_map_only(Tensor, lambda each: self._faked(each, args), self._run(func, args, kwargs))
        if func in _LIFTS and not is_fake(args[0]) and not args[0].is_meta:
            self.remember(output, args[0])
        elif isinstance(output, Tensor | tuple | list | None) and not func.is_view:
            self._follow(func, args, kwargs, output)
        return output

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if names := written_arguments(func):
            results = tree_leaves(list(map(arguments_by_name(func, args, kwargs).get, names)))
        else:
            results = [output] if isinstance(output, Tensor) else tree_leaves(output)
        if not any(map(_is_knowable, results)) or torch.Tag.inplace_view in func.tags:
            return
        is_arbitrary = torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__
        values = None
        if func.namespace == "aten" and not is_arbitrary and self._knows_all(args, kwargs):
            try:
                values = self._run(func, args, kwargs)
            except (RuntimeError, IndexError):  # The real step will say what is wrong.
                values = None
        if names and values is None:
            for each in filter(self.knows, results):
                del self._memory[each.untyped_storage()]
        elif not names and values is not None:
            for each, value in zip(results, tree_leaves(values), strict=True):
                if not self.knows(each):  # It may be an input's memory, as that of `_unsafe_view` is.
                    self.remember(each, value)

    def _knows_all(self, args: Any, kwargs: dict[str, Any]) -> bool:
        return all(self.knows(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with without_dispatch_modes():
            args, kwargs = tree_map_only(Tensor, self._values, (args, kwargs))
            return func(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def _values(self, fake: Tensor) -> Tensor:
        memory, empty = self._memory[fake.untyped_storage()], torch.empty(0, dtype=fake.dtype, device="cpu")
        return empty.set_(memory, fake.storage_offset(), fake.shape, fake.stride())

    def _faked(self, values: Tensor, args: Any) -> Tensor:
        with self:
            fake = torch.empty(values.shape, dtype=values.dtype, device=args[0].device)
        self.remember(fake, values)
        return fake


def _is_knowable(tensor: Any) -> bool:
    if not (is_fake(tensor) and tensor.dtype in KNOWN_DTYPES and tensor.layout == torch.strided):
        return False
    return not tensor.is_nested and tensor.untyped_storage().nbytes() <= MOST_KNOWN_BYTES


def remember_values(fake: Any, real: Tensor) -> None:
    """Let a fake copy know the values of its original, if they are of the kind that is followed."""
    if isinstance(fake.fake_mode, _KnowingMode) and not (real.is_meta or is_fake(real)):
        fake.fake_mode.remember(fake, real)


@contextmanager
def faking_all_but_masks() -> Iterator[None]:
    """Like `faking`, but code may read what follows from whole numbers alone."""
    mode = _KnowingMode()
    with quiet_fake_tensors(), mode, _telling_transformers(mode):
        yield


@contextmanager
def _telling_transformers(mode: _KnowingMode) -> Iterator[None]:
    """It takes a fake tensor for a sign of tracing, and then forms every mask that any values might need."""
    module: Any = sys.modules.get("transformers.utils.import_utils")
    if (asks := getattr(module, "is_fake_tensor", None)) is None:
        yield
        return
    module.is_fake_tensor = lambda tensor: asks(tensor) and not mode.knows(tensor)
    try:
        yield
    finally:
        module.is_fake_tensor = asks
