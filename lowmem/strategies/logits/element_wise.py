"""Operations that make each logit from those at the same place. Each rule gives a formula, or None."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem.strategies.logits.calls import LogitsCall
from lowmem.strategies.logits.formula import Formula, Stacked

_WITH_IN_PLACE_FORM = (
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "neg", "negative", "pow"),
    *(
        "square",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "abs",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
    ),
    *("tanh", "sigmoid", "xlogy", "lerp", "addcmul", "nan_to_num"),
    *("clamp", "clip", "clamp_min", "clamp_max", "masked_fill"),
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "pow", "and", "or")
IN_PLACE = frozenset(
    {*(f"{name}_" for name in _WITH_IN_PLACE_FORM), *(f"__i{name}__" for name in _OPERATORS), "__setitem__"}
)
PAIRWISE_LOSSES = (
    *("kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"),
)
_OUT_OF_PLACE = (
    *(*_WITH_IN_PLACE_FORM, *_COMPARISONS, "rsub", "logaddexp", "logaddexp2", "maximum", "minimum"),
    *(
        "log_sigmoid",
        "softplus",
        "special_entr",
        "special_xlogy",
        "special_expit",
        "isinf",
        "isnan",
        "isfinite",
    ),
    *("isneginf", "logical_not", "logical_and", "logical_or", "bitwise_not"),
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    *(f"__{name}__" for name in (*_COMPARISONS, "neg", "abs", "invert")),
)


def _applied(call: LogitsCall) -> Formula | None:
    if call.template.kwargs.keys() & {"device", "requires_grad"} or not call.lines_up:
        return None
    changed = call.lead.then(call.template, *call.operands)
    return None if changed.dtype.is_complex else changed


def _constant(call: LogitsCall) -> Formula | None:
    formula = _applied(call)
    return formula and formula.detached()


def _in_place(call: LogitsCall) -> Formula | None:
    if not (call.is_on_logits and call.lines_up):
        return None
    template = call.template

    def step(chunk: Tensor, *others: Tensor) -> Tensor:
        template(chunk := chunk.clone(), *others)  # Another step may read the values from before.
        return chunk

    return call.lead.then(step, *call.operands)


def _assigned(call: LogitsCall) -> Formula | None:
    """`logits[mask] = number`, with a mask of their whole shape."""
    mask, value = call.args
    is_mask = (
        isinstance(mask, Formula | Tensor) and mask.dtype == torch.bool and mask.shape == call.lead.shape
    )
    if not (call.is_on_logits and is_mask and type(value) in (int, float) and call.lines_up):
        return None
    return call.lead.then(lambda chunk, mask: chunk.masked_fill(mask, value), *call.operands)


def _chosen(call: LogitsCall) -> Formula | None:
    return _applied(call) if len(call.args) + len(call.kwargs) == 2 else None  # `where(mask)` gives indices.


def loss_arguments(call: LogitsCall) -> dict[str, Any] | None:
    """The arguments of one of `torch.nn.functional`'s losses, by name. None for a legacy form."""
    if call.template.function is not getattr(F, call.name):
        return None
    bound = inspect.signature(call.template.function).bind(call.operands[0], *call.args, **call.kwargs)
    bound.apply_defaults()
    is_legacy = any(bound.arguments.get(name) is not None for name in ("size_average", "reduce"))
    return None if is_legacy else dict(bound.arguments)


def pairwise_terms(call: LogitsCall) -> tuple[Formula, str] | None:
    """A loss such as `kl_div` before its reduction, and the name of that reduction."""
    if (settings := loss_arguments(call)) is None or len(call.operands) != 2 or not call.lines_up:
        return None
    if any(tuple(each.shape) != call.lead.shape for each in call.operands):
        return None
    del settings["input"], settings["target"]
    function, reduction = call.template.function, settings.pop("reduction")
    terms = call.lead.then(lambda *pair: function(*pair, reduction="none", **settings), *call.operands)
    return terms, reduction


def _unreduced(call: LogitsCall) -> Formula | None:
    terms, reduction = pairwise_terms(call) or (None, None)
    return terms if reduction == "none" else None


def _stacked(call: LogitsCall) -> Formula | None:
    """Only a reduction over the new dimension can follow, as for a mixture of distributions."""
    lead, dim = call.lead, call.argument(0, "dim", 0)
    if type(dim) is not int or not -len(lead.shape) - 1 <= dim <= len(lead.shape) or "axis" in call.kwargs:
        return None
    if any(tuple(each.shape) != lead.shape for each in call.operands) or not call.lines_up:
        return None
    changed = lead.then(lambda *parts: torch.stack(parts, 1), *call.operands)
    return replace(changed, stacked=Stacked(dim % (len(lead.shape) + 1), len(call.operands)))


def across_stack(call: LogitsCall) -> Formula | None:
    formula, dim = call.lead, call.argument(0, "dim")
    assert formula.stacked is not None
    if (
        call.name not in ("logsumexp", "sum", "mean", "amax", "amin")
        or len(call.args) + len(call.kwargs) != 1
    ):
        return None
    if dim not in (formula.stacked.dim, formula.stacked.dim - len(formula.shape)):
        return None
    function = getattr(torch, call.name)
    return formula.then(lambda chunk: function(chunk, 1))


RULES: dict[str, Callable[[LogitsCall], Formula | None]] = {
    **dict.fromkeys(_OUT_OF_PLACE, _applied),
    **dict.fromkeys(IN_PLACE, _in_place),
    **dict.fromkeys(PAIRWISE_LOSSES, _unreduced),
    **dict.fromkeys(("zeros_like", "ones_like"), _constant),
    "__setitem__": _assigned,
    "where": _chosen,
    "stack": _stacked,
}
