"""A tensor that has the logits' shape, dtype and place in the graph, but no memory."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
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
from lowmem.strategies.logits import element_wise
from lowmem.strategies.logits.calls import LogitsCall, Template
from lowmem.strategies.logits.deferred_operations import follow, may_be_a_view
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
_READ_THE_SECONDS_LAYOUT = ("to", "type_as", "expand_as")
_READ_THE_GRADIENT = ("register_hook", "retain_grad")


class DeferredLogits(Deferred):
    """A stand-in for logits. It records what is done to it, and computes them only where it must."""

    family: Family
    formula: Any  # These two are None once the logits are materialized.
    origin: Any
    memory: object  # It is the same for those that plain torch might have made views of each other.
    materialized: Any = None
    _real_version: int
    _node: Any

    @staticmethod
    def of(family: Family, formula: Formula, origin: Origin, memory: object = None) -> "DeferredLogits":
        empty = make_wrapper_subclass(
            DeferredLogits,
            formula.shape,
            [0] * len(formula.shape),
            dtype=formula.dtype,
            device=formula.hidden.device,
        )
        new: Any = link_to_formula(empty, formula, family)
        new.family, new.formula, new.origin = family, formula, origin
        new.memory = memory or object()
        new.note_node()
        family.add(new)
        return new

    def computed(self) -> Tensor:
        return self.value_for(cause=None)

    def with_graph(self, start: Callable[[Tensor], Tensor]) -> Tensor:
        if self.family.is_materialized:
            return start(self.materialized)
        origin = Origin([self.origin], start, self.formula.hidden.device)
        return self.of(self.family, self.formula.with_graph(start), origin, self.memory)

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
        if name in _READ_THE_SECONDS_LAYOUT and len(args) > 1 and _is_unread(other := args[1]):
            layout = torch.empty((), dtype=other.dtype, device=other.device).expand(other.shape)
            return func(args[0], layout, *args[2:], **kwargs)
        if name == "stride" and stand_ins[0].materialized is None and _is_asked_by_trl():
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if stand_ins and (result := _without_values(LogitsCall.of(func, name, args, kwargs))) is not None:
            return None if name == "__setitem__" else result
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

    def signal(self, hook: Callable[..., Any]) -> Any:
        self.family.signals.append(hook)
        with DisableTorchFunctionSubclass():
            return self.register_hook(hook)

    def may_change(self) -> bool:
        """Whether an in-place operation concerns this stand-in alone."""
        views = [each for each in self.family.members if each.memory is self.memory]
        return len(views) == 1 and (torch.is_grad_enabled() or not self.requires_grad)

    def change(self, family: Family, formula: Formula, origin: Origin) -> "DeferredLogits":
        if family is not self.family:
            family.add(self)
        self.family, self.formula, self.origin = family, formula, origin
        link_to_formula(self, formula, family)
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


def _is_asked_by_trl() -> bool:
    """TRL reads a stride to choose between a kernel that needs whole logits, and code that can be chunked.

    Anyone else may read strides in order to address memory, and so must get those of the real logits.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("lowmem.", "torch.")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "trl.trainer.utils"


def _without_values(call: LogitsCall) -> Any:
    """The result of a call that needs no whole logits, or else None."""
    hook: Any = call.argument(0, "hook") if call.name == "register_hook" else None
    # FSDP and lowmem put a hook on every output, only to learn that backward has begun.
    if (is_observer(hook) or is_from_torch(hook, "distributed")) and _is_unread(call.operands[0]):
        return call.operands[0].signal(hook)
    if in_custom_function() or "out" in call.template.kwargs:
        return None
    for each in call.operands:
        if _is_unread(each) and each.family.entered_a_checkpoint and call.name not in _READ_THE_GRADIENT:
            each.value_for(call.name)
    if not (stand_ins := [each for each in call.operands if _is_unread(each)]):
        return None
    if call.name in element_wise.IN_PLACE and not (
        call.operands[0] is stand_ins[0] and stand_ins[0].may_change()
    ):
        return None
    call = call.on(list(map(_as_operand, call.operands)))
    # A teacher's logits may serve many steps, so their own family must not come to depend on one's tensors.
    anew = call.name in element_wise.RULES and len(stand_ins) < len(call.operands)
    family = Family.joining([each.family for each in stand_ins], anew=anew)
    if (followed := follow(call)) is not None:
        return _stand_ins_for(followed, call, family, stand_ins)
    family.require_unchanged(by_value=call.name not in LOSSES)
    if (result := reduce(call, check := family.check_of_teachers())) is not None:
        family.note_result(result, is_loss=call.name in LOSSES)
        if call.name in LOSSES and family.has_graph:
            check()
    return result


def _is_unread(tensor: Any) -> bool:
    return isinstance(tensor, DeferredLogits) and not tensor.family.is_materialized


def _as_operand(tensor: Any) -> Formula | Tensor:
    return tensor.formula if _is_unread(tensor) else _with_values(tensor, cause=None)


def _stand_ins_for(followed: Any, call: LogitsCall, family: Family, stand_ins: list[DeferredLogits]) -> Any:
    tensors = [each if isinstance(each, Tensor) else None for each in call.operands]
    family.depend_on(each for each in tensors if each is not None)
    parents, device = [each.origin for each in stand_ins], call.lead.hidden.device

    def stand_in(formula: Formula | Tensor, part: int | None = None) -> Tensor:
        if isinstance(formula, Tensor):
            return formula
        formula = formula if torch.is_grad_enabled() else formula.detached()
        origin = Origin(
            parents,
            partial(_replay, call.template, tensors, call.name in element_wise.IN_PLACE, part),
            device,
        )
        if call.name in element_wise.IN_PLACE:
            return stand_ins[0].change(family, formula, origin)
        memory = stand_ins[0].memory if may_be_a_view(call, formula) else None
        return DeferredLogits.of(family, formula, origin, memory)

    if isinstance(followed, tuple):
        return tuple(stand_in(each, part) for part, each in enumerate(followed))
    return stand_in(followed)


def _replay(
    template: Template, tensors: Sequence[Tensor | None], in_place: bool, part: int | None, *logits: Tensor
) -> Tensor:
    """The call on real logits, which go where `tensors` has None."""
    remaining = iter(logits)
    operands = [next(remaining) if each is None else each for each in tensors]
    if in_place:  # What was made from the values before may be replayed later.
        template(changed := operands[0].clone(), *operands[1:])
        return changed
    return template(*operands) if part is None else template(*operands)[part]


def _with_values(arguments: Any, cause: str | None) -> Any:
    return map_tensors(lambda x: x.value_for(cause) if isinstance(x, DeferredLogits) else x, arguments)
