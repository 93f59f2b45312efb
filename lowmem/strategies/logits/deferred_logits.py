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
from lowmem.strategies.logits.deferred_operations import LogitsCall, added, follow
from lowmem.strategies.logits.family import Family, Origin
from lowmem.strategies.logits.formula import Formula
from lowmem.strategies.logits.functions import link_to_formula, link_to_real
from lowmem.strategies.logits.reductions import LOSSES, reduce

_READ_NO_VALUES = frozenset(
    {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "dtype", "element_size"}
    | {"itemsize", "nbytes", "device", "get_device", "layout", "is_floating_point", "is_complex", "__hash__"}
    | {"is_cpu", "is_cuda", "is_mps", "is_xpu", "is_meta", "is_nested", "is_sparse", "is_quantized", "grad"}
    | {"requires_grad", "grad_fn", "is_leaf", "is_inference", "untyped_storage"}
    | AUTOGRAD_ATTRIBUTES
)
_READ_THE_GRADIENT = ("register_hook", "retain_grad")


class DeferredLogits(Deferred):
    """A stand-in for logits. It records what is done to it, and computes them only where it must."""

    family: Family
    formula: Any  # These two are None once the logits are materialized.
    origin: Any
    materialized: Any = None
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
        new.family, new.formula, new.origin = family, formula, origin
        new.note_node()
        family.add(new)
        return new

    def computed(self) -> Tensor:
        return self.value_for(cause=None)

    def with_graph(self, start: Callable[[Tensor], Tensor]) -> Tensor:
        if self.family.is_materialized:
            return start(self.materialized)
        formula = self.formula.detached()
        arithmetic = replace(formula.arithmetic, hidden_learns=True)
        return self.child(replace(formula, hidden=start(formula.hidden), arithmetic=arithmetic), start)

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        stand_ins = [each for each in tensors_in((args, kwargs)) if isinstance(each, DeferredLogits)]
        if name in _READ_NO_VALUES and args and isinstance(args[0], DeferredLogits):
            with DisableTorchFunctionSubclass():
                return func(
                    args[0] if args[0].materialized is None else args[0].materialized, *args[1:], **kwargs
                )
        if len(stand_ins) == 1 and not stand_ins[0].family.is_materialized:
            call = _without(stand_ins[0], func, name, args, kwargs)
            if call is not None and (result := stand_ins[0].without_values(call)) is not None:
                return result
        is_sum = name in ("add", "__add__") and len(stand_ins) == 2 and not kwargs
        if is_sum and (result := stand_ins[0].plus(stand_ins[1])) is not None:
            return result
        if func is torch.autograd.grad or name in _READ_THE_GRADIENT:
            for each in stand_ins:
                each.require_gradient()
        real_args, real_kwargs = _with_values((args, kwargs), name)
        # One that lies in an unknown container is left to __torch_dispatch__.
        with nullcontext() if stand_ins else DisableTorchFunctionSubclass():
            result = func(*real_args, **real_kwargs)
        # An in-place operation returns the very tensor that it was given.
        result = next(
            (each for each in stand_ins if each.materialized is result and each.was_changed()), result
        )
        for member in (member for each in stand_ins for member in each.family.members):
            if torch.is_grad_enabled() and (member.was_changed() or name in _READ_THE_GRADIENT):
                member.follow_real()
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls from C++, whose gradient arrives at the stand-in's own node."""
        args, kwargs = _with_values((args, kwargs or {}), func.__name__)
        return func(*args, **kwargs)

    def without_values(self, call: LogitsCall) -> Any:
        """The result of a call that needs no whole logits, or else None."""
        family, formula = self.family, self.formula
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
                return tuple(self.child(part, partial(_part, call, i)) for i, part in enumerate(followed))
            return self._change(followed, call) if call.in_place else self.child(followed, call)
        family.require_unchanged(by_value=call.name not in LOSSES)
        result = reduce(formula, call)
        family.has_loss |= result is not None and call.name in LOSSES
        if isinstance(result, Tensor) and result.requires_grad:
            family.is_reduced = True
            family.signal_from(result)
        return result

    def plus(self, other: "DeferredLogits") -> Tensor | None:
        family = self.family
        if family.is_materialized or family.entered_a_checkpoint or in_custom_function():
            return None
        if not family.may_take_in(other.family):
            return None
        other = other.child(other.formula, torch.clone)  # Its values as they are now.
        if (formula := added(self.formula, other.formula)) is None:
            return None
        family.take_in(other.family)
        formula = formula if torch.is_grad_enabled() else formula.detached()
        return self.child(formula, lambda logits: logits + other.computed())

    def child(self, formula: Formula, make: Callable[[Tensor], Tensor]) -> "DeferredLogits":
        return self.of(self.family, formula, Origin(self.origin, make, formula.hidden.device))

    def _change(self, formula: Formula, call: LogitsCall) -> "DeferredLogits":
        self.formula, self.origin = formula, Origin(self.origin, call, formula.hidden.device)
        link_to_formula(self, formula, self.family)
        self.note_node()
        return self

    def value_for(self, cause: str | None) -> Tensor:
        with DisableTorchFunctionSubclass():
            node = self.grad_fn
        if node is not self._node:
            raise LowmemError(
                "An autograd.Function changed the logits in place, which ChunkedLoss cannot follow. "
                "Write that function out of place, or remove the strategy."
            )
        self.family.materialize(cause)
        return self.materialized

    def become(self, real: Tensor) -> None:
        self.materialized, self._real_version, self.formula, self.origin = real, version(real), None, None

    def was_changed(self) -> bool:
        return version(self.materialized) != self._real_version

    def follow_real(self) -> None:
        """Its own node knows only the formula, so from now on gradients go through the real tensor."""
        self._real_version = version(self.materialized)
        if self.materialized.requires_grad:
            link_to_real(self, self.materialized)
            self.note_node()

    def note_node(self) -> None:
        with DisableTorchFunctionSubclass():
            self._node = self.grad_fn

    def require_gradient(self) -> None:
        if self.family.is_reduced:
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
    return map_tensors(lambda x: x.value_for(cause) if isinstance(x, DeferredLogits) else x, arguments)


def _part(call: LogitsCall, index: int, whole: Tensor) -> Tensor:
    return call(whole)[index]
