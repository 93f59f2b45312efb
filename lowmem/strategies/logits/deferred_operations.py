"""What can be done to logits without computing them. Each rule gives a new formula, or None if it cannot."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowmem.strategies.logits import element_wise
from lowmem.strategies.logits.calls import LogitsCall
from lowmem.strategies.logits.formula import Formula

_NORMALISING = ("log_softmax", "softmax", "special_log_softmax", "special_softmax")


def follow(call: LogitsCall) -> Any:
    """A formula, a tuple with some among it, or None."""
    if any(isinstance(each, Formula) and each.stacked for each in call.operands):
        return element_wise.across_stack(call) if call.is_on_logits_alone else None
    if call.name in element_wise.RULES:
        return element_wise.RULES[call.name](call)
    if call.name == "broadcast_tensors":
        return _broadcast(call)
    return _RULES[call.name](call.lead, call) if call.is_on_logits_alone and call.name in _RULES else None


def may_be_a_view(call: LogitsCall, result: Formula) -> bool:
    """Whether plain torch might give a result that shares memory with an operand."""
    makes_new = call.name in (*element_wise.RULES, *_NORMALISING, "clone") or call.lead.stacked
    return call.name == "broadcast_tensors" or not (makes_new or result.dtype != call.lead.dtype)


def _broadcast(call: LogitsCall) -> tuple[Any, ...] | None:
    if sum(isinstance(each, Formula) for each in call.operands) > 1 or not call.lines_up:
        return None
    return tuple(each.expand(call.lead.shape) if isinstance(each, Tensor) else each for each in call.operands)


def _expanded(formula: Formula, call: LogitsCall) -> Formula | None:
    return formula if tuple(call.argument(0, "other").shape) == formula.shape else None


def _reshaped(formula: Formula, call: LogitsCall) -> Formula | None:
    before = formula.shape
    if any(isinstance(each, torch.dtype) for each in (*call.args, *call.kwargs.values())):
        return None
    after = call(formula.hidden.new_empty(()).detach().expand(before)).shape
    for axis, size in enumerate(after):
        if size == formula.classes and math.prod(after[:axis]) == math.prod(before[: formula.axis]):
            shapes = [
                (*after[:axis], each.shape[formula.axis], *after[axis + 1 :]) for each in formula.by_row
            ]
            return formula.rearranged(list(map(torch.reshape, formula.by_row, shapes)), axis)
    return None


def _moved(formula: Formula, move: Callable[[Tensor], Any]) -> Any:
    """Apply an operation that leaves the class axis whole. An empty tensor shows where that axis goes."""

    def placed(empty: Tensor, *by_row: Tensor) -> Formula:
        axis = next(dim for dim in range(empty.ndim) if by_row[0].shape[dim] != empty.shape[dim])
        return formula.rearranged(by_row, axis)

    moved = list(map(move, (formula.hidden.detach().narrow(formula.axis, 0, 0), *formula.by_row)))
    return placed(*moved) if isinstance(moved[0], Tensor) else tuple(map(placed, *moved))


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
    return moved if classes == slice(None) else moved.then(lambda chunk: chunk[:, classes])


def _dimensions_taken(part: Any) -> int:
    """How many dimensions one part of an index consumes, or -1 for a kind that is not followed."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, Tensor):
        return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
    is_list = isinstance(part, list) and all(type(each) is int for each in part)
    return 1 if type(part) in (int, slice) or is_list else -1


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
    normalise = torch.log_softmax if "log" in call.name else torch.softmax
    dtype = call.argument(1, "dtype")
    return formula.then(lambda chunk: normalise(chunk, 1, dtype))


_RULES: dict[str, Callable[[Formula, LogitsCall], Any]] = {
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("transpose", "permute", "movedim", "moveaxis", "swapaxes", "t", "T", "mT"), _moved),
    **dict.fromkeys(("narrow", "select", "index_select", "unbind"), _along(0)),
    **dict.fromkeys(("split", "chunk"), _along(1)),
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "bfloat16"), _converted),
    **dict.fromkeys(_NORMALISING, _normalised),
    **dict.fromkeys(("contiguous", "clone"), lambda formula, _: formula),
    **dict.fromkeys(("detach", "data"), lambda formula, _: formula.detached()),
    "expand_as": _expanded,
    "__getitem__": _indexed,
}
