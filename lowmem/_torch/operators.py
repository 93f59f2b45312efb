"""Operators with private names, and what torch knows of any operator."""

from typing import Any

import torch

from lowmem._torch.lookup import private

_ESTIMATES = "estimates and budgets"
READ_SCALAR = private("torch:ops.aten._local_scalar_dense.default", _ESTIMATES)
FUSED_ATTENTION = private("torch:ops.aten._native_multi_head_attention.default", _ESTIMATES)
FUSED_ENCODER_LAYER = private("torch:ops.aten._transformer_encoder_layer_fwd.default", _ESTIMATES)
FUSED_ADDMM = private("torch:ops.aten._addmm_activation", _ESTIMATES)
convolution_backend = private("torch._C:_select_conv_backend", _ESTIMATES)

COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
PADDING_FUNCTIONS = ("_pad_packed_sequence", "pad_sequence")


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def overload_name(operator: Any) -> str:
    return operator._overloadname


def flop_formulas() -> dict[Any, Any]:
    """torch's own table leaves out the CPU's attention, whose first arguments are those of the GPU's."""
    from torch.utils.flop_counter import flop_registry

    name, aten = "_scaled_dot_product_flash_attention", torch.ops.aten
    return flop_registry | {
        getattr(aten, f"{name}_for_cpu{suffix}"): flop_registry[getattr(aten, name + suffix)]
        for suffix in ("", "_backward")
        if hasattr(aten, f"{name}_for_cpu{suffix}")
    }
