"""Scratch memory that CPU kernels take beside their outputs, which a dry run cannot see.

Convolutions take the most: oneDNN copies their operands into a blocked layout, unless they are
channels-last already. These rules were fitted to the allocator's events on x86, with and without
AVX-512.
"""

from typing import Any

import torch
from torch import Tensor

from lowmem._torch.cpu import cpu_emulates_bf16, cpu_stops_at_avx2
from lowmem._torch.operators import FUSED_ATTENTION, FUSED_ENCODER_LAYER, convolution_backend
from lowmem.base.tensors import size_in_bytes
from lowmem.measuring.cuda_workspaces import kernel_workspace_bytes

aten = torch.ops.aten
_ROOMY_LSTM = torch.__version__ < "2.11"  # Its oneDNN takes more for an LSTM.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def workspace_bytes(func: Any, args: Any, output: Any, device: torch.device) -> int:
    if device.type != "cpu":
        return kernel_workspace_bytes(func, args, output) if device.type == "cuda" else 0
    if func is aten.convolution.default and _unfolds(*args[:2], *args[3:9]):
        return _unfolded(args[1], output)
    if func is aten.convolution_backward.default and _unfolds(*args[1:3], *args[4:10]):
        return _unfolded(args[2], args[0])
    if func is aten.convolution.default:
        weight = size_in_bytes(args[1])
        return weight if _is_channels_last(output) else max(_blocked(args[0]) + weight, _blocked(output))
    if func is aten.convolution_backward.default:
        return _convolution_backward(
            args[0], args[1], args[2], stride=args[4], groups=args[9], wanted=args[10]
        )
    if func in _PRODUCTS and output.dtype == torch.bfloat16 and cpu_emulates_bf16():
        at_once = min(len(output), torch.get_num_threads()) if output.ndim == 3 else 1
        return 4 * at_once * output.shape[-2] * output.shape[-1]  # It sums in fp32.
    if func is aten.native_batch_norm_backward.default and args[-1][0]:
        return size_in_bytes(args[1])
    if func is aten.mkldnn_rnn_layer.default:
        return _lstm_scratch(args[0], output[0]) + sum(map(size_in_bytes, args[1:3]))
    if func is aten.mkldnn_rnn_layer_backward.default:
        return (21 if _ROOMY_LSTM else 5) * size_in_bytes(args[7]) + 2 * sum(map(size_in_bytes, args[1:3]))
    if func is FUSED_ATTENTION:
        return _fused_attention(args[0], heads=args[4])
    if func is FUSED_ENCODER_LAYER:
        hidden = size_in_bytes(args[0]) // args[1] * (args[1] + len(args[14]))
        return max(_fused_attention(args[0], heads=args[2]), hidden)
    return 0


def with_kept_workspace(func: Any, args: Any, output: Any) -> Any:
    """An LSTM hands its gates and states to backward in an output that a dry run leaves empty."""
    if func is not aten.mkldnn_rnn_layer.default or not torch.is_grad_enabled():
        return output
    wider = max(size_in_bytes(args[0]), size_in_bytes(output[0]))
    size = 8 * size_in_bytes(output[0]) + (11 if _ROOMY_LSTM else 7) * wider
    return *output[:3], torch.empty(size, dtype=torch.uint8)


def _lstm_scratch(sequence: Tensor, result: Tensor) -> int:
    gates = 4 * size_in_bytes(result)
    if not _ROOMY_LSTM:
        return gates
    return 5 * gates if torch.is_grad_enabled() else gates + max(gates, 4 * size_in_bytes(sequence))


def _fused_attention(tokens: Tensor, heads: int) -> int:
    scores = size_in_bytes(tokens) // tokens.shape[-1] * heads * tokens.shape[-2]
    return max(scores + 2 * size_in_bytes(tokens), 5 * size_in_bytes(tokens))


def _unfolds(image: Tensor, weight: Tensor, *settings: Any) -> bool:
    """Whether torch passes over oneDNN for a product with every patch written out, as it does in fp64."""
    backend = convolution_backend(image, weight, None, *settings, None)
    return backend.name in ("Slow2d", "Slow3d") and max(weight.shape[2:]) > 1


def _unfolded(weight: Tensor, result: Tensor) -> int:
    return size_in_bytes(result) // len(weight) * (weight.numel() // len(weight))


def _convolution_backward(
    result: Tensor, image: Tensor, weight: Tensor, stride: list[int], groups: int, wanted: list[bool]
) -> int:
    weight_gradient = 4 * weight.numel() if wanted[1] else 0  # Summed in fp32.
    channels_last = _is_channels_last(image) or _is_channels_last(weight)
    wide_depthwise = groups > 1 and weight.shape[1] == 1 and weight.shape[-1] > 3  # A slower path.
    if cpu_stops_at_avx2():
        if wide_depthwise:
            return 64 * weight_gradient if channels_last else size_in_bytes(image)
        if weight_gradient and groups == 1 and image.shape[-1] < weight.shape[-1]:
            return 4 * weight_gradient * torch.get_num_threads()  # Each thread sums copies of its own.
    if channels_last:
        return size_in_bytes(weight) + weight_gradient * (256 if wide_depthwise else 1)
    strided_input_gradient = 2 * _blocked(image) if wanted[0] and max(stride) > 1 else 0
    operands = _blocked(image) + _blocked(result) if wanted[1] else max(_blocked(image), _blocked(result))
    return max(operands, weight_gradient, strided_input_gradient, size_in_bytes(weight))


def _blocked(image: Tensor) -> int:
    """Its size with channels in whole blocks. The few channels of a first layer are read in place."""
    channels, block = image.shape[1], 8 if cpu_stops_at_avx2() else 16
    padded = channels if channels <= 4 else -(-channels // block) * block
    return size_in_bytes(image) // channels * padded


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()
