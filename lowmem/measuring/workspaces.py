"""Scratch memory that kernels and libraries take beside their outputs, which a dry run cannot see.

On a CPU, convolutions take the most: oneDNN copies their operands into a blocked layout, unless they are
channels-last already. The CPU's rules were fitted to the allocator's events on x86, with and without AVX-512.
"""

import gc
import math
import os
import re
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.cpu import cpu_emulates_bf16, cpu_stops_at_avx2
from lowmem._torch.modes import DisableTorchFunction
from lowmem._torch.operators import FUSED_ADDMM, FUSED_ATTENTION, FUSED_ENCODER_LAYER, convolution_backend
from lowmem.base.devices import kind_of
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.measuring.allocation_log import address_of

aten = torch.ops.aten
_LARGER_LSTM = torch.__version__ < "2.11"  # An older torch's oneDNN takes more for an LSTM.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_CUBLAS_THREADS = 2  # cuBLAS has workspaces for each thread, and backward runs on one of its own.
_CUDA_BLOCK = 512
_USUAL_CUBLAS_WORKSPACE = 8320 * 2**10  # That of the cards before Hopper, and so of one that is assumed.
_USES_CUBLAS = {
    *(aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_, FUSED_ADDMM),
    *(aten.mv, aten.addmv, aten.dot),
}


def workspace_bytes(func: Any, args: Any, output: Any, device: torch.device) -> int:
    kind = kind_of(device)
    if func.namespace == "bitsandbytes":
        return _of_quantized_product(func.name().partition("::")[2], args, output, kind)
    if kind == "cuda" and func is aten.convolution.default:
        return _transposed(args[0], args[1], output)
    if kind == "cuda" and func is aten.convolution_backward.default:
        return _transposed(args[1], args[2], args[0])
    if kind != "cpu":
        return 0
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
        return (21 if _LARGER_LSTM else 5) * size_in_bytes(args[7]) + 2 * sum(map(size_in_bytes, args[1:3]))
    if func is FUSED_ATTENTION:
        return _fused_attention(args[0], heads=args[4])
    if func is FUSED_ENCODER_LAYER:
        hidden = size_in_bytes(args[0]) // args[1] * (args[1] + len(args[14]))
        return max(_fused_attention(args[0], heads=args[2]), hidden)
    return 0


def backward_workspace_bytes(func: Any, args: Any, output: Any, device: torch.device) -> int:
    """The workspace that the backward of this call will take."""
    if func is aten.convolution.default:
        wanted = [args[0].requires_grad, args[1].requires_grad, False]
        backward = output, *args[:2], None, *args[3:9], wanted
        return workspace_bytes(aten.convolution_backward.default, backward, None, device) * any(wanted)
    if func is aten.native_batch_norm.default:
        backward = None, args[0], [args[0].requires_grad]
        return workspace_bytes(aten.native_batch_norm_backward.default, backward, None, device)
    if func is aten.mkldnn_rnn_layer.default:
        return workspace_bytes(aten.mkldnn_rnn_layer_backward.default, (*args[:7], output[0]), None, device)
    return 0


def with_kept_workspace(func: Any, args: Any, output: Any) -> Any:
    """An LSTM hands its gates and states to backward in an output that a dry run leaves empty."""
    if func is not aten.mkldnn_rnn_layer.default or not torch.is_grad_enabled():
        return output
    wider = max(size_in_bytes(args[0]), size_in_bytes(output[0]))
    size = 8 * size_in_bytes(output[0]) + (11 if _LARGER_LSTM else 7) * wider
    return *output[:3], torch.empty(size, dtype=torch.uint8)


def _of_quantized_product(name: str, args: Any, output: Any, kind: str) -> int:
    if name == "gemm_4bit":  # Beyond a few rows of input, it expands the whole weight and its scales.
        elements = math.prod(args[2])
        return elements * args[0].element_size() + 4 * elements // args[4]
    if name in ("int8_scaled_mm", "int8_mixed_scaled_mm"):  # It sums in 32 bits, and a CPU scales copies.
        return (12 if kind == "cpu" else 4) * (output if isinstance(output, Tensor) else output[0]).numel()
    return 0


def _lstm_scratch(sequence: Tensor, result: Tensor) -> int:
    gates = 4 * size_in_bytes(result)
    if not _LARGER_LSTM:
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
    """The image's size with channels in whole blocks. The few channels of a first layer are read in place."""
    channels, block = image.shape[1], 8 if cpu_stops_at_avx2() else 16
    padded = channels if channels <= 4 else -(-channels // block) * block
    return size_in_bytes(image) // channels * padded


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def in_whole_blocks(size: int) -> int:
    return size + -size % _CUDA_BLOCK


def uses_cublas(func: Any) -> bool:
    return func.overloadpacket in _USES_CUBLAS


def cublas_workspaces(device: torch.device) -> list[int]:
    """The sizes of the workspaces that one thread takes for its first matrix products, and then keeps."""
    if device.type != "cuda":
        return [_USUAL_CUBLAS_WORKSPACE]
    if hasattr(torch.backends.cuda, "cublas_workspace_size"):
        with torch.cuda.device(device):
            return [torch.backends.cuda.cublas_workspace_size()]
    # An older torch does not tell, and keeps a second one for cuBLASLt.
    configured = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    default = [(4096, 8)] if torch.cuda.get_device_capability(device)[0] == 9 else [(4096, 2), (16, 8)]
    return [sum(1024 * int(kib) * int(count) for kib, count in configured or default), 2**20]


def held_by_cublas(device: torch.device) -> dict[int, int]:
    """The sizes of cuBLAS's workspaces by address. They are the blocks of those sizes that no tensor owns."""
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == device.index]
    with DisableTorchFunction():
        tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor) and is_plain(each)]
        owned = {address_of(each) for each in tensors if each.is_cuda}
    blocks = [
        block
        for each in segments
        for block in each["blocks"]
        if block["state"] == "active_allocated" and block["address"] not in owned
    ]
    return {
        block["address"]: block["size"]
        for size in cublas_workspaces(device)
        for block in [each for each in blocks if each["requested_size"] == size][:_CUBLAS_THREADS]
    }


def _transposed(image: Tensor, weight: Tensor, result: Tensor) -> int:
    """Tensor cores need channels last, so cuDNN transposes any other layout into its workspace."""
    settings: Any = torch.backends.cudnn
    has_tf32 = not image.is_cuda or torch.cuda.get_device_capability(image.device)[0] >= 8
    in_tf32 = has_tf32 and settings.conv.fp32_precision == "tf32"
    on_tensor_cores = image.element_size() < 4 or (image.dtype == torch.float32 and in_tf32)
    if not on_tensor_cores or image.stride(1) == 1 or weight.shape[1] == 1:
        return 0
    return sum(map(size_in_bytes, (image, weight, result)))
