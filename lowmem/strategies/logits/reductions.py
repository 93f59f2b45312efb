"""Operations that shrink each row of logits to a few numbers. Each rule gives its result, or None."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem.strategies.logits import by_classes
from lowmem.strategies.logits.arithmetic import at_least_fp32
from lowmem.strategies.logits.calls import LogitsCall
from lowmem.strategies.logits.element_wise import PAIRWISE_LOSSES, loss_arguments, pairwise_terms
from lowmem.strategies.logits.formula import Formula, Laid
from lowmem.strategies.logits.functions import Reduction, in_chunks
from lowmem.strategies.logits.fused import fused_kernel_serves, fused_sum_and_gradients, on_flat_tensors

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
LOSSES = (*_CLASS_LOSSES, *PAIRWISE_LOSSES)

_Run = Callable[..., Tensor]  # It computes a finished formula, and takes a `reduction`.


def reduce(call: LogitsCall, check: Callable[[], None]) -> Any:
    """`check` runs before backward computes the logits again."""
    if not call.lead.rows or any(isinstance(each, Formula) and each.stacked for each in call.operands):
        return None
    run = partial(in_chunks, reduction=Reduction(), check=check)
    if call.name in _OF_SEVERAL:
        return _OF_SEVERAL[call.name](run, call)
    return _OF_ONE[call.name](run, call) if call.name in _OF_ONE and call.is_on_logits_alone else None


def _class_loss(run: _Run, call: LogitsCall) -> Tensor | None:
    formula, function = call.lead, call.template.function
    if (settings := loss_arguments(call)) is None or formula.axis != min(1, formula.hidden.ndim - 1):
        return None
    logits, target, class_weights = (settings.pop(name) for name in ("input", "target", "weight"))
    kind, ignore_index = settings.pop("reduction"), settings["ignore_index"]
    is_soft = target.dtype.is_floating_point
    # What is wrong with a call is left to torch to say.
    if kind not in ("none", "sum", "mean") or tuple(logits.shape) != formula.shape:
        return None
    if class_weights is not None and (isinstance(class_weights, Formula) or class_weights.requires_grad):
        return None
    if tuple(target.shape) != (formula.shape if is_soft else formula.row_shape):
        return None
    if not (formula.takes(logits) and formula.takes(target) if is_soft else isinstance(target, Tensor)):
        return None

    def finish(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return function(logits, target if is_soft else target[:, 0], weight, reduction="none", **settings)

    operands = [logits, target if is_soft else Laid(target.unsqueeze(formula.axis), by_row=True)]
    operands += [] if class_weights is None else [Laid(class_weights, by_row=False)]
    faster = denominator = None
    if function is F.cross_entropy and not is_soft:
        faster = _faster_kernel(formula, target, ignore_index, settings["label_smoothing"])
    if kind == "mean":
        denominator = _denominator(formula, None if is_soft else target, class_weights, ignore_index)
    loss = run(formula.finished(finish, *operands), reduction=Reduction(kind, denominator, faster))
    return loss.reshape(formula.row_shape).clone() if kind == "none" else loss


def _faster_kernel(formula: Formula, target: Tensor, ignore_index: int, label_smoothing: float) -> Any:
    if by_classes.serves(formula, target, label_smoothing):
        kernel = partial(by_classes.sum_and_gradients, ignore_index, formula.arithmetic, formula.dtype)
    elif fused_kernel_serves(formula, target, label_smoothing):
        kernel = partial(fused_sum_and_gradients, ignore_index, formula.arithmetic.chunk_size)
    else:
        return None
    return partial(on_flat_tensors, kernel, len(formula.tensors))


def _denominator(
    formula: Formula, labels: Tensor | None, class_weights: Tensor | None, ignore_index: int
) -> Tensor:
    dtype = at_least_fp32(formula.dtype)
    if labels is None:
        return formula.hidden.new_full((), formula.rows, dtype=dtype)
    labels = labels.long()
    counted = labels != ignore_index
    weights = counted if class_weights is None else class_weights[labels * counted] * counted
    return weights.sum(dtype=dtype)


def _pairwise_loss(run: _Run, call: LogitsCall) -> Tensor | None:
    if (found := pairwise_terms(call)) is None:
        return None
    terms, kind = found
    if kind == "batchmean" and call.name == "kl_div":
        return _total(run, terms, "sum", terms.dtype) / terms.shape[0]
    return _total(run, terms, kind, terms.dtype) if kind in ("sum", "mean") else None


def _total(run: _Run, formula: Formula, kind: str, dtype: torch.dtype) -> Tensor:
    """The sum or mean of all elements, which is rounded to `dtype` only at the end."""
    items, wide = math.prod(formula.shape), at_least_fp32(dtype)
    rows = formula.finished(lambda chunk: chunk.sum(1, dtype=wide))
    total = run(rows, reduction=Reduction("sum", items=items))
    return (total / items if kind == "mean" else total).to(dtype)


def _added_up(run: _Run, call: LogitsCall) -> Tensor | None:
    """`sum` and `mean` over the classes, and over any other dimensions with them."""
    formula, ndim = call.lead, call.lead.hidden.ndim
    dim, keepdim = call.argument(0, "dim"), call.argument(1, "keepdim", False)
    dims = list(range(ndim)) if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    if not any(map(formula.is_class_axis, dims)) or call.kwargs.keys() - {"dim", "keepdim", "dtype"}:
        return None
    dtype = call(formula.hidden.new_zeros((1,) * ndim, dtype=formula.dtype)).dtype
    if len(dims) == ndim and dtype.is_floating_point and not keepdim:
        return _total(run, formula, call.name, dtype)
    function = getattr(torch, call.name)
    wide = at_least_fp32(dtype) if dtype.is_floating_point and len(dims) > 1 else dtype
    rows = formula.from_rows(run(formula.finished(lambda chunk: function(chunk, 1, True, dtype=wide))))
    if len(dims) > 1:
        return function(rows, dims, keepdim, dtype=wide).to(dtype)
    return _own(rows if keepdim else rows.squeeze(formula.axis))


def _over_classes(run: _Run, call: LogitsCall) -> Tensor | None:
    formula, settings = call.lead, call.kwargs
    if not formula.is_class_axis(call.argument(0, "dim")) or len(call.operands) > 1:
        return None
    if settings.keys() - {"dim", "keepdim", "correction", "unbiased"}:
        return None
    if call.name in ("std", "var") and len(call.args) > 1:  # Their second argument is not `keepdim`.
        return None
    function = partial(getattr(torch, call.name), **settings | {"dim": 1, "keepdim": True})
    result = formula.from_rows(run(formula.finished(function)))
    return _own(result if call.argument(1, "keepdim", False) else result.squeeze(formula.axis))


def _gathered(run: _Run, call: LogitsCall) -> Tensor | None:
    formula, index = call.lead, call.argument(1, "index")
    if not formula.is_class_axis(call.argument(0, "dim")) or index.ndim != formula.hidden.ndim:
        return None
    return (
        _picked(run, formula, index) if index.shape == formula.shape_with(index.shape[formula.axis]) else None
    )


def _picked(run: _Run, formula: Formula, index: Tensor) -> Tensor:
    picked = formula.finished(lambda chunk, at: chunk.gather(1, at), formula, Laid(index, by_row=True))
    return _own(formula.from_rows(run(picked)))


def _extremes(run: _Run, call: LogitsCall) -> Any:
    """`max`, `min` and `topk` over the classes. One pass finds the indices, and another their values."""
    formula, is_top = call.lead, call.name == "topk"
    if not formula.is_class_axis(call.argument(1, "dim", -1) if is_top else call.argument(0, "dim")):
        return None
    function, keeps = getattr(torch, call.name), is_top or call.argument(1, "keepdim", False)
    order = call.argument(2, "largest", True), call.argument(3, "sorted", True)
    settings = (call.argument(0, "k"), 1, *order) if is_top else (1, True)
    found = run(formula.detached().finished(lambda chunk: function(chunk, *settings).indices))
    indices = _own(formula.from_rows(found))
    pair = _picked(run, formula, indices), indices
    return getattr(torch.return_types, call.name)(
        [each if keeps else each.squeeze(formula.axis) for each in pair]
    )


def _cosine(run: _Run, call: LogitsCall) -> Tensor | None:
    formula, eps = call.lead, call.argument(2, "eps", 1e-8)
    if not (formula.is_class_axis(call.argument(1, "dim", 1)) and len(call.operands) == 2 and call.lines_up):
        return None
    rows = formula.finished(lambda first, second: F.cosine_similarity(first, second, -1, eps), *call.operands)
    return run(rows).reshape(formula.row_shape).clone()


def _own(result: Tensor) -> Tensor:
    return result.clone(memory_format=torch.contiguous_format)


def _copied(run: _Run, call: LogitsCall) -> Any:
    """Compute a few rows that are only read, without materializing the others."""
    formula, is_copy = call.lead, call.name != "to" or call.kwargs.get("copy")
    if not is_copy or formula.rows > formula.arithmetic.chunk_size:
        return None
    return call(_own(formula.from_rows(run(formula))))


_OF_SEVERAL: dict[str, Callable[[_Run, LogitsCall], Any]] = {
    **dict.fromkeys(_CLASS_LOSSES, _class_loss),
    **dict.fromkeys(PAIRWISE_LOSSES, _pairwise_loss),
    "cosine_similarity": _cosine,
}
_OF_ONE: dict[str, Callable[[_Run, LogitsCall], Any]] = {
    **dict.fromkeys(("argmax", "argmin", "amax", "amin", "logsumexp"), _over_classes),
    **dict.fromkeys(("std", "var", "any", "all"), _over_classes),
    **dict.fromkeys(("sum", "mean"), _added_up),
    **dict.fromkeys(("max", "min", "topk"), _extremes),
    **dict.fromkeys(("to", "tolist", "item"), _copied),
    "gather": _gathered,
}
