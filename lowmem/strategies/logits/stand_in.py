"""A tensor that has the logits' shape, dtype and place in the graph, but no memory."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_custom_function
from lowmem._torch.compiling import never_compiled
from lowmem._torch.hooks import is_from_torch, is_observer
from lowmem._torch.modes import DisableTorchFunctionSubclass
from lowmem._torch.tensors import AUTOGRAD_ATTRIBUTES, make_wrapper_subclass, version
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.core.deferred import Deferred
from lowmem.errors import LowmemError
from lowmem.strategies.logits.family import Family, Origin
from lowmem.strategies.logits.following import LogitsCall, added, follow
from lowmem.strategies.logits.formula import Formula
from lowmem.strategies.logits.links import link_to_formula, link_to_real
from lowmem.strategies.logits.reducing import LOSSES, reduce

_READ_NO_VALUES = frozenset(
    {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "dtype", "element_size"}
    | {"itemsize", "nbytes", "device", "get_device", "layout", "is_floating_point", "is_complex", "__hash__"}
    | {"is_cpu", "is_cuda", "is_mps", "is_xpu", "is_meta", "is_nested", "is_sparse", "is_quantized", "grad"}
    | {"requires_grad", "grad_fn", "is_leaf", "is_inference", "untyped_storage"}
    | AUTOGRAD_ATTRIBUTES
)
_READ_THE_GRADIENT = ("register_hook", "retain_grad")


class DeferredLogits(Deferred):
    _family: Family
    _formula: Any  # These two are None once `_real` is known.
    _origin: Any
    _real: Any = None
    _real_version: int
    _node: Any

    @staticmethod
    def of(family: Family, formula: Formula, origin: Origin) -> "DeferredLogits":
        empty = make_wrapper_subclass(
            DeferredLogits,
            formula.shape,
            [0] * len(formula.shape),
            dtype=formula.dtype,
            device=formula.hidden.device,
        )
        new: Any = link_to_formula(empty, formula, family)
        new._family, new._formula, new._origin = family, formula, origin
        new._note_node()
        family.add(new)
        return new

    def computed(self) -> Tensor:
        return self._value(cause=None)

    def with_graph(self, start: Callable[[Tensor], Tensor]) -> Tensor:
        if self._family.is_real:
            return start(self._real)
        formula = self._formula.detached()
        arithmetic = replace(formula.arithmetic, hidden_learns=True)
        return self._child(replace(formula, hidden=start(formula.hidden), arithmetic=arithmetic), start)

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        stand_ins = [each for each in tensors_in((args, kwargs)) if isinstance(each, DeferredLogits)]
        if name in _READ_NO_VALUES and args and isinstance(args[0], DeferredLogits):
            with DisableTorchFunctionSubclass():
                return func(args[0] if args[0]._real is None else args[0]._real, *args[1:], **kwargs)
        if len(stand_ins) == 1 and not stand_ins[0]._family.is_real:
            call = _without(stand_ins[0], func, name, args, kwargs)
            if call is not None and (result := stand_ins[0]._without_values(call)) is not None:
                return result
        is_sum = name in ("add", "__add__") and len(stand_ins) == 2 and not kwargs
        if is_sum and (result := stand_ins[0]._plus(stand_ins[1])) is not None:
            return result
        if func is torch.autograd.grad or name in _READ_THE_GRADIENT:
            for each in stand_ins:
                each._require_gradient()
        real_args, real_kwargs = _with_values((args, kwargs), name)
        # One that lies in an unknown container is left to __torch_dispatch__.
        with nullcontext() if stand_ins else DisableTorchFunctionSubclass():
            result = func(*real_args, **real_kwargs)
        # An in-place operation returns the very tensor that it was given.
        result = next((each for each in stand_ins if each._real is result and each._was_changed()), result)
        for member in (member for each in stand_ins for member in each._family.members):
            if torch.is_grad_enabled() and (member._was_changed() or name in _READ_THE_GRADIENT):
                member._follow_real()
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls from C++, whose gradient arrives at the stand-in's own node."""
        args, kwargs = _with_values((args, kwargs or {}), func.__name__)
        return func(*args, **kwargs)

    def _without_values(self, call: LogitsCall) -> Any:
        """The result of a call that needs no whole logits, or else None."""
        family, formula = self._family, self._formula
        hook: Any = call.argument(0, "hook") if call.name == "register_hook" else None
        # FSDP and lowmem put a hook on every output, only to learn that backward has begun.
        if is_observer(hook) or is_from_torch(hook, "distributed"):
            family.signals.append(hook)
            with DisableTorchFunctionSubclass():
                return self.register_hook(hook)
        if in_custom_function() or family.entered_a_checkpoint or "out" in call.kwargs:
            return None
        if not torch.is_grad_enabled():
            formula = formula.detached()
        if call.in_place and (len(family.members) > 1 or self.requires_grad != formula.hidden.requires_grad):
            return None
        if (followed := follow(formula, call)) is not None:
            family.depend_on(call.tensors)
            if isinstance(followed, tuple):
                return tuple(self._child(part, partial(_part, call, i)) for i, part in enumerate(followed))
            return self._change(followed, call) if call.in_place else self._child(followed, call)
        family.require_unchanged(by_value=call.name not in LOSSES)
        result = reduce(formula, call)
        family.has_loss |= result is not None and call.name in LOSSES
        if isinstance(result, Tensor) and result.requires_grad:
            family.is_reduced = True
            family.signal_from(result)
        return result

    def _plus(self, other: "DeferredLogits") -> Tensor | None:
        family = self._family
        if family.is_real or family.entered_a_checkpoint or in_custom_function():
            return None
        if not family.may_take_in(other._family):
            return None
        other = other._child(other._formula, torch.clone)  # Its values as they are now.
        if (formula := added(self._formula, other._formula)) is None:
            return None
        family.take_in(other._family)
        formula = formula if torch.is_grad_enabled() else formula.detached()
        return self._child(formula, lambda logits: logits + other.computed())

    def _child(self, formula: Formula, make: Callable[[Tensor], Tensor]) -> "DeferredLogits":
        return self.of(self._family, formula, Origin(self._origin, make, formula.hidden.device))

    def _change(self, formula: Formula, call: LogitsCall) -> "DeferredLogits":
        self._formula, self._origin = formula, Origin(self._origin, call, formula.hidden.device)
        link_to_formula(self, formula, self._family)
        self._note_node()
        return self

    def _value(self, cause: str | None) -> Tensor:
        with DisableTorchFunctionSubclass():
            node = self.grad_fn
        if node is not self._node:
            raise LowmemError(
                "An autograd.Function changed the logits in place, which ChunkedLoss cannot follow. "
                "Write that function out of place, or remove the strategy."
            )
        self._family.turn_real(cause)
        return self._real

    def _become(self, real: Tensor) -> None:
        self._real, self._real_version, self._formula, self._origin = real, version(real), None, None

    def _was_changed(self) -> bool:
        return version(self._real) != self._real_version

    def _follow_real(self) -> None:
        """Its own node knows only the formula, so from now on gradients go through the real tensor."""
        self._real_version = version(self._real)
        if self._real.requires_grad:
            link_to_real(self, self._real)
            self._note_node()

    def _note_node(self) -> None:
        with DisableTorchFunctionSubclass():
            self._node = self.grad_fn

    def _require_gradient(self) -> None:
        if self._family.is_reduced:
            raise LowmemError(
                "The gradient of these logits is asked for, but ChunkedLoss has computed their loss in "
                "chunks, so it never exists. Call retain_grad() or register_hook() on them before the "
                "loss, as in a forward hook of the output layer, or remove the strategy."
            )


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__set__":
        return f"{function.__self__.__name__} ="
    return function.__self__.__name__ if name == "__get__" else name


def _without(
    stand_in: Tensor, function: Any, name: str, args: Any, kwargs: dict[str, Any]
) -> LogitsCall | None:
    for position, value in enumerate(args):
        if value is stand_in:
            return LogitsCall(function, name, (*args[:position], *args[position + 1 :]), kwargs, position)
    if not args and kwargs.get("input") is stand_in:
        return LogitsCall(function, name, (), {key: value for key, value in kwargs.items() if key != "input"})
    return None


def _with_values(arguments: Any, cause: str | None) -> Any:
    return map_tensors(lambda x: x._value(cause) if isinstance(x, DeferredLogits) else x, arguments)


def _part(call: LogitsCall, index: int, whole: Tensor) -> Tensor:
    return call(whole)[index]
