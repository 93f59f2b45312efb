"""The outputs of operators that torch, or an older one, cannot run on tensors without values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.lookup import Missing, private
from lowmem._torch.modes import without_fake_mode
from lowmem._torch.operators import FUSED_ATTENTION, FUSED_ENCODER_LAYER


def _attention(query: Tensor, key: Tensor, _value: Tensor, _width: int, heads: int, *rest: Any) -> Any:
    need_weights, averaged = (*rest[5:7], True, True)[:2]
    shape = (len(query), *([] if averaged else [heads]), query.shape[1], key.shape[1])
    return query.new_empty(query.shape), query.new_empty(shape) if need_weights else None


def _encoder_layer(tokens: Tensor, *_: Any) -> Tensor:
    return tokens.new_empty(tokens.shape)


def _in_place(*_: Any, **__: Any) -> None:
    pass


def _draw(size: list[int], **options: Any) -> Tensor:
    """LayerDrop branches on a single draw, and a high value makes the layer run."""
    if list(size) not in ([], [1]):
        return torch.ops.aten.rand.default(size, **options)
    with without_fake_mode():
        draw = torch.full(size, 0.999, device=options.get("device"))
    return torch.ops.aten.lift_fresh.default(draw)


def _quantize_rows(matrix: Tensor, threshold: float = 0.0) -> Any:
    """How many columns hold outliers depends on the values. They are few, so none is assumed."""
    outliers = matrix.new_empty(0, dtype=torch.int64) if threshold else None
    scales = matrix.new_empty(matrix.shape[:-1].numel(), dtype=torch.float32)
    return matrix.new_empty(matrix.shape, dtype=torch.int8), scales, outliers


def _mixed_product(inputs: Tensor, codes: Tensor, weight: Tensor, *_: Any) -> Any:
    return inputs.new_empty(*codes.shape[:-1], len(weight)), inputs.new_empty(0)


# These operators exist only once their library has been imported.
_BY_NAME: dict[str, Callable[..., Any]] = {
    "bitsandbytes::int8_vectorwise_quant": _quantize_rows,
    "bitsandbytes::int8_mixed_scaled_mm": _mixed_product,
}
_RULES: dict[Any, Callable[..., Any]] = {
    private("torch:ops.aten._fused_sgd_.default", "estimates"): _in_place,
    private("torch:ops.aten._fused_adagrad_.default", "estimates"): _in_place,
    FUSED_ATTENTION: _attention,
    FUSED_ENCODER_LAYER: _encoder_layer,
}
_MISSING_RULES = {
    operator: rule
    for operator, rule in _RULES.items()
    if not (isinstance(operator, Missing) or operator.has_kernel_for_dispatch_key("Meta"))
} | {torch.ops.aten.rand.default: _draw}


def rule_for(operator: Any) -> Callable[..., Any]:
    """What to call in its place on fake tensors."""
    rule = _MISSING_RULES.get(operator) if operator.namespace == "aten" else _BY_NAME.get(operator.name())
    return rule or operator
