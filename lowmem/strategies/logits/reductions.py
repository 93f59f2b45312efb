"""Operations that shrink each row of logits to a few numbers. Each rule gives its result, or None."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem.strategies.logits import by_classes
from lowmem.strategies.logits.chunk_pass import (
    ChunkPass,
    Finish,
    PassTensors,
    fused_kernel_serves,
    fused_sum_and_gradients,
)
from lowmem.strategies.logits.deferred_operations import LogitsCall
from lowmem.strategies.logits.formula import Formula, with_present_autocast
from lowmem.strategies.logits.functions import Reduction, in_chunks

LOSSES = ("cross_entropy", "nll_loss")


def reduce(formula: Formula, call: LogitsCall) -> Any:
    rule = _RULES.get(call.name)
    return rule(formula, call) if rule and call.position == 0 and formula.rows else None


def _run(
    formula: Formula,
    finish: Finish,
    target: Tensor | None = None,
    operands: Sequence[Tensor] = (),
    reduction: Reduction | None = None,
) -> Tensor:
    work = ChunkPass(formula.arithmetic, with_present_autocast(formula.hidden.device, finish))
    hidden = formula.as_rows(formula.hidden)
    inputs = PassTensors(hidden, formula.weight, formula.bias, target, (*formula.operands, *operands))
    return in_chunks(work, reduction or Reduction(), inputs)


def _loss(formula: Formula, call: LogitsCall) -> Tensor | None:
    function = call.function
    if function not in (F.cross_entropy, F.nll_loss) or formula.axis != min(1, formula.hidden.ndim - 1):
        return None
    bound = inspect.signature(function).bind(None, *call.args, **call.kwargs)
    bound.apply_defaults()
    _, target, class_weights = (bound.arguments.pop(name) for name in ("input", "target", "weight"))
    settings = dict(bound.arguments)
    kind, ignore_index = settings.pop("reduction"), settings["ignore_index"]
    is_legacy = settings["size_average"] is not None or settings["reduce"] is not None
    is_soft = target.is_floating_point()
    # What is wrong with a call is left to torch to say.
    if target.shape != (formula.shape if is_soft else formula.row_shape) or is_legacy:
        return None
    if kind not in ("none", "sum", "mean") or any(each.requires_grad for each in call.tensors):
        return None
    target = formula.as_rows(target) if is_soft else target.reshape(-1)
    is_weighted = class_weights is not None

    def finish(logits: Tensor, target: Tensor, operands: Sequence[Tensor]) -> Tensor:
        return function(logits, target, operands[-1] if is_weighted else None, reduction="none", **settings)

    faster = None
    if function is F.cross_entropy and by_classes.serves(formula, target, settings["label_smoothing"]):
        faster = partial(by_classes.sum_and_gradients, ignore_index, formula.arithmetic, formula.dtype)
    elif function is F.cross_entropy and fused_kernel_serves(formula, target, settings["label_smoothing"]):
        faster = partial(fused_sum_and_gradients, ignore_index, formula.arithmetic.chunk_size)
    denominator = _denominator(formula, target, class_weights, ignore_index) if kind == "mean" else None
    operands = [class_weights] if is_weighted else []
    loss = _run(formula, finish, target, operands, Reduction(kind, denominator, faster))
    return loss.reshape(formula.row_shape).clone() if kind == "none" else loss


def _denominator(formula: Formula, target: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    dtype = torch.promote_types(formula.dtype, torch.float32)
    if target.is_floating_point():
        return target.new_full((), len(target), dtype=dtype)
    labels = target.long()
    counted = labels != ignore_index
    weights = counted if class_weights is None else class_weights[labels * counted] * counted
    return weights.sum(dtype=dtype)


def _over_classes(formula: Formula, call: LogitsCall) -> Tensor | None:
    if not formula.is_class_axis(call.argument(0, "dim")) or call.kwargs.keys() - {"dim", "keepdim"}:
        return None
    function = getattr(torch, call.name)
    result = formula.from_rows(_run(formula, lambda logits, *_: function(logits, 1, keepdim=True)))
    return _own(result if call.argument(1, "keepdim", False) else result.squeeze(formula.axis))


def _gathered(formula: Formula, call: LogitsCall) -> Tensor | None:
    index = call.argument(1, "index")
    if not formula.is_class_axis(call.argument(0, "dim")) or index.ndim != formula.hidden.ndim:
        return None
    if index.shape != formula.shape_with(index.shape[formula.axis]):
        return None
    picked = _run(formula, lambda logits, index, _: logits.gather(1, index), formula.as_rows(index))
    return _own(formula.from_rows(picked))


def _own(result: Tensor) -> Tensor:
    return result.clone(memory_format=torch.contiguous_format)


def copy_of(formula: Formula) -> Tensor:
    """The logits' values, for an operation that keeps no view of them."""
    return _own(formula.from_rows(_run(formula, lambda logits, *_: logits)))


def _copied(formula: Formula, call: LogitsCall) -> Any:
    """Compute a few rows that are only read, without materializing the others."""
    is_copy = call.name != "to" or call.kwargs.get("copy")
    return call(copy_of(formula)) if is_copy and formula.rows <= formula.arithmetic.chunk_size else None


_RULES: dict[str, Callable[[Formula, LogitsCall], Any]] = {
    **dict.fromkeys(LOSSES, _loss),
    **dict.fromkeys(("argmax", "argmin", "amax", "amin", "logsumexp", "sum", "mean"), _over_classes),
    **dict.fromkeys(("to", "tolist", "item"), _copied),
    "gather": _gathered,
}
