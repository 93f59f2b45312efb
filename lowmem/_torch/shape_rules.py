"""The outputs of operators that torch, or an older one, cannot run on tensors without values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _attention(query: Tensor, key: Tensor, _value: Tensor, _width: int, heads: int, *rest: Any) -> Any:
    need_weights, averaged = (*rest[5:7], True, True)[:2]
    shape = (len(query), *([] if averaged else [heads]), query.shape[1], key.shape[1])
    return query.new_empty(query.shape), query.new_empty(shape) if need_weights else None


def _encoder_layer(tokens: Tensor, *_: Any) -> Tensor:
    return tokens.new_empty(tokens.shape)


def _in_place(*_: Any, **__: Any) -> None:
    pass


_RULES: dict[Any, Callable[..., Any]] = {
    aten._fused_sgd_.default: _in_place,
    aten._fused_adagrad_.default: _in_place,
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
MISSING_RULES = {
    operator: rule
    for operator, rule in _RULES.items()
    if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta)
}
