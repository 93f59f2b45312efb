"""What can be done to logits without computing them. Each rule gives a new formula, or None if it cannot."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem.base.nested import map_tensors, tensors_in
from lowmem.strategies.logits.formula import Formula


@dataclass(frozen=True)
class LogitsCall:
    """An operation on the logits, which are left out of it: they go before `args[position]`."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int = 0

    def __call__(self, logits: Tensor) -> Any:
        return self.function(*self.args[: self.position], logits, *self.args[self.position :], **self.kwargs)

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    @property
    def in_place(self) -> bool:
        return self.name in _IN_PLACE


def follow(formula: Formula, call: LogitsCall) -> Formula | tuple[Formula, ...] | None:
    if call.name in _ELEMENT_WISE or (call.in_place and call.position == 0):
        return _element_wise(formula, call)
    rule = _RULES.get(call.name)
    return rule(formula, call) if rule and call.position == 0 else None


def added(first: Formula, second: Formula) -> Formula | None:
    """The sum of two layers' outputs. Only the second's weight, an adapter's say, goes through autograd."""
    if (first.shape, first.axis) != (second.shape, second.axis) or second.extra_features:
        return None
    own, at = second.arithmetic, len(first.operands)
    columns = slice(first.extra_features, first.extra_features + second.weight.shape[1])
    factors = [second.weight] if second.bias is None else [second.weight, second.bias]
    end = at + len(factors)

    def step(chunk: Tensor, extra: Tensor, given: Sequence[Tensor]) -> Tensor:
        other = F.linear(*(each.to(own.product_dtype) for each in (extra[:, columns], *given[at:end])))
        for each in own.steps:
            other = each(other, extra, given[end:])
        return chunk + other

    arithmetic = replace(
        first.arithmetic,
        hidden_learns=first.arithmetic.hidden_learns or own.hidden_learns,
        through_fp16=first.arithmetic.through_fp16 or own.through_fp16,
    )
    hidden = torch.cat([first.hidden, second.hidden], first.axis)
    return replace(first, hidden=hidden, arithmetic=arithmetic).then(step, [*factors, *second.operands])


def _reshaped(formula: Formula, call: LogitsCall) -> Formula | None:
    before = formula.shape
    if any(isinstance(each, torch.dtype) for each in (*call.args, *call.kwargs.values())):
        return None
    after = call(formula.hidden.new_empty(()).detach().expand(before)).shape
    for axis, size in enumerate(after):
        if size == formula.classes and math.prod(after[:axis]) == math.prod(before[: formula.axis]):
            features = formula.hidden.shape[formula.axis]
            hidden = formula.hidden.reshape(*after[:axis], features, *after[axis + 1 :])
            return replace(formula, hidden=hidden, axis=axis)
    return None


def _moved(formula: Formula, move: Callable[[Tensor], Any]) -> Any:
    """Apply an operation that leaves the class axis whole. An empty tensor shows where that axis goes."""

    def placed(hidden: Tensor, empty: Tensor) -> Formula:
        axis = next(dim for dim in range(hidden.ndim) if hidden.shape[dim] != empty.shape[dim])
        return replace(formula, hidden=hidden, axis=axis)

    hidden, empty = move(formula.hidden), move(formula.hidden.detach().narrow(formula.axis, 0, 0))
    return placed(hidden, empty) if isinstance(hidden, Tensor) else tuple(map(placed, hidden, empty))


def _along(dim_position: int) -> Callable[[Formula, LogitsCall], Any]:
    def rule(formula: Formula, call: LogitsCall) -> Any:
        dim = call.argument(dim_position, "dim", 0)
        return _moved(formula, call) if type(dim) is int and not formula.is_class_axis(dim) else None

    return rule


def _indexed(formula: Formula, call: LogitsCall) -> Formula | None:
    index = list(call.args[0]) if isinstance(call.args[0], tuple) else [call.args[0]]
    spans = [_dimensions_taken(part) for part in index]
    if -1 in spans or sum(spans) > formula.hidden.ndim:
        return None
    dim, classes = 0, slice(None)
    for position, (part, span) in enumerate(zip(index, spans, strict=True)):
        if dim <= formula.axis < dim + span:
            if not isinstance(part, slice):
                return None
            classes, index[position] = part, slice(None)
        dim += formula.hidden.ndim - sum(spans) if part is Ellipsis else span
    moved: Formula = _moved(formula, lambda hidden: hidden[tuple(index)])
    return moved if classes == slice(None) else moved.then(lambda chunk, *_: chunk[:, classes])


def _dimensions_taken(part: Any) -> int:
    """How many dimensions one part of an index consumes, or -1 for a kind that is not followed."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, Tensor):
        return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
    is_list = isinstance(part, list) and all(type(each) is int for each in part)
    return 1 if type(part) in (int, slice) or is_list else -1


def _element_wise(formula: Formula, call: LogitsCall) -> Formula | None:
    """Add a step whose operands are numbers, or tensors that are the same for every row, such as a bias."""
    operands, ndim = call.tensors, formula.hidden.ndim
    for operand in operands:
        shape = [1] * (ndim - operand.ndim) + list(operand.shape)
        if len(shape) > ndim or operand.numel() != shape[formula.axis] or operand.is_complex():
            return None
    first = len(formula.operands)
    # The step must not hold the operands, which are saved for backward like any other tensor.
    blank = replace(call, **_with_tensors(call, [torch.empty(0)] * len(operands)))

    def step(chunk: Tensor, _: Tensor, given: Sequence[Tensor]) -> Tensor:
        return replace(blank, **_with_tensors(blank, given[first:]))(chunk)

    changed = formula.then(step, [each.reshape(-1) if each.ndim else each for each in operands])
    return changed if changed.dtype.is_floating_point and changed.classes == formula.classes else None


def _with_tensors(call: LogitsCall, tensors: Sequence[Tensor]) -> dict[str, Any]:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), {"args": call.args, "kwargs": call.kwargs})


def _converted(formula: Formula, call: LogitsCall) -> Formula | None:
    sample = call(formula.hidden.new_empty((0,) * formula.hidden.ndim, dtype=formula.dtype))
    if not (isinstance(sample, Tensor) and sample.is_floating_point()):
        return None
    if sample.device != formula.hidden.device or call.kwargs.get("copy"):
        return None
    dtype = sample.dtype
    return formula if dtype == formula.dtype else formula.cast(dtype)


def _normalised(formula: Formula, call: LogitsCall) -> Formula | None:
    if not formula.is_class_axis(call.argument(0, "dim")):
        return None
    normalise = torch.log_softmax if call.name == "log_softmax" else torch.softmax
    dtype = call.argument(1, "dtype")
    return formula.then(lambda chunk, *_: normalise(chunk, 1, dtype))


_ARITHMETIC = ("add", "sub", "mul", "div", "true_divide", "neg", "tanh", "sigmoid", "exp", "log")
_ARITHMETIC_AND_LIMITS = (*_ARITHMETIC, "clamp", "clip", "clamp_min", "clamp_max", "masked_fill")
_OPERATORS = ("add", "sub", "mul", "truediv", "div")
_ELEMENT_WISE = {
    *_ARITHMETIC_AND_LIMITS,
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    "__neg__",
}
_IN_PLACE = {*(f"{name}_" for name in _ARITHMETIC_AND_LIMITS), *(f"__i{name}__" for name in _OPERATORS)}
_RULES: dict[str, Callable[[Formula, LogitsCall], Any]] = {
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("transpose", "permute", "movedim", "moveaxis", "swapaxes", "t", "T", "mT"), _moved),
    **dict.fromkeys(("narrow", "select", "index_select", "unbind"), _along(0)),
    **dict.fromkeys(("split", "chunk"), _along(1)),
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "bfloat16"), _converted),
    **dict.fromkeys(("log_softmax", "softmax"), _normalised),
    **dict.fromkeys(("contiguous", "clone"), lambda formula, _: formula),
    **dict.fromkeys(("detach", "data"), lambda formula, _: formula.detached()),
    "__getitem__": _indexed,
}
